"""A module's `custom_data_reader`. It is read once, into the job's cache, like a gzip file."""

import inspect
import itertools
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from elasticdl.data.arrays import from_numpy, plain_batch
from elasticdl.data.formats.recordio import RecordIoSource
from elasticdl.data.formats.source import Source
from elasticdl.data.index import index_sources
from elasticdl.data.limits import BATCH_BYTES
from elasticdl.data.listing import list_files, stat_file
from elasticdl.data.manifest import Manifest
from elasticdl.data.names import RAW_COLUMN
from elasticdl.data.options import DataOptions
from elasticdl.errors import InputError
from elasticdl.model.feed import Metadata
from elasticdl.model.user_code import user_code

RECORDS_PER_TASK = 65_536
_MOST_ROWS = 4096


class Shard(NamedTuple):
    name: str
    start: int
    end: int
    indices: None = None


@dataclass(frozen=True)
class Task:
    """Has the fields of both generations."""

    shard: Shard
    shard_name: str
    start: int
    end: int


class RecordIODataReader:
    """Each file under `data_dir` is a shard."""

    records_output_types = tf.string
    metadata = Metadata(None, None)

    def __init__(self, data_dir: str, **_: Any) -> None:
        self._data_dir = data_dir

    def create_shards(self) -> list[tuple[str, int, int]]:
        files = list_files(self._data_dir)
        return [(file.url, 0, sum(1 for _ in _records_in(file.url))) for file in files]

    def read_records(self, task: Task) -> Iterator[bytes]:
        return itertools.islice(_records_in(task.shard_name), task.start, task.end)


def _records_in(url: str) -> Iterator[bytes]:
    file = stat_file(url)
    if file is None:
        raise InputError(f"{url} does not exist. A shard's name must be the path of its file.")
    return RecordIoSource([file], DataOptions()).records()


def open_custom_reader(make: Callable[..., Any], origin: str, options: DataOptions) -> Any:
    with user_code("custom_data_reader()", InputError):
        parameters = inspect.signature(make).parameters.values()
        takes_size = any(
            p.name == "records_per_task" or p.kind == p.VAR_KEYWORD for p in parameters
        )
        size = {"records_per_task": RECORDS_PER_TASK} if takes_size else {}
        return make(origin, **{**size, **options.reader_params})


def index_custom(
    make: Callable[..., Any],
    origin: str,
    options: DataOptions,
    cache_url: str,
    like: Manifest | None = None,
) -> Manifest:
    reader, turn = open_custom_reader(make, origin, options), threading.Lock()
    with user_code("The reader's create_shards()", InputError):
        given = reader.create_shards()
        if isinstance(given, Mapping):
            given = [(name, *span) for name, span in given.items()]
        shards = [Shard(name, int(start), int(start + count)) for name, start, count in given]
    own = options.model_copy(update={"reader_params": {}})
    sources = [_ShardSource(reader, shard, turn, own) for shard in shards]
    return index_sources(origin, sources, options, cache_url, like=like)


class _ShardSource(Source):
    format = "custom"

    def __init__(self, reader: Any, shard: Shard, turn: Any, options: DataOptions) -> None:
        super().__init__((), options)
        self.origin, self.first_row = str(shard.name), shard.start
        self._reader, self._shard, self._turn = reader, shard, turn
        self._reading = secrets.token_hex(8)

    def identity(self) -> object:
        """Nothing says that two readings give the same bytes, so each has files of its own."""
        return self._reading

    def batches(self, types: Mapping[str, str], threads: int) -> Iterator[pa.RecordBatch]:
        shard, count, size = self._shard, 0, 16
        # The user's reader need not be safe in threads.
        with self._turn, user_code(f"Reading {self.origin}", InputError):
            given = self._reader.read_records(Task(shard, shard.name, shard.start, shard.end))
            records = (record for record in given if record is not None)
            while chunk := list(itertools.islice(records, size)):
                batch = plain_batch(pa.RecordBatch.from_pydict(self._columns(chunk)), self.origin)
                count += len(chunk)
                size = min(BATCH_BYTES * len(chunk) // (batch.nbytes + 1) + 1, _MOST_ROWS)
                yield batch
        if count != shard.end - shard.start:
            raise InputError(
                f"create_shards() says that {self.origin} has {shard.end - shard.start} records "
                f"from {shard.start} on, but read_records() gave {count}. Make them agree."
            )

    def _columns(self, records: list[Any]) -> dict[str, pa.Array]:
        first = records[0]
        if isinstance(first, Mapping):
            self.is_sparse = True
            keys = dict.fromkeys(itertools.chain.from_iterable(records))
            return {key: _array([record.get(key) for record in records]) for key in keys}
        if isinstance(first, bytes | str) or not hasattr(first, "__len__"):
            return {RAW_COLUMN: _array(records)}
        kind = getattr(self._reader, "records_output_types", None)
        values = np.array([list(record) for record in records], object)
        if values.ndim != 2:
            raise InputError(
                f"The records of {self.origin} are not vectors of one length. Give bytes, a "
                "vector of values, or a dict of columns."
            )
        names = getattr(getattr(self._reader, "metadata", None), "column_names", None)
        if not names or len(names) != values.shape[1]:
            names = [f"column_{index}" for index in range(values.shape[1])]
        return {name: _typed(column, kind) for name, column in zip(names, values.T, strict=True)}


def _array(values: list[Any]) -> pa.Array:
    first = next((value for value in values if value is not None), None)
    if not isinstance(first, np.ndarray) or first.ndim <= 1:
        return pa.array(values)
    is_absent = np.array([value is None for value in values])
    tensors = from_numpy(np.stack([value for value in values if value is not None]))
    return tensors.take(pa.array(np.cumsum(~is_absent) - 1, mask=is_absent))


def _typed(values: np.ndarray, kind: Any) -> pa.Array:
    if not isinstance(kind, tf.DType):
        return pa.array(values.tolist())
    if kind == tf.string:
        return pa.array([v if isinstance(v, bytes | str) else str(v) for v in values])
    return pa.array(values.astype(kind.as_numpy_dtype))
