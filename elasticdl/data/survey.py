"""A column's type, from all of its values and whichever came first."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from elasticdl.data.arrays import (
    EXACT_IN_FLOAT,
    TEXT_DTYPES,
    Shape,
    arrow_type,
    describe_type,
    is_list,
)
from elasticdl.data.names import find_name
from elasticdl.errors import InputError


@dataclass
class ColumnSurvey:
    dtypes: set[str] = field(default_factory=set)
    shape: Shape | None = None  # None until there is a value
    missing: int = 0
    values: int = 0
    text_bytes: int = 0
    low: int = 0  # of the integers
    high: int = 0

    @classmethod
    def of(cls, values: pa.Array) -> "ColumnSurvey":
        dtype, shape = describe_type(values.type)
        if dtype == "null" and not shape:
            return cls(missing=len(values))
        survey = cls({dtype} - {"null"}, shape)
        while is_list(values.type):
            if isinstance(values.type, pa.FixedSizeListType):  # any other list is then empty
                survey.missing += values.null_count
            values = values.flatten()
        survey.values = len(values)
        survey.missing += values.null_count
        if dtype in TEXT_DTYPES:
            survey.text_bytes = pc.sum(pc.binary_length(values)).as_py() or 0
        elif dtype.startswith("float"):
            survey.missing += pc.sum(pc.is_nan(values)).as_py() or 0
        elif dtype.endswith("int64"):
            extremes = pc.min_max(values).as_py()
            survey.low, survey.high = min(extremes["min"] or 0, 0), extremes["max"] or 0
        elif dtype.startswith("int"):
            survey.low = -1
        return survey

    @property
    def dtype(self) -> str:
        """The narrowest type that changes no value. It is text where no number type will do."""
        if len(self.dtypes) <= 1 and not self.missing:
            return next(iter(self.dtypes), "null")
        if not self.dtypes or "bytes" in self.dtypes:
            return "bytes" if self.dtypes else "null"
        if "string" in self.dtypes or ("bool" in self.dtypes and len(self.dtypes) > 1):
            return "string"
        has_floats = any(dtype.startswith("float") for dtype in self.dtypes)
        needs_float = has_floats or (self.missing and not self.shape)  # missing is NaN
        if needs_float and max(self.high, -self.low) > EXACT_IN_FLOAT:
            return "string"
        common = np.result_type(*self.dtypes).name
        if has_floats or not common.startswith("float"):
            return common
        return "int64" if self.high < 2**63 else "uint64" if self.low >= 0 else "string"

    def mean_bytes(self, dtype: str, records: int) -> int:
        if dtype in TEXT_DTYPES:
            return 8 + (self.text_bytes + (8 * self.values if self.shape else 0)) // records
        return self.values * np.dtype(dtype).itemsize // records if self.shape else 8

    def merge(self, other: "ColumnSurvey", name: str, origin: str) -> None:
        shapes = [shape for shape in (self.shape, other.shape) if shape is not None]
        self.shape = _common_shape(*shapes) if len(shapes) == 2 else next(iter(shapes), None)
        if shapes and self.shape is None:
            raise InputError(
                f'Column "{name}" has the shape {other.shape} in {origin}, but {shapes[0]} in the '
                "records before. Write every record with the same shape."
            )
        self.dtypes |= other.dtypes
        self.missing += other.missing
        self.values += other.values
        self.text_bytes += other.text_bytes
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)


def _common_shape(one: Shape, other: Shape) -> Shape | None:
    if {one, other} == {(), (None,)}:
        return (None,)
    if len(one) != len(other):
        return None
    pairs = list(zip(one, other, strict=True))
    if any(a != b and None not in (a, b) for a, b in pairs):
        return None
    return tuple(a if a == b else None for a, b in pairs)


@dataclass
class Survey:
    records: int = 0
    columns: dict[str, ColumnSurvey] = field(default_factory=dict)

    @classmethod
    def of(cls, records: int, columns: Mapping[str, pa.Array]) -> "Survey":
        return cls(records, {name: ColumnSurvey.of(values) for name, values in columns.items()})

    def merge(self, other: "Survey", origin: str) -> None:
        """A column that one side lacks is missing there. The first spelling of a name stays."""
        absent = set(self.columns) - set(other.columns)
        for name, column in other.columns.items():
            known = name if name in self.columns else find_name(name, absent)
            if known is None:
                self.columns[known := name] = ColumnSurvey(missing=self.records)
            absent.discard(known)
            self.columns[known].merge(column, known, origin)
        for name in absent:
            self.columns[name].missing += other.records
        self.records += other.records

    def schema(self) -> pa.Schema:
        return pa.schema(
            (name, arrow_type(column.dtype, column.shape or ()))
            for name, column in self.columns.items()
        )
