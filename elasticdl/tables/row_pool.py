"""Records by id, in contiguous arrays that grow in place."""

import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from elasticdl.checkpoint.schema import texts_of
from elasticdl.job.tensors import Texts
from elasticdl.tables.hash_index import HashIndex

IN_USE = 1  # the pool's own bit of `flags`; the others are its user's

_HUGE_PAGES_FROM_BYTES = 1 << 22
_LENGTH_BITS = 24
MAX_TEXT_BYTES = (1 << _LENGTH_BITS) - 1


class Column:
    """A zero-filled array that grows by remapping its pages, where the system can do that.

    Pages that were never written take no memory. Do not keep `array` across `reserve`.
    """

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._dtype, self._row_shape = np.dtype(dtype), row_shape
        self.row_bytes = self._dtype.itemsize * math.prod(row_shape)
        self._memory = self._map(self.row_bytes)
        self.array = self._view()

    def reserve(self, rows: int) -> None:
        if rows <= len(self.array):
            return
        size = (rows + rows // 4) * self.row_bytes
        del self.array
        try:
            self._grow(size)
        finally:
            self.array = self._view()

    def _grow(self, size: int) -> None:
        try:
            self._memory.resize(size)
        except (SystemError, BufferError):  # no mremap here, or a view is still alive
            larger = self._map(size)
            larger.write(self._memory)
            self._memory = larger
        if size >= _HUGE_PAGES_FROM_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)

    @staticmethod
    def _map(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def _view(self) -> np.ndarray:
        return np.frombuffer(self._memory, self._dtype).reshape(-1, *self._row_shape)


class RowPool:
    """A row keeps its number until it is removed; then the number is used again."""

    def __init__(self, width: int) -> None:
        self.end = 0  # no row has this number or a higher one
        self._index = HashIndex()
        self._free = np.empty(0, np.int64)
        self._records = Column(np.float32, width)
        self._columns: list[Column] = []  # zeroed when a row is removed
        self._ids, self._flags = self.add_column(np.int64), self.add_column(np.uint8)

    def __len__(self) -> int:
        return self.end - len(self._free)

    @property
    def ids(self) -> np.ndarray:
        return self._ids.array

    @property
    def flags(self) -> np.ndarray:
        return self._flags.array

    @property
    def records(self) -> np.ndarray:
        return self._records.array

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in (self._records, *self._columns))

    @property
    def nbytes(self) -> int:
        return self.end * self.row_bytes + self._index.nbytes + self._free.nbytes

    def add_column(self, dtype: DTypeLike) -> Column:
        """One more value for each row, zero in a new row."""
        self._columns.append(Column(dtype))
        return self._columns[-1]

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each id's row, or -1."""
        return self._index.find(self.ids, ids)

    def reserve(self, count: int) -> None:
        """After this, adding `count` rows cannot fail."""
        new = count - len(self._free)
        if new > 0:
            self._index.make_room(self.ids, self.flags[: self.end], new)
            for column in (self._records, *self._columns):
                column.reserve(self.end + new)

    def add(self, ids: np.ndarray) -> np.ndarray:
        """Rows for distinct ids that have none. The caller fills their records."""
        self.reserve(len(ids))
        reused, self._free = self._free[: len(ids)], self._free[len(ids) :]
        start, self.end = self.end, self.end + len(ids) - len(reused)
        rows = np.concatenate([reused, np.arange(start, self.end)])
        self.ids[rows] = ids
        self.flags[rows] = IN_USE
        self._index.insert(self.ids, rows)
        return rows

    def remove(self, rows: np.ndarray) -> None:
        self._index.delete(self.ids, rows)
        for column in self._columns:
            column.array[rows] = 0
        self._free = np.concatenate([self._free, rows])


class TextColumn:
    """A byte string for some of a pool's rows."""

    _REPACK_ROWS = 1 << 16

    def __init__(self, pool: RowPool) -> None:
        self._pool = pool
        self._places = pool.add_column(np.int64)  # 0, or start << _LENGTH_BITS | length
        self._data = Column(np.uint8)
        self.nbytes = 1  # no text starts at 0
        self._garbage_bytes = 0

    def get(self, rows: np.ndarray) -> Texts:
        places = self._places.array[rows]
        lengths = places & MAX_TEXT_BYTES
        offsets = texts_of(lengths, self._data.array).offsets
        sources = np.repeat((places >> _LENGTH_BITS) - offsets[:-1], lengths)
        return Texts(offsets, self._data.array[sources + np.arange(offsets[-1])])

    def fill(self, rows: np.ndarray, texts: Texts) -> None:
        """Gives `rows[i]` text i, unless it has one: an id's text never changes."""
        lacking = np.flatnonzero(self._places.array[rows] == 0)
        if len(lacking):
            self.nbytes = self._append(self._data, self.nbytes, rows[lacking], texts.take(lacking))

    def forget(self, rows: np.ndarray) -> None:
        self._garbage_bytes += int((self._places.array[rows] & MAX_TEXT_BYTES).sum())
        self._places.array[rows] = 0
        if 2 * self._garbage_bytes > self.nbytes + self._pool.end:
            self._repack()

    def _append(self, data: Column, end: int, rows: np.ndarray, texts: Texts) -> int:
        data.reserve(end + len(texts.data))
        data.array[end : end + len(texts.data)] = texts.data
        starts = texts.offsets[:-1] + end
        self._places.array[rows] = starts << _LENGTH_BITS | np.diff(texts.offsets)
        return end + len(texts.data)

    def _repack(self) -> None:
        data, end = Column(np.uint8), 1
        for start in range(0, self._pool.end, self._REPACK_ROWS):
            rows = np.flatnonzero(self._places.array[start : start + self._REPACK_ROWS]) + start
            end = self._append(data, end, rows, self.get(rows))
        self._data, self.nbytes, self._garbage_bytes = data, end, 0
