"""Predictions: one file per run of batches, written whole or not at all, and joined at the end.

A piece's name and content depend on its batches alone, so doing a task twice changes nothing.
"""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from elasticdl.checkpoint.directory import PREDICTIONS_FOLDER
from elasticdl.compat.prediction import Processor
from elasticdl.errors import StorageError
from elasticdl.model.prediction_files import prediction_table, write_predictions
from elasticdl.worker.scoring import Scorer
from elasticdl.worker.workshop import Workshop

MAX_PIECE_BATCHES = 256


def predict_pieces(
    workshop: Workshop,
    scorer: Scorer,
    first_batch: int,
    end_batch: int,
    processor: Processor | None,
) -> None:
    store, scoring = workshop.directory.store, workshop.spec.scoring
    assert scoring
    size = min(workshop.scored.window_batches, MAX_PIECE_BATCHES)
    for first in range(first_batch, end_batch, size):
        name = f"{PREDICTIONS_FOLDER}{first:015}.parquet"
        if store.exists(name):
            continue
        tables = []
        for records, outputs in scorer.predict(first, min(first + size, end_batch)):
            tables.append(prediction_table(records.table(), scoring.keep_columns, outputs))
            if processor:
                processor(outputs)
        sink = pa.BufferOutputStream()
        pq.write_table(pa.concat_tables(tables), sink)
        store.write(name, memoryview(sink.getvalue()))


def join_pieces(workshop: Workshop, output: str) -> None:
    store, expected = workshop.directory.store, workshop.scored.plan.records

    def tables() -> Iterator[pa.Table]:
        rows = 0
        for name in store.list(PREDICTIONS_FOLDER):
            table = pq.read_table(pa.BufferReader(store.read(name)))
            rows += table.num_rows
            yield table
        if rows != expected:
            raise StorageError(
                f"{store.url_of(PREDICTIONS_FOLDER)} holds {rows} predictions for {expected} "
                "records, so files were lost. Delete this job and predict again."
            )

    write_predictions(tables(), output)
