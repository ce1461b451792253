"""The `ctr` workload beside its peers.

The jobs and peers are set up as for `fields`. The bare pass looks rows up, but updates no weights.
"""

import time

from benchmarks.harness.bench import TURN_SECS, Bench, warmed
from benchmarks.harness.contender import cpu_seconds
from benchmarks.harness.job import MB, OVER_TLS, Job, peak_memory
from benchmarks.harness.results import Figure, Result, at_least, at_most
from benchmarks.workloads import ctr_data, ctr_shape


def measure(bench: Bench) -> Result:
    data = bench.ctr_file()
    job = bench.job("ElasticDL", ctr_data.MODEL, **ctr_data.flags(data))
    remote = bench.job("ElasticDL, TLS", ctr_data.MODEL, **ctr_data.flags(data), **OVER_TLS)
    earlier = bench.earlier_job(ctr_data.MODEL, **ctr_data.flags(data))
    peers = [
        bench.peer("ParameterServerStrategy on tf_keras", "strategy", "ctr", data),
        bench.peer("Keras 3 fit", "ctr_keras", data),
        bench.peer("tf_keras fit, sparse optimizer", "ctr_sparse", data),
    ]
    bare = bench.peer(
        "Forward and backward pass alone", "ctr_ceiling", data, bench.cores, trainers=bench.cores
    )
    contenders = warmed(job, remote, earlier, *peers, bare)
    ours, over_tls, then, strategy, keras, sparse, ceiling = speeds = bench.race(contenders)

    job.resume()
    beyond_weights = peak_memory(job.ready("ps")[0]) - ctr_shape.ROWS * ctr_shape.ROW_BYTES
    figures = [
        at_least("`ctr` against ParameterServerStrategy", ours.against(strategy), "times", 2, 2.5),
        at_least("The same, over TLS", over_tls.against(strategy), "times", None),
        at_least("`ctr` against commit aa1ca27", ours.against(then), "times", 1),
        at_least("`ctr` against Keras 3 `fit`", ours.against(keras), "times", None),
        at_least("`ctr` against tf_keras in one process", ours.against(sparse), "times", 0.8, 1.1),
        at_least("`ctr` against forward and backward alone", ours.against(ceiling), "%", 0.5, 0.65),
        at_most("A server's peak memory beyond its weights", [beyond_weights / MB], "MB", 250),
    ]
    return Result(figures=figures + _cpu_by_role(job), speeds=speeds)


def _cpu_by_role(job: Job) -> list[Figure]:
    groups = {"the workers": job.ready("worker"), "the server": job.ready("ps")}
    groups["all the rest"] = list(set(job.processes()).difference(*groups.values()))
    before = {name: sum(map(cpu_seconds, group)) for name, group in groups.items()}
    start = time.monotonic()
    time.sleep(TURN_SECS)
    spent = {name: sum(map(cpu_seconds, group)) - before[name] for name, group in groups.items()}
    batches = max(len(job.stamps(start)), 1)
    return [
        at_most(f"CPU time per batch in {name}", [1000 * seconds / batches], "ms", None)
        for name, seconds in spent.items()
    ]
