"""Local jobs on a machine with stand-in GPUs. TensorFlow itself finds none, and uses the CPU."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.end_to_end.counting import Counting
from tests.end_to_end.harness import MODELS, command, pids_of
from tests.process.fake_gpus import BUSY, IDLE, FakeGpus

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
    assert seen_by_workers(run) == {0: gpus.uuids[1], 1: gpus.uuids[0]}


def test_an_ordinary_job_gives_each_gpu_to_one_worker_and_a_dead_one_hands_it_on(jobs, tmp_path):
    gpus = FakeGpus(tmp_path, IDLE, BUSY)
    run = start(jobs, gpus, num_workers=3)
    run.ready("worker", 3)
    run.kill("worker")
    assert seen_by_workers(run) == {0: gpus.uuids[0], 1: gpus.uuids[1], 2: "", 3: gpus.uuids[0]}


def test_a_synchronous_job_runs_every_worker_and_says_why_if_the_gpu_is_of_no_use(jobs, tmp_path):
    run = start(jobs, FakeGpus(tmp_path, IDLE), num_workers=2, grads_to_wait=2)
    run.ready("worker", 2)
    warning = "computes on the CPU, though it was given a GPU (GPU 0). "
    status = run.until(lambda s: f"worker 0: {warning}" in (s.reason or ""), "the warning")
    assert sum(event.text.startswith(f"worker 0 {warning}") for event in status.events) == 1
    assert [bool(one.reason) for one in status.instances if one.role == "worker"] == [True, False]
    run.until(lambda _: "pip install 'tensorflow[and-cuda]" in run.output, "the command to show it")


@pytest.mark.soak
def test_exports_are_made_on_a_cpu_by_a_worker_with_a_gpu_and_by_the_command(jobs, tmp_path):
    environment, data = FakeGpus(tmp_path, IDLE).environment, tmp_path / "data.parquet"
    pq.write_table(pa.table({"x": np.eye(3).tolist(), "y": [0.0, 0.5, 1.0]}), data)
    flags = {"training_data": data, "label_column": "y", "num_workers": 1}
    run = jobs.train(MODELS / "recurrent_on_gpu.py", environment=environment, **flags)
    status = run.finish()
    assert "worker 0 gets GPU 0" in run.logs()
    assert status.output, status.reason
    assert b"CudnnRNN" not in Path(status.output, "saved_model.pb").read_bytes()

    for name in ("model.keras", "model.onnx"):  # each is loaded and run before it is published
        words = command("export", run.job_dir, output=tmp_path / name)
        done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_the_wait_can_time_out(jobs, tmp_path):
    run = start(jobs, FakeGpus(tmp_path, BUSY), wait_gpu="free>8Gi", wait_gpu_timeout=0.1)
    assert run.finish(code=1).state == "failed"
    assert "still waiting for a GPU with free>8Gi (GPU 0 has 4.0 GiB free)" in run.output
