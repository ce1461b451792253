"""The counting test on data that keeps growing, and on a job that is resumed with more."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import elasticdl as api
from tests.end_to_end.counting import Counting
from tests.end_to_end.harness import MODELS, elasticdl, succeeding, wait_until
from tests.servers.kafka import KafkaCluster

pytestmark = pytest.mark.slow

RECORDS = 600


class Folder:
    def __init__(self, path, _jobs):
        self.url, self.sent = path / "events", 0
        self.url.mkdir()

    def send(self, count, *malformed):
        self.sent += count
        records = [{"record": number} for number in range(self.sent - count, self.sent)]
        lines = [*map(json.dumps, records), *malformed]
        (self.url / "next.tmp").write_text("".join(f"{line}\n" for line in lines))
        (self.url / "next.tmp").rename(self.url / f"{RECORDS - self.sent}.jsonl")

    def interrupt(self, _run):
        """A folder has no broker."""


class Topic:
    def __init__(self, _path, jobs):
        self._kafka = jobs.enter_context(KafkaCluster())
        self.url, self.sent = self._kafka.create_topic("events", partitions=3), 0

    def send(self, count, *malformed):
        self.sent += count
        records = [{"record": number} for number in range(self.sent - count, self.sent)]
        self._kafka.send("events", [*records, *map(str.encode, malformed)])

    def interrupt(self, run):
        with self._kafka.outage():
            run.until(lambda status: "is away" in (status.reason or ""), "the outage to show")


def counts_in(checkpoint, records):
    ids, rows = checkpoint.table("rows")
    in_table = np.zeros(records)
    in_table[ids] = rows[:, 0]
    (name,) = checkpoint.weights
    np.testing.assert_array_equal(checkpoint.weight(name)[:, 0], in_table)
    return in_table


@pytest.mark.parametrize(
    ("kind", "grads_to_wait"), [pytest.param(Folder, 1, marks=pytest.mark.soak), (Topic, None)]
)
def test_each_record_of_a_stream_counts_once(jobs, tmp_path, kind, grads_to_wait):
    source = kind(tmp_path, jobs)
    counting = Counting(tmp_path, records=RECORDS, epochs=1)
    flags = counting.flags(training_data=source.url, grads_to_wait=grads_to_wait, num_workers=2)
    run = jobs.train(counting.model, follow=True, segment_secs=0.2, **flags)
    run.until(lambda s: "waiting for new data" in (s.reason or ""), "the wait for data")

    for role in ("worker", "ps", "master"):
        source.send(60)
        run.until(lambda s: s.records_done > source.sent - 60, "the next segment")
        run.kill(role)
    source.interrupt(run)
    source.send(160)
    behind = run.until(lambda s: s.records_total == source.sent > s.records_done, "a backlog")
    assert behind.lag_secs > 0
    assert behind.metrics["val_mean"] == 0  # it was scored before it was trained on
    run.until(lambda s: s.records_done > source.sent - 160, "training on it")
    run.job.request_stop()
    stopped = run.finish(1)
    counts = counts_in(checkpoint := api.checkpoints(run.job_dir)[-1], RECORDS)
    assert (set(counts), counts.sum(), checkpoint.step) == (
        {0, 1},
        stopped.records_done,
        stopped.step,
    )

    counting.hurry()
    source.send(100, '{"record": "seven"}')
    run = jobs.resume(run, num_workers=1, num_ps=1)
    assert run.finish(2).records_done >= source.sent - 100
    assert "seven" in run.output and str(source.url).rpartition("/")[2] in run.output

    run = jobs.resume(run, set_aside=True)
    for _ in range(8):
        source.send(10)
        status = run.until(lambda s: (s.records_done, s.lag_secs) == (source.sent, 0), "no lag")
    assert (status.records_total, status.records_set_aside) == (source.sent, 1)
    store = run.job.directory.store
    assert any(b"seven" in store.read(name) for name in store.list("set-aside/"))
    segments = store.local_path / "segments"
    wait_until(lambda: len([*segments.iterdir()]) <= 3, "a sweep", run.explain)
    counts = counts_in(api.checkpoints(run.job_dir)[-1], RECORDS)
    np.testing.assert_array_equal(counts, np.arange(RECORDS) < source.sent)
    assert set(status.accounting.failures_survived) == {"worker", "ps", "master"}
    succeeding("delete", run.job_dir)
    assert not store.local_path.exists()


def test_a_finished_job_goes_on_with_more_epochs_and_new_data(jobs, tmp_path):
    model, days = tmp_path / "halving.py", {}
    model.write_text(
        (MODELS / "counting.py").read_text()
        + "\ndef callbacks():\n"
        + "    return [keras.callbacks.LearningRateScheduler(lambda epoch: 2.0**epoch)]\n"
    )
    for day, first in (("monday", 0), ("tuesday", 40)):
        (folder := days.setdefault(day, tmp_path / day)).mkdir()
        pq.write_table(pa.table({"record": np.arange(first, first + 60)}), folder / "a.parquet")
    flags = {"model_params": "records=100", "minibatch_size": 8, "num_workers": 1}
    run = jobs.train(model, training_data=days["monday"], validation_split=0.2, **flags)
    first = run.finish()
    is_monday = counts_in(api.checkpoints(run.job_dir)[-1], 100)

    longer = jobs.resume(run, num_epochs=3).finish()
    assert (longer.epoch, longer.epochs, longer.step) == (3, 3, 3 * first.step)
    counts = counts_in(api.checkpoints(run.job_dir)[-1], 100)
    np.testing.assert_array_equal(counts, (1 + 2 + 4) * is_monday)
    assert "has finished already" in succeeding("resume", run.job_dir, num_epochs=3).stderr
    assert "has 3 already" in elasticdl("resume", run.job_dir, num_epochs=2).stderr

    shutil.rmtree(days["monday"])
    status = jobs.resume(run, training_data=days["tuesday"], embedding_store="redis").finish()
    added = counts_in(api.checkpoints(run.job_dir)[-1], 100) - counts
    assert set(added[40:]) == {0, 8} and not added[:40].any()
    assert status.records_done == status.records_total == longer.records_done + added.sum() / 8
    assert (status.epoch, status.epochs) == (4, 4) and status.metrics != longer.metrics
    again = succeeding("resume", run.job_dir, training_data=days["tuesday"])
    assert "has finished already" in again.stderr
