"""The flights example against commit aa1ca27.

Both jobs have today's model file, 2 workers and 1 shard. `make tools` unpacks the earlier code.
"""

from benchmarks.harness.bench import Bench, warmed
from benchmarks.harness.results import Result, at_least
from benchmarks.workloads.examples import FLIGHTS


def measure(bench: Bench) -> Result:
    jobs = warmed(
        bench.job("ElasticDL", FLIGHTS.model, **FLIGHTS.flags()),
        bench.earlier_job(FLIGHTS.model, **FLIGHTS.flags()),
    )
    now, then = speeds = bench.race(jobs)
    figure = at_least("Flights against commit aa1ca27", now.against(then), "times", 1.5, 2)
    return Result(figures=[figure], speeds=speeds)
