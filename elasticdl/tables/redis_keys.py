"""A job's keys in Redis, and the commands that read and change them. See docs/tables.md."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from elasticdl.checkpoint.schema import Schema
from elasticdl.checkpoint.snapshot import RowPiece
from elasticdl.errors import InputError
from elasticdl.job.layout import partition_of
from elasticdl.job.value import Document, Value
from elasticdl.tables.redis_link import Command, Link, Request, Transaction, pack

UPDATING = b"updating:"  # starts the stamp of a hash that is between two snapshots
REBUILDING = b"rebuilding:"  # and of one that lacks rows

_BLANK_FIELD = b"$10\r\n%b\r\n" % bytes(10)  # in the wire format: a row set's number, and an id

# ARGV[1] of every script is the stamp that it must find. So a request that is late, repeated, or
# follows one that a failover has lost changes nothing, and does not answer 1.
_GUARD = b"""local key = KEYS[1]
if (redis.call('HGET', key, 'stamp') or '') ~= ARGV[1] then return 0 end
"""
_CLEAR = _GUARD + b"redis.call('UNLINK', key) redis.call('HSET', key, 'stamp', ARGV[2]) return 1"
# Redis does not undo a script that fails, so the stamp is void until the end.
_WRITE = (
    _GUARD
    + b"""redis.call('HSET', key, 'stamp', 'rebuilding:torn')
