"""The names in a job directory, and the rules for putting a job into one."""

import contextlib
from typing import TypeVar

from elasticdl.checkpoint.log import NumberedLog
from elasticdl.errors import DamagedFileError, InputError
from elasticdl.job.code import Code
from elasticdl.job.discovery import Discovery
from elasticdl.job.record import JobRecord, ShardRecord
from elasticdl.job.resumption import require_same_job
from elasticdl.job.spec import JobSpec
from elasticdl.job.status import Status
from elasticdl.job.value import Document
from elasticdl.storage import Store, open_store

SPEC_FILE = "job.json"
CODE_FILE = "code.json"
STATUS_FILE = "status.json"
HISTORY_FILE = "history.json"
DASHBOARD_FILE = "dashboard.html"
JOIN_TOKEN_FILE = "join-token"
CACHE_FOLDER = "cache/"
DISCOVERY_FOLDER = "discovery/"
LOGS_FOLDER = "logs/"
MODEL_FOLDER = "model/"
PREDICTIONS_FOLDER = "predictions/"
RUNTIME_FOLDER = ".run/"  # the lock, address and token of a job that runs on this machine
SCORING_FOLDER = "scoring/"  # the directories of jobs that evaluate or predict with this one
_OWN_NAMES = (
    *(HISTORY_FILE, DASHBOARD_FILE, JOIN_TOKEN_FILE),
    *(CODE_FILE, STATUS_FILE, CACHE_FOLDER, DISCOVERY_FOLDER, LOGS_FOLDER, MODEL_FOLDER),
    *(PREDICTIONS_FOLDER, RUNTIME_FOLDER, SCORING_FOLDER, "master/", "shards/", "snapshots/"),
)

AnyDocument = TypeVar("AnyDocument", bound=Document)


class JobDirectory:
    def __init__(self, location: str | Store) -> None:
        self.store = open_store(location) if isinstance(location, str) else location

    def holds_job(self) -> bool:
        return self.store.exists(SPEC_FILE)

    def spec(self) -> JobSpec:
        return self._read(SPEC_FILE, JobSpec)

    def code(self) -> Code:
        return self._read(CODE_FILE, Code)

    def discovery(self, name: str) -> Discovery:
        return self._read(name, Discovery)

    def write_discovery(self, name: str, discovery: Discovery) -> None:
        self.store.write(name, discovery.encode())

    @property
    def cache_url(self) -> str:
        """Where data that cannot be read in ranges is transcoded to."""
        return self.store.url_of(CACHE_FOLDER)

    def master_log(self) -> NumberedLog[JobRecord]:
        return NumberedLog(self.store, "master/", JobRecord)

    def shard_log(self, era: int, shard: int) -> NumberedLog[ShardRecord]:
        return NumberedLog(self.store, f"shards/{era:08}-{shard:04}/", ShardRecord)

    def status(self) -> Status | None:
        """The last status that a master wrote. It is a hint, so a damaged one counts as none."""
        try:
            return self._read(STATUS_FILE, Status)
        except DamagedFileError:
            return None

    def write_status(self, status: Status) -> None:
        self.store.write(STATUS_FILE, status.encode(), durable=status.ended)

    def admit(self, spec: JobSpec, code: Code, *, force: bool = False) -> None:
        """Stores a submission, unless the directory holds something that it cannot carry on."""
        self.store.write(SPEC_FILE, self.admissible(spec, force=force).encode())
        self.store.write(CODE_FILE, code.encode())

    def admissible(self, spec: JobSpec, *, force: bool = False) -> JobSpec:
        """What `admit` would store. Changes nothing."""
        if self.holds_job():
            return self._as_resumption(spec, force)
        for name in self.store.list():
            if not name.startswith(RUNTIME_FOLDER):
                raise InputError(
                    f"{self.store.url} is not empty (it has {name}) and holds no job. "
                    "Give --job-dir a new or empty folder."
                )
        return spec

    def delete(self) -> None:
        """Files that the user has put beside the job's own are left, and no link is followed."""
        if not self.store.list("master/"):
            self.spec()  # raises if job.json is some other program's
        for name in _OWN_NAMES:
            (self.store.delete_all if name.endswith("/") else self.store.delete)(name)
        self.store.delete(SPEC_FILE)  # last, so that a delete that was cut short can be repeated
        if path := self.store.local_path:
            with contextlib.suppress(OSError):
                path.rmdir()

    def _as_resumption(self, spec: JobSpec, force: bool) -> JobSpec:
        stored, record = self.spec(), self.master_log().newest()
        if record is None or record.facts is None:
            return spec  # it never got as far as training
        job, chosen_by = f"in {self.store.url}", "--job-name or --job-dir"
        require_same_job(
            spec, stored, force=force, job=job, handle=stored.name, chosen_by=chosen_by
        )
        return spec.replace(onednn=stored.onednn)

    def _read(self, name: str, document_type: type[AnyDocument]) -> AnyDocument:
        try:
            return document_type.decode(self.store.read(name), f"{self.store.url}/{name}")
        except FileNotFoundError:
            raise DamagedFileError(name, f"{self.store.url}/{name} is missing.") from None
