"""The interface of a format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Literal

import pyarrow as pa

from elasticdl.data.manifest import DataFile
from elasticdl.data.names import PLACE_COLUMN
from elasticdl.data.options import DataOptions
from elasticdl.data.params import reader_params


class Source(ABC):
    """Records that can be read from first to last: usually one file."""

    format: ClassVar[str]
    is_sparse = False  # whether a record may leave columns out

    def __init__(self, files: Sequence[DataFile], options: DataOptions) -> None:
        self.files = tuple(files)
        self.origin = files[0].url if files else ""
        self.first_row = 0  # within the origin
        self.classes: tuple[str, ...] = ()
        self.options = options
        self.params = reader_params(options)
        self.constants: dict[str, str | None] = {}
        self.notes: list[str] = []  # what was guessed or passed over, for the user to check

    @abstractmethod
    def batches(self, types: Mapping[str, str], threads: int) -> Iterator[pa.RecordBatch]:
        """Every record once, a few megabytes at a time, in the types of `arrays`.

        Batches may differ in their columns and types. `types` has the dtypes, by loose name, that
        the caller will cast columns to: a format that parses text must lose nothing that they
        need. Raises InputError, naming the place, for whatever it cannot read.
        """

    def layout(self) -> Literal["parquet", "npy"] | None:
        """How the files can be read in ranges where they lie, or None if they cannot."""
        return None

    def identity(self) -> object:
        """Its `repr` is equal only for sources with the same records."""
        return self.files, self.constants


def describe_place(origin: str, first_row: int, batch: pa.RecordBatch, index: int) -> str:
    """Rows count records from 1; a line is given too where a text editor would show another."""
    has_place = PLACE_COLUMN in batch.schema.names
    place = batch[PLACE_COLUMN][index].as_py() if has_place else None
    if isinstance(place, str):
        return place
    row = first_row + index + 1
    return f"{origin}, row {row}" + (f" (line {place})" if place not in (None, row) else "")
