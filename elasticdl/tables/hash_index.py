"""Finds a row's number by its id: open addressing, 4 bytes a bucket.

A bucket is 0, or holds row + 1 in its low bits. The bits left over hold some of the id's hash,
so that a probe seldom has to read the id itself.
"""

import numpy as np
from numba import int64, uint32, uint64

from elasticdl.errors import InputError
from elasticdl.tables.jit import AHEAD, helper, kernel, mix, prefetch, reads, writes

MAX_ROWS = 2_000_000_000
_GROW_AT_LOAD = 0.7
_MAX_LOAD = 0.8
_GROWTH = 1.5
_MOVES_PER_NEW_ROW = 16  # enough to finish the next array well before _MAX_LOAD


@helper
def _home(hashed: int, size: int) -> int:
    return int64(((hashed >> uint64(32)) * uint64(size)) >> uint64(32))


@helper
def _tag(hashed: int, mask: int) -> int:
    return int64(uint32(hashed)) & ~mask


@helper
def _after(at: int, size: int) -> int:
    return at + 1 if at + 1 < size else 0


@kernel(reads(uint32), int64, reads(int64), reads(int64), writes(int64))
def _find(
    buckets: np.ndarray, mask: int, row_ids: np.ndarray, ids: np.ndarray, rows: np.ndarray
) -> None:
    size, count = len(buckets), len(ids)
    # First the likely row, by tag alone; then the proof. Each pass prefetches for itself.
    for i in range(count):
        if i + AHEAD < count:
            prefetch(buckets, _home(mix(uint64(ids[i + AHEAD])), size))
        hashed = mix(uint64(ids[i]))
        at, tag = _home(hashed, size), _tag(hashed, mask)
        while buckets[at] != 0 and buckets[at] & ~mask != tag:
            at = _after(at, size)
        rows[i] = (buckets[at] & mask) - 1
    for i in range(count):
        if i + AHEAD < count:
            prefetch(row_ids, rows[i + AHEAD])
        if rows[i] < 0 or row_ids[rows[i]] == ids[i]:
            continue
        hashed = mix(uint64(ids[i]))
        at, tag = _home(hashed, size), _tag(hashed, mask)
        while buckets[at] != 0 and (
            buckets[at] & ~mask != tag or row_ids[(buckets[at] & mask) - 1] != ids[i]
        ):
            at = _after(at, size)
        rows[i] = (buckets[at] & mask) - 1


@kernel(writes(uint32), int64, reads(int64), reads(int64))
def _insert(buckets: np.ndarray, mask: int, row_ids: np.ndarray, rows: np.ndarray) -> None:
    size = len(buckets)
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch(buckets, _home(mix(uint64(row_ids[rows[i + AHEAD]])), size))
        hashed = mix(uint64(row_ids[rows[i]]))
        at = _home(hashed, size)
        while buckets[at] != 0:
            at = _after(at, size)
        buckets[at] = _tag(hashed, mask) | (rows[i] + 1)


@kernel(writes(uint32), int64, reads(int64), reads(int64))
def _delete(buckets: np.ndarray, mask: int, row_ids: np.ndarray, rows: np.ndarray) -> None:
    size = len(buckets)
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch(buckets, _home(mix(uint64(row_ids[rows[i + AHEAD]])), size))
        hole = _home(mix(uint64(row_ids[rows[i]])), size)
        while buckets[hole] & mask != rows[i] + 1:
            hole = _after(hole, size)
        # Later entries move back into the hole, so that no tombstones build up.
        at = _after(hole, size)
        while buckets[at] != 0:
            home = _home(mix(uint64(row_ids[(buckets[at] & mask) - 1])), size)
            stays = hole < home <= at if hole < at else (home > hole or home <= at)
            if not stays:
                buckets[hole] = buckets[at]
                hole = at
            at = _after(at, size)
        buckets[hole] = 0


def _buckets(size: int) -> tuple[np.ndarray, int]:
    """An empty array of buckets, and the mask of their row bits."""
    return np.zeros(size, np.uint32), (1 << size.bit_length()) - 1


class HashIndex:
    """Grows without a pause: a larger array is filled bit by bit while the old one serves.

    It stores no ids. Callers pass `row_ids`, the id of each row number.
    """

    def __init__(self) -> None:
        self._current = _buckets(64)
        self._next: tuple[np.ndarray, int] | None = None
        self._moved = 0  # rows below this number are in _next too

    @property
    def nbytes(self) -> int:
        return self._current[0].nbytes + (self._next[0].nbytes if self._next else 0)

    def find(self, row_ids: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Each id's row, or -1."""
        rows = np.empty(len(ids), np.int64)
        _find(*self._current, row_ids, ids, rows)
        return rows

    def make_room(self, row_ids: np.ndarray, in_use: np.ndarray, new_rows: int) -> None:
        """Prepares for `new_rows` numbers after those of `in_use` (non-zero: it is indexed)."""
        end, size = len(in_use), len(self._current[0])
        needed = end + new_rows
        if needed > MAX_ROWS:
            raise InputError(
                f"A table has outgrown the {MAX_ROWS:,} rows that one parameter server can hold. "
                "Raise --num-ps, or use --embedding-store redis."
            )
        if needed <= size * _GROW_AT_LOAD:
            return
        if self._next is None or needed > len(self._next[0]) * _GROW_AT_LOAD:
            wanted = int(needed / _GROW_AT_LOAD * _GROWTH)
            self._next, self._moved = _buckets(min(wanted, 2**32 - 1)), 0
        urgent = needed > size * _MAX_LOAD
        stop = end if urgent else min(end, self._moved + new_rows * _MOVES_PER_NEW_ROW)
        _insert(*self._next, row_ids, np.flatnonzero(in_use[self._moved : stop]) + self._moved)
        self._moved = stop
        if stop == end:
            self._current, self._next = self._next, None

    def insert(self, row_ids: np.ndarray, rows: np.ndarray) -> None:
        _insert(*self._current, row_ids, rows)
        if self._next:
            _insert(*self._next, row_ids, rows[rows < self._moved])

    def delete(self, row_ids: np.ndarray, rows: np.ndarray) -> None:
        _delete(*self._current, row_ids, rows)
        if self._next:
            _delete(*self._next, row_ids, rows[rows < self._moved])


@kernel(reads(int64), writes(int64), writes(int64))
def _group(ids: np.ndarray, buckets: np.ndarray, firsts: np.ndarray) -> None:
    for i in range(len(ids)):
        at = _home(mix(uint64(ids[i])), len(buckets))
        while buckets[at] != 0 and ids[buckets[at] - 1] != ids[i]:
            at = _after(at, len(buckets))
        if buckets[at] == 0:
            buckets[at] = i + 1
        firsts[i] = buckets[at] - 1


def group(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct id first occurs, and for each occurrence which distinct id it is."""
    firsts = np.empty(len(ids), np.int64)
    _group(ids, np.zeros(2 * len(ids) + 1, np.int64), firsts)
    is_first = firsts == np.arange(len(ids))
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[firsts]
