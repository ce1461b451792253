"""The most batches that a shard can take.

Every shard hears from every batch, so this also caps a job. On two cores the workers cannot keep a
server busy, so the figure is the batches that it serves per second of its own CPU time: the cap of
a server that has one core to itself. Tensors travel as between machines, over gRPC with TLS.
"""

import time

from benchmarks.harness.bench import Bench
from benchmarks.harness.contender import cpu_seconds
from benchmarks.harness.job import OVER_TLS, Job
from benchmarks.harness.results import Result, at_least
from benchmarks.workloads import ctr_data

ROUND_SECS = 1.5


def measure(bench: Bench) -> Result:
    flags = ctr_data.flags(bench.ctr_file()) | OVER_TLS
    tiny = ctr_data.MODEL.with_name("tiny.py")
    light = _caps(bench, bench.job("tiny", tiny, **flags | {"minibatch_size": 8}))
    heavy = _caps(bench, bench.job("ctr", ctr_data.MODEL, **flags))
    figures = [
        at_least("A shard's cap, with a tiny model", light, "batches/s", None),
        at_least("A shard's cap, holding all of `ctr`", heavy, "batches/s", None),
    ]
    return Result(figures=figures)


def _caps(bench: Bench, job: Job) -> list[float]:
    job.warm_up()
    (server,), caps = job.ready("ps"), []
    for _ in range(bench.rounds):
        cpu, start = cpu_seconds(server), time.monotonic()
        time.sleep(ROUND_SECS)
        caps.append(len(job.stamps(start)) / (cpu_seconds(server) - cpu))
    job.close()
    return caps
