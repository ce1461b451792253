import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from elasticdl.job.layout import Layout
from elasticdl.job.model_info import ModelInfo, Optimizer, Variable
from elasticdl.job.tensors import Gradients
from elasticdl.rpc import chunks, mailbox
from elasticdl.rpc import elasticdl_pb2 as pb
from elasticdl.rpc.credentials import Credentials
from elasticdl.rpc.exchange import Codec, Pull, Push
from elasticdl.rpc.master_link import Correspondent
from elasticdl.worker.inbox import Inbox, OvertakenError
from elasticdl.worker.shards import Shards

PATIENCE_SECS = 30
LAYOUT = Layout(
    ModelInfo(dense=(Variable(key="w", shape=(4,)),), optimizer=Optimizer(name="SGD")), 1
)
PULL = Pull({}, dense=True, batch=0)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has mailboxes")


@contextlib.contextmanager
def connected(exchange):
    credentials = Credentials.generate()
    server = credentials.server(ThreadPoolExecutor(1))
    service, method = chunks.EXCHANGE_METHOD.strip("/").split("/")
    handlers = {method: grpc.stream_stream_rpc_method_handler(exchange)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    port = credentials.listen(server, "127.0.0.1:0")
    server.start()

    view = pb.View(era=1, generations=[1], addresses=[f"127.0.0.1:{port}"])
    inbox = Inbox(Correspondent(0, "worker"))
    shards = Shards(view, LAYOUT, credentials, inbox)
    inbox.on_revoke = shards.close
    inbox.deliver(pb.Assignment(sequence=1, task=pb.Task(id="old", view=view)))
    inbox.next_assignment()
    try:
        yield shards, inbox
    finally:
        shards.close()
        server.stop(None).wait()


class Counter:
    """A shard whose weights are the number of requests so far."""

    def __init__(self, may_share=True, busy_at=None):
        self.shared, self.pushed = [], []
        self._may_share, self._busy_at = may_share, busy_at

    def exchange(self, requests, call):
        return mailbox.converse(requests, call, self._answer, may_share=self._may_share)

    def _answer(self, payload):
        header = payload.header(pb.ShardRequest)
        push, _ = Codec(LAYOUT, 0).decode_request(header, payload, keep=True)
        self.shared.append(payload.is_borrowed)
        if push:
            self.pushed.append(push.gradients.dense)
        if len(self.shared) == self._busy_at:
            return chunks.Message(pb.ShardReply(busy="a long reason " * 50))
        return chunks.Message(pb.ShardReply(), [np.full(4, len(self.shared), "f"), np.zeros(0)])


def borrow(shards, push=None):
    return shards.receive(shards.send(push, PULL)).weights.dense


@on_linux
@pytest.mark.parametrize("may_share", [False, True])
def test_a_stream_moves_to_the_mailbox_if_one_is_offered(may_share):
    shard = Counter(may_share)
    with connected(shard.exchange) as (shards, _):
        assert [borrow(shards)[0] for _ in range(3)] == [1, 2, 3]
    assert shard.shared == [False, may_share, may_share]


@on_linux
def test_a_pull_in_mid_step_spares_the_borrowed_weights_and_outlasts_them():
    with connected(Counter().exchange) as (shards, _):
        borrow(shards)
        borrowed, own = borrow(shards), shards.pull(PULL).dense
        assert (borrowed[0], own[0]) == (2, 3)
        borrow(shards)
        assert (borrowed[0], own[0]) == (4, 3)


@on_linux
def test_a_gradient_that_is_the_borrowed_weights_is_the_same_when_it_is_sent_again():
    shard = Counter(busy_at=3)
    with connected(shard.exchange) as (shards, _):
        borrow(shards)
        push = Push(0, Gradients(1, 0.1, borrow(shards), np.zeros(0), {}))
        assert borrow(shards, push)[0] == 4
    assert np.array_equal(shard.pushed, np.full((2, 4), 2))


def test_a_call_to_a_frozen_shard_ends_when_its_task_is_taken_back():
    was_asked, thawed = threading.Event(), threading.Event()

    def exchange(requests, _):
        next(requests)
        was_asked.set()
        thawed.wait()
        yield from ()

    with connected(exchange) as (shards, inbox):
        try:
            call = ThreadPoolExecutor(1).submit(shards.pull, PULL)
            assert was_asked.wait(PATIENCE_SECS)
            inbox.deliver(pb.Assignment(sequence=2, task=pb.Task(id="new")))
            with pytest.raises(OvertakenError):
                call.result(PATIENCE_SECS)
        finally:
            thawed.set()
