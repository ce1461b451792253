"""A bounded write-back cache of rows. No I/O; callers hold its lock.

A changed row is pinned until the snapshot that holds it has been published. An update is never
refused, since a cut may need it. Instead, new batches wait while too much is pinned, so the cache
can pass its budget by the batches in flight.
"""

import threading
from collections import Counter

import numpy as np

from elasticdl.checkpoint.schema import RowSet, Schema
from elasticdl.errors import InputError
from elasticdl.job.tensors import Ids, Texts
from elasticdl.tables.resident_rows import ResidentRows

# Shares of the budget.
_SNAPSHOT_AT = 0.75  # changed since the last capture; each snapshot writes the hot rows again
_FULL_AT = 0.97  # pinned
_PRELOAD_TO = 0.75
_EVICT_TO = 0.875
_MAX_STEP = 0.5

_ABSENT = 8  # a flag: Redis has no record for this id
_INDEX_BYTES_PER_ROW = 8
_TEXT_BYTES_PER_ROW = 32  # a guess; only changed rows have their text


class CachedRows(ResidentRows):
    def __init__(self, row_set: RowSet, lock: threading.RLock) -> None:
        super().__init__(row_set, lock)
        self.next_capture = 1
        self.pinned: Counter[int] = Counter()  # rows, by the capture that has their last change
        self.created: Counter[int] = Counter()  # rows that Redis lacks, by their first capture
        self.in_redis = 0  # rows
        self.last_use = self.pool.add_column(np.int64)
        self._capture_of = self.pool.add_column(np.uint32)  # 0: unchanged since it was loaded
        self._published = 0
        self.row_bytes = (
            self.pool.row_bytes + _INDEX_BYTES_PER_ROW + _TEXT_BYTES_PER_ROW * row_set.has_texts
        )

    def admit(self, ids: np.ndarray, present: np.ndarray, words: np.ndarray) -> np.ndarray:
        """Takes Redis's answer about ids that have no row here. Returns their rows."""
        rows = self.pool.add(ids)
        self.pool.records[rows[present]] = words
        self.pool.flags[rows[~present]] |= _ABSENT
        return rows

    def change(
        self, ids: np.ndarray, step: int, texts: Texts | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        before = len(self.pool)
        rows, fresh = super().change(ids, step, texts)
        absent = int(np.count_nonzero(self.pool.flags[rows[fresh]] & _ABSENT))
        self.created[self.next_capture] += absent + len(self.pool) - before
        self.pool.flags[rows[fresh]] &= ~np.uint8(_ABSENT)
        newly = rows[self._capture_of.array[rows] != self.next_capture]
        self._unpin(newly)
        self._capture_of.array[newly] = self.next_capture
        self.pinned[self.next_capture] += len(newly)
        return rows, fresh

    def remove(self, rows: np.ndarray) -> None:
        self._unpin(rows)
        super().remove(rows)

    def capture(self) -> None:
        super().capture()
        self.next_capture += 1

    def release(self, capture: int) -> None:
        self._published = capture
        for each in [each for each in self.pinned if each <= capture]:
            del self.pinned[each]
            self.in_redis += self.created.pop(each, 0)

    def clean_rows(self) -> np.ndarray:
        end = self.pool.end
        is_clean = self._capture_of.array[:end] <= self._published
        return np.flatnonzero(is_clean & (self.pool.flags[:end] != 0))

    def _unpin(self, rows: np.ndarray) -> None:
        captures = self._capture_of.array[rows]
        for capture in self.pinned:
            self.pinned[capture] -= int(np.count_nonzero(captures == capture))

    def _dead(self, rows: np.ndarray, step: int) -> np.ndarray:
        return super()._dead(rows, step) | (self.pool.flags[rows] & _ABSENT != 0)


class RowCache:
    def __init__(self, schema: Schema, budget_bytes: int) -> None:
        self.lock = threading.RLock()
        self.resident = [CachedRows(row_set, self.lock) for row_set in schema.row_sets]
        self.budget_bytes = budget_bytes
        self.is_whole = False  # it holds every record of the shard, so there are no misses
        self._by_table: dict[str, list[CachedRows]] = {}
        for rows in self.resident:
            self._by_table.setdefault(rows.row_set.table.key, []).append(rows)
        self._captures: dict[str, int] = {}  # by version, until they are published
        self._clock = 0
        self._largest_step_bytes = 0

    @property
    def wants_snapshot(self) -> bool:
        changed = sum(rows.pinned[rows.next_capture] * rows.row_bytes for rows in self.resident)
        is_filling = changed > _SNAPSHOT_AT * self.budget_bytes
        # A capture that is on its way to Redis will make room sooner than a new one could.
        is_stuck = self.is_full and not self._captures
        return is_filling or is_stuck

    @property
    def is_full(self) -> bool:
        return self._pinned_bytes > _FULL_AT * self.budget_bytes

    @property
    def has_room_to_preload(self) -> bool:
        return self._used_bytes <= _PRELOAD_TO * self.budget_bytes

    def require_room_for(self, ids: Ids) -> None:
        needed = sum(len(ids[key]) * rows.row_bytes for key in ids for rows in self._by_table[key])
        if needed > _MAX_STEP * self.budget_bytes:
            raise InputError(
                f"One step uses {needed:,} bytes of rows on a parameter server, and its cache of "
                f"{self.budget_bytes:,} bytes must hold two. Raise --embedding-cache to "
                f"{-(-8 * needed >> 20)}Mi or more, or raise --num-ps."
            )
        self._largest_step_bytes = max(self._largest_step_bytes, needed)

    def misses(self, ids: Ids) -> list[tuple[CachedRows, np.ndarray]]:
        """Marks the other rows as just used."""
        self._clock += 1
        missed = []
        for key, wanted in ids.items():
            for rows in self._by_table[key]:
                found = rows.pool.find(wanted)
                is_missing = found < 0
                rows.last_use.array[found[~is_missing]] = self._clock
                if is_missing.any():
                    missed.append((rows, wanted[is_missing]))
        return missed

    def holds(self, ids: Ids) -> bool:
        return self.is_whole or all(
            rows.pool.find(wanted).min(initial=0) >= 0
            for key, wanted in ids.items()
            for rows in self._by_table[key]
        )

    def admit(
        self, rows: CachedRows, ids: np.ndarray, present: np.ndarray, words: np.ndarray
    ) -> None:
        added = rows.admit(ids, present, words)
        rows.last_use.array[added] = self._clock

    def captured(self, version: str) -> None:
        self._captures[version] = self.resident[0].next_capture - 1

    def release(self, version: str) -> None:
        """Redis now holds this version, so the rows that have not changed since may leave."""
        if (capture := self._captures.get(version)) is None:
            return
        self._captures = {each: n for each, n in self._captures.items() if n > capture}
        for rows in self.resident:
            rows.release(capture)
        self.evict()

    def evict(self) -> None:
        """Least recently used first. Rows that batches in flight have just fetched stay."""
        used = self._used_bytes
        if used <= self.budget_bytes:
            return
        spare = used - self._pinned_bytes - 2 * self._largest_step_bytes
        excess = min(used - _EVICT_TO * self.budget_bytes, spare)
        if excess < (1 - _EVICT_TO) * self.budget_bytes / 2:
            return  # not worth a scan
        clean = [rows.clean_rows() for rows in self.resident]
        pairs = list(zip(self.resident, clean, strict=True))
        ages = np.concatenate([rows.last_use.array[its] for rows, its in pairs])
        count = int(len(ages) * excess / (used - self._pinned_bytes))
        is_evicted = np.zeros(len(ages), bool)
        is_evicted[np.argpartition(ages, min(count, len(ages) - 1))[:count]] = True
        self.is_whole, start = False, 0
        for rows, its in pairs:
            rows.remove(its[is_evicted[start : start + len(its)]])
            start += len(its)

    @property
    def _used_bytes(self) -> int:
        return sum(len(rows.pool) * rows.row_bytes for rows in self.resident)

    @property
    def _pinned_bytes(self) -> int:
        return sum(rows.pinned.total() * rows.row_bytes for rows in self.resident)
