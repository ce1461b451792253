"""The traced training, evaluation and prediction passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elasticdl.errors import InputError
from elasticdl.job.mode import Mode
from elasticdl.job.tensors import Gradients, RowGradients, Texts, Weights
from elasticdl.model import specs
from elasticdl.model.graphs import count_writes, hidden_randomness
from elasticdl.model.job_table import BatchIds, JobTable, PlainTable
from elasticdl.model.keys import named_outputs
from elasticdl.model.optimizing import (
    as_data,
    loss_and_gradients,
    per_record_losses,
    unscaled_and_clipped,
)
from elasticdl.model.parts import Parts
from elasticdl.model.step import FetchRows, Step, StepInputs
from elasticdl.model.user_code import user_code

_NARROW_DIM = 32  # below which TensorFlow's sparse product is a plain loop


class Pass:
    """Takes all dense weights as one vector, so that no Python runs per variable."""

    mode: Mode

    def __init__(self, parts: Parts, data_specs: Any) -> None:
        self.specs = data_specs
        self._parts = parts

        def body(batch: Sequence[tf.Tensor], given: Sequence[tf.Tensor]) -> Any:
            parts.dense.assign(given[0])
            parts.state.assign(given[1])
            parts.counters.assign(given[2])
            return self._compute(*specs.symbols(data_specs, batch))

        given = [parts.dense.spec, parts.state.spec, parts.counters.spec]
        with user_code(self._subject, InputError), parts.counters.drawn_from():
            self._step = Step(body, specs.present(data_specs), given, parts.tables)
        for table in parts.tables:
            if table.obstacle:
                raise InputError(
                    f'Embedding "{table.key}" cannot be a table, because in {self.mode} '
                    f"{table.obstacle}. Pass --distribute-embeddings none, or the others' names."
                )
        self._draws = parts.counters.draws(count_writes(self._step.graph))
        self.is_random = bool(self._draws.any() or hidden_randomness(self._step.graph))

    def inputs(self, arrays: Sequence[np.ndarray]) -> StepInputs:
        with user_code(self._subject):
            return self._step.inputs(arrays)

    def run(
        self, inputs: StepInputs, weights: Weights, batch: int, step: int, fetch_rows: FetchRows
    ) -> tuple[Any, dict[str, BatchIds]]:
        counters = self._parts.counters.at(self.mode, batch, step, self._draws)
        given = [weights.dense, weights.state, counters]
        return self._step.run(inputs, given, weights.rows, fetch_rows, self._subject)

    @property
    def _subject(self) -> str:
        return f"The model's {self.mode} step"

    def _compute(self, features: Any, labels: Any, weights: Any) -> Any:
        raise NotImplementedError


class TrainingPass(Pass):
    mode = Mode.TRAINING

    def _compute(self, features: Any, labels: Any, weights: Any) -> list[tf.Tensor]:
        parts = self._parts
        loss, found = loss_and_gradients(parts.model, features, labels, weights)
        dense = [_whole(found.get(id(weight)), weight.value) for weight in parts.dense.variables]
        rows = [_whole(found.get(id(table.weight)), table.rows) for table in self._trained_tables]
        gradients = unscaled_and_clipped(parts.model.optimizer, dense + rows)
        vector = parts.dense.join(gradients[: len(dense)])
        return [loss, vector, parts.state.read(), *gradients[len(dense) :]]

    @property
    def _trained_tables(self) -> list[JobTable]:
        pairs = zip(self._parts.tables, self._parts.info.tables, strict=True)
        return [table for table, info in pairs if info.trainable]

    def gradients(
        self,
        result: list[tf.Tensor],
        ids: dict[str, BatchIds],
        weights: Weights,
        records: int,
        learning_rate: float,
    ) -> tuple[Gradients, float]:
        parts = self._parts
        loss, dense, state, *rows = (tensor._numpy() for tensor in result)
        by_key = dict(zip((table.key for table in self._trained_tables), rows, strict=True))
        tables = {}
        for table, info in zip(parts.tables, parts.info.tables, strict=True):
            used = ids.get(table.key)
            if used is None or (isinstance(table, PlainTable) and not info.trainable):
                continue
            values = by_key.get(table.key)
            if values is None:  # A frozen table that grows still has to make its rows.
                values = np.zeros((len(used.ids), table.dim), np.float32)
            elif not np.isfinite(values).all():
                raise _not_finite(f'The gradient of table "{table.key}"', loss)
            counts = used.counts if info.min_count > 1 else None
            texts = None if used.texts is None else Texts.of(used.texts)
            tables[table.key] = RowGradients(used.ids, values, counts, texts)
        if not np.isfinite(dense).all():
            key = parts.info.dense[parts.dense.first_not_finite(dense)].key
            raise _not_finite(f'The gradient of "{key}"', loss)
        if len(state):
            if not np.isfinite(state).all():
                key = parts.info.state[parts.state.first_not_finite(state)].key
                raise _not_finite(f'The new value of "{key}"', loss)
            state = state - parts.carry * weights.state
        return Gradients(records, learning_rate, dense, state, tables), float(loss)


class EvaluationPass(Pass):
    """Updates the model's metrics, and gives what `test_step` returns beside them."""

    mode = Mode.EVALUATION

    def _compute(self, features: Any, labels: Any, weights: Any) -> dict[str, tf.Tensor]:
        model = self._parts.model
        with per_record_losses():
            logs = model.test_step(as_data(features, labels, weights))
        writes = count_writes(tf.compat.v1.get_default_graph())
        self.metrics = [
            metric
            for metric in model.metrics
            if any(writes[id(variable.handle)] for variable in metric.variables)
        ]
        self.per_output_losses = model._compile_loss.metrics if model._compile_loss else []
        tracked = metric_values(self.metrics)
        self.other_logs = sorted(name for name in logs or {} if name not in tracked)
        return {name: tf.reduce_mean(tf.cast(logs[name], tf.float64)) for name in self.other_logs}