local added = 0
for i = 5, #ARGV, 2000 do
  added = added + redis.call('HSET', key, unpack(ARGV, i, math.min(i + 1999, #ARGV)))
end
if added > 0 then redis.call('HINCRBY', key, ARGV[4], added) end
if ARGV[3] ~= '' then redis.call('HSET', key, 'step', ARGV[3]) end
redis.call('HSET', key, 'stamp', ARGV[2])
return 1"""
)
# A row costs Redis twice as much through a script, so a large chunk is a plain HSET in a
# transaction. _VETO stops that if the stamp is another. Should _VETO itself be refused, the rows
# land whatever the stamp was, but it stays void unless it was the right one.
_VETO = b"""local key = KEYS[1]
if (redis.call('HGET', key, 'stamp') or '') == ARGV[1] then return end
redis.call('HSET', key, 'veto', 1) redis.call('HDEL', key, 'veto')"""
_OPEN = b"""local key = KEYS[1]
local is_next = (redis.call('HGET', key, 'stamp') or '') == ARGV[1]
redis.call('HSET', key, 'stamp', is_next and ARGV[2] or 'rebuilding:torn')
redis.call('HSETNX', key, ARGV[3], 0)
redis.call('HINCRBY', key, ARGV[3], -redis.call('HLEN', key))"""
_CLOSE = (
    _GUARD
    + b"""redis.call('HINCRBY', key, ARGV[4], redis.call('HLEN', key))
if ARGV[3] ~= '' then redis.call('HSET', key, 'step', ARGV[3]) end
redis.call('HSET', key, 'stamp', ARGV[2])
return 1"""
)
_MAX_SCRIPTED_ROWS = 128  # where the transaction's own commands cost more than they save
# Expired records count as absent, so removing them leaves the stamp true.
_PURGE = (
    _GUARD
    + b"""local horizons = {}
for i = 3, #ARGV, 2 do horizons[tonumber(ARGV[i])] = tonumber(ARGV[i + 1]) end
local page = redis.call('HSCAN', key, redis.call('HGET', key, 'cursor') or 0, 'COUNT', ARGV[2])
for i = 1, #page[2], 2 do
  local field, record = page[2][i], page[2][i + 1]
  local number = #field == 10 and struct.unpack('<I2', field)
  if horizons[number] and struct.unpack('<I4', record, #record - 3) < horizons[number] then
    redis.call('HINCRBY', key, 'rows:' .. number, -redis.call('HDEL', key, field))
  end
end
redis.call('HSET', key, 'cursor', page[1])
return 1"""
)


class CatalogTable(Value):
    number: int
    dim: int
    id_dtype: Literal["int64", "string"]
    expire_after_steps: int | None


class Catalog(Document):
    """What a reader must know to find a row."""

    job_dir: str
    namespace: str | None = None
    partitions: int
    tables: dict[str, CatalogTable]

    @classmethod
    def of(cls, job_dir: str, schema: Schema, namespace: str | None = None) -> "Catalog":
        tables = {
            each.table.key: CatalogTable(
                number=each.number,
                dim=each.table.dim,
                id_dtype=each.table.id_dtype,
                expire_after_steps=each.table.expire_after_steps,
            )
            for each in schema.row_sets
            if not each.is_counts
        }
        return cls(
            job_dir=job_dir, namespace=namespace, partitions=schema.partitions, tables=tables
        )


class Found(NamedTuple):
    """The answer about some ids of one row set."""

    partitions: np.ndarray  # of each id
    present: np.ndarray  # bool, for each id
    records: np.ndarray  # of objects: bytes where present

    def words(self, chosen: np.ndarray, width: int) -> np.ndarray:
        """The records of some ids that are present."""
        return np.frombuffer(b"".join(self.records[chosen].tolist()), "<f4").reshape(-1, width)


class Reading(NamedTuple):
    """Rows, and what each partition's hash was at the instant that they were read."""

    found: list[Found]
    stamps: dict[int, bytes]  # empty for a hash that does not exist
    steps: dict[int, bytes | None]  # if they were asked for


class JobKeys:
    def __init__(self, job_name: str) -> None:
        self._prefix = f"elasticdl:{job_name}:".encode()
        self.catalog = self._prefix + b"catalog"
        self._read_heads = functools.cache(self._read_head)

    def partition(self, partition: int) -> bytes:
        return b"%b%d" % (self._prefix, partition)

    def read_catalog(self, link: Link) -> Catalog | None:
        (content,) = link.execute([Command(self.catalog, pack(b"GET", self.catalog))])
        return Catalog.decode(content, f"The key {self.catalog.decode()}") if content else None

    def catalog_of(self, link: Link, job_dir: str, namespace: str | None) -> Catalog | None:
        """Refuses keys that belong to another job."""
        found = self.read_catalog(link)
        if found and (found.job_dir, found.namespace) != (job_dir, namespace):
            place = found.job_dir + (f" (namespace {found.namespace})" if found.namespace else "")
            raise InputError(
                f"This Redis holds the tables of another job of the same name, in {place}. "
                "Use another --job-name, or remove that job with `elasticdl delete`. If it is gone "
                f"or has moved, delete the key {self.catalog.decode()}."
            )
        return found

    def write_catalog(self, link: Link, catalog: Catalog) -> None:
        link.execute([Command(self.catalog, pack(b"SET", self.catalog, catalog.encode()))])

    def remove_all(self, link: Link, partitions: int) -> None:
        """The catalog goes last, so that an interrupted removal can be repeated."""
        for keys in (map(self.partition, range(partitions)), [self.catalog]):
            link.execute([Command(key, pack(b"UNLINK", key)) for key in keys])

    def read(
        self,
        link: Link,
        wanted: Sequence[tuple[int, np.ndarray]],
        partitions: int,
        with_steps: bool = False,
    ) -> Reading:
        """`wanted` pairs row set numbers with ids. One command per partition, whatever it holds."""
        sizes = [len(ids) for _, ids in wanted]
        ids = np.concatenate([ids for _, ids in wanted])
        homes = partition_of(ids, partitions)
        order = np.argsort(homes.astype(np.min_scalar_type(partitions)), kind="stable")
        numbers = np.repeat([number for number, _ in wanted], sizes)
        packed, size = bytes(_arguments(numbers[order], ids[order])), len(_BLANK_FIELD)
        counts = np.bincount(homes)
        asked = np.flatnonzero(counts).tolist()
        # The most frequent command of all, so it is packed by hand.
        heads, others = self._read_heads, 3 + with_steps
        tail = b"$4\r\nstep\r\n" * with_steps + b"$5\r\nstamp\r\n"
        commands, start = [], 0
        for partition, count in zip(asked, counts[asked].tolist(), strict=True):
            (key, head), stop = heads(partition), start + count * size
            command = b"*%d%b%b%b" % (count + others, head, packed[start:stop], tail)
            commands.append(Command(key, command))
            start = stop
        replies = link.execute(commands)
        stamps = dict(zip(asked, [reply.pop() or b"" for reply in replies], strict=True))
        steps = dict(zip(asked, map(list.pop, replies), strict=True)) if with_steps else {}
        records = np.empty(len(ids), object)
        flat = itertools.chain.from_iterable(replies)
        records[order] = np.fromiter(flat, object, len(ids))
        columns = (homes, records.astype(bool), records)
        spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
        found = [Found(*(column[start:stop] for column in columns)) for start, stop in spans]
        return Reading(found, stamps, steps)

    def survey(self, partition: int, row_sets: int) -> Command:
        """Answers with the stamp, then the number of records of each row set."""
        key, counters = self.partition(partition), (b"rows:%d" % n for n in range(row_sets))
        return Command(key, pack(b"HMGET", key, b"stamp", *counters))

    def clear(self, partition: int, stamp: bytes, successor: bytes) -> Command:
        return self._script(_CLEAR, partition, stamp, successor)

    def write(
        self,
        partition: int,
        stamp: bytes,
        successor: bytes,
        step: int | None,
        rows: RowPiece | None,
    ) -> Request:
        """The last chunk of a version gives its step, and may have no rows."""
        key, counter, tail, count = self.partition(partition), b"", bytearray(), 0
        if rows:
            row_set, _, (ids, words, _) = rows
            counter, count = b"rows:%d" % row_set.number, 2 * len(ids)
            tail = _arguments(row_set.number, ids, words)
        ending = (successor, b"" if step is None else b"%d" % step, counter)
        if count <= 2 * _MAX_SCRIPTED_ROWS:
            arguments = (b"EVAL", _WRITE, b"1", key, stamp, *ending)
            return Command(key, pack(*arguments, tail=tail, tail_count=count))
        midway = REBUILDING + successor
        steps = [
            self._script(_OPEN, partition, stamp, midway, counter).packed,
            pack(b"HSET", key, tail=tail, tail_count=count),
            self._script(_CLOSE, partition, midway, *ending).packed,
        ]
        return Transaction(key, self._script(_VETO, partition, stamp).packed, steps)

    def purge(self, partition: int, stamp: bytes, count: int, horizons: dict[int, int]) -> Command:
        """Looks at `count` more records, and removes those older than their row set's horizon."""
        numbers = (b"%d" % number for number in itertools.chain([count], *horizons.items()))
        return self._script(_PURGE, partition, stamp, *numbers)

    def _read_head(self, partition: int) -> tuple[bytes, bytes]:
        """The key, and what an HMGET of it has between its length and its fields."""
        key = self.partition(partition)
        return key, pack(b"HMGET", key).removeprefix(b"*2")

    def _script(self, script: bytes, partition: int, *arguments: bytes) -> Command:
        key = self.partition(partition)
        return Command(key, pack(b"EVAL", script, b"1", key, *arguments))


@functools.cache
def _template(record_bytes: int) -> tuple[bytes, np.dtype]:
    """A blank field, with a blank record unless that is empty, and the places to fill in."""
    blank = _BLANK_FIELD
    if record_bytes:
        blank += b"$%d\r\n%b\r\n" % (record_bytes, bytes(record_bytes))
    places = {
        "names": ["number", "id", "record"],
        "formats": ["<u2", "<i8", f"V{record_bytes}"],
        "offsets": [5, 7, len(blank) - record_bytes - 2],
        "itemsize": len(blank),
    }
    return blank, np.dtype(places)  # type: ignore[call-overload]


def _arguments(
    numbers: np.ndarray | int, ids: np.ndarray, words: np.ndarray | None = None
) -> bytearray:
    """Each id's field in the wire format, followed by its record if those are given."""
    blank, layout = _template(0 if words is None else words[0].nbytes)
    packed = bytearray(blank) * len(ids)
    places = np.frombuffer(packed, layout)
    places["number"], places["id"] = numbers, ids
    if words is not None:
        places["record"] = words.view(layout["record"])[:, 0]
    return packed
