"""Takes each rule of the protocol out of a copy of the source, and sees a test fail."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SEEDS = "tests/simulator/test_seeds.py"
SHARD, HOST = "tests/ps/test_shard.py", "tests/ps/test_host.py"
COORDINATOR = "tests/master/test_coordinator.py"
DISPATCHER = "tests/master/test_dispatcher.py"
STAMPS = "tests/tables/test_redis_stamps.py"


class Mutation(NamedTuple):
    rule: str
    file: str
    old: str
    new: str
    tests: str = SEEDS


MUTATIONS = [
    # The ledger and the barriers
    Mutation(
        "a repeated push is ignored",
        "ps/shard.py",
        "if push.batch in self.ledger:",
        "if False:",
    ),
    Mutation(
        "an evaluation pull needs the barrier's ledger",
        "ps/shard.py",
        "if pull.batch is None and self.ledger.prefix != pull.barrier:",
        "if False:",
        f"{SEEDS}::test_a_worker_that_wakes_in_an_old_evaluation_is_refused",
    ),
    Mutation(
        "callbacks start from the previous barrier's record",
        "master/coordinator.py",
        "callback_state=record.callback_state,",
        "",
    ),
    Mutation(
        "nothing acts on a record before it commits",
        "master/coordinator.py",
        "        return self._committing\n",
        "        self.record = self._committing\n        return self._committing\n",
        COORDINATOR,
    ),
    Mutation(
        "a batch done again keeps its first learning rate",
        "job/record.py",
        "in self.learning_rates if first <= batch]",
        "in self.learning_rates]",
    ),
    Mutation(
        "a leaving server saves its shard",
        "ps/host.py",
        "if self.tenure.is_saved and not",
        "if not",
    ),
    # Fencing
    Mutation(
        "a log entry is made by exclusive create",
        "checkpoint/log.py",
        "self._store.create(self._name(self._length + 1), entry.encode())",
        "not self._store.write(self._name(self._length + 1), entry.encode())",
    ),
    Mutation(
        "a writer whose slot is taken exits",
        "checkpoint/log.py",
        "if not self._create(entry):",
        "if self._create(entry) is None:",
    ),
    Mutation(
        "a file that awaits its commit is not deleted",
        "ps/tenure.py",
        "*self._uncommitted.values(),",
        "",
    ),
    Mutation(
        "a snapshot counts only once it has committed",
        "ps/tenure.py",
        "committed=BatchSet(self._chain.ledger).prefix,",
        "committed=self._captured.prefix,",
    ),
    Mutation(
        "only what has committed goes to Redis",
        "ps/tenure.py",
        "            self._archive.log.append(record)\n",
        "            self.numbers.publish(record.current.files)\n"
        "            self._archive.log.append(record)\n",
    ),
    Mutation(
        "a shard refuses other generations",
        "ps/host.py",
        "(tenure.era, tenure.generation) != (era, generation)",
        "tenure.era != era",
        HOST,
    ),
    Mutation(
        "a task for an older generation is taken back",
        "master/dispatcher.py",
        "if is_outdated or not",
        "if not",
        DISPATCHER,
    ),
    Mutation(
        "a worker drops its connections to an older generation",
        "worker/inbox.py",
        "self.on_revoke()",
        "pass",
        "tests/rpc/test_shard_streams.py",
    ),
    Mutation(
        "what an older generation had is not taken for done",
        "master/dispatcher.py",
        "self._view, self._finished, self._is_unsure = view, BatchSet(), True",
        "self._view, self._is_unsure = view, True",
        DISPATCHER,
    ),
    Mutation(
        "a shard refuses other eras",
        "ps/host.py",
        "(tenure.era, tenure.generation) != (era, generation)",
        "tenure.generation != generation",
        HOST,
    ),
    Mutation(
        "a reshard or rollback is a new era",
        "master/transitions.py",
        "record.era.number + 1 if record.era else 1",
        "1",
        COORDINATOR,
    ),
    # Synchronous mode
    Mutation(
        "a pull for another step is refused",
        "ps/shard.py",
        "self._require_current(pull.batch)",
        "",
        SHARD,
    ),
    Mutation(
        "only a fully staged step is applied",
        "ps/shard.py",
        "return len(self._staged) == len(self._step)",
        "return bool(self._staged)",
        SHARD,
    ),
    Mutation(
        "a step is summed in batch order",
        "ps/shard.py",
        "[self._staged[number] for number in step]",
        "list(self._staged.values())",
        SHARD,
    ),
    Mutation(
        "a step opens only when every shard has staged the one before",
        "master/coordinator.py",
        "plan.step_around(cluster.everywhere.first_gap)",
        "plan.step_around(cluster.anywhere.first_gap)",
        DISPATCHER,
    ),
    Mutation(
        "at a barrier the master orders the apply",
        "ps/tenure.py",
        "shard.advance_to(self.directive.snapshot_at)",
        "pass",
    ),
    Mutation(
        "all shards snapshot at the same steps",
        "ps/tenure.py",
        "is_wanted_here and not self._spec.settings.synchronous",
        "is_wanted_here",
        HOST,
    ),
    Mutation(
        "a cut needs every shard's commit",
        "master/shard_tracker.py",
        "return all(_prefix(report, field) == batches",
        "return any(_prefix(report, field) == batches",
    ),
    Mutation(
        "if one shard loses state, all return to the newest cut",
        "master/shard_tracker.py",
        "return any(generation > 1 for",
        "return any(False for",
    ),
    Mutation(
        "a successor does not carry on from its own snapshot",
        "ps/tenure.py",
        "self._spec.settings.synchronous and self.generation > 1",
        "False",
    ),
    Mutation(
        "cuts and checkpoints are pinned",
        "master/garbage.py",
        "needed = {name for state in record.pinned for name in state.files}",
        "needed = set()",
    ),
    # Redis
    Mutation(
        "only cuts go to Redis",
        "ps/tenure.py",
        "return is_cut or not self._spec.settings.synchronous",
        "return True",
    ),
    Mutation(
        "a filling cache asks for a snapshot",
        "ps/tenure.py",
        "leaving or numbers.wants_snapshot",
        "leaving",
        HOST,
    ),
    Mutation(
        "a filling cache asks for a cut",
        "master/coordinator.py",
        "any(report.wants_cut for report in cluster.reports)",
        "False",
        COORDINATOR,
    ),
    Mutation(
        "a chunk applies only after its predecessor",
        "tables/redis_keys.py",
        "if (redis.call('HGET', key, 'stamp') or '') ~= ARGV[1] then return 0 end",
        "",
        STAMPS,
    ),
    Mutation(
        "a large chunk applies only after its predecessor",
        "tables/redis_keys.py",
        "redis.call('HSET', key, 'veto', 1) redis.call('HDEL', key, 'veto')",
        "",
        STAMPS,
    ),
    Mutation(
        "a large chunk that lands out of turn voids the stamp",
        "tables/redis_keys.py",
        "is_next and ARGV[2] or 'rebuilding:torn'",
        "ARGV[2]",
        STAMPS,
    ),
    Mutation(
        "rows under another stamp are not used",
        "tables/redis_mirror.py",
        "reading.stamps.items() if not self._is_expected(p, stamp)]",
        "reading.stamps.items() if False]",
        STAMPS,
    ),
]


def first_failure(tree, *tests):
    """None if the tests pass."""
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-rfEs", "-m", "not slow", *tests],
        cwd=tree,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "COLUMNS": "200", "CI": "true"},
        capture_output=True,
        text=True,
    )
    failure = re.search(r"^FAILED \S+::(.*)", run.stdout, re.MULTILINE)
    if run.returncode and not failure:
        sys.exit(f"The tests could not run:\n{run.stdout}{run.stderr}")
    return failure and failure[1]


def survives(tree, mutation):
    path = tree / "elasticdl" / mutation.file
    source = path.read_text()
    path.write_text(source.replace(mutation.old, mutation.new))
    failure = first_failure(tree, mutation.tests)
    path.write_text(source)
    print(f"{'caught' if failure else 'SURVIVED'}: {mutation.rule}\n    {failure}", flush=True)
    return not failure


def outdated(tree, mutations):
    """The rules whose patch no longer fits in exactly one place."""
    return [
        mutation.rule
        for mutation in mutations
        if (tree / "elasticdl" / mutation.file).read_text().count(mutation.old) != 1
    ]


def main(words):
    mutations = [each for each in MUTATIONS if not words or any(w in each.rule for w in words)]
    if not mutations:
        sys.exit(f"No rule has any of {words} in its name.")
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        shutil.copy(ROOT / "pyproject.toml", tree)
        for name in ("elasticdl", "tests"):
            shutil.copytree(ROOT / name, tree / name)
        if rules := outdated(tree, mutations):
            sys.exit(f"These patches no longer apply: {rules}")
        if failure := first_failure(tree, *{mutation.tests for mutation in mutations}):
            sys.exit(f"A test fails even with every rule in place: {failure}")
        survivors = sum(survives(tree, mutation) for mutation in mutations)
    print(f"{survivors} of {len(mutations)} mutants survived")
    return int(survivors > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulator.mutations", description=__doc__
    )
    parser.add_argument("words", nargs="*", help="only the rules with one of these in their name")
    sys.exit(main(parser.parse_args().words))
