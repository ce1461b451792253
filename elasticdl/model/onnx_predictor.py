"""Runs any ONNX model on batches of columns. Needs no TensorFlow."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from elasticdl.data.names import find_name
from elasticdl.errors import InputError
from elasticdl.model import casting
from elasticdl.model.casting import Locate
from elasticdl.model.onnx_runtime import (
    COLUMNS_KEY,
    LAYERS_KEY,
    TRANSFORMED_KEY,
    as_text,
    open_session,
)
from elasticdl.storage import is_url, normalize_url, open_store, split_url

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxPredictor:
    """Columns go to the inputs of the same name, as in a job.

    A lone input that the job fed with columns side by side gets those again. If there is no telling
    how it was fed, and it matches no column, it gets all of them but `kept`.
    """

    def __init__(self, model: str, provider: str | None = None, kept: Sequence[str] = ()) -> None:
        self._session = open_session(_source(model), provider, model)
        self._kept = kept
        self._inputs = self._session.get_inputs()
        self._dtypes = [_dtype(each) for each in self._inputs]
        self._outputs = [each.name for each in self._session.get_outputs()]
        firsts = {each.shape[0] for each in self._inputs if each.shape}
        self._fixed_size = next((size for size in firsts if isinstance(size, int)), None)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._trained_on = json.loads(metadata.get(COLUMNS_KEY, "null"))
        self._layers: dict[str, str] = json.loads(metadata.get(LAYERS_KEY, "{}"))
        texts = [each.name for each in self._inputs if each.type == "tensor(string)"]
        self.text_names = texts + [self._layers[name] for name in texts if name in self._layers]
        self._is_export = COLUMNS_KEY in metadata
        self._is_transformed = TRANSFORMED_KEY in metadata
        self.provider: str = self._session.get_providers()[0]
        self.notices = [
            "The model was trained on what transform or feed gave, and an export holds neither: "
            "the data must already be in that form."
        ] * self._is_transformed

    def predict(self, columns: Mapping[str, np.ndarray], locate: Locate) -> dict[str, np.ndarray]:
        inputs = {
            each.name: _decoded(self._fitted(each, dtype, columns, locate), each.name, locate)
            for each, dtype in zip(self._inputs, self._dtypes, strict=True)
        }
        size, records = self._fixed_size, len(next(iter(columns.values())))
        if size is None:
            return self._run(inputs, locate)
        pieces = []
        for start in range(0, records, size):  # The last is filled up with its last record.
            rows = np.minimum(np.arange(start, start + size), records - 1)
            pieces.append(self._run({name: array[rows] for name, array in inputs.items()}, locate))
        return {name: np.concatenate([p[name] for p in pieces])[:records] for name in pieces[0]}

    def _fitted(
        self, model_input: Any, dtype: np.dtype, columns: Mapping[str, np.ndarray], locate: Locate
    ) -> np.ndarray:
        name = model_input.name
        if name not in columns and self._layers.get(name, name) in columns:
            name = self._layers[name]
        dims = [size if isinstance(size, int) else None for size in model_input.shape[1:]]
        if not self._trained_on and (name in columns or self._needs_own_column(dims)):
            why = "the model has an input of that name"
            values = casting.column(columns, name, why, "Add the column")
            what = f'column "{name}"'
            values = casting.cast(casting.pad_list(values, dims), dtype, what, locate)
            casting.require_present(values, what, locate)
        else:
            kept = {find_name(each, columns) for each in self._kept}
            names = self._trained_on or [each for each in columns if each not in kept]
            values, what = casting.side_by_side(columns, names, name, dtype, locate)
        return casting.reshape(values, dims, what) if model_input.shape else values

    def _needs_own_column(self, dims: casting.Dims) -> bool:
        # A vector that the user's code made had no column, and a CSV file can only spread it out.
        may_be_spread = self._is_transformed and any(size != 1 for size in dims)
        return len(self._inputs) > 1 or (self._is_export and not may_be_spread)

    def _run(self, inputs: dict[str, np.ndarray], locate: Locate) -> dict[str, np.ndarray]:
        try:
            results = self._session.run(None, inputs)
        except Exception as error:  # Its errors share no base class.
            raise InputError(f"The model failed on the batch from {locate(0)}: {error}") from None
        outputs: dict[str, np.ndarray] = {}
        for name, result in zip(self._outputs, results, strict=True):
            if isinstance(result, list) and result and isinstance(result[0], dict):
                # A classifier's probabilities by class.
                outputs |= {f"{name}_{k}": np.array([r[k] for r in result]) for k in result[0]}
            else:
                outputs[name] = np.asarray(result)
        return outputs


def _source(model: str) -> str | bytes:
    """A path if it has one, from which ONNX Runtime finds weights that are in other files."""
    url = normalize_url(model)
    folder, name = split_url(url)
    store = open_store(folder)
    if not store.exists(name):
        raise InputError(
            f"There is no file {url}. Correct the name, or make the model with "
            "`elasticdl export JOB --format onnx`."
        )
    return store.read(name) if is_url(url) else url


def _decoded(values: np.ndarray, name: str, locate: Locate) -> np.ndarray:
    try:
        return as_text(values)
    except UnicodeDecodeError as error:
        row = next(at[0] for at, value in np.ndenumerate(values) if value == error.object)
        raise InputError(
            f'{locate(row)}: the input "{name}" gets {error.object!r:.80}, but ONNX takes only '
            "UTF-8 text. Mend the value, or predict with the job instead of its .onnx file."
        ) from None


def _dtype(model_input: Any) -> np.dtype:
    kind = model_input.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype(_DTYPES.get(kind, kind))
    except TypeError:
        raise InputError(
            f'The input "{model_input.name}" is a {model_input.type}, which a column cannot fill. '
            "Export the model with tensors of numbers or strings as its inputs."
        ) from None
