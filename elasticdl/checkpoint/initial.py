"""The full snapshot that a job starts from."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from elasticdl.checkpoint.schema import DENSE, STATE, Records, RowSet, Schema, slot_vector
from elasticdl.checkpoint.snapshot import (
    Header,
    Lineage,
    RowPiece,
    VectorPiece,
    new_version,
    write_snapshot,
)
from elasticdl.errors import InputError
from elasticdl.job.layout import partition_of
from elasticdl.job.model_info import ModelInfo
from elasticdl.job.tensors import Texts
from elasticdl.storage import Store

_SORT_BYTES = 1 << 25

Chunks = Iterable[tuple[np.ndarray, np.ndarray, Texts | None]]


def write_initial(
    store: Store,
    name: str,
    model: ModelInfo,
    partitions: int,
    dense: np.ndarray,
    state: np.ndarray,
    rows: Mapping[str, Chunks] | None = None,
    slots: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """Writes the state at batch 0, streaming `rows`, whose ids may come in any order.

    `slots[slot name][key]` is an array for a dense weight; for a table, chunks that match those
    of `rows[key]` id for id. Optimizer state that is not given starts fresh.
    """
    schema, rows, slots = Schema.of(model, partitions), rows or {}, slots or {}
    _require_shape("the dense vector", dense, (model.dense_size,))
    _require_shape("the state vector", state, (model.state_size,))
    _require_known("optimizer slot", slots, [slot.name for slot in schema.slots])
    _require_known("table", rows, [table.key for table in model.tables])
    for given in slots.values():
        _require_known("weight", given, [*(variable.key for variable in model.dense), *rows])

    def pieces() -> Iterator[VectorPiece | RowPiece]:
        yield VectorPiece(STATE, 0, state)
        yield VectorPiece(DENSE, 0, dense)
        for slot in schema.slots:
            start = 0
            for variable in model.dense:
                values = slots.get(slot.name, {}).get(variable.key)
                if values is None and slot.copies_weight:
                    values = dense[start : start + variable.size]
                elif values is None:
                    values = np.broadcast_to(np.float32(slot.initial), variable.size)
                else:
                    _require_shape(f'{slot.name} of "{variable.key}"', values, variable.shape)
                yield VectorPiece(slot_vector(slot.name), start, values.reshape(-1))
                start += variable.size
        for key, chunks in rows.items():
            row_set = schema.rows_of(key)
            given = {slot: by_key[key] for slot, by_key in slots.items() if key in by_key}
            for records in _gathered(_records(row_set, chunks, given if row_set.slots else {})):
                yield from _by_partition(row_set, records, partitions)

    header = Header(
        contents=schema,
        step=0,
        dense=(0, model.dense_size),
        state=(0, model.state_size),
        lineages=(Lineage(partitions=tuple(range(partitions)), version=new_version()),),
    )
    write_snapshot(store, name, header, pieces())


def _records(row_set: RowSet, chunks: Chunks, slots: Mapping[str, Chunks]) -> Iterator[Records]:
    table, size = row_set.table, max(_SORT_BYTES // (4 * row_set.width), 1)
    for (ids, values, texts), *slot_chunks in zip(chunks, *slots.values(), strict=True):
        _require_shape(f'rows of "{table.key}"', values, (len(ids), table.dim))
        if (texts is not None) != row_set.has_texts:
            raise InputError(
                f'Table "{table.key}" has {table.id_dtype} ids, but its initial rows do not. '
                "Start it from a table with the same kind of ids."
            )
        if not all(np.array_equal(ids, chunk[0]) for chunk in slot_chunks):
            raise ValueError(f'The slots of "{table.key}" do not match its rows id for id.')
        whole = Records(np.asarray(ids, np.int64), values, texts)
        for at in range(0, len(ids), size):
            part = whole.between(at, at + size)
            words = np.tile(row_set.blank_record(), (len(part.ids), 1))
            for columns in (row_set.columns(), *row_set.copied_columns):
                words[:, columns] = part.words
            for slot, chunk in zip(slots, slot_chunks, strict=True):
                words[:, row_set.columns(slot)] = chunk[1][at : at + size]
            yield part._replace(words=words)


def _gathered(pieces: Iterable[Records]) -> Iterator[Records]:
    """Joins small pieces, so that each partition gets few and long runs."""
    waiting: list[Records] = []
    size = 0
    for piece in pieces:
        waiting.append(piece)
        size += piece.words.nbytes
        if size >= _SORT_BYTES // 2:
            yield Records.join(waiting)
            waiting, size = [], 0
    if waiting:
        yield Records.join(waiting)


def _by_partition(row_set: RowSet, records: Records, partitions: int) -> Iterator[RowPiece]:
    homes = partition_of(records.ids, partitions)
    order = np.lexsort((records.ids, homes))
    if (np.diff(records.ids[order]) == 0).any():
        raise InputError(f'The initial rows of "{row_set.table.key}" repeat an id. Give each once.')
    for indices in np.split(order, np.flatnonzero(np.diff(homes[order])) + 1):
        yield RowPiece(row_set, int(homes[indices[0]]), records.take(indices))


def _require_shape(what: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise InputError(f"Expected shape {shape} for {what}, but received {values.shape}.")


def _require_known(kind: str, given: Iterable[str], known: list[str]) -> None:
    for key in given:
        if key not in known:
            raise InputError(
                f'Initial values were given for the {kind} "{key}", but the model can use them '
                f"only for: {', '.join(known) or 'none'}."
            )
