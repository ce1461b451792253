"""The gRPC service for machines that join the job."""

import asyncio
import logging
import os
import shlex
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

import elasticdl
from elasticdl.errors import ElasticDLError
from elasticdl.job.addresses import split_address
from elasticdl.job.instances import is_joined
from elasticdl.job.status import Status
from elasticdl.launch.local.listening import public_address, token_path
from elasticdl.launch.local.runtime import Runtime
from elasticdl.launch.role_process import RoleProcess
from elasticdl.master.guest_files import GuestFiles
from elasticdl.master.guests import Guests
from elasticdl.master.service import Context
from elasticdl.rpc import elasticdl_pb2 as pb

FAREWELL_SECS = 15.0  # a machine that misses the end waits long for a master to come back
THREADS = 8  # of their own, so that transfers never hold up the master's log

log = logging.getLogger(__name__)
T = TypeVar("T")


class GuestService:
    def __init__(self, process: RoleProcess, clock: Callable[[], float]) -> None:
        self._process, self._clock = process, clock
        self._runtime = Runtime(process.spec.job_dir)
        self._files = GuestFiles(process.spec, process.directory)
        self._threads = ThreadPoolExecutor(THREADS)
        self._guests: asyncio.Future[Guests] = asyncio.Future()
        self._last: Status | None = None

    def open(self, guests: Guests) -> None:
        self._guests.set_result(guests)
        address = public_address(self._process.host, split_address(self._process.master)[1])
        command = ["--join", address, "--token-file", str(token_path(self._runtime))]
        guests.note(f"to lend a machine: elasticdl worker {shlex.join(command)}", self._clock())

    async def dismiss(self, last: Status) -> None:
        """Waits a moment for each machine to hear of the end and to send its last logs."""
        self._last, deadline = last, self._clock() + FAREWELL_SECS
        while self._guests.done() and self._guests.result() and self._clock() < deadline:
            await asyncio.sleep(0.05)

    async def Attend(self, report: pb.MachineReport, context: Context) -> pb.MachineOrder:
        guests = await asyncio.shield(self._guests)
        if report.version != elasticdl.__version__:
            reason = (
                f"it has ElasticDL {report.version}, and the job runs {elasticdl.__version__}. "
                "Install the job's version."
            )
            guests.refuse(report.name, reason, self._clock())
            return pb.MachineOrder(refusal=reason)
        if report.logs:
            await self._in_thread(context, self._keep_logs, report)
        return pb.MachineOrder(
            run=self._process.spec.run,
            ids=guests.hear(report, self._clock()),
            end=self._last.state if self._last else None,
        )

    async def ListData(self, _: pb.Empty, context: Context) -> None:
        for source, files in (await self._in_thread(context, lambda: self._files.data)).items():
            for file in files:
                await context.write(pb.DataFile(source=source, **file.model_dump()))

    async def Checksum(self, request: pb.FileRequest, context: Context) -> pb.FileReply:
        checksum = await self._in_thread(context, self._files.checksum, request.name)
        return pb.FileReply(data=checksum.encode())

    async def Read(self, request: pb.FileRequest, context: Context) -> pb.FileReply:
        return await self._in_thread(context, self._files.read, request)

    async def Write(self, _: object, context: Context) -> pb.Empty:
        loop = asyncio.get_running_loop()

        async def receive() -> Any:
            return await asyncio.wait_for(context.read(), 60)

        def pieces() -> Iterator[pb.FilePiece]:
            while piece := asyncio.run_coroutine_threadsafe(receive(), loop).result():
                yield piece
                if piece.last:
                    return
            raise ElasticDLError("The sender broke off.")

        await self._in_thread(context, self._files.write, pieces())
        return pb.Empty()

    async def _in_thread(self, context: Context, call: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.wrap_future(self._threads.submit(call, *arguments))
        except FileNotFoundError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
            raise
        except ElasticDLError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            raise

    def _keep_logs(self, report: pb.MachineReport) -> None:
        """Each piece has its place, so one that is sent again changes nothing."""
        for piece in report.logs:
            if is_joined(piece.id):
                path = self._runtime.logs / f"worker-{piece.id}.log"
                try:
                    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
                        file.seek(piece.start)
                        file.write(piece.data)
                except OSError as error:
                    log.warning("Cannot keep the log of worker %d: %s", piece.id, error)
