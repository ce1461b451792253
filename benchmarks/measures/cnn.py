"""The Fashion-MNIST example beside Keras 3 `fit`.

`fit` has all the cores, ready-made batches in memory, and 16 steps per call. ElasticDL has 2
workers and 1 parameter server, reads the example's Parquet file, and writes snapshots.
"""

from benchmarks.harness.bench import Bench, warmed
from benchmarks.harness.results import Result, at_least
from benchmarks.workloads.examples import FASHION


def measure(bench: Bench) -> Result:
    job = bench.job("ElasticDL", FASHION.model, **FASHION.flags())
    peer = bench.peer("Keras 3 fit", "example_keras", *FASHION.arguments(), "--steps-per-call=16")
    ours, keras = speeds = bench.race(warmed(job, peer))
    figure = at_least("The CNN against Keras 3 `fit`", ours.against(keras), "times", 0.8, 1.0)
    return Result(figures=[figure], speeds=speeds)
