"""A table as one step sees it: the layer's weight holds just the batch's rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from elasticdl.errors import InputError
from elasticdl.job.model_info import RowInitializer, Table
from elasticdl.job.tensors import Texts, fingerprint
from elasticdl.model.embedding import Embedding, RegularizerOfRows
from elasticdl.model.graphs import is_in_loop

RowChunk = tuple[np.ndarray, np.ndarray, Texts | None]  # ids, values, texts
_CHUNK_ROWS = 2**16


@dataclass(frozen=True)
class BatchIds:
    """The distinct ids of one table in one batch."""

    ids: np.ndarray
    places: np.ndarray  # for each use of an id, where it is in `ids`
    texts: np.ndarray | None  # of bytes

    @classmethod
    def of(cls, distinct: np.ndarray, places: np.ndarray) -> Self:
        if distinct.dtype == object:
            return cls(fingerprint(distinct), places, distinct)
        return cls(distinct, places, None)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.places, minlength=len(self.ids)).astype(np.int32)

    def extend(self, found: np.ndarray) -> tuple["BatchIds", np.ndarray]:
        """These ids followed by the new ones of `found`, and where each of `found` is in them."""
        ids = fingerprint(found) if found.dtype == object else found
        distinct, first = np.unique(ids, return_index=True)
        new = first[~np.isin(distinct, self.ids)]
        merged = np.concatenate([self.ids, ids[new]])
        order = np.argsort(merged)
        positions = order[np.searchsorted(merged, ids, sorter=order)].astype(np.int32)
        texts = None
        if found.dtype == object:
            texts = found[new] if self.texts is None else np.concatenate([self.texts, found[new]])
        return BatchIds(merged, np.concatenate([self.places, positions]), texts), positions


NO_IDS = BatchIds(np.zeros(0, np.int64), np.zeros(0, np.int32), None)


class JobTable:
    """Takes over an `elasticdl.Embedding`.

    The rows go into the layer's own Keras variable, so any tape and any `train_step` that asks for
    the gradients of `trainable_variables` gets theirs.
    """

    kind: Literal["growing", "plain"] = "growing"

    def __init__(self, key: str, layer: Any) -> None:
        self.key = key
        self.layer = layer
        self.dim: int = layer.output_dim
        self.weight = layer._embeddings
        self.whole: tf.Variable | None = self.weight.value  # the layer's own, until it is let go
        self.id_dtype: Literal["int64", "string"] | None = None
        self.obstacle: str | None = None  # why it turned out not to work as a table
        self.rows = tf.Variable(tf.zeros((0, self.dim)), shape=(None, self.dim))
        # Set by the step that is being traced: gives the places of ids in `rows`.
        self.place: Callable[[JobTable, tf.Tensor], tf.Tensor] | None = None
        # Set by the step that is running: gives the places of ids, and all rows so far.
        self.fetch: Callable[[JobTable, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
        self.attach()

    def attach(self) -> None:
        self.weight._value = self.rows
        if self.layer.embeddings_regularizer is not None:
            self.weight.regularizer = RegularizerOfRows(
                self.layer.embeddings_regularizer, self.rows.read_value
            )
        self._redirect_lookups()

    def _redirect_lookups(self) -> None:
        self.layer.source = self

    def lookup(self, ids: tf.Tensor, training: bool) -> tf.Tensor:
        if self.place is None and in_symbolic_scope():  # Keras only wants the shape.
            return tf.gather(tf.zeros((1, self.dim)), tf.zeros_like(ids, tf.int64))
        if self.place is None:
            raise InputError(
                f'The rows of table "{self.key}" are on the parameter servers, so the model cannot '
                "be called from here. Use the job's metrics, or an export."
            )
        if self.id_dtype not in (None, ids.dtype.name):
            raise InputError(
                f'Embedding "{self.key}" is called on both integers and strings. Use two layers.'
            )
        self.id_dtype = ids.dtype.name
        if is_in_loop():  # TensorFlow fixes a gradient's size before the loop has met its ids.
            self.obstacle = "it is called inside a loop"
            raise InputError(
                f'Embedding "{self.key}" is called inside a loop, such as tf.map_fn or an RNN '
                "cell. Look up all the ids before the loop, and pass their rows in."
            )
        return tf.gather(self.rows, self.place(self, ids))

    def require_sole_source(self, graph: tf.Graph) -> None:
        """A trace that was cached while the model was made would still read the layer's weight."""
        if any(variable is self.whole for variable in graph.variables):
            self.obstacle = "it is called inside a tf.function"
            raise InputError(
                f'Embedding "{self.key}" is called inside a tf.function that was traced while the '
                "model was made. Remove the decorator: the whole step is compiled anyway."
            )

    def check(self, ids: np.ndarray) -> None:
        """Raises if the layer does not take these ids."""

    def describe(self, trainable: bool, weight_decay: bool) -> Table:
        layer: Embedding = self.layer
        return Table(
            key=self.key,
            dim=self.dim,
            id_dtype=self.id_dtype or "int64",
            initializer=_row_initializer(self.key, layer.embeddings_initializer),
            trainable=trainable,
            weight_decay=weight_decay,
            min_count=layer.min_count,
            expire_after_steps=layer.expire_after_steps,
        )

    def drop_initial_rows(self) -> None:
        """Frees them, in a replica that will not be asked for them."""
        self.whole = None

    def initial_rows(self) -> Iterator[RowChunk]:
        """Rows that the layer came with, as when the model was loaded from a file."""
        texts, values = self.layer.local.rows()
        if not texts:
            return
        if self.id_dtype == "string":
            yield fingerprint(texts), values, Texts.of(texts)
            return
        try:
            ids = np.array(list(map(int, texts)), np.int64)
        except (ValueError, OverflowError):
            raise InputError(
                f'Embedding "{self.key}" takes integers, but comes with the rows of strings. Give '
                'its input dtype="string", or start it afresh under another name.'
            ) from None
        yield ids, values, None