class PredictionPass(Pass):
    mode = Mode.PREDICTION

    def __init__(self, parts: Parts, data_specs: Any, model: Any = None) -> None:
        """`model` may be a part of the whole."""
        self._model = model or parts.model
        super().__init__(parts, data_specs)

    def _compute(self, features: Any, labels: Any, weights: Any) -> dict[str, tf.Tensor]:
        return predictions(self._model, features)


def predictions(model: Any, features: Any) -> dict[str, tf.Tensor]:
    """By name, and in types that files and runtimes can hold."""
    outputs = named_outputs(model, model.predict_step(as_data(features, None, None)))
    return {
        name: tf.cast(value, tf.float32) if value.dtype in (tf.bfloat16, tf.float16) else value
        for name, value in outputs.items()
    }


def metric_values(metrics: Sequence[Any]) -> dict[str, Any]:
    values = {}
    for metric in metrics:
        result = metric.result()
        values.update(result if isinstance(result, dict) else {metric.name: result})
    return values


def _whole(gradient: Any, variable: tf.Variable) -> tf.Tensor:
    if gradient is None:
        return tf.zeros_like(variable)
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    size = tf.shape(variable, tf.int64)[0]
    is_narrow = variable.shape.rank == 2 and 1 < variable.shape[1] < _NARROW_DIM
    if not is_narrow or variable.dtype != tf.float32 or tf.config.get_visible_devices("GPU"):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, size)
    # The same sums in the same order, in half the time.
    rows = tf.cast(gradient.indices, tf.int64)
    count = tf.size(rows, tf.int64)
    # Pairs of (row, position) as the halves of an int64: tf.stack would copy them one by one.
    pairs = tf.bitcast(rows + tf.range(0, count * 2**32, 2**32, tf.int64), tf.int32)
    return tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=pairs,
        a_values=tf.ones_like(rows, tf.float32),
        a_shape=tf.stack([size, count]),
        b=gradient.values,
    )


def _not_finite(what: str, loss: np.ndarray) -> InputError:
    return InputError(
        f"{what} is not finite (the loss is {float(loss):g}), and was not applied. Look for NaN or "
        "huge values in the inputs, lower the learning rate, or clip the gradients."
    )
