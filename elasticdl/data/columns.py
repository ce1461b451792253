"""A batch of records as the NumPy arrays that models and `transform` take."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from elasticdl.data.arrays import is_list
from elasticdl.data.manifest import Column, Manifest
from elasticdl.data.names import find_name

_BLANKS: dict[str, Any] = {"string": "", "bytes": b""}


class Columns(dict[str, np.ndarray]):
    """A dict in which "unit_price" also finds a column that the file calls "Unit Price"."""

    def __missing__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(name)
        return self[self._key(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._key(name))

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        super().__setitem__(self._key(name), values)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(self._key(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._key(name), default)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(self._key(name), *default)

    def copy(self) -> "Columns":
        return Columns(self)

    def _key(self, name: Any) -> Any:
        if super().__contains__(name) or not isinstance(name, str):
            return name
        return find_name(name, self) or name


def to_columns(batch: pa.RecordBatch, manifest: Manifest) -> Columns:
    """Missing is NaN or "", and lists are padded with 0 or "" to the batch's longest.

    A column has the same dtype in every batch, so integers are float64 if any is missing anywhere.
    The arrays may be read-only.
    """
    return ColumnSlicer(batch, manifest).columns(0, len(batch))


class ColumnSlicer:
    """Gives `to_columns` of slices of many records. Numbers of fixed shape are converted once."""

    def __init__(self, records: pa.RecordBatch, manifest: Manifest) -> None:
        self._columns = [
            (column, _to_numpy(values, column) if _is_regular(column) else values)
            for column, values in zip(manifest.columns, records.columns, strict=True)
        ]

    def columns(self, start: int, stop: int) -> Columns:
        found = {}
        for column, values in self._columns:
            part = values[start:stop]
            found[column.name] = part if type(part) is np.ndarray else _to_numpy(part, column)
        return Columns(found)


def _is_regular(column: Column) -> bool:
    """Tensors with missing values become float64, which is too large to hold for all records."""
    is_whole_tensor = None not in column.shape and not column.missing
    return column.dtype not in _BLANKS and (is_whole_tensor or not column.shape)


def _to_numpy(values: pa.Array, column: Column) -> np.ndarray:
    if column.shape and is_list(values.type):
        return _padded(values, column)
    if values.null_count and column.dtype in _BLANKS:
        values = values.fill_null(_BLANKS[column.dtype])
    elif column.missing and column.dtype.startswith(("int", "uint", "bool")):
        values = values.cast(pa.float64(), safe=False)
    return values.to_numpy(zero_copy_only=False)


def _padded(lists: pa.Array, column: Column) -> np.ndarray:
    items = _to_numpy(lists.flatten(), column)
    size = getattr(lists.type, "list_size", None)
    if size is not None and not lists.null_count:
        return items.reshape(len(lists), size, *items.shape[1:])
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    width = size or int(lengths.max(initial=1))  # never 0, which layers cannot pool over
    blank = _BLANKS.get(column.dtype, np.nan if size else 0)
    padded = np.full((len(lists), width, *items.shape[1:]), blank, items.dtype)
    padded[np.arange(width) < lengths[:, None]] = items
    return padded
