"""Keras callbacks as a pure function of their stored state and an epoch's metrics.

Any worker may be asked to end an epoch, so the callbacks are made afresh each time, and their
attributes travel as JSON.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras.src.callbacks.monitor_callback import MonitorCallback

from elasticdl.errors import InputError
from elasticdl.job.tensors import Weights
from elasticdl.model.callback_state import require_storable, restore_state, state_of
from elasticdl.model.parts import Parts
from elasticdl.model.settings import ModelSettings
from elasticdl.model.user_code import user_code

_stock = keras.callbacks
_REFUSED = {
    _stock.ModelCheckpoint: "Use --checkpoint-steps, or EarlyStopping(restore_best_weights=True).",
    _stock.BackupAndRestore: "Remove it: running the same command again resumes the job.",
    _stock.TensorBoard: "Remove it, and give the job --tensorboard-log-dir.",
    _stock.CSVLogger: "Remove it: `elasticdl logs` has the metrics of every epoch.",
    _stock.SwapEMAWeights: "Remove it, and use_ema with it.",
}
_BUILT_IN = (_stock.TerminateOnNaN, _stock.ProgbarLogger, _stock.History)  # A job does these.
_SET_THE_RATE = (_stock.ReduceLROnPlateau, _stock.LearningRateScheduler)
_NEED_NO_WEIGHTS = (_stock.EarlyStopping, *_SET_THE_RATE)
_EPOCH_HOOKS = {"on_train_begin", "on_train_end", "on_epoch_begin", "on_epoch_end"}
_OTHER_HOOKS = sorted({n for n in vars(_stock.Callback) if n.startswith("on_")} - _EPOCH_HOOKS)


@dataclass(frozen=True)
class EpochDecision:
    state: str | None
    learning_rate: float | None  # from here on; None: the optimizer's own
    stop: bool
    best: bool  # whether the job should end on these weights, unless later ones are better


class _Marker:
    """Stands in for the model, so that EarlyStopping marks a checkpoint and copies no weights."""

    def __init__(self, model: keras.Model) -> None:
        self.metrics, self.optimizer = model.metrics, model.optimizer
        self.stop_training = self.marked = False

    def get_weights(self) -> list[Any]:
        self.marked = True
        return []

    def set_weights(self, weights: list[Any]) -> None:
        """The job ends on the last checkpoint that was marked."""


def _may_use_weights(callbacks: list[Any]) -> bool:
    return any(type(callback) not in _NEED_NO_WEIGHTS for callback in callbacks)


class Callbacks:
    def __init__(self, make: Callable[[], Any], parts: Parts, settings: ModelSettings) -> None:
        self._make, self._parts, self._settings = make, parts, settings
        self._model, self._optimizer = parts.model, parts.model.optimizer

    def check(self, available: Sequence[str]) -> bool:
        """Refuses what cannot be honoured, and says whether any callback is left to run."""
        with user_code("callbacks()", InputError):
            callbacks = self._listed()
            for callback in callbacks:
                self._require_supported(callback, available)
            self._attach(callbacks)
        if sum(getattr(callback, "restore_best_weights", False) for callback in callbacks) > 1:
            raise InputError("Two callbacks have restore_best_weights=True. Keep one.")
        return bool(callbacks)

    def first_learning_rate(self) -> float | None:
        with user_code("A callback", InputError), self._rate(None) as rate:
            callbacks = self._listed()
            self._attach(callbacks)
            with self._weights_unchanged(callbacks):
                self._begin(callbacks)
            return rate()

    def end_epoch(
        self,
        epoch: int,
        logs: Mapping[str, float],
        state: str | None,
        learning_rate: float | None,
        weights: Callable[[], Weights],
    ) -> EpochDecision:
        """`epoch` counts from 0, as in Keras."""
        with user_code("callbacks()"):
            callbacks = self._listed()
            marker = self._attach(callbacks)
        if _may_use_weights(callbacks):
            given = weights()
            self._parts.dense.assign(given.dense)
            self._parts.state.assign(given.state)
        with self._weights_unchanged(callbacks), user_code("A callback"):
            if state is None:
                with self._rate(None):
                    self._begin(callbacks)
            else:
                restore_state(callbacks, state)
            with self._rate(learning_rate) as rate:
                stop = self._end(callbacks, marker, epoch, dict(logs))
                learning_rate = rate()
        return EpochDecision(state_of(callbacks), learning_rate, stop, marker.marked)

    @contextmanager
    def _weights_unchanged(self, callbacks: list[Any]) -> Iterator[None]:
        """A change would reach only the worker that ran the callback."""
        parts = self._parts
        weights = [*parts.dense.variables, *parts.state.variables, *parts.frozen.values()]

        def fingerprint() -> list[int]:
            values = [weight.numpy() for weight in weights] if _may_use_weights(callbacks) else []
            hashes = [hash(np.asarray(value).tobytes()) for value in values]
            return hashes + [id(weight) for weight in self._model.trainable_weights]

        before = fingerprint()
        yield
        if fingerprint() != before:
            raise InputError(
                "A callback changed the model's weights, or which of them are trainable. In a job "
                "a callback may only set the learning rate and stop_training. For a second phase, "
                "start a new job with --checkpoint-dir-for-init."
            )

    def _begin(self, callbacks: list[Any]) -> None:
        for callback in callbacks:
            made = dict(vars(callback))
            callback.on_train_begin({})
            require_storable(callback, made)
        for callback in callbacks:
            callback.on_epoch_begin(0, {})

    def _end(self, callbacks: list[Any], marker: _Marker, epoch: int, logs: dict[str, Any]) -> bool:
        epochs = self._settings.epochs
        if epochs:
            self._optimizer._iterations.assign(self._settings.total_steps * (epoch + 1) // epochs)
        self._model.stop_training = False
        made = [dict(vars(callback)) for callback in callbacks]
        for callback in callbacks:
            callback.on_epoch_end(epoch, logs)
        stop = bool(marker.stop_training or self._model.stop_training)
        for callback, before in zip(callbacks, made, strict=True):
            if stop or epoch + 1 == epochs:
                callback.on_train_end(logs)
            else:
                callback.on_epoch_begin(epoch + 1, {})
            require_storable(callback, before)
        return stop

    @contextmanager
    def _rate(self, current: float | None) -> Iterator[Callable[[], float | None]]:
        """Lends the optimizer's rate to the callbacks, and yields a way to read what they set."""
        held = self._optimizer._learning_rate
        if not isinstance(held, keras.Variable):
            yield lambda: None
            return
        own = float(held.numpy())
        held.assign(own if current is None else current)

        def read() -> float | None:
            if self._optimizer._learning_rate is not held:
                raise InputError("A callback may set the learning rate only to a number.")
            now = float(held.numpy())
            return None if current is None and now == own else now

        try:
            yield read
        finally:
            held.assign(own)

    def _listed(self) -> list[Any]:
        made = self._make() or []
        callbacks = list(made) if isinstance(made, list | tuple) else [made]
        return [callback for callback in callbacks if type(callback) not in _BUILT_IN]

    def _attach(self, callbacks: list[Any]) -> _Marker:
        marker = _Marker(self._model)
        for callback in callbacks:
            callback.set_model(
                marker if isinstance(callback, _stock.EarlyStopping) else self._model
            )
            callback.set_params({"epochs": self._settings.epochs, "steps": None, "verbose": 0})
            if isinstance(callback, MonitorCallback) and callback.monitor_op is None:
                callback._set_monitor_op()  # It negates min_delta, so it must precede a restore.
        return marker

    def _require_supported(self, callback: Any, available: Sequence[str]) -> None:
        name = type(callback).__name__
        if not isinstance(callback, _stock.Callback):
            raise InputError(
                f"callbacks() must return Keras callbacks. Received: {callback!r:.200}"
            )
        for kind, fix in _REFUSED.items():
            if isinstance(callback, kind):
                raise InputError(f"The callback {kind.__name__} cannot run in a job. {fix}")
        for hook in _OTHER_HOOKS:
            if (
                getattr(getattr(callback, hook), "__func__", None)
                is not vars(_stock.Callback)[hook]
            ):
                raise InputError(
                    f"The callback {name} defines {hook}, but batches run on many workers, so "
                    "callbacks run only between epochs. Use on_epoch_end, or a learning-rate "
                    "schedule."
                )
        has_schedule = not isinstance(self._optimizer._learning_rate, keras.Variable)
        if isinstance(callback, _SET_THE_RATE) and has_schedule:
            raise InputError(f"{name} sets the rate, but the optimizer has a schedule. Keep one.")
        if isinstance(callback, MonitorCallback) and callback.monitor not in available:
            fix = "" if self._settings.validates else " Add --validation-data for the val_ ones."
            raise InputError(
                f'{name} monitors "{callback.monitor}", which this job does not measure. '
                f"It has: {', '.join(available)}.{fix}"
            )
