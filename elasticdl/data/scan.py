"""The one pass over a source, which checks every record and transcodes where it must."""

import contextlib
import threading
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import xxhash

from elasticdl.data.arrays import arrow_type, conform, convert, describe_type
from elasticdl.data.blocks import write_blocks
from elasticdl.data.formats.csv_values import CellParser
from elasticdl.data.formats.source import Source, describe_place
from elasticdl.data.limits import check_column_count
from elasticdl.data.listing import check_unchanged
from elasticdl.data.manifest import Part
from elasticdl.data.names import PLACE_COLUMN, listed, loose, match_names
from elasticdl.data.survey import Survey
from elasticdl.errors import InputError
from elasticdl.storage import Store


@dataclass
class Scan:
    source: Source
    types: Mapping[str, str]  # that columns must have, by loose name
    threads: int
    abandoned: threading.Event  # set once nobody waits for the result
    survey: Survey = field(default_factory=Survey)
    parts: list[Part] = field(default_factory=list)

    def run(self, cache: Store | None) -> "Scan":
        """Without a cache there is a survey, but no parts."""
        try:
            self._make_parts(cache)
        finally:  # a file that changed explains any other error, and spoils any result
            check_unchanged(self.source.files)
        return self

    def _make_parts(self, cache: Store | None) -> None:
        source = self.source
        layout = source.layout()
        with self._reading() as given:
            batches = self._checked(given)
            if cache is not None and layout is None:
                return self._transcode(batches, cache)
            records = sum(map(len, batches))
        if records and layout:
            part = Part(layout=layout, files=source.files, records=records, origin=source.origin)
            self.parts.append(part.model_copy(update={"constants": source.constants}))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Iterator[pa.RecordBatch]]:
        """A traceback keeps a paused source alive, and with it any lock that others wait for."""
        given = self.source.batches(self.types, self.threads)
        try:
            yield given
        finally:
            if isinstance(given, Generator):
                given.close()

    def _transcode(self, batches: Iterator[pa.RecordBatch], cache: Store) -> None:
        # The same input gives the same names and bytes, so a second indexer does no harm.
        source, first_row = self.source, self.source.first_row
        key = repr((source.identity(), source.options, sorted(self.types.items())))
        stem = xxhash.xxh3_128_hexdigest(key.encode(errors="replace"))
        for file, records in write_blocks(batches, cache, stem):
            self.parts.append(
                Part(
                    layout="blocks",
                    files=(file,),
                    records=records,
                    origin=source.origin,
                    first_row=first_row,
                )
            )
            first_row += records

    def _checked(self, given: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """In the types that fit all the records so far, so that the schema seldom changes."""
        origin = self.source.origin
        for batch in given:
            if self.abandoned.is_set():
                raise InterruptedError(f"Stopped reading {origin}.")
            if not len(batch):
                continue
            values = self._values(batch)
            self.survey.merge(Survey.of(len(batch), values), origin)
            check_column_count(len(self.survey.columns), origin)
            schema = self.survey.schema()
            names = match_names(schema.names, list(values))
            if PLACE_COLUMN in batch.schema.names:
                schema = schema.append(batch.schema.field(PLACE_COLUMN))
                names.append(PLACE_COLUMN)
                values[PLACE_COLUMN] = batch[PLACE_COLUMN]
            elif not values:  # a batch needs some column to have a length
                raise InputError(
                    f"{origin} has none of the columns that --data-reader-params names.\n"
                    f"It has: {listed(batch.schema.names)}. Correct the flag."
                )
            yield conform(pa.RecordBatch.from_pydict(values), schema, names)

    def _values(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        """The chosen columns, with those that the file's folders stand for, as the user typed."""
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns.pop(PLACE_COLUMN, None)
        for name, text in self.source.constants.items():
            if name not in columns:
                cell = pa.array([text], pa.string())
                value = CellParser(",", None, None).parse(cell, name, self.types.get(loose(name)))
                columns[name] = pa.repeat(value[0], len(batch))
        if chosen := self.source.params.columns:
            columns = {name: columns[name] for name in match_names(chosen, [*columns]) if name}
        for name, values in columns.items() if self.types else ():
            if dtype := self.types.get(loose(name)):
                columns[name] = self._cast(values, dtype, name, batch)
        return columns

    def _cast(self, values: pa.Array, dtype: str, name: str, batch: pa.RecordBatch) -> pa.Array:
        kind = arrow_type(dtype, describe_type(values.type)[1])
        if (result := _attempt(values, kind)) is not None:
            return result
        good, bad = 0, len(values)  # the first wrong value is in [good, bad)
        while bad - good > 1:
            middle = (good + bad) // 2
            fits = _attempt(values[good:middle], kind) is not None
            good, bad = (middle, bad) if fits else (good, middle)
        first_row = self.source.first_row + self.survey.records
        place = describe_place(self.source.origin, first_row, batch, good)
        is_flagged = loose(name) in map(loose, self.source.options.column_types)
        why = "--column-types says" if is_flagged else "in the training data"
        raise InputError(
            f'{place}: column "{name}" is {values[good].as_py()!r:.80}, but must be {dtype}, as '
            f"{why}. Mend the value, add it to --na-values if it means missing, or give the "
            "column another type with --column-types."
        )


def _attempt(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        return convert(values, kind)
    except pa.ArrowException:
        return None
