"""Local jobs on a machine with stand-in GPUs. TensorFlow itself finds none, and uses the CPU."""

import re

import pytest

from tests.jobs.counting import Counting
from tests.jobs.harness import pids_of
from tests.launch.fake_gpus import BUSY, IDLE, FakeGpus

pytestmark = pytest.mark.slow


def start(jobs, gpus, **flags):
    counting, model = Counting(jobs.folder), jobs.folder / "model.py"
    tell = "import os; print('sees', repr(os.environ['CUDA_VISIBLE_DEVICES']))\n"
    model.write_text(tell + counting.model.read_text())
    return jobs.train(model, environment=gpus.environment, **counting.flags(num_ps=1, **flags))


def seen_by_workers(run):
    found = re.findall(r"\[worker-(\d+)\] sees '(.*)'", run.logs())
    return {int(worker): visible for worker, visible in found}


def test_a_job_says_what_it_waits_for_and_adds_a_worker_as_each_gpu_comes_free(jobs, tmp_path):
    gpus = FakeGpus(tmp_path, BUSY, BUSY, IDLE)
    run = start(jobs, gpus, wait_gpu="util<10,ids=0,1", num_workers=None)
    waiting = "waiting for a GPU with util<10,ids=0,1 (GPU 0 is 90% busy, GPU 1 is 90% busy)"
    status = run.until(lambda s: waiting in (s.reason or ""), "the reason")
    assert pids_of(status, "worker", "pending") == [None, None]

    gpus.set(BUSY, IDLE, IDLE)
    run.progress()
    run.until(lambda s: "GPU 1 is taken" in (s.reason or ""), "the new reason")
    gpus.set(IDLE, BUSY, IDLE)
    run.ready("worker", 2)
    assert seen_by_workers(run) == {0: "1", 1: "0"}


def test_an_ordinary_job_gives_each_gpu_to_one_worker_and_a_dead_one_hands_it_on(jobs, tmp_path):
    run = start(jobs, FakeGpus(tmp_path, IDLE, BUSY), num_workers=3)
    run.ready("worker", 3)
    run.kill("worker")
    assert seen_by_workers(run) == {0: "0", 1: "1", 2: "", 3: "0"}


def test_the_wait_can_time_out(jobs, tmp_path):
    run = start(jobs, FakeGpus(tmp_path, BUSY), wait_gpu="free>8Gi", wait_gpu_timeout=0.1)
    assert run.finish(code=1).state == "failed"
    assert "still waiting for a GPU with free>8Gi (GPU 0 has 4.0 GiB free)" in run.output
