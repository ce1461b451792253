"""What a worker and a shard say to each other, to and from chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from elasticdl.job.layout import Layout
from elasticdl.job.tensors import Gradients, Ids, RowGradients, Texts, Weights
from elasticdl.rpc import chunks
from elasticdl.rpc import elasticdl_pb2 as pb


@dataclass(frozen=True)
class Push:
    batch: int
    gradients: Gradients
    loss: float = 0.0


@dataclass(frozen=True)
class Pull:
    ids: Ids
    dense: bool
    batch: int | None = None  # for training that batch, or else
    barrier: int | None = None  # for evaluating at that barrier


class Codec:
    """For one shard. Sizes and types that the layout implies are not sent."""

    def __init__(self, layout: Layout, shard: int) -> None:
        self._tables = layout.model.tables
        self._positions = {table.key: position for position, table in enumerate(self._tables)}
        dense, state = layout.dense_slice(shard), layout.state_slice(shard)
        self._dense_size, self._state_size = dense.stop - dense.start, state.stop - state.start

    def encode_request(
        self, era: int, generation: int, push: Push | None, pull: Pull | None
    ) -> chunks.Message:
        header = pb.ShardRequest(era=era, generation=generation)
        tensors: list[np.ndarray] = []
        if push:
            gradients = push.gradients
            header.push.batch, header.push.loss = push.batch, push.loss
            header.push.records = gradients.records
            header.push.learning_rate = gradients.learning_rate
            tensors += [gradients.dense, gradients.state]
            for key, rows in gradients.tables.items():
                entry = header.push.tables.add(table=self._positions[key], ids=len(rows.ids))
                tensors += [rows.ids, rows.values]
                if rows.counts is not None and self._tables[entry.table].min_count > 1:
                    tensors.append(rows.counts)
                if rows.texts is not None:
                    entry.text_bytes = len(rows.texts.data)
                    tensors += [rows.texts.offsets, rows.texts.data]
        if pull:
            header.pull.CopyFrom(pb.Pull(batch=pull.batch, barrier=pull.barrier, dense=pull.dense))
            for key, ids in pull.ids.items():
                header.pull.tables.add(table=self._positions[key], ids=len(ids))
                tensors.append(ids)
        return chunks.Message(header, tensors)

    def decode_request(
        self, header: pb.ShardRequest, payload: chunks.Payload, *, keep: bool
    ) -> tuple[Push | None, Pull | None]:
        """With `keep`, the tensors outlast later messages."""
        tensor = partial(payload.tensor, keep=keep)
        push = self._decode_push(header.push, tensor) if header.HasField("push") else None
        if not header.HasField("pull"):
            return push, None
        pull = header.pull
        ids = {self._tables[entry.table].key: tensor(np.int64, entry.ids) for entry in pull.tables}
        if pull.HasField("batch"):
            return push, Pull(ids, pull.dense, batch=pull.batch)
        return push, Pull(ids, pull.dense, barrier=pull.barrier)

    def _decode_push(self, push: pb.Push, tensor: Callable[..., np.ndarray]) -> Push:
        dense = tensor(np.float32, self._dense_size)
        state = tensor(np.float64, self._state_size)
        tables = {}
        for entry in push.tables:
            table, count = self._tables[entry.table], entry.ids
            ids = tensor(np.int64, count)
            values = tensor(np.float32, count * table.dim).reshape(count, table.dim)
            counts = tensor(np.int32, count) if table.min_count > 1 else None
            texts = None
            if table.id_dtype == "string":
                offsets = tensor(np.int64, count + 1)
                texts = Texts(offsets, tensor(np.uint8, entry.text_bytes))
            tables[table.key] = RowGradients(ids, values, counts, texts)
        gradients = Gradients(push.records, push.learning_rate, dense, state, tables)
        return Push(push.batch, gradients, push.loss)

    @staticmethod
    def weight_tensors(pull: Pull, weights: Weights) -> list[np.ndarray]:
        return [weights.dense, weights.state, *(weights.rows[key] for key in pull.ids)]

    def decode_weights(self, pull: Pull, payload: chunks.Payload) -> Weights:
        dense = payload.tensor(np.float32, self._dense_size * pull.dense)
        state = payload.tensor(np.float64, self._state_size * pull.dense)
        rows = {}
        for key, ids in pull.ids.items():
            dim = self._tables[self._positions[key]].dim
            rows[key] = payload.tensor(np.float32, len(ids) * dim).reshape(len(ids), dim)
        return Weights(dense, state, rows)
