import os
import sys

import numpy as np
import pytest

from elasticdl.rpc import chunks, mailbox
from elasticdl.rpc import elasticdl_pb2 as pb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has mailboxes")


@pytest.fixture
def ends():
    with mailbox.offered() as server:
        yield mailbox.accept(server.address), server


def deliver(sender, receiver, *tensors):
    sent = list(sender.put(chunks.Message(pb.ShardReply(busy="x"), tensors)))
    payload = mailbox.receive(iter(sent), receiver)
    assert payload.header(pb.ShardReply).busy == "x"
    return payload, sent


def test_a_message_is_read_in_place_and_outlasts_the_answer(ends):
    worker, server = ends
    request, sent = deliver(worker, server, np.uint8([7]), np.float32([1, 2, 3]))
    assert [pb.Chunk.FromString(chunk) for chunk in sent] == [pb.Chunk(in_mailbox=True)]
    flag, values = request.tensor(np.uint8, 1), request.tensor(np.float32, 3)
    assert values.ctypes.data % 64 == 0

    reply, _ = deliver(server, worker, np.full(100, 9, np.float32))
    assert (reply.tensor(np.float32, 100) == 9).all()
    assert (flag.tolist(), values.tolist()) == ([7], [1, 2, 3])


def test_only_a_tensor_that_is_kept_outlasts_the_next_message(ends):
    payload, _ = deliver(*ends, np.int64([1]), np.int64([2]))
    borrowed, kept = payload.tensor(np.int64, 1), payload.tensor(np.int64, 1, keep=True)
    deliver(*ends, np.int64([3]), np.int64([4]))
    assert (borrowed.tolist(), kept.tolist()) == ([3], [2])


@pytest.mark.parametrize("excess", [0, 1])
def test_what_does_not_fit_goes_in_chunks(ends, excess):
    values = np.resize(np.arange(251, dtype=np.uint8), mailbox.CAPACITY_BYTES - 128 + excess)
    payload, _ = deliver(*ends, values)
    assert payload.is_borrowed == (not excess)
    assert np.array_equal(payload.tensor(np.uint8, len(values)), values)


def test_an_address_that_has_passed_to_another_mailbox_is_not_accepted():
    with mailbox.offered() as first:
        pass
    assert mailbox.accept(first.address) is None
    with mailbox.offered() as second:
        path, name = second.address.split()[0], first.address.split()[1]
        assert mailbox.accept(f"{path} {name}") is None
        assert mailbox.accept(second.address)


def test_a_mailbox_leaves_no_descriptor_behind():
    before = len(os.listdir("/proc/self/fd"))
    with mailbox.offered() as server:
        deliver(mailbox.accept(server.address), server, np.int64([1]))
    del server
    assert len(os.listdir("/proc/self/fd")) == before
