"""A model's outputs as rows of a CSV or Parquet file. Needs no TensorFlow."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from elasticdl.data.manifest import Manifest
from elasticdl.data.names import find_name
from elasticdl.errors import InputError
from elasticdl.storage import open_store, split_url
from elasticdl.storage.spool import Spool


def require_columns(manifest: Manifest, keep_columns: Sequence[str]) -> None:
    names = [column.name for column in manifest.columns]
    for name in keep_columns:
        if not find_name(name, names):
            raise InputError(
                f'--keep-columns names "{name}", which is not in {manifest.source}. '
                f"It has: {', '.join(names)}."
            )


def prediction_table(
    records: pa.RecordBatch, keep_columns: Sequence[str], outputs: Mapping[str, np.ndarray]
) -> pa.Table:
    """The kept columns, then one column per output: a value, or a list if it has several."""
    columns = {name: records.column(find_name(name, records.schema.names)) for name in keep_columns}
    for name, output in outputs.items():
        values = np.asarray(output)
        if values.shape[:1] != (records.num_rows,):
            raise InputError(
                f'The output "{name}" has shape {values.shape} for {records.num_rows} records. '
                "To be predicted, an output needs one row per record."
            )
        name = "prediction" if len(outputs) == 1 and name.startswith("output") else name
        columns[f"{name}_predicted" if name in columns else name] = _column(values)
    return pa.table(columns)


def _column(values: np.ndarray) -> pa.Array:
    if values.dtype.name in ("bfloat16", "float16"):
        values = values.astype(np.float32)
    column = pa.array(values.reshape(-1))
    if values.size != len(values):
        for size in reversed(values.shape[1:]):
            offsets = np.arange(0, len(column) + 1, size, dtype=np.int32)
            column = pa.ListArray.from_arrays(offsets, column)
    return column


def write_predictions(tables: Iterable[pa.Table], output: str) -> None:
    """Streams the file, which appears whole or not at all."""
    folder, name = split_url(output)
    encode = _csv if name.lower().endswith(".csv") else _parquet
    open_store(folder).write(name, encode(tables))


def _parquet(tables: Iterable[pa.Table]) -> Iterator[bytes]:
    spool, writer = Spool(), None
    for table in tables:
        writer = writer or pq.ParquetWriter(spool, table.schema, compression="zstd")
        writer.write_table(table)
        yield from spool.drain()
    if writer:
        writer.close()
    yield from spool.drain()


def _csv(tables: Iterable[pa.Table]) -> Iterator[bytes]:
    for position, table in enumerate(tables):
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
        if position == 0:
            writer.writerow(table.column_names)
        writer.writerows(zip(*map(_cells, table.columns), strict=True))
        yield text.getvalue().encode()


def _cells(column: pa.ChunkedArray) -> list[object]:
    if pa.types.is_floating(column.type):
        return column.cast(pa.string()).to_pylist()  # the shortest digits that give the same float
    return list(map(_cell, column.to_pylist()))


def _cell(value: object) -> object:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return json.dumps(value, default=_cell) if isinstance(value, list) else value
