"""The promises hold for a plan that grows: on a stream, and by a resume with more work."""

from dataclasses import replace

import pytest

from tests.simulator.scenario import Scenario
from tests.simulator.test_seeds import MODES, fired_in

STREAM = Scenario(arrivals=(2, 1, 0, 3, 1, 5, 2, 1, 1, 3, 2, 4), epochs=1, keep_checkpoint_max=1)
MORE = Scenario(more=((None, 3), (1, 6), (4, 1), (None, 2), (1, 5), (2, 1)), has_callbacks=True)


def missing(scenario, seeds, *effects):
    fired = fired_in(replace(scenario, seed=seed) for seed in range(seeds))
    return [one for one in (*scenario.faults, *effects) if not fired[one]]


@MODES
def test_a_stream_is_scored_and_trained_on_once_through_faults(grads_to_wait):
    faults = ("kill ps", "kill master", "go_stale worker", "scale_servers", "garble ps", "stop")
    job = replace(STREAM, grads_to_wait=grads_to_wait, faults=faults, malformed_piece=7)
    effects = ("segment scored", "segment fetched ahead", "segment swept", "failure for a record")
    assert missing(replace(job, has_groups=True), 10, *effects, "reshard", "idle") == []


@MODES
def test_a_stream_stops_at_a_checkpoint_that_has_all_that_was_applied(grads_to_wait):
    job = replace(STREAM, grads_to_wait=grads_to_wait, arrivals=(9, 9, 9), faults=("stop",) * 3)
    assert missing(job, 5, "stop within a segment") == []


@MODES
@pytest.mark.slow
def test_damage_sends_a_stream_back_to_segments_that_it_had_finished(grads_to_wait):
    faults = ("damage", "kill ps") * 3
    job = replace(STREAM, grads_to_wait=grads_to_wait, faults=faults, snapshot_secs=30)
    job = replace(job, keep_checkpoint_max=2 if grads_to_wait else 1, longest_chain=4)
    assert missing(job, 20, "finished segment done again", "checkpoint replaced") == []


@MODES
@pytest.mark.slow
def test_a_job_is_resumed_with_more_epochs_and_more_data(grads_to_wait):
    faults = ("stop", "kill master", "kill ps", "lose_everything")
    job = replace(MORE, grads_to_wait=grads_to_wait, faults=faults, validation_batches=3)
    job = replace(job, keep_best="weights:max", keep_checkpoint_max=1)
    effects = ("callbacks woken", "early stop", "state outlives its segment", "segment swept")
    assert missing(job, 10, *effects, "more after success", "more before the end") == []