class PlainTable(JobTable):
    """Takes over a `keras.layers.Embedding`. Every row exists from the start, as in Keras."""

    kind = "plain"

    def __init__(self, key: str, layer: Any) -> None:
        self._weight_class = type(layer._embeddings)
        super().__init__(key, layer)

    def attach(self) -> None:
        super().attach()
        table = self

        class Watched(self._weight_class):  # type: ignore[name-defined]
            handle = self.rows.handle

            @property
            def value(self) -> tf.Variable:
                if table.place is not None:
                    table.obstacle = "the model reads all of it"
                return table.rows

        self.weight.__class__ = Watched

    def _redirect_lookups(self) -> None:
        layer = self.layer

        def call(inputs: tf.Tensor) -> tf.Tensor:
            ids = tf.cast(inputs, tf.int64)
            ids = tf.where(ids < 0, ids + layer.input_dim, ids)
            return tf.cast(self.lookup(ids, False), layer.compute_dtype)

        vars(layer)["call"] = call

    def detach(self) -> None:
        """Makes it the plain layer again."""
        del vars(self.layer)["call"]
        if self.whole is None:
            self.whole = tf.Variable(tf.zeros(self.weight.shape))
        self.weight.__class__ = self._weight_class
        self.weight._value = self.whole
        self.weight.regularizer = self.layer.embeddings_regularizer

    def check(self, ids: np.ndarray) -> None:
        size = self.layer.input_dim
        if len(ids) and (ids.min() < 0 or ids.max() >= size):
            wrong = ids.max() if ids.max() >= size else ids.min() - size
            raise InputError(
                f'Embedding "{self.key}" has input_dim={size}, but received the id {wrong}. '
                "Raise input_dim, or use elasticdl.Embedding, which takes any id."
            )

    def describe(self, trainable: bool, weight_decay: bool) -> Table:
        return Table(
            key=self.key,
            dim=self.dim,
            initializer=RowInitializer(kind="constant"),
            trainable=trainable,
            weight_decay=weight_decay,
        )

    def initial_rows(self) -> Iterator[RowChunk]:
        assert self.whole is not None
        return in_chunks(self.whole)


def in_chunks(whole: tf.Variable | np.ndarray) -> Iterator[RowChunk]:
    """A matrix as the rows of ids 0, 1, 2 and so on."""
    for start in range(0, whole.shape[0], _CHUNK_ROWS):
        values = np.asarray(whole[start : start + _CHUNK_ROWS])
        yield np.arange(start, start + len(values)), values, None


def _row_initializer(key: str, initializer: Any) -> RowInitializer:
    kinds, kind = keras.initializers, type(initializer)
    if kind is kinds.RandomUniform:
        return RowInitializer(kind="uniform", a=initializer.minval, b=initializer.maxval)
    if kind is kinds.RandomNormal:
        return RowInitializer(kind="normal", a=initializer.mean, b=initializer.stddev)
    if kind is kinds.TruncatedNormal:
        return RowInitializer(kind="truncated_normal", a=initializer.mean, b=initializer.stddev)
    if kind in (kinds.Zeros, kinds.Ones):
        return RowInitializer(kind="constant", a=float(kind is kinds.Ones))
    if kind is kinds.Constant and np.ndim(initializer.value) == 0:
        return RowInitializer(kind="constant", a=float(initializer.value))
    raise InputError(
        f'Embedding "{key}" has the initializer {kind.__name__}, but a table that grows makes each '
        "row by itself. Use RandomUniform, RandomNormal, TruncatedNormal or a constant."
    )
