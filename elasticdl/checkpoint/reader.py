"""A checkpoint's weights, whatever the shards that wrote it. Needs no Numba or TensorFlow."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from elasticdl.checkpoint.chain import Chain
from elasticdl.checkpoint.schema import DENSE, STATE, slot_vector
from elasticdl.checkpoint.snapshot import vector_dtype
from elasticdl.errors import InputError
from elasticdl.job.model_info import Variable
from elasticdl.job.tensors import Texts
from elasticdl.storage import Store


class RowChunk(NamedTuple):
    ids: np.ndarray  # int64
    values: np.ndarray  # float32 [ids, dim]
    texts: Texts | None = None  # only for a string table


class CheckpointReader:
    """Reads lazily: any method raises DamagedFileError when it meets damage."""

    def __init__(self, store: Store, files: Sequence[str]) -> None:
        self._chain = Chain(store, files)
        self._schema = self._chain.schema
        self.model = self._schema.model
        self.step = self._chain.step
        self.slot_names = tuple(slot.name for slot in self._schema.slots)

    def dense(self) -> np.ndarray:
        return self._read(DENSE, slice(0, self.model.dense_size))

    def state(self) -> np.ndarray:
        return self._read(STATE, slice(0, self.model.state_size))

    def variable(self, key: str) -> np.ndarray:
        """A dense weight (float32) or a state variable (float64), in its shape."""
        if any(variable.key == key for variable in self.model.state):
            return self._read_variable(STATE, self.model.state, key)
        return self._read_variable(DENSE, self.model.dense, key)

    def slot(self, key: str, name: str) -> np.ndarray:
        self._require_slot(name)
        return self._read_variable(slot_vector(name), self.model.dense, key)

    def rows(self, table_key: str, slot: str | None = None) -> Iterator[RowChunk]:
        """The live rows, or one slot of them, by partition and then by id.

        One reader cuts a table into the same chunks each time. A frozen table's slots are fresh.
        """
        row_set = self._schema.rows_of(table_key)
        if slot is not None:
            self._require_slot(slot)

        def values_of(words: np.ndarray) -> np.ndarray:
            if slot is None or row_set.slots:
                return np.array(words[:, row_set.columns(slot)], order="C")
            initial = self._schema.slots[self.slot_names.index(slot)].initial
            return np.full((len(words), row_set.table.dim), initial, np.float32)

        return (
            RowChunk(ids, values_of(words), texts)
            for partition in range(self._schema.partitions)
            for ids, words, texts in self._chain.records(row_set, partition)
        )

    def sha256(self) -> str:
        """Of the dense vector, the state vector and each table's ids and values."""
        digest = hashlib.sha256()
        for vector, size in ((DENSE, self.model.dense_size), (STATE, self.model.state_size)):
            for piece in self._chain.vector(vector, slice(0, size)):
                digest.update(piece.values.data)
        for table in self.model.tables:
            count = 0
            for ids, values, _ in self.rows(table.key):
                digest.update(
                    np.hstack([ids[:, None].view(np.uint32), values.view(np.uint32)]).data
                )
                count += len(ids)
            digest.update(count.to_bytes(8, "little"))
        return digest.hexdigest()

    def _read(self, vector: str, span: slice) -> np.ndarray:
        out = np.empty(span.stop - span.start, vector_dtype(vector))
        return self._chain.read_into(out, vector, span)

    def _read_variable(self, vector: str, variables: Sequence[Variable], key: str) -> np.ndarray:
        start = 0
        for variable in variables:
            if variable.key == key:
                values = self._read(vector, slice(start, start + variable.size))
                return values.reshape(variable.shape)
            start += variable.size
        known = ", ".join(variable.key for variable in variables) or "none"
        raise InputError(f'The checkpoint has no weight "{key}". It has: {known}.')

    def _require_slot(self, name: str) -> None:
        if name not in self.slot_names:
            known = ", ".join(self.slot_names) or "none"
            raise InputError(f'The checkpoint has no optimizer slot "{name}". It has: {known}.')
