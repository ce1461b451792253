"""The examples' quality beside that of `fit`.

Each example is trained once by Keras 3 `fit` on shuffled records, once by a job with 2 workers, and
once by a job whose file is sorted by label. Both data sets are small enough for a job to shuffle
them fully, so one more job gets the sorted file with an unused column that makes it too large for
that. They all run at once, so this measure does not need an idle machine.
"""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.bench import Bench
from benchmarks.harness.results import Result, Table, at_most
from benchmarks.workloads.examples import FASHION, FLIGHTS, Example
from elasticdl.job.shuffle import WHOLE_BYTES

REMARKS = ("", ", sorted by label", ", sorted by label and over 64 MiB")


def measure(bench: Bench) -> Result:
    figures, rows = [], []
    for example in FLIGHTS, FASHION:
        fit, *jobs = scores = _scores(bench, example)
        what = f"{example.title} {example.metric.replace('auc', 'AUC')}"
        rows.append([what, *(f"{score:.4f}" for score in scores)])
        for score, remark in zip(jobs, REMARKS, strict=True):
            figures.append(at_most(f"{what} short of `fit`{remark}", [fit - score], "gap", 0.01))
    header = ["", "`fit`", *(f"ElasticDL{remark}" for remark in REMARKS)]
    return Result(figures=figures, table=Table(header=header, rows=rows))


def _scores(bench: Bench, example: Example) -> list[float]:
    epochs, folder = bench.size(example.epochs, 1), bench.folder()
    table = pq.read_table(example.data("train")).sort_by(example.label)
    padding = pa.repeat("." * (WHOLE_BYTES // len(table)), len(table))
    pq.write_table(table, folder / "sorted.parquet", 4096)
    pq.write_table(table.append_column("unused", padding), folder / "large.parquet", 4096)

    peer = bench.peer("fit", "example_keras", *example.arguments(), f"--epochs={epochs}")
    flags = example.flags() | {"validation_data": example.data("test"), "num_epochs": epochs}
    jobs = [
        bench.job(example.name, example.model, **flags | {"training_data": data})
        for data in (example.data("train"), folder / "sorted.parquet", folder / "large.parquet")
    ]
    for contender in peer, *jobs:
        contender.finish()
    fit = json.loads((peer.folder / "metric.json").read_text())
    return [fit, *(job.job.status().metrics[f"val_{example.metric}"] for job in jobs)]
