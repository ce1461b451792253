"""One traced pass of the model, with the rows of its tables handed in.

Ids that depend on the batch alone are *early*: the ops that make them are copied into a graph of
their own, so that their rows can be pulled before the step. Any other ids (random, sampled, or
computed from weights) are *late*, and the step stops to fetch their rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from elasticdl.job.tensors import Ids, Rows
from elasticdl.model.graphs import Traced, copy_ops, pure_ancestors
from elasticdl.model.job_table import NO_IDS, BatchIds, JobTable
from elasticdl.model.user_code import user_code

FetchRows = Callable[[Ids], Rows]


@dataclass(frozen=True)
class StepInputs:
    tensors: list[tf.Tensor]  # the batch, then the places of its early ids
    early: dict[str, BatchIds]

    @property
    def ids(self) -> Ids:
        return {key: found.ids for key, found in self.early.items()}


class Step:
    """`body` takes the batch, which `specs` describe, and what else each run is `given`."""

    def __init__(
        self,
        body: Callable[[Sequence[tf.Tensor], Sequence[tf.Tensor]], Any],
        specs: Sequence[tf.TensorSpec],
        given: Sequence[tf.TensorSpec],
        tables: Sequence[JobTable],
    ) -> None:
        self._tables = tables
        self._early: list[tuple[JobTable, tf.Tensor]] = []
        self._early_ops: set[tf.Operation] = set()
        self._batch: Sequence[tf.Tensor] = ()

        def step(*inputs: tf.Tensor) -> Any:
            self._early, self._early_ops = [], set()  # TensorFlow may trace twice.
            self._batch = inputs[: len(specs)]
            self._places, self._bounds, *rest = inputs[len(specs) :]
            for table, values in zip(tables, rest[len(given) :], strict=True):
                table.rows.assign(values, read_value=False)
            return body(self._batch, rest[: len(given)])

        vector = tf.TensorSpec([None], tf.int32)
        row_specs = [tf.TensorSpec([None, table.dim]) for table in tables]
        for table in tables:
            table.place = self._place
        try:
            self._step = Traced(step, [*specs, vector, vector, *given, *row_specs])
        finally:
            for table in tables:
                table.place = None
        self.graph = self._step.graph
        for table in tables:
            table.require_sole_source(self.graph)
        self._early_tables = list(dict.fromkeys(table for table, _ in self._early))
        self._find_ids = Traced(self._trace_early_ids, specs) if self._early else None
        self._no_places = [tf.zeros([0], tf.int32)] * 2

    def inputs(self, arrays: Sequence[np.ndarray]) -> StepInputs:
        """Finds the early ids. Touches none of the model's variables."""
        tensors = [_tensor(array) for array in arrays]
        if self._find_ids is None:
            return StepInputs(tensors + self._no_places, {})
        places, bounds, *found = self._find_ids(*tensors)
        early = {}
        for table, distinct, where in zip(self._early_tables, found[::2], found[1::2], strict=True):
            early[table.key] = BatchIds.of(distinct._numpy(), where._numpy())
            table.check(early[table.key].ids)
        return StepInputs([*tensors, places, bounds], early)

    def run(
        self,
        inputs: StepInputs,
        given: Sequence[np.ndarray],
        rows: Rows,
        fetch_rows: FetchRows,
        subject: str,
    ) -> tuple[Any, dict[str, BatchIds]]:
        """The body's result, and each table's ids in the order of its rows."""
        held = {
            table.key: rows[table.key]
            if len(inputs.early.get(table.key, NO_IDS).ids)
            else np.zeros((0, table.dim), np.float32)
            for table in self._tables
        }
        late = _LateRows(dict(inputs.early), held, fetch_rows)
        for table in self._tables:
            table.fetch = late.fetch
        try:
            with user_code(subject):
                result = self._step(*inputs.tensors, *map(_tensor, (*given, *held.values())))
        finally:
            if late.error is not None:
                raise late.error
        return result, late.ids

    def _place(self, table: JobTable, ids: tf.Tensor) -> tf.Tensor:
        in_outermost_graph = tf.compat.v1.get_default_graph() is self._places.graph
        if in_outermost_graph and tf.is_symbolic_tensor(ids):
            ops = pure_ancestors(ids, self._batch)
        else:
            ops = None
        if ops is None:
            places, rows = tf.numpy_function(
                lambda found: table.fetch(table, found),  # type: ignore[misc]
                [tf.reshape(ids, [-1])],
                [tf.int32, tf.float32],
            )
            table.rows.assign(tf.ensure_shape(rows, table.rows.shape), read_value=False)
        else:
            index = len(self._early)
            self._early.append((table, ids))
            self._early_ops |= ops
            places = self._places[self._bounds[index] : self._bounds[index + 1]]
        dims = ids.shape.as_list() if ids.shape.rank is not None else [None, None]
        # With a static shape, the step need not compute early ids again.
        is_static = dims.count(None) <= 1 and 0 not in dims
        places = tf.reshape(places, [dim or -1 for dim in dims] if is_static else tf.shape(ids))
        places.set_shape(ids.shape)
        return places

    def _trace_early_ids(self, *batch: tf.Tensor) -> list[tf.Tensor]:
        given = {old.ref(): new for old, new in zip(self._batch, batch, strict=True)}
        given |= {inner.ref(): outer for outer, inner in self.graph.captures}
        copies = copy_ops(self.graph, self._early_ops, given)
        flat = [tf.reshape(copies[ids.ref()], [-1]) for _, ids in self._early]
        sizes = [tf.size(ids) for ids in flat]
        places: dict[int, tf.Tensor] = {}
        found = []
        for table in self._early_tables:
            calls = [index for index, (owner, _) in enumerate(self._early) if owner is table]
            distinct, where = tf.unique(tf.concat([flat[i] for i in calls], 0))
            parts = tf.split(where, tf.stack([sizes[i] for i in calls]), num=len(calls))
            places.update(zip(calls, parts, strict=True))
            found += [distinct, where]
        in_order = [places[index] for index in range(len(flat))]
        return [tf.concat(in_order, 0), tf.cumsum(tf.stack([0, *sizes])), *found]


def _tensor(array: np.ndarray) -> tf.Tensor:
    """tf.constant would also run an op, which costs more than the conversion."""
    return EagerTensor(array, "", tf.string.as_datatype_enum if array.dtype == object else None)


@dataclass
class _LateRows:
    ids: dict[str, BatchIds]
    rows: Rows
    fetch_rows: FetchRows
    error: BaseException | None = None

    def fetch(self, table: JobTable, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        key = table.key
        self.ids[key], places = self.ids.get(key, NO_IDS).extend(found)
        new = self.ids[key].ids[len(self.rows[key]) :]
        values = np.zeros((len(new), table.dim), np.float32)
        if len(new) and self.error is None:
            try:
                table.check(new)
                values = self.fetch_rows({key: new})[key]
            except BaseException as error:  # TensorFlow would keep only its text.
                self.error = error
        self.rows[key] = np.concatenate([self.rows[key], values])
        return places, self.rows[key]
