"""The real gauge, policy, dispatcher and reconciler, with workers that share simulated cores."""

import re
from dataclasses import replace

import pytest

from elasticdl.worker.task_state import TaskState
from tests.simulator.job import Job
from tests.simulator.scenario import Scenario
from tests.simulator.test_seeds import MODES, fired_in


def run(seed, batches, **more):
    scenario = Scenario(seed, batches_per_epoch=batches, epochs=1, batch_secs=0.1, **more)
    status = Job(scenario).run().status
    return status, [event.text for event in status.events if event.kind == "scaling"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_workers_that_share_two_cores_settle_at_two(seed):
    status, decisions = run(seed, 800, num_workers=1, num_ps=1, worker_range=(1, 8), cores=2)
    assert status.num_workers == 2
    assert [text.partition(":")[0] for text in decisions] == [
        "trying 2 workers",
        "trying 3 workers",
        "going back to 2 workers",
    ]
    assert re.search(r"3 workers did \d+ records/s against \d+ with 2", decisions[-1])


def test_workers_that_each_add_throughput_grow_to_the_limit():
    status, decisions = run(0, 1800, num_workers=1, num_ps=1, worker_range=(1, 8))
    assert status.num_workers == 8
    assert decisions[-1].startswith("keeping 8 workers, the most allowed")
    assert status.accounting.failures_survived == {}


def test_a_persistent_straggler_is_replaced_once():
    status, decisions = run(0, 900, num_workers=3, num_ps=1, worker_range=(3, 3), slow_workers=(1,))
    assert [text.partition(":")[0] for text in decisions] == ["replacing worker 1"]
    assert status.num_workers == 3
    assert status.accounting.failures_survived == {}


BURSTS = Scenario(arrivals=(3, 2, 4) * 3, longest_gap_secs=25, epochs=1, worker_range=(0, 4))


@MODES
def test_a_stream_has_no_workers_between_its_bursts_and_stops_with_none(grads_to_wait):
    job = Job(replace(BURSTS, seed=1, grads_to_wait=grads_to_wait)).run()
    status = job.status
    decisions = [event.text.partition(":")[0] for event in status.events if event.kind == "scaling"]
    assert decisions[:3] == ["going to no workers", "starting 2 workers", "going to no workers"]
    assert (status.state, status.num_workers, status.reason) == ("stopped", 0, "stopped on request")
    assert (status.accounting.failures_survived, status.accounting.seconds_lost) == ({}, 0)


def test_a_wait_for_data_is_no_part_of_a_step(monkeypatch):
    waits, count = [], TaskState.count

    def note(self, **gains):
        waits.append(gains.get("idle_seconds", 0))
        count(self, **gains)

    monkeypatch.setattr(TaskState, "count", note)
    job = Job(replace(BURSTS, seed=1, worker_range=None)).run()
    assert job.longest_stall_secs > 15
    assert 0 < max(waits) < 3


@MODES
@pytest.mark.parametrize("nodes", [0, 3])
@pytest.mark.slow
def test_workers_come_back_whatever_was_lost_meanwhile(grads_to_wait, nodes):
    faults = ("kill master", "kill ps", "kill worker", "scale_servers", "stop")
    job = replace(BURSTS, grads_to_wait=grads_to_wait, faults=faults, nodes=nodes)
    fired = fired_in(replace(job, seed=seed, shows_terminating=bool(nodes)) for seed in range(2))
    assert all(fired[one] for one in (*faults, "idle"))
