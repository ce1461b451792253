"""Batches of columns, by number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from elasticdl.data.columns import ColumnSlicer
from elasticdl.data.manifest import Manifest
from elasticdl.data.reader import Reader, open_reader
from elasticdl.data.split import SplitReader
from elasticdl.job.plan import Plan
from elasticdl.job.record import plan_of
from elasticdl.job.shuffle import Window, batches_per_window, ordered_window, shuffled_window
from elasticdl.job.spec import JobSpec
from elasticdl.worker.mixing import MixedReader

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Records:
    count: int
    columns: Columns
    locate: Callable[[int], str]  # names the file and row of a record of this batch
    table: Callable[[], Any]  # the same records as they were read: a pyarrow.RecordBatch


class Batches:
    """Keeps the newest window of records in memory, and no more."""

    def __init__(self, reader: Reader, manifest: Manifest, plan: Plan, seed: int | None) -> None:
        """Without a seed the records come in file order."""
        self.plan, self.manifest = plan, manifest
        self.window_batches = batches_per_window(plan, manifest.record_bytes)
        self._reader, self._seed = reader, seed
        self._window: Window | None = None
        self._table: Any = None
        self._slicer: ColumnSlicer | None = None

    @classmethod
    def for_training(
        cls, spec: JobSpec, manifest: Manifest, mixed: Manifest | None = None
    ) -> "Batches":
        reader = side_of(spec, manifest, held_out=False)
        if mixed:
            reader = MixedReader(reader, mixed, spec.settings.seed)
        return cls(reader, manifest, plan_of(spec, reader.records), spec.settings.seed)

    @classmethod
    def held_out(cls, spec: JobSpec, manifest: Manifest) -> "Batches":
        reader = side_of(spec, manifest, held_out=True)
        return cls(reader, manifest, Plan(reader.records, spec.settings.minibatch_size), None)

    @classmethod
    def in_order(cls, spec: JobSpec, manifest: Manifest) -> "Batches":
        reader = open_reader(manifest)
        return cls(reader, manifest, Plan(reader.records, spec.settings.minibatch_size), None)

    def read(self, batch: int, end_batch: int) -> Records:
        """`end_batch` is how far the caller will go, so that no more than that need be read."""
        window = self._window
        if window is None or not window.holds(batch):
            size = self.manifest.record_bytes
            if self._seed is None:
                window = ordered_window(self.plan, size, batch, end_batch)
            else:
                window = shuffled_window(self.plan, self._seed, size, batch)
            self._load(window)
        assert self._slicer
        start = (batch - window.first_batch) * window.batch_size
        stop = min(start + window.batch_size, len(window.order))

        def locate(position: int) -> str:
            return self._reader.locate(int(window.record_numbers(batch)[position]))

        as_read = partial(self._table.slice, start, stop - start)
        return Records(stop - start, self._slicer.columns(start, stop), locate, as_read)

    def first_epoch(self) -> Iterator[Columns]:
        end = self.plan.batches_per_epoch
        return (self.read(batch, end).columns for batch in range(end))

    def _load(self, window: Window) -> None:
        held, table, order = self._window, self._table, window.order
        self._window = self._table = self._slicer = None
        if held and held.ranges == window.ranges:  # small data, in a new epoch: mix it again
            places = np.empty_like(order)
            places[held.order] = np.arange(len(order))
            order = places[order]
        else:
            del table  # before the next is read
            table = self._reader.read(window.ranges)
        # Mixed all at once, each column stays in the CPU's cache while it is read.
        self._table = table if self._seed is None else table.take(order)
        self._slicer, self._window = ColumnSlicer(self._table, self.manifest), window


def side_of(spec: JobSpec, manifest: Manifest, *, held_out: bool) -> Reader:
    """The records that --validation-split holds out, or the others."""
    reader, settings = open_reader(manifest), spec.settings
    if settings.validation_split is None:
        return reader
    return SplitReader(reader, settings.validation_split, settings.seed, held_out)
