"""`predict MODEL.onnx`: no job, only ONNX Runtime in this process."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from time import monotonic
from typing import Any

import pyarrow as pa

from elasticdl.client.display import open_display
from elasticdl.client.flags import declared, flag_of
from elasticdl.client.options import FormatOptions
from elasticdl.client.submission import data_options
from elasticdl.data.index import build_manifest
from elasticdl.data.reader import open_reader
from elasticdl.errors import InputError
from elasticdl.job.plan import Plan
from elasticdl.job.status import Status
from elasticdl.model.onnx_predictor import OnnxPredictor
from elasticdl.model.prediction_files import prediction_table, require_columns, write_predictions
from elasticdl.worker.batches import Batches

BATCH_SIZE = 256
ROW_GROUP_RECORDS = 16_384

_HONOURED = {*declared(FormatOptions), "minibatch_size", "output", "quiet"}


def predict_with_onnx(
    model: str, data: str, kept: tuple[str, ...], provider: str | None, options: Mapping[str, Any]
) -> Status:
    for keyword in options.keys() - _HONOURED:
        raise InputError(f"An .onnx file runs in this process, so drop {flag_of(keyword)}.")
    if (batch_size := options.get("minibatch_size", BATCH_SIZE)) < 1:
        raise InputError(f"--minibatch-size must be greater than 0. Received: {batch_size}")
    predictor = OnnxPredictor(model, provider, kept)
    with (
        tempfile.TemporaryDirectory() as cache,
        open_display(quiet=options.get("quiet", False)) as display,
    ):
        manifest = build_manifest(data, data_options(options), cache)
        if as_text := manifest.options_to_keep_text(predictor.text_names):
            manifest = build_manifest(data, as_text, cache)
        require_columns(manifest, kept)
        for notice in (*manifest.notes, *predictor.notices):
            display.say(notice)
        plan = Plan(manifest.records, batch_size)
        batches, started = Batches(open_reader(manifest), manifest, plan, None), monotonic()
        status = Status(
            name=os.path.basename(model),
            state="running",
            kind="predict",
            records_total=plan.records,
        )

        def tables() -> Iterator[pa.Table]:
            group = max(1, ROW_GROUP_RECORDS // batch_size)
            for first in range(0, plan.batches, group):
                pieces = []
                for number in range(first, min(first + group, plan.batches)):
                    records = batches.read(number, plan.batches)
                    outputs = predictor.predict(records.columns, records.locate)
                    pieces.append(prediction_table(records.table(), kept, outputs))
                yield pa.concat_tables(pieces)
                done = min((first + group) * batch_size, plan.records)
                rate = done / (monotonic() - started)
                display.show(status.replace(records_done=done, records_per_second=rate))

        output = options["output"]
        write_predictions(tables(), output)
        display.say(f"Wrote {plan.records:,} predictions to {output}, on {predictor.provider}.")
    return status.replace(state="succeeded", records_done=plan.records, output=output)
