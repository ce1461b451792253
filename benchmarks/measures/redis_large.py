"""30 million rows in Redis.

A job with one parameter server and a 256 MiB cache makes 30 million rows of 128 bytes in its first
epoch, and takes a checkpoint. Then the server is killed, and its successor must find the trained
rows. This measure does not need an idle machine, but 12 GB of memory.
"""

import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.bench import Bench
from benchmarks.harness.job import MB, peak_memory
from benchmarks.harness.results import Result, at_least, at_most
from benchmarks.workloads import ctr_data

BATCH_SIZE = 500


def measure(bench: Bench) -> Result:
    records, data = bench.size(300_000, 10_000), bench.folder() / "records.parquet"
    pq.write_table(pa.table({"record": np.arange(records)}), data)
    flags = {"training_data": data, "minibatch_size": BATCH_SIZE}
    flags["checkpoint_steps"] = records // BATCH_SIZE  # or the epoch's end would be trained again
    flags |= {"embedding_store": "redis", "embedding_cache": bench.size("256Mi", "64Mi")}
    job = bench.job("growing", ctr_data.MODEL.with_name("growing.py"), **flags)

    job.warm_up()
    status = job.status_when(lambda status: status.records_done > records, "an epoch was over")
    peaks = [peak_memory(job.ready("ps")[0])]
    job.kill("ps")
    successor = job.ready("ps")[0]
    restored_at = time.monotonic()
    job.warm_up()
    peaks.append(peak_memory(successor))
    if job.stamps(restored_at)["loss"].max() >= 0:
        raise job.failure("lost rows")

    figures = [
        at_least("Rows trained and restored in Redis", [status.tables["table"].rows], "count", 3e7),
        at_most("Peak memory of their parameter server", [max(peaks) / MB], "MB", 1000),
    ]
    return Result(figures=figures)
