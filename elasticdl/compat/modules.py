"""Loads a module, and puts what follows the original's conventions into today's."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras

from elasticdl.compat.readers import open_custom_reader
from elasticdl.compat.schedule import LearningRateScheduler, PythonSchedule
from elasticdl.errors import InputError
from elasticdl.job.code import Code
from elasticdl.job.spec import Settings
from elasticdl.model.module import UserModule, load_module
from elasticdl.model.user_code import user_code

_OUTPUTS = {"output", "outputs", "prediction", "predictions", "pred", "preds", "logits", "y_pred"}
_LABELS = {"label", "labels", "target", "targets", "y_true"}


def load_user_module(code: Code, settings: Settings) -> UserModule:
    module = load_module(code, settings.model)
    module = replace(module, loss=_labels_first(module.loss))
    if callable(metrics := module.eval_metrics_fn):
        module = replace(module, eval_metrics_fn=lambda: _labels_first(metrics()))
    return _with_readers_metadata(_with_step_schedule(module), settings)


def _labels_first(given: Any) -> Any:
    """The early generation wrote `loss(output, labels)`."""
    if isinstance(given, Mapping):
        return {name: _labels_first(each) for name, each in given.items()}
    if isinstance(given, list | tuple):
        each = map(_labels_first, given)
        return list(each) if isinstance(given, list) else tuple(each)
    if not _takes_outputs_first(given):
        return given

    def swapped(labels: Any, predictions: Any) -> Any:
        return given(predictions, labels)

    swapped.__name__ = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
    return swapped


def _takes_outputs_first(given: Any) -> bool:
    if not callable(given) or isinstance(given, type | keras.Loss | keras.Metric):
        return False
    try:
        parameters = inspect.signature(given).parameters.values()
    except (TypeError, ValueError):  # Some built-in callables have no signature.
        return False
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(names) < 2:
        return False
    first, second = names[:2]
    # "y" is the label in (output, y), but the output in (y, labels) and (y_true, y).
    labels = _LABELS if {first, second} & _LABELS else {"y"}
    if first in labels or second in _OUTPUTS:
        return False
    return first in _OUTPUTS or second in labels


def _with_step_schedule(module: UserModule) -> UserModule:
    make = module.callbacks
    if make is None:
        return module

    def listed() -> list[Any]:
        made = make() or []
        return list(made) if isinstance(made, list | tuple) else [made]

    with user_code("callbacks()", InputError):
        schedulers = [each for each in listed() if isinstance(each, LearningRateScheduler)]
    if not schedulers:
        return module
    return replace(
        module,
        schedule=PythonSchedule(schedulers[-1].schedule),
        callbacks=lambda: [
            each for each in listed() if not isinstance(each, LearningRateScheduler)
        ],
    )


def _with_readers_metadata(module: UserModule, settings: Settings) -> UserModule:
    feed, make, origin = module.feed, module.custom_data_reader, settings.training_data
    if feed is None or make is None or origin is None:
        return module
    reader = functools.cache(lambda: open_custom_reader(make, origin, settings.data_options))

    def fed(dataset: Any, mode: Any, metadata: Any) -> Any:
        return feed(dataset, mode, _Metadata(metadata, reader))

    return replace(module, feed=fed)


class _Metadata:
    """Opens the reader only for what the columns cannot say, since its source may be gone."""

    def __init__(self, known: Any, reader: Callable[[], Any]) -> None:
        self._known, self._reader = known, reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._known, name, None) or getattr(self._reader().metadata, name)
