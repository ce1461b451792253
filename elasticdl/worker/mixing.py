"""A mixed copy of large, sorted training data.

Training shuffles large data in blocks. If neighbours are alike in two columns, such as label and
date, a model learns the blocks of the window in hand. So such data is first written out in the
order of one such shuffle. Shuffled again in training, its blocks are a 64th of the size.
"""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from elasticdl.data.blocks import write_blocks
from elasticdl.data.manifest import Manifest, Part
from elasticdl.data.names import listed
from elasticdl.data.reader import Reader, open_reader
from elasticdl.job.plan import Plan
from elasticdl.job.shuffle import WHOLE_BYTES, Window, shuffled_window
from elasticdl.storage import open_store

MAX_BYTES = 16 << 30  # one worker makes the copy, while the job waits
_SAMPLED = 32  # records of each block; smaller blocks are mixed well enough
_ALIKE = 0.5  # how far apart neighbours are in rank, at most, against records picked at random

log = logging.getLogger(__name__)


class MixedReader:
    """Reads the copy, and names a record by its place in the original."""

    def __init__(self, original: Reader, copy: Manifest, seed: int) -> None:
        self.records = original.records
        self._original, self._reader = original, open_reader(copy)
        self._record_bytes, self._seed = copy.record_bytes, seed

    def read(self, ranges: Sequence[tuple[int, int]]) -> pa.RecordBatch:
        return self._reader.read(ranges)

    def locate(self, record: int) -> str:
        window = _window(self.records, self._record_bytes, self._seed, record)
        return self._original.locate(int(window.record_numbers(record)[0]))


def mix_if_sorted(
    reader: Reader, manifest: Manifest, seed: int, cache_url: str
) -> tuple[Manifest | None, list[str]]:
    """The copy of what `reader` gives, if one was made, and what to tell the user."""
    size = reader.records * manifest.record_bytes
    if size <= WHOLE_BYTES:
        return None, []
    blocks = _window(reader.records, manifest.record_bytes, seed, 0).ranges
    starts = [(first, first + _SAMPLED) for first, end in blocks if end - first >= _SAMPLED]
    ends = [(0, _SAMPLED), (reader.records - _SAMPLED, reader.records)]  # where a rare label is
    columns = _sorted_columns(reader.read([ends[0], *starts, ends[1]])) if starts else []
    if len(columns) < 2:
        return None, []
    finding = f"neighbouring training records are alike in {listed(columns, 4)}"
    if size > MAX_BYTES:
        return None, [
            f"{finding}. Data over {MAX_BYTES >> 30} GiB is shuffled only in blocks, so if it is "
            "sorted by label, shuffle it once beforehand"
        ]
    log.info("Writing a mixed copy of %d MiB of sorted training data", size >> 20)
    copy = _write_copy(reader, manifest, seed, cache_url)
    return copy, [f"{finding}, so the job trains on a mixed copy, which it keeps in its cache"]


def _window(records: int, record_bytes: int, seed: int, record: int) -> Window:
    """Of one record per batch, and with a seed that no job has."""
    return shuffled_window(Plan(records, 1), ~seed, record_bytes, record)


def _sorted_columns(sample: pa.RecordBatch) -> list[str]:
    at_random = np.random.RandomState(0).permutation(len(sample))
    found = []
    for name, values in zip(sample.schema.names, sample.columns, strict=True):
        if pa.types.is_nested(values.type):
            continue
        sortable = values.cast(pa.float32()) if pa.types.is_float16(values.type) else values
        ranks = pc.rank(sortable, tiebreaker="min").to_numpy().astype(np.int64)
        if np.abs(np.diff(ranks)).sum() < _ALIKE * np.abs(np.diff(ranks[at_random])).sum():
            found.append(name)
    return found


def _write_copy(reader: Reader, manifest: Manifest, seed: int, cache_url: str) -> Manifest:
    def windows() -> Iterator[pa.RecordBatch]:
        done = 0
        while done < reader.records:
            window = _window(reader.records, manifest.record_bytes, seed, done)
            yield reader.read(window.ranges).take(window.order)
            done += len(window.order)

    # The same input gives the same names and bytes, so a second worker does no harm.
    stem = xxhash.xxh3_128_hexdigest(
        f"{manifest!r} {reader.records} {seed}".encode(errors="replace")
    )
    parts = [
        Part(layout="blocks", files=(file,), records=records, origin=manifest.source)
        for file, records in write_blocks(windows(), open_store(cache_url), stem)
    ]
    return Manifest(
        source=manifest.source,
        records=reader.records,
        record_bytes=manifest.record_bytes,
        columns=manifest.columns,
        parts=tuple(parts),
    )
