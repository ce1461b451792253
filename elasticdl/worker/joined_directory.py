"""The job directory of a worker on a joined machine, which may not be able to see the real one."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from elasticdl.checkpoint.directory import CACHE_FOLDER, JobDirectory
from elasticdl.data.manifest import DataFile, Manifest
from elasticdl.job.code import Code
from elasticdl.job.discovery import Discovery
from elasticdl.job.spec import JobSpec
from elasticdl.launch.local.guest_folder import GuestFolder
from elasticdl.rpc.guest_client import GuestClient, GuestStore
from elasticdl.storage import copy_file, open_store, split_url


class JoinedDirectory(JobDirectory):
    """An index names the job's copies of the data in the job directory, and ours in memory."""

    def __init__(self, folder: GuestFolder, client: GuestClient) -> None:
        self._folder, self._client, self._own = folder, client, JobDirectory(str(folder.path))
        self._copies = folder.copies()
        super().__init__(GuestStore(self._own.spec().job_dir, client, folder.path))

    def spec(self) -> JobSpec:
        return self._own.spec()

    def code(self) -> Code:
        return self._own.code()

    def status(self) -> None:
        """The process that started this worker hears of the job's end."""

    @property
    def cache_url(self) -> str:
        return self._own.cache_url

    def discovery(self, name: str) -> Discovery:
        with (self._folder.path / "fetching").open("w") as lock:  # once for all workers here
            fcntl.flock(lock, fcntl.LOCK_EX)
            return self._moved(super().discovery(name), self._fetch, to_here=True)

    def write_discovery(self, name: str, discovery: Discovery) -> None:
        super().write_discovery(name, self._moved(discovery, self._hand_in, to_here=False))

    @contextlib.contextmanager
    def staged(self, _: str) -> Iterator[Path]:
        """Gives a local folder, which the master then puts in the place of the job's output."""
        with tempfile.TemporaryDirectory(dir=self._folder.path) as scratch:
            draft = Path(scratch, "model")
            yield draft
            self._client.send({n: draft / n for n in open_store(draft).list()}, is_output=True)

    def _moved(
        self, discovery: Discovery, move: Callable[[DataFile], str], *, to_here: bool
    ) -> Discovery:
        def moved(manifest: Manifest | None) -> Manifest | None:
            if manifest is None:
                return None
            parts = list(manifest.parts)
            for index, part in enumerate(parts):
                if part.layout == "blocks":
                    files = tuple(f.model_copy(update={"url": move(f)}) for f in part.files)
                    parts[index] = part.model_copy(update={"files": files})
            manifest = manifest.model_copy(update={"parts": tuple(parts)})
            return self._copies.translate(manifest, to_here=to_here)

        return discovery.replace(
            training=moved(discovery.training),
            mixed=moved(discovery.mixed),
            validation=moved(discovery.validation),
        )

    def _fetch(self, file: DataFile) -> str:
        if os.access(file.url, os.R_OK) and os.path.getsize(file.url) == file.size:
            return file.url  # on a shared disk
        name = CACHE_FOLDER + split_url(file.url)[1]
        if not self._own.store.exists(name):
            copy_file(self.store, name, self._own.store)
        return self._own.store.url_of(name)

    def _hand_in(self, file: DataFile) -> str:
        name = CACHE_FOLDER + split_url(file.url)[1]
        self._client.send({name: Path(file.url)})
        return self.store.url_of(name)
