"""Rows in Redis, behind a write-back cache. One thread writes; any thread fetches its misses."""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from elasticdl.checkpoint.chain import Chain
from elasticdl.checkpoint.schema import Schema
from elasticdl.errors import ElasticDLError, StorageError, TableStoreBusyError
from elasticdl.job.tensors import Ids
from elasticdl.storage import Store
from elasticdl.tables.redis_keys import Catalog, JobKeys
from elasticdl.tables.redis_link import RedisLink
from elasticdl.tables.redis_mirror import RedisMirror
from elasticdl.tables.redis_settings import RedisSettings
from elasticdl.tables.row_cache import CachedRows, RowCache
from elasticdl.tables.row_store import TableStats

_AUDIT_SECS = 5.0  # so that readers get their rows back even while nothing trains
_RETRY_SECS = 0.2
_WAIT_SECS = 0.5  # for room or for a repair, before the caller is told to come back
_FETCH_ATTEMPTS = 3
_REDIS_BYTES_PER_ROW = 90  # beyond the record: field, headers and the hash table's entry
_FULL = "the cache is full of rows that are on their way to Redis; raise --embedding-cache"

log = logging.getLogger(__name__)


class RedisStore:
    def __init__(
        self, schema: Schema, partitions: Sequence[int], store: Store, settings: RedisSettings
    ) -> None:
        self._cache = RowCache(schema, settings.cache_bytes)
        self.lock, self.resident = self._cache.lock, self._cache.resident
        self._schema, self._partitions, self._store = schema, partitions, store
        self._settings, self._link = settings, RedisLink(settings)
        catalog = Catalog.of(store.url, schema, settings.namespace)
        self._mirror = RedisMirror(self._link, JobKeys(settings.job_name), catalog, schema)
        self._uses: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()
        self._background = ThreadPoolExecutor(1, "redis-fetch")
        self._background_fetch: Future[None] | None = None

        self._changed = threading.Condition(self.lock)  # guards what follows
        self._target: Chain | None = None
        self._published: Chain | None = None
        self._passes = 0
        self._trouble: str | None = None
        self._failure: Exception | None = None
        self._is_closed = False
        self._work = threading.Event()
        self._audit_at = 0.0

    @property
    def wants_snapshot(self) -> bool:
        with self.lock:
            return self._cache.wants_snapshot

    @property
    def waiting_reason(self) -> str | None:
        with self.lock:
            return self._trouble or (_FULL if self._cache.is_full else None)

    def restore(self, chain: Chain) -> None:
        """Needs no answer from Redis: rows are checked against their stamps when they are used."""
        size = sum(file.bytes_for(self._partitions) for file in chain.files)
        self._cache.is_whole = size <= self._cache.budget_bytes and self._preload(chain)
        self._mirror.start_from(chain.versions(self._partitions))

    @contextmanager
    def holding(self, ids: Ids) -> Iterator[None]:
        """Never waits for Redis, since the caller holds up every other batch."""
        with self.lock:
            self._cache.require_room_for(ids)
            if not self._cache.holds(ids):
                self._raise_failure()
                if self._background_fetch is None or self._background_fetch.done():
                    kept = {key: each.copy() for key, each in ids.items()}  # they may be borrowed
                    self._background_fetch = self._background.submit(self._fetch_quietly, kept)
                raise TableStoreBusyError(self._trouble or "fetching rows from Redis")
            yield
            self._cache.evict()

    def prefetch(self, ids: Ids, *, training: bool) -> None:
        with self._changed:
            self._raise_failure()
            self._cache.require_room_for(ids)
            if training and not self._changed.wait_for(lambda: not self._cache.is_full, _WAIT_SECS):
                raise TableStoreBusyError(self._trouble or _FULL)
        self._fetch(ids)

    def captured(self, version: str) -> None:
        self._cache.captured(version)

    def publish(self, files: Sequence[str]) -> None:
        """Waits, through any outage, until Redis has been seen to hold the chain."""
        chain = Chain(self._store, files, self._schema, reusing=self._target)
        with self._changed:
            is_first, self._target = self._target is None, chain
            if is_first:  # not at restore: a shard that is given up before this must not write
                threading.Thread(target=self._keep, name="redis-write", daemon=True).start()
            self._work.set()
            while self._published is not chain and not self._is_closed:
                self._raise_failure()
                self._changed.wait()

    def stats(self) -> dict[str, TableStats]:
        """The bytes are an estimate of what the rows take in Redis."""
        stats: dict[str, TableStats] = {}
        with self.lock:
            for rows in self.resident:
                key, count = rows.row_set.table.key, rows.in_redis + rows.created.total()
                hit_rate = 1 - self._misses[key] / self._uses[key] if self._uses[key] else None
                first = stats.get(key, TableStats(count, 0, hit_rate))
                size = count * (4 * rows.row_set.width + _REDIS_BYTES_PER_ROW)
                stats[key] = first._replace(bytes=first.bytes + size)
        return stats

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._work.set()

    def _preload(self, chain: Chain) -> bool:
        """True if every record fitted."""
        for rows in self.resident:
            for partition in self._partitions:
                for records in chain.records(rows.row_set, partition):
                    with self.lock:
                        rows.load(records)
                        if not self._cache.has_room_to_preload:
                            return False
        return True

    def _raise_failure(self) -> None:
        if self._is_closed:
            raise TableStoreBusyError("this server no longer holds the shard")
        if self._failure:
            raise self._failure

    # Fetching

    def _fetch(self, ids: Ids) -> None:
        for attempt in range(_FETCH_ATTEMPTS):
            with self.lock:
                missed = [] if self._cache.is_whole else self._cache.misses(ids)
                passes = self._passes
                if attempt == 0:
                    self._count(ids, missed)
            if not missed or self._fetch_missed(missed):
                return
            if attempt:  # the first time, a publication may just have overtaken the read
                with self._changed:
                    self._work.set()
                    self._changed.wait_for(lambda seen=passes: self._passes > seen, _WAIT_SECS)  # type: ignore[misc]
        raise TableStoreBusyError(
            self._trouble or "rebuilding rows in Redis from the job directory"
        )

    def _fetch_missed(self, missed: list[tuple[CachedRows, np.ndarray]]) -> bool:
        """False if some stamp was not the expected one. The other partitions' rows are kept."""
        try:
            reading = self._mirror.read([(rows.row_set.number, ids) for rows, ids in missed])
        except TableStoreBusyError:
            self._work.set()
            raise
        with self.lock:
            unexpected = self._mirror.unexpected(reading)
            for (rows, ids), found in zip(missed, reading.found, strict=True):
                is_usable = rows.pool.find(ids) < 0  # another thread may have been faster
                if unexpected:
                    is_usable &= ~np.isin(found.partitions, unexpected)
                words = found.words(is_usable & found.present, rows.row_set.width)
                self._cache.admit(rows, ids[is_usable], found.present[is_usable], words)
            self._cache.evict()
        return not unexpected

    def _fetch_quietly(self, ids: Ids) -> None:
        try:
            self._fetch(ids)
        except TableStoreBusyError:
            pass  # whoever needs the rows asks again
        except Exception as error:
            self._fail(error)

    def _count(self, ids: Ids, missed: list[tuple[CachedRows, np.ndarray]]) -> None:
        self._uses.update({key: len(wanted) for key, wanted in ids.items()})
        for rows, missing in missed:
            if not rows.row_set.is_counts:
                self._misses[rows.row_set.table.key] += len(missing)

    # Writing

    def _keep(self) -> None:
        """Publishes, repairs and audits: each is one pass that makes Redis equal the target."""
        failing_since: float | None = None
        while not self._is_closed and not self._failure:
            self._work.clear()
            try:
                self._synchronize()
                failing_since = None
                self._work.wait(_AUDIT_SECS)
            except TableStoreBusyError as error:
                failing_since = failing_since or time.monotonic()
                self._endure(str(error), time.monotonic() - failing_since)
            except Exception as error:
                self._fail(error)
        self._background.shutdown(wait=False)
        self._link.close()

    def _synchronize(self) -> None:
        chain, rebuilds = self._target, self._mirror.rebuilds
        assert chain
        # Only a look shows what Redis has lost since it was written.
        is_routine = chain is not self._published and time.monotonic() < self._audit_at
        sizes = None
        if not (is_routine and self._mirror.advance(chain)):
            sizes = self._mirror.synchronize(chain)
            self._audit_at = time.monotonic() + _AUDIT_SECS
        if rebuilds := self._mirror.rebuilds - rebuilds:
            log.info("Built %d partitions in Redis from the job directory", rebuilds)
        (version,) = chain.versions(self._partitions[:1]).values()
        with self._changed:
            self._cache.release(version)
            for rows, size in zip(self.resident, sizes or (), strict=False):
                rows.in_redis = size
            self._published, self._trouble = chain, None
            self._passes += 1
            self._changed.notify_all()

    def _endure(self, trouble: str, seconds: float) -> None:
        if self._trouble is None:
            log.warning("%s", trouble)
        self._trouble = trouble
        if self._settings.url and seconds > self._settings.patience_secs:
            self._fail(
                StorageError(
                    f"{trouble}. Gave up after {seconds:.0f} s. Bring it back, or name another "
                    "with --embedding-store, then resume: every row is in the job directory."
                )
            )
        time.sleep(random.uniform(0.5, 1.5) * _RETRY_SECS)

    def _fail(self, error: Exception) -> None:
        log.error("%s", error, exc_info=not isinstance(error, ElasticDLError))
        with self._changed:
            self._failure = error
            self._changed.notify_all()
