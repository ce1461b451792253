import numpy as np
import pytest

from elasticdl.job.layout import Layout
from elasticdl.job.model_info import ModelInfo, Optimizer, StateVariable, Table, Variable
from elasticdl.job.tensors import Gradients, RowGradients, Texts, Weights
from elasticdl.rpc import chunks
from elasticdl.rpc import elasticdl_pb2 as pb
from elasticdl.rpc.exchange import Codec, Pull, Push

MODEL = ModelInfo(
    dense=(Variable(key="kernel", shape=(7,)),),
    state=(StateVariable(key="mean", shape=(3,)),),
    tables=(Table(key="user", dim=3), Table(key="item", dim=1, id_dtype="string", min_count=2)),
    optimizer=Optimizer(name="SGD"),
)
CODEC = Codec(Layout(MODEL, shards=2), shard=1)
DENSE, STATE = np.float32([1, 2, 3, 4]), np.float64([5, 6])


@pytest.mark.parametrize("excess", [-25, -24, -23, -17, -16, -15, 0, chunks.CHUNK_BYTES + 3])
def test_tensors_cross_in_bounded_chunks_that_protobuf_can_read(excess):
    tensors = [np.resize(np.arange(251, dtype=np.uint8), chunks.CHUNK_BYTES + excess), STATE]
    sent = list(chunks.encode(chunks.Message(pb.ShardReply(busy="x"), tensors)))
    parsed = [pb.Chunk.FromString(chunk) for chunk in sent]
    assert [chunk.last for chunk in parsed] == [False] * (len(sent) - 1) + [True]
    assert max(len(chunk.data) for chunk in parsed) <= chunks.CHUNK_BYTES

    stream = iter(sent * 2)
    for _ in range(2):
        payload = chunks.Payload.receive(stream)
        assert payload.header(pb.ShardReply).busy == "x"
        for tensor in tensors:
            received = payload.tensor(tensor.dtype.type, len(tensor))
            assert received.flags.aligned and np.array_equal(received, tensor)
    assert chunks.Payload.receive(iter(sent[:-1])) is None


def through_the_wire(push, pull):
    payload = chunks.Payload.receive(chunks.encode(CODEC.encode_request(3, 4, push, pull)))
    header = payload.header(pb.ShardRequest)
    assert (header.era, header.generation) == (3, 4)
    return CODEC.decode_request(header, payload, keep=False)


@pytest.mark.parametrize("texts", [[], [b""], [b"a", "é".encode(), b""]])
def test_a_push_and_a_pull_arrive_as_they_were(texts):
    ids = np.arange(len(texts)) - 2**62
    item = RowGradients(
        ids, np.ones((len(ids), 1), "f"), np.full(len(ids), 2, "i"), Texts.of(texts)
    )
    user = RowGradients(np.int64([9, 8]), np.arange(6, dtype="f").reshape(3, 2).T)
    push = Push(0, Gradients(10, 0.1, DENSE, STATE, {"item": item, "user": user}), loss=0.7)
    pull = Pull({"item": ids}, dense=True, batch=1)
    assert repr(through_the_wire(push, pull)) == repr((push, pull))


@pytest.mark.parametrize("purpose", [{"batch": 0}, {"barrier": 0}])
def test_batch_zero_is_not_barrier_zero(purpose):
    pull = Pull({}, dense=False, **purpose)
    assert through_the_wire(None, pull) == (None, pull)


@pytest.mark.parametrize("dense", [False, True])
def test_weights_arrive_as_they_were(dense):
    pull = Pull({"item": np.int64([1]), "user": np.int64([2])}, dense, batch=0)
    rows = {"item": np.float32([[1]]), "user": np.float32([[2, 3, 4]])}
    weights = Weights(DENSE[: 4 * dense], STATE[: 2 * dense], rows)
    reply = chunks.encode(chunks.Message(pb.ShardReply(), Codec.weight_tensors(pull, weights)))
    payload = chunks.Payload.receive(reply)
    payload.header(pb.ShardReply)
    assert repr(CODEC.decode_weights(pull, payload)) == repr(weights)
