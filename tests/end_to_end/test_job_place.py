"""Commands that find their job running, finished, moved or copied, and readers of a running job."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import elasticdl as api
from elasticdl.backends.local.job import LocalJob
from elasticdl.jobdir.publishing import staged
from tests.end_to_end.counting import Counting
from tests.end_to_end.harness import command, elasticdl, wait_until
from tests.servers.redis import PASSWORD, Server

pytestmark = pytest.mark.slow


def files_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def as_csv(counting):
    """A job reads CSV through its cache."""
    table, counting.data = pq.read_table(counting.data), counting.data.with_suffix(".csv")
    pyarrow.csv.write_csv(table, counting.data)
    return counting


def wait_for_a_sweep_past(run, files):
    """Until the job has deleted a snapshot that it wrote after these, and no longer lists them."""
    directory = run.job.directory

    def listed():
        return {name for state in directory.master_log().newest().pinned for name in state.files}

    wait_until(lambda: not listed() & {*files}, "newer checkpoints", run.explain)
    later = max(listed())
    wait_until(lambda: not directory.store.exists(later), "a sweep", run.explain)


def test_a_running_job_is_followed_and_its_readers_keep_their_checkpoints(jobs, tmp_path):
    counting = Counting(tmp_path, records=8192, epochs=1)
    flags = counting.flags(num_workers=1, num_ps=1, checkpoint_steps=2, keep_checkpoint_max=1)
    run = jobs.train(counting.model, **flags)
    store = run.job.directory.store
    run.progress()

    follower = jobs.train(counting.model, job_dir=run.job_dir, **flags | {"num_workers": 2})
    wait_until(lambda: "checkpoint written" in follower.output, "it to follow", follower.explain)
    assert "is running already" in follower.output
    assert "It keeps its own --num-workers." in follower.output
    follower.client.send_signal(signal.SIGINT)
    assert follower.client.wait() != 0
    with pytest.raises(api.InputError, match="--seed was 0 and is now 1"):
        api.train(counting.model, job_dir=run.job_dir, seed=1, **flags)
    with pytest.raises(api.InputError, match="with another --output"):
        api.train(counting.model, job_dir=run.job_dir, output=tmp_path / "m", detach=True, **flags)
    for name, copy_file in (("copy", shutil.copy2), ("links", os.link)):
        with run.frozen("master"), run.frozen("ps"):
            shutil.copytree(run.job_dir, tmp_path / name, copy_function=copy_file)
        copy = LocalJob(str(tmp_path / name))
        assert (copy.status().state, copy.status().instances) == ("stopped", ())
        copy.request_stop()
        copy.delete()
    assert run.progress().state == "running"

    # Both are detached, and have no worker yet, so their checkpoints are old when they are read.
    idle = {"num_workers": 0, "detach": True}
    (held,) = api.checkpoints(run.job_dir)
    api.evaluate(run.job_dir, counting.validation, job_dir=tmp_path / "scorer", **idle)
    warm_flags = flags | idle | {"max_steps": 1, "checkpoint_dir_for_init": run.job_dir}
    api.train(counting.model, job_dir=tmp_path / "warm", **warm_flags)
    scorer, warm = LocalJob(str(tmp_path / "scorer")), LocalJob(str(tmp_path / "warm"))
    jobs.callback(scorer.kill)
    jobs.callback(warm.kill)
    latest = run.job.trained().checkpoint
    wait_for_a_sweep_past(run, latest.files)
    run.scale(num_workers=0)

    assert held.table("rows")[1].sum() == held.step * counting.batch_size
    for job in (scorer, warm):
        job.scale(1, None)
        *_, status = job.watch()
        assert status.state == "succeeded", status.reason
    _, counts = api.checkpoints(warm.job_dir)[-1].table("rows")
    assert held.step < counts.sum() / counting.batch_size <= latest.batches + 1

    files = held._files
    del held
    wait_until(lambda: not store.list("leases/"), "the leases to end")
    wait_until(lambda: not any(map(store.exists, files)), "the checkpoint to go", run.explain)


@pytest.mark.soak
def test_a_job_is_moved_copied_and_found_finished(jobs, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ELASTICDL_REDIS_PASSWORD", PASSWORD)
    counting = as_csv(Counting(tmp_path, records=512, epochs=1))
    output, moved, copy = tmp_path / "out", tmp_path / "moved", tmp_path / "copy"
    with Server() as server:
        flags = counting.flags(num_workers=1, num_ps=1, output=output, job_name="placed")
        run = jobs.train(counting.model, embedding_store=server.url, **flags)
        run.progress()
        wait_until(lambda: server.client.exists("elasticdl:placed:0"), "keys", run.explain)
        run.job.request_stop()
        run.finish(1)
        counting.hurry()

        shutil.copytree(run.job_dir, copy)
        original = files_in(run.job_dir)
        stamps = [server.client.hget(f"elasticdl:placed:{p}", "stamp") for p in range(128)]
        with monkeypatch.context() as patch:
            patch.setenv("ELASTICDL_HOME", str(tmp_path / "home"))
            of_copy = jobs.follow(command("resume", copy), copy).finish()
        assert (of_copy.output, output.exists()) == (str(copy / "model"), False)
        with api.RedisTables(server.url, of_copy.name) as tables:
            assert (tables.lookup("rows", np.arange(counting.records)) == 1).all()
        assert LocalJob(str(copy)).delete() == []
        assert [server.client.hget(f"elasticdl:placed:{p}", "stamp") for p in range(128)] == stamps
        assert (files_in(run.job_dir), server.client.dbsize()) == (original, 130)

        os.rename(run.job_dir, moved)
        words = command("resume", moved, embedding_store="memory")
        done = jobs.follow(words, moved).finish()
        counting.check(done)
        assert (done.name, done.output, server.client.dbsize()) == ("placed", str(output), 0)
        assert not os.path.exists(run.job_dir)

    before, _ = files_in(moved), capfd.readouterr()
    assert api.train(counting.model, job_dir=moved, **flags) == done
    assert "placed has finished already" in capfd.readouterr().err
    assert "has finished already" in elasticdl("resume", "placed").stderr
    assert files_in(moved) == before

    with staged(str(output)) as draft:
        draft.mkdir()
        (draft / "saved_model.pb").write_bytes(b"another job's")
    again = api.train(counting.model, job_dir=moved, **flags)
    assert "Only its output is written" in capfd.readouterr().err
    assert {event.role for event in again.events if event.run == again.run} <= {"worker", None}
    counting.check(again)
