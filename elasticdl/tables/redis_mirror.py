"""The stamp rules: keeps a shard's hashes equal to a committed chain, and trusts no other state.

A hash at rest is stamped with the version of the snapshot that it equals. Versions are random,
and so is the part of a stamp that names one attempt at writing, so no stamp has two meanings.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from elasticdl.checkpoint.chain import Chain
from elasticdl.checkpoint.schema import Schema
from elasticdl.checkpoint.snapshot import RowPiece
from elasticdl.errors import TableStoreBusyError
from elasticdl.tables.redis_keys import REBUILDING, UPDATING, Catalog, JobKeys, Reading
from elasticdl.tables.redis_link import Command, Link, Request

_PARTITIONS_AT_ONCE = 32  # an interrupted rebuild starts only these again
_PIPELINE_BYTES = 1 << 21
_CHUNK_ROWS = 4096  # a script blocks its node
_PURGE_ROWS = 64
_PURGED_PER_WRITTEN_ROW = 2  # so that the purge outruns a table's growth


@dataclass
class _Rewrite:
    """One attempt to bring one hash up to date."""

    partition: int
    stamp: bytes  # what the next command must find
    attempt: bytes
    version: bytes
    skip: int  # files of the history that the hash holds already; 0 for a rebuild
    rows: int = 0
    _chunks: int = 0

    def advance(self) -> tuple[bytes, bytes]:
        self._chunks += 1
        predecessor, self.stamp = self.stamp, b"%b.%d" % (self.attempt, self._chunks)
        return predecessor, self.stamp


class RedisMirror:
    """One thread at a time may write, and any number may read."""

    def __init__(self, link: Link, keys: JobKeys, catalog: Catalog, schema: Schema) -> None:
        self.rebuilds = 0
        self._link, self._keys, self._catalog, self._schema = link, keys, catalog, schema
        # By partition: the published version and, while the next is being written, that version
        # and the attempts at it. They differ only in rows that cannot have left the cache yet.
        self._expected: dict[int, frozenset[bytes]] = {}

    def start_from(self, versions: dict[int, str]) -> None:
        self._expected = {p: frozenset([version.encode()]) for p, version in versions.items()}

    def read(self, wanted: Sequence[tuple[int, np.ndarray]]) -> Reading:
        return self._keys.read(self._link, wanted, self._schema.partitions)

    def unexpected(self, reading: Reading) -> list[int]:
        """The partitions whose rows must not be used. Ask at the moment of using them."""
        return [p for p, stamp in reading.stamps.items() if not self._is_expected(p, stamp)]

    def advance(self, chain: Chain) -> bool:
        """Writes the chain's new deltas without a look first. True if every hash took them."""
        rewrites, nonce = [], _nonce()
        for partition, expected in self._expected.items():
            rewrites.append(_plan(partition, min(expected), chain, nonce))
            if len(expected) > 1 or not rewrites[-1].skip:
                return False
        if not self._rewrite(chain, [each for each in rewrites if each.stamp != each.version]):
            return False
        self._expected = {each.partition: frozenset([each.version]) for each in rewrites}
        return True

    def synchronize(self, chain: Chain) -> list[int]:
        """Returns once every hash has been seen to equal the chain, with each row set's size."""
        found = self._keys.catalog_of(self._link, self._catalog.job_dir, self._catalog.namespace)
        if found != self._catalog:
            self._keys.write_catalog(self._link, self._catalog)
        rewrites, sizes = self._survey(chain)
        if rewrites:
            if not all(rewrite.skip for rewrite in rewrites):
                self._link.require_no_eviction()
            self._rewrite(chain, rewrites)
            rewrites, sizes = self._survey(chain)
        if rewrites:
            raise TableStoreBusyError(f"Redis lost writes to {len(rewrites)} partitions")
        return sizes

    def _is_expected(self, partition: int, stamp: bytes) -> bool:
        return stamp.partition(b".")[0] in self._expected[partition]

    def _survey(self, chain: Chain) -> tuple[list[_Rewrite], list[int]]:
        partitions, row_sets = list(self._expected), len(self._schema.row_sets)
        replies = self._link.execute([self._keys.survey(p, row_sets) for p in partitions])
        rewrites, nonce = [], _nonce()
        for partition, (stamp, *_) in zip(partitions, replies, strict=True):
            rewrite = _plan(partition, stamp or b"", chain, nonce)
            if stamp == rewrite.version:
                self._expected[partition] = frozenset([stamp])
            else:
                rewrites.append(rewrite)
        sizes = np.sum([[int(size or 0) for size in reply[1:]] for reply in replies], axis=0)
        return rewrites, sizes.tolist()

    def _rewrite(self, chain: Chain, rewrites: list[_Rewrite]) -> bool:
        """True if every command found the stamp that it needed."""
        pipeline: list[Request] = []
        size, is_applied = 0, True
        for at in range(0, len(rewrites), _PARTITIONS_AT_ONCE):
            for command in self._commands(chain, rewrites[at : at + _PARTITIONS_AT_ONCE]):
                pipeline.append(command)
                size += command.size
                if size >= _PIPELINE_BYTES:
                    is_applied &= all(self._link.execute(pipeline))
                    pipeline, size = [], 0
        return all(self._link.execute(pipeline)) and is_applied

    def _commands(self, chain: Chain, rewrites: list[_Rewrite]) -> Iterator[Request]:
        keys = self._keys
        for rewrite in rewrites:
            is_routine = rewrite.skip and self._is_expected(rewrite.partition, rewrite.stamp)
            coming = {rewrite.version, rewrite.attempt} if is_routine else {rewrite.version}
            self._expected[rewrite.partition] |= coming
            if not rewrite.skip:
                self.rebuilds += 1
                yield keys.clear(rewrite.partition, *rewrite.advance())
        last: dict[int, RowPiece] = {}  # held back, since the last chunk brings the version
        for row_set in self._schema.row_sets:  # in the order of the files
            for rewrite in rewrites:
                partition = rewrite.partition
                for records in chain.records(row_set, partition, rewrite.skip):
                    rewrite.rows += len(records.ids)
                    for at in range(0, len(records.ids), _CHUNK_ROWS):
                        if partition in last:
                            yield keys.write(partition, *rewrite.advance(), None, last[partition])
                        chunk = records.between(at, at + _CHUNK_ROWS)
                        last[partition] = RowPiece(row_set, partition, chunk)
        for rewrite in rewrites:
            partition, stamps = rewrite.partition, (rewrite.stamp, rewrite.version)
            yield keys.write(partition, *stamps, chain.step, last.get(partition))
            if rewrite.skip:
                yield from self._purges(rewrite, chain.step)

    def _purges(self, rewrite: _Rewrite, step: int) -> Iterator[Command]:
        horizons = {
            row_set.number: step - steps
            for row_set in self._schema.row_sets
            if (steps := row_set.table.expire_after_steps) is not None and step > steps
        }
        count = _PURGE_ROWS + _PURGED_PER_WRITTEN_ROW * rewrite.rows if horizons else 0
        for at in range(0, count, _CHUNK_ROWS):
            size = min(count - at, _CHUNK_ROWS)
            yield self._keys.purge(rewrite.partition, rewrite.version, size, horizons)


def _nonce() -> bytes:
    return secrets.token_hex(8).encode()


def _plan(partition: int, stamp: bytes, chain: Chain, nonce: bytes) -> _Rewrite:
    """A hash that is at a version of this history, or between two, needs only the later files."""
    history = chain.history(partition)

    def version_after(files: int) -> bytes:
        return history[files - 1].lineage[partition].version.encode()

    def files_up_to(version: bytes) -> int:
        return next((n for n in range(len(history), 0, -1) if version_after(n) == version), 0)

    bounds = stamp.split(b":")[1:3] if stamp.startswith(UPDATING) else [stamp]
    version = version_after(len(history))
    if not all(skips := list(map(files_up_to, bounds))):
        return _Rewrite(partition, stamp, REBUILDING + nonce, version, skip=0)
    attempt = UPDATING + b":".join([bounds[0], version, nonce])
    return _Rewrite(partition, stamp, attempt, version, skips[0])
