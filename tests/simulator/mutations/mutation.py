"""A rule of the protocol, the edit that takes it out, and the tests that should notice."""

from typing import NamedTuple

SEEDS = "tests/simulator/test_seeds.py"
SHARD, HOST = "tests/ps/test_shard.py", "tests/ps/test_host.py"
COORDINATOR = "tests/master/core/test_coordinator.py"
DISPATCHER = "tests/master/core/test_dispatcher.py"
READER = f"{SEEDS}::test_a_reader_keeps_its_checkpoint_however_fast_the_job_drops_them"
NODES, SUSPICION = "tests/simulator/test_nodes.py", "tests/master/core/test_suspicion.py"
STANDBY = "tests/master/core/test_standby.py"
BLAME, BLAME_SEEDS = "tests/master/core/test_blame.py", "tests/simulator/test_blame.py"
PREPARATION = "tests/master/core/test_preparation.py"
PREPARATION_SEEDS = "tests/simulator/test_preparation.py"
GROUPS, BARRIER = "tests/simulator/test_groups.py", "tests/master/core/test_barrier_work.py"
CUTTING = "tests/simulator/test_cutting.py"
SEGMENTS = "tests/simulator/test_segments.py"
MORE_WORK = f"{SEGMENTS}::test_a_job_is_resumed_with_more_epochs_and_more_data"
GROWTH = "tests/master/core/test_growth.py"
STAMPS = "tests/redis/test_stamps.py"


class Mutation(NamedTuple):
    rule: str
    file: str  # under elasticdl/
    old: str  # occurs once in it
    new: str
    tests: str = SEEDS  # a file or one test; the run stops at the first failure
