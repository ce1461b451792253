"""A job whose processes run on this machine."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from elasticdl.checkpoint.directory import SPEC_FILE, JobDirectory
from elasticdl.client import registry
from elasticdl.client.job import Job
from elasticdl.client.log_files import read_logs
from elasticdl.errors import InputError, StorageError
from elasticdl.job.code import Code
from elasticdl.job.spec import JobSpec, Workers
from elasticdl.job.status import Status, starting_status
from elasticdl.launch.environment import local_environment
from elasticdl.launch.gpus import Gpus
from elasticdl.launch.local.listening import issue_credentials, require_free_ports
from elasticdl.launch.local.runtime import Runtime
from elasticdl.launch.redis.access import remove_tables, require_usable
from elasticdl.rpc.credentials import Credentials
from elasticdl.rpc.master_client import MasterClient, MasterUnreachableError
from elasticdl.storage import normalize_url

STATUS_SECS = 2.0  # on a busy machine, less would call a healthy master silent
CALL_SECS = 3.0
PATIENCE_SECS = 60.0  # for a master that is starting, or being replaced
POLL_SECS = 0.05
FRESH_SECS = 15.0  # a master on another machine writes the status more often than this

SUPERVISOR = "elasticdl.launch.local.supervisor"


class LocalJob(Job):
    def __init__(self, job_dir: str) -> None:
        self.job_dir = normalize_url(job_dir)
        self._directory, self._runtime = JobDirectory(self.job_dir), Runtime(self.job_dir)

    @property
    def directory(self) -> JobDirectory:
        return self._directory

    @property
    def handle(self) -> str:
        name = os.path.basename(self.job_dir)
        return shlex.quote(name if self.job_dir == registry.default_job_dir(name) else self.job_dir)

    def submit(self, spec: JobSpec, code: Code, *, force: bool = False) -> None:
        local_path = self._directory.store.local_path
        if local_path and local_path.is_file():
            raise InputError(f"{local_path} is a file. Give --job-dir a new or empty folder.")
        spec = self._directory.admissible(spec, force=force)
        require_usable(spec)
        if spec.wait_gpu:
            Gpus(spec.wait_gpu)  # a resumed job may be on a machine without them
        try:
            lock = None if self._runs_elsewhere() else self._runtime.lock()
            if lock is None:
                raise InputError(
                    f"A job is running in {self.job_dir} already. Look at it with "
                    f"`elasticdl status {self.handle}`, or end it with `elasticdl stop`."
                )
            try:
                require_free_ports(spec)
                earlier = self._directory.spec() if self._directory.holds_job() else None
                self._directory.admit(spec, code, force=force)
                issue_credentials(spec, self._runtime, earlier)
                with contextlib.suppress(StorageError):  # with no home folder, it goes by its path
                    registry.remember(spec.name, self.job_dir)
                self._start_supervisor(spec, lock)
            finally:
                os.close(lock)
        except OSError as error:
            raise InputError(
                f"Cannot write to {error.filename or self.job_dir}: {error.strerror}. "
                "Mend that, or choose another --job-dir."
            ) from None

    def status(self) -> Status:
        if self._runtime.is_alive():
            with contextlib.suppress(MasterUnreachableError):
                return self._master().status(STATUS_SECS)
        return self._stored_status()

    def watch(self) -> Iterator[Status]:
        last = None
        while self._runtime.is_alive():
            try:
                for status in self._master().watch() if last is None else ():
                    if status.ended:
                        last = status
                    else:
                        yield status
            except MasterUnreachableError:
                if not (status := self._stored_status()).ended:
                    yield status
            time.sleep(POLL_SECS)
        while not (last := last if last and last.ended else self._stored_status()).ended:
            yield last  # it runs on another machine
            time.sleep(1)
        yield last

    def scale(self, num_workers: Workers | None, num_ps: int | None) -> None:
        if not self._call(lambda master: master.scale(num_workers, num_ps, CALL_SECS)):
            raise InputError(
                f"{self.handle} is not running. `elasticdl resume` takes the same flags."
            )

    def request_stop(self) -> None:
        self._call(lambda master: master.stop(CALL_SECS))

    def kill(self) -> None:
        while self._runtime.is_alive():
            endpoint = self._runtime.endpoint()
            with contextlib.suppress(psutil.NoSuchProcess):
                if endpoint:
                    supervisor = psutil.Process(endpoint.supervisor_pid)
                    if SUPERVISOR not in (supervisor.cmdline() or [SUPERVISOR]):  # or it is dying
                        raise self._elsewhere()
                    supervisor.suspend()
                    for process in [*supervisor.children(recursive=True), supervisor]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
            time.sleep(POLL_SECS)

    def delete(self) -> None:
        if self._runs_elsewhere():
            raise self._elsewhere()
        self.kill()
        remove_tables(self._directory)
        self._directory.delete()
        if self._directory.store.local_path is None:
            shutil.rmtree(self._runtime.root, ignore_errors=True)
        registry.forget(self.job_dir)

    def logs(self, *, follow: bool) -> Iterator[str]:
        root = self._runtime.root if self._runtime.logs.is_dir() else self.job_dir
        return read_logs(str(root), lambda: follow and self._runtime.is_alive())

    def _start_supervisor(self, spec: JobSpec, lock: int) -> None:
        self._runtime.logs.mkdir(exist_ok=True)
        with (self._runtime.logs / "supervisor.log").open("ab") as log:
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", SUPERVISOR, self.job_dir, str(lock)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                env=local_environment(spec),
                start_new_session=True,  # Ctrl-C is for the command that follows the job
            )
        threading.Thread(target=supervisor.wait, daemon=True).start()

    def _master(self) -> MasterClient:
        if (endpoint := self._runtime.endpoint()) is None:
            raise MasterUnreachableError("The job's master has not started yet.")
        return MasterClient(endpoint.master, Credentials.load(self._runtime.folder))

    def _call(self, call: Callable[[MasterClient], None]) -> bool:
        """False if the job is not running."""
        deadline = time.monotonic() + PATIENCE_SECS
        while self._runtime.is_alive():
            try:
                call(self._master())
                return True
            except MasterUnreachableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(POLL_SECS)
        if self._runs_elsewhere():
            raise self._elsewhere()
        return False

    def _stored_status(self) -> Status:
        is_alive = self._runtime.is_alive()  # first: a job writes its last status before it ends
        if not self._directory.holds_job():
            raise InputError(f"The job in {self.job_dir} has been deleted: it has no {SPEC_FILE}.")
        spec, status = self._directory.spec(), self._directory.status()
        if status is None or status.run != spec.run:
            status = starting_status(spec, time.time(), status)
        elif status.ended or self._runs_elsewhere():
            return status.replace(job_dir=self.job_dir)
        else:
            living = tuple(one for one in status.instances if psutil.pid_exists(one.pid or -1))
            status = status.replace(reason="the master does not answer", instances=living)
        if is_alive:
            return status
        return status.replace(
            state="stopped",
            reason="all its processes have been killed",
            job_dir=self.job_dir,
            instances=(),
            records_per_second=0.0,
        )

    def _runs_elsewhere(self) -> bool:
        status, endpoint = self._directory.status(), self._runtime.endpoint()
        if status is None or status.ended or (endpoint and endpoint.run == status.run):
            return False
        is_current = self._directory.holds_job() and self._directory.spec().run == status.run
        return is_current and time.time() - status.time < FRESH_SECS

    def _elsewhere(self) -> InputError:
        return InputError(f"The job in {self.job_dir} runs on another machine. Run this there.")
