"""The promises hold under every kind of fault. `make soak` runs many more seeds."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from elasticdl.job.record import Outcome
from tests.simulator.faults import MIXES, ROLES
from tests.simulator.job import Job
from tests.simulator.scenario import Scenario

QUICK_SEEDS = 350
EFFECTS = {
    *(f"{fate} message" for fate in ("lost", "repeated", "late")),
    *(f"stale {role} survives" for role in ROLES),
    *("fenced master", "fenced ps", "broken stream", "resume", "back from no workers", "long wait"),
    *("damage found", "failure for damage", "full disk", "failure for space"),
    *("compaction", "file swept", "late sweep", "cut", "reshard", "rollback"),
    *("evaluation", "job that only evaluates", "new learning rate", "early stop"),
    *("file spared for a reader", "lease renewed", "lease ran out", "best outlives its turn"),
    *("scores reduced", "scores reduced at the conclusion", "scores swept"),
    *("stage taken up again", "piece found done"),
    *("segment scored", "segment swept", "failure for a record", "more after success"),
    *("full cache", "rows out of reach", "Redis outlives the job"),
}

BUSY_JOB = Scenario(validation_batches=20, has_callbacks=True, snapshot_secs=0.3, longest_chain=1)
MODES = pytest.mark.parametrize("grads_to_wait", [None, 2], ids=["asynchronous", "synchronous"])


def run(scenario):
    try:
        return Job(scenario).run()
    except Exception as error:
        error.add_note(f"In {scenario}")
        raise


def fired_in(scenarios):
    return sum((run(scenario).world.fired for scenario in scenarios), Counter())


@MODES
@pytest.mark.slow
def test_a_crash_before_or_after_any_write(grads_to_wait):
    # By chance of timing, a run may take no snapshot between its barriers.
    seeds = (replace(BUSY_JOB, grads_to_wait=grads_to_wait, seed=seed) for seed in range(5))
    scenario = max(seeds, key=lambda each: run(each).disk.writes)
    writes = run(scenario).disk.writes
    assert writes > 40
    fired = fired_in(
        replace(scenario, crashes=((write, lands),))
        for write in range(1, writes + 1)
        for lands in (False, True)
    )
    for moment in ("before", "after"):
        crashes = [fired[f"{role} crashes {moment} a write"] for role in ROLES]
        assert all(crashes) and sum(crashes) == writes


@pytest.mark.slow
def test_every_kind_of_fault_fires_and_breaks_no_promise():
    fired = fired_in(map(Scenario.draw, range(QUICK_SEEDS)))
    assert EFFECTS.union(*MIXES) - fired.keys() == set()


@pytest.mark.slow
@pytest.mark.soak
def test_more_seeds():
    fired = fired_in(map(Scenario.draw, range(QUICK_SEEDS, QUICK_SEEDS + 500)))
    assert set().union(*MIXES) - fired.keys() == set()


def test_synchronous_weights_depend_on_neither_sizes_nor_faults():
    alone = replace(BUSY_JOB, grads_to_wait=2, epochs=3, num_workers=1, num_ps=1)
    faults = ("kill ps", "scale_servers", "kill master", "go_stale worker", "lose_everything")
    jobs = [run(replace(alone, num_workers=3, num_ps=2, faults=faults, seed=n)) for n in range(10)]
    assert {job.status.weights_sha256 for job in jobs} == {run(alone).status.weights_sha256}
    assert any(all(job.world.fired[fault] for fault in faults) for job in jobs)


@MODES
def test_damage_can_send_a_job_back_past_a_change_of_rate(grads_to_wait):
    scenario = replace(BUSY_JOB, grads_to_wait=grads_to_wait, epochs=4, faults=("damage",) * 3)
    scenario = replace(scenario, batches_per_epoch=2, longest_chain=4, keep_checkpoint_max=3)
    seeds = (replace(scenario, seed=seed) for seed in range(200))
    assert any(run(each).world.fired["batch done again at its first rate"] for each in seeds)


@MODES
@pytest.mark.slow
def test_the_best_checkpoint_is_kept_through_faults(grads_to_wait):
    faults = ("kill ps", "kill master", "scale_servers", "lose_everything", "damage")
    job = Scenario(grads_to_wait=grads_to_wait, epochs=5, batches_per_epoch=3, faults=faults)
    job = replace(job, validation_batches=3, keep_best="weights:max", keep_checkpoint_max=2)
    fired = fired_in(replace(job, seed=seed) for seed in range(12))
    effects = ("best outlives its turn", "best lost to damage", "file swept", "reshard")
    assert [one for one in (*faults, *effects) if not fired[one]] == []


@MODES
def test_a_job_resumes_with_checkpoints_that_it_has_already_passed(grads_to_wait):
    class WithNewFlag(Job):
        def resume_later(self):
            self.scenario = replace(self.scenario, checkpoint_steps=3)
            super().resume_later()

    job = WithNewFlag(Scenario(batches_per_epoch=60, grads_to_wait=grads_to_wait))
    job.world.after(8, job.ask_master, lambda master: master.end(Outcome(state="stopped")))
    job.run()
    assert job.world.fired["resume"] and job.status.state == "succeeded"


def test_a_server_that_is_being_stopped_still_says_what_it_waits_for():
    fired = run(Scenario.draw(17267)).world.fired
    assert fired["rows out of reach"] and fired["reshard"] and fired["long wait"]


def test_a_stale_master_without_a_plan_hears_of_its_successors_fetch():
    assert run(Scenario.draw(3286)).world.fired["duplicate master"] == 2


def test_a_worker_that_wakes_in_an_old_evaluation_is_refused():
    scenario = Scenario(batches_per_epoch=1, epochs=10, validation_batches=40, num_ps=1)
    seeds = (replace(scenario, faults=("pause worker",) * 3, seed=seed) for seed in range(200))
    assert any(run(each).world.fired["evaluation refused"] for each in seeds)


@MODES
@pytest.mark.slow
def test_a_reader_keeps_its_checkpoint_however_fast_the_job_drops_them(grads_to_wait):
    scenario = Scenario(epochs=12, checkpoint_steps=1, keep_checkpoint_max=1, longest_chain=1)
    scenario = replace(scenario, grads_to_wait=grads_to_wait, has_reader=True)
    fired = fired_in(replace(scenario, seed=seed) for seed in range(12))
    assert fired["checkpoint gone before its lease"] and fired["file spared for a reader"]


@pytest.mark.slow
def test_a_seed_replays_in_another_process():
    lines = []
    Job(Scenario.draw(7), trace=lines.append).run()
    replay = subprocess.run(
        [sys.executable, "-m", "tests.simulator", "--seed", "7"],
        env=os.environ | {"PYTHONHASHSEED": "random"},
        cwd=os.path.join(os.path.dirname(__file__), "..", ".."),
        capture_output=True,
        text=True,
        check=True,
    )
    assert replay.stdout.splitlines()[1:] == lines
    assert any("FAULT" in line for line in lines)
