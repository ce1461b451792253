"""Runs a master as the pod of a batch/v1 Job, where no command has prepared the way for it."""

import argparse
import contextlib
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from elasticdl.errors import ElasticDLError, InputError
from elasticdl.job.addresses import LOOPBACK
from elasticdl.job.instances import Role
from elasticdl.job.status import Status
from elasticdl.launch.kubernetes import admission
from elasticdl.launch.kubernetes.api import ApiError, connect_from_pod
from elasticdl.launch.kubernetes.attendants import Health, pass_on_requests
from elasticdl.launch.kubernetes.launcher import KubernetesLauncher
from elasticdl.launch.kubernetes.log_archive import LogArchive
from elasticdl.launch.kubernetes.manifests import EXIT_JOB_STOPPED, MASTER_PORT, SUBMISSION_FOLDER
from elasticdl.launch.kubernetes.names import Names
from elasticdl.launch.kubernetes.notice_board import NoticeBoard
from elasticdl.launch.kubernetes.submission import Submission
from elasticdl.launch.logs import log_to_stderr
from elasticdl.launch.role_process import EXIT_JOB_FAILED, RoleProcess, run_role
from elasticdl.master.__main__ import main as run_master
from elasticdl.rpc.master_client import MasterClient

RETRY_SECS = 1.0

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class MasterPod:
    def __init__(self, name: str, run: str, pod: str) -> None:
        self._names, self._run, self._pod = Names(name), run, pod
        self._health = Health()
        self._api = connect_from_pod()
        self._board = NoticeBoard(self._api, self._names)

    def run(self) -> NoReturn:
        api, names, run = self._api, self._names, self._run
        credentials = Path(tempfile.mkdtemp())
        try:
            _patiently(lambda: admission.adopt(api, names, run))
            _patiently(lambda: admission.settle_credentials(api, names, run, credentials))
            submission = admission.admit(
                Submission.from_data(_submitted_data(), run), api.namespace
            )
        except ElasticDLError as error:
            if not isinstance(error, InputError) and self._has_run_before():
                raise  # the store may be back for the next master
            self._refuse(error)
        arguments = [
            f"--job-dir={submission.spec.job_dir}",
            f"--master={names.master}:{MASTER_PORT}",
            "--host=::",
            f"--credentials={credentials}",
        ]
        run_role(partial(self._serve, submission), arguments)

    def _serve(self, submission: Submission, process: RoleProcess) -> int:
        api, board = self._api, self._board
        me = _patiently(lambda: api.read(f"pods/{self._pod}"))
        logs = LogArchive(api, self._names, process.directory.store)
        launcher = KubernetesLauncher(api, submission, me, board, logs)
        master = self._health.master = MasterClient(
            f"{LOOPBACK}:{MASTER_PORT}", process.credentials
        )
        threading.Thread(target=pass_on_requests, args=(board, master), daemon=True).start()
        code = run_master(process, launcher)
        self._health.master = None
        if (status := board.offered) is None or not status.ended:
            return code
        _patiently(lambda: _clear_away(launcher))
        if not board.is_current:
            _patiently(lambda: board.post(status))
        return EXIT_JOB_STOPPED if status.state == "stopped" else code

    def _has_run_before(self) -> bool:
        status = _patiently(self._board.status)
        return status is not None and status.run == self._run

    def _refuse(self, error: ElasticDLError) -> NoReturn:
        """The job directory may be another job's, so the verdict goes to the cluster alone."""
        log.error("%s", error)
        status = Status(
            name=self._names.job,
            state="failed",
            reason=str(error),
            run=self._run,
            time=time.time(),
            bad_input=True,
        )
        with contextlib.suppress(ApiError):  # without RBAC, the line above is all there can be
            _patiently(lambda: self._board.post(status))
        sys.exit(EXIT_JOB_FAILED)


def _submitted_data() -> dict[str, str]:
    files = filter(Path.is_file, Path(SUBMISSION_FOLDER).iterdir())
    return {file.name: file.read_bytes().decode() for file in files}


def _clear_away(launcher: KubernetesLauncher) -> None:
    """A master that failed outright has left its pods."""
    for instance in launcher.list():
        if instance.role != Role.MASTER:
            launcher.stop(instance.role, instance.id, force=False)


def _patiently(call: Callable[[], Result]) -> Result:
    while True:
        try:
            return call()
        except ApiError as error:
            if not error.is_passing:
                raise
            log.warning("%s", error)
            time.sleep(RETRY_SECS)


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--name", "--run", "--pod"):
        parser.add_argument(flag, required=True)
    log_to_stderr()
    try:
        MasterPod(**vars(parser.parse_args())).run()
    except ElasticDLError as error:
        log.error("%s", error)
        sys.exit(1)


if __name__ == "__main__":
    main()
