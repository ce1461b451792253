"""The threads around a ShardHost: gRPC handlers, chores, and the line to the master."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

import grpc

from elasticdl import storage
from elasticdl.errors import ElasticDLError, TableStoreBusyError
from elasticdl.job.spec import MAX_WORKERS
from elasticdl.launch.redis.access import settings_of
from elasticdl.launch.role_process import RoleProcess
from elasticdl.ps.archive import ShardArchive
from elasticdl.ps.host import ShardHost
from elasticdl.ps.shard import RefusedError
from elasticdl.ps.tenure import Chore, Tenure
from elasticdl.rpc import chunks, mailbox
from elasticdl.rpc import elasticdl_pb2 as pb
from elasticdl.rpc.exchange import Codec
from elasticdl.rpc.master_link import Correspondent, MasterLink
from elasticdl.tables.shard_weights import ShardWeights

HEARTBEAT_SECS = 0.25
TICK_SECS = 0.1
LEAVE_WITHOUT_MASTER_SECS = 5.0  # a synchronous shard cannot get a cut without one

log = logging.getLogger(__name__)


class ShardServer:
    def __init__(self, process: RoleProcess) -> None:
        self._process = process
        self._lock = threading.Lock()  # guards the host and all that it holds
        self._wake = threading.Event()
        self._link = MasterLink(lambda stub: stub.Serve, self._report, self._direct, HEARTBEAT_SECS)

        # Each worker keeps one stream, and so one thread, here.
        self._server = process.credentials.server(ThreadPoolExecutor(2 * MAX_WORKERS))
        service, method = chunks.EXCHANGE_METHOD.strip("/").split("/")
        handlers = {method: grpc.stream_stream_rpc_method_handler(self._exchange)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, handlers)]
        )
        port = process.credentials.listen(self._server, process.address(0))
        redis = settings_of(process.spec, process.credentials, lambda: self._host.redis_nodes)
        self._host: ShardHost = ShardHost(
            process.spec,
            Correspondent(process.id, process.incarnation),
            process.address(port),
            partial(ShardArchive, process.directory, process.spec, redis),
        )

    def run(self) -> None:
        self._server.start()
        self._link.start(self._process.master, self._process.credentials)
        while not (reason := self._tick()):
            self._wake.wait(TICK_SECS)
            self._wake.clear()
        log.info("Exiting: %s", reason)
        self._link.close()

    def _tick(self) -> str | None:
        """Starts the chores that are due. Returns the reason to exit, if there is one."""
        host, alone_secs = self._host, self._link.seconds_without_master
        with self._lock:
            starts_leaving = self._process.terminated.is_set() and not host.me.leaving
            if starts_leaving:
                host.leave()
            chores = host.chores(time.monotonic())
            reason = host.exit_reason
        for tenure, chore in chores:
            threading.Thread(target=self._do, args=(tenure, chore), daemon=True).start()
        if chores or starts_leaving:
            self._link.report_now()
        is_synchronous = self._process.spec.settings.synchronous
        if host.me.leaving and is_synchronous and alone_secs > LEAVE_WITHOUT_MASTER_SECS:
            return "it was asked to leave, and there is no master to record a cut"
        return reason or self._process.reason_to_give_up(alone_secs)

    def _do(self, tenure: Tenure, chore: Chore) -> None:
        started = time.monotonic()
        try:
            result = chore.run()
            with self._lock:
                tenure.finish(chore, result)
            log.info(
                "Era %d, shard %d: %s took %.3f s",
                *(tenure.era, tenure.index, chore.name, time.monotonic() - started),
            )
        except Exception as error:
            self._fail(tenure, error)
        self._wake.set()
        self._link.report_now()

    def _fail(self, tenure: Tenure, error: Exception) -> None:
        log.error("%s", error, exc_info=not isinstance(error, ElasticDLError))
        try:
            with self._lock:
                self._host.chore_failed(tenure, error)
        except Exception:
            os._exit(1)  # weights and ledger may no longer agree: only a restore is safe

    def _direct(self, directive: pb.Directive) -> None:
        with self._lock:
            before = self._host.tenure
            self._host.direct(directive)
            is_dropped = self._host.tenure is not before
        if before and is_dropped and (weights := _weights_of(before)):
            weights.close()
        self._wake.set()
        self._link.report_now()

    def _report(self) -> pb.ShardReport:
        with self._lock:
            weights = _weights_of(self._host.tenure)
            waiting_for = storage.waiting_reason() or (weights.waiting_reason if weights else None)
            report = self._host.report(waiting_for)
        for key, (rows, size, hit_rate) in weights.stats().items() if weights else ():
            report.tables[key].CopyFrom(
                pb.TableStats(rows=rows, bytes=size, cache_hit_rate=hit_rate)
            )
        return report

    def _exchange(self, requests: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        is_one_machine = self._process.credentials.certificate is None
        return mailbox.converse(requests, call, self._reply_to, may_share=is_one_machine)

    def _reply_to(self, payload: chunks.Payload) -> chunks.Message:
        try:
            return self._answer(payload)
        except RefusedError as error:
            return chunks.Message(pb.ShardReply(refusal=str(error)))
        except TableStoreBusyError as error:
            self._wake.set()
            return chunks.Message(pb.ShardReply(busy=str(error)))

    def _answer(self, payload: chunks.Payload) -> chunks.Message:
        header = payload.header(pb.ShardRequest)
        tenure = self._host.tenure_for(header.era, header.generation)
        weights, shard = _weights_of(tenure), tenure.shard
        assert weights and shard
        # A staged push is used later, and TensorFlow may hold on to an optimizer's inputs.
        keep = self._process.spec.settings.synchronous or weights.layout.model.optimizer.general
        codec = Codec(weights.layout, tenure.index)
        push, pull = codec.decode_request(header, payload, keep=bool(keep))
        try:
            if pull:
                weights.prefetch(pull.ids, training=pull.batch is not None)
            with self._lock:
                is_ignored, pulled = self._host.exchange(header.era, header.generation, push, pull)
                has_whole_step = shard.has_whole_step
                is_awaited = shard.ledger.prefix == tenure.directive.snapshot_at
        except (RefusedError, TableStoreBusyError):
            raise
        except Exception as error:
            self._fail(tenure, error)
            raise RefusedError(str(error)) from error
        if push and has_whole_step:
            self._link.report_now()
        if is_awaited or weights.wants_snapshot:
            self._wake.set()
        tensors = Codec.weight_tensors(pull, pulled) if pull and pulled else []
        return chunks.Message(pb.ShardReply(push_ignored=is_ignored), tensors)


def _weights_of(tenure: Tenure | None) -> ShardWeights | None:
    return cast(ShardWeights | None, tenure.numbers) if tenure else None
