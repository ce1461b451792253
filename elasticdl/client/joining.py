"""`elasticdl worker`: lends this machine to a job that runs on another."""

import contextlib
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import elasticdl
from elasticdl.checkpoint.directory import CODE_FILE, JobDirectory
from elasticdl.client.display import say
from elasticdl.data.copies import compare
from elasticdl.errors import InputError, JobFailedError
from elasticdl.job.instances import Phase
from elasticdl.job.spec import Lending
from elasticdl.launch.gpus import Gpus
from elasticdl.launch.local.guest_crew import Crew
from elasticdl.launch.local.guest_folder import GuestFolder
from elasticdl.rpc import elasticdl_pb2 as pb
from elasticdl.rpc.guest_client import PATIENCE_SECS, GuestClient, GuestStore
from elasticdl.rpc.join_token import read_join_token
from elasticdl.rpc.master_client import MasterUnreachableError

ATTEND_SECS = 0.5
BRISK_SECS = 0.1  # while leaving
FIRST_CONTACT_SECS = 30.0
LEAVE_SECS = 25.0


class Guest:
    def __init__(self, lending: Lending) -> None:
        self._lending = lending
        gpus = Gpus(lending.wait_gpu) if lending.wait_gpu else Gpus.if_any()
        self._size = lending.processes or (len(gpus.indices) if gpus else 1)
        self._credentials = read_join_token(Path(lending.token_file).expanduser())
        self._client = GuestClient(lending.join, self._credentials)
        self._identity = pb.MachineReport(
            version=elasticdl.__version__, key=secrets.token_hex(8), name=socket.gethostname()
        )
        self._wants_to_leave = False
        self._heard_at, self._patience_secs = time.monotonic(), FIRST_CONTACT_SECS
        self._is_cut_off = False
        self._told: dict[int, bool] = {}  # by worker: whether it was waiting

    def serve(self) -> None:
        """Returns when the job has ended, or on Ctrl-C."""
        while (order := self._attend(pb.MachineReport())) is None:
            time.sleep(ATTEND_SECS)
        self._patience_secs = PATIENCE_SECS
        while not (order.end or self._wants_to_leave):
            with tempfile.TemporaryDirectory(prefix="elasticdl-worker-") as path:
                order = self._serve_run(order, GuestFolder(Path(path)))
        if order.end == "failed":
            raise JobFailedError("The job has failed. `elasticdl status` on its machine says why.")
        _say(f"The job has {order.end}." if order.end else "Left the job, which goes on.")

    def _serve_run(self, order: pb.MachineOrder, folder: GuestFolder) -> pb.MachineOrder:
        """Ends early if the job has been resumed, perhaps with other flags."""
        run, crew = order.run, self._prepare(folder)
        with contextlib.closing(crew), self._signals_as_leaving():
            refusal = None
            while order.run == run and not (order.end or refusal or self._wants_to_leave):
                order = self._attend_for(crew) or order
                time.sleep(0 if order.end else ATTEND_SECS)
                refusal = crew.failure()
            deadline = time.monotonic() + LEAVE_SECS
            while not crew.leave() and time.monotonic() < deadline:
                if not self._is_cut_off:
                    self._attend_for(crew)
                time.sleep(BRISK_SECS)
            self._take_leave(crew.report(), refusal)
        return order

    def _prepare(self, folder: GuestFolder) -> Crew:
        lending = self._lending
        directory = JobDirectory(GuestStore(lending.join, self._client, folder.path))
        spec = directory.spec()
        _say(f"Joining {spec.name} with {self._size} worker{'s' * (self._size > 1)}.")
        try:
            copies = compare(self._client.list_data(), self._client.checksum)
        except InputError as error:
            self._take_leave(pb.MachineReport(), str(error))
            raise
        spec = spec.replace(num_workers=self._size, worker_range=None)  # which share the cores here
        folder.fill(spec, directory.store.read(CODE_FILE), copies, self._credentials)
        return Crew(folder, spec, lending, self._size)

    def _attend_for(self, crew: Crew) -> pb.MachineOrder | None:
        report = crew.report()
        if order := self._attend(report):
            crew.acknowledge(report, () if order.end else order.ids)
            self._tell_of(report)
        return order

    def _attend(self, report: pb.MachineReport) -> pb.MachineOrder | None:
        """None if no master answers just now."""
        report.MergeFrom(self._identity)
        try:
            order = self._client.attend(report)
        except MasterUnreachableError as error:
            if time.monotonic() - self._heard_at > self._patience_secs:
                raise MasterUnreachableError(
                    f"After {self._patience_secs:.0f} s, {error}. Check the address, and that "
                    "the job runs with --listen."
                ) from None
            if not (self._is_cut_off or report.leaving):
                _say(f"Waiting: {error}.")
            self._is_cut_off = True
            return None
        if order.refusal:
            raise _refused(order.refusal)
        if self._is_cut_off:
            _say("The master answers.")
        self._heard_at, self._is_cut_off = time.monotonic(), False
        return order

    def _take_leave(self, report: pb.MachineReport, refusal: str | None) -> None:
        report.leaving, report.refusal = True, refusal or ""
        self._attend(report)
        if refusal:
            raise _refused(refusal)

    def _tell_of(self, report: pb.MachineReport) -> None:
        for worker in report.workers:
            phase, name = Phase(worker.phase), f"worker {worker.id}"
            is_waiting = phase == Phase.PENDING
            if phase.ended:
                self._told.pop(worker.id, None)
                _say(f"{name} was lost: {worker.reason}")
            elif phase != Phase.TERMINATING and self._told.get(worker.id) != is_waiting:
                self._told[worker.id] = is_waiting
                _say(f"{name}: {worker.reason}" if is_waiting else f"{name} has pid {worker.pid}")

    @contextlib.contextmanager
    def _signals_as_leaving(self) -> Iterator[None]:
        def leave(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second one kills
            self._wants_to_leave = True

        numbers = [signal.SIGINT, signal.SIGTERM]
        numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup
        before = {number: signal.signal(number, leave) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _refused(reason: str) -> InputError:
    return InputError(f"This machine was refused, and the job goes on without it: {reason}")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        say(text)
