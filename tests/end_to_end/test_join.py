"""Remote workers, in real jobs."""

import dataclasses
import re
import shutil
import sys
from pathlib import Path

import pytest

from elasticdl.errors import StorageError
from elasticdl.remote_workers.client import RemoteClient
from elasticdl.rpc.certificates import with_certificate
from elasticdl.rpc.join_token import read_join_token, write_join_token
from elasticdl.rpc.remote_store import RemoteStore
from tests.end_to_end.counting import Counting
from tests.end_to_end.harness import command, elasticdl, is_running, pids_of
from tests.end_to_end.machines import OtherMachine, WorkerCommand, has_event, join_flags
from tests.process.fake_gpus import BUSY, IDLE, FakeGpus

pytestmark = pytest.mark.slow


@pytest.mark.timeout(900)
def test_a_machine_that_sees_no_job_directory_does_the_whole_job_through_faults(jobs, tmp_path):
    counting = Counting(tmp_path, records=8192, epochs=1, batch_size=8)
    data, copy, empty = (tmp_path / name for name in ("data", "copy", "empty"))
    for folder in (data, copy, empty):
        folder.mkdir()
    rows = [f"{record},{record // 64},{'.' * 8200}" for record in range(8192)]  # large, and sorted
    for folder in (data, copy):  # the job transcodes the one, and reads the other in place
        (folder / "train.csv").write_text("\n".join(["record,day,padding", *rows]))
        shutil.copy(counting.validation, folder)
    machine = jobs.enter_context(OtherMachine())
    run = counting.start(
        jobs,
        training_data=data / "train.csv",
        validation_data=data / counting.validation.name,
        num_workers=0,
        listen=f"{machine.gateway}:0",
    )
    address, token = join_flags(run)

    def join(its_data, **flags):
        words = command("worker", join=address, token_file=token, **flags)
        return WorkerCommand(jobs, machine.command(words, {run.job_dir: empty, data: its_data}))

    assert "cannot read the job's data" in join(empty).finish(2)
    run.until(lambda s: re.search("to join; .*refused.*train.csv", s.reason), "the refusal")

    remote = join(copy, processes=2)
    run.ready("worker", 2)
    run.progress()
    run.kill("worker")
    workers = set(run.ready("worker", 2))
    run.kill("master")
    assert set(run.ready("worker", 2)) == workers
    run.progress()

    machine.cut_off()
    run.until(lambda s: has_event(s, "was lost: no word from"), "the machine to be missed")
    machine.connect()
    assert set(run.ready("worker", 2)) == workers
    run.progress()

    remote.press_control_c()
    assert "Left the job" in remote.finish(0)
    assert not any(map(is_running, workers))
    run.until(lambda s: has_event(s, "has left") and not pids_of(s, "worker"), "it to leave")

    remote = join(copy)
    status = counting.finish(run)
    assert "The job has succeeded" in remote.finish(0)
    assert status.metrics["val_mean"] == 1.0
    assert has_event(status, "trains on a mixed copy")
    shared_out = Path(run.job_dir).glob("cache/*/stage")  # written only if workers share its pieces
    assert {path.read_text().partition("\n")[0] for path in shared_out} == {"scan", "mix"}
    assert status.accounting.failures_survived == {"worker": 3, "master": 1}
    assert len(re.findall(r"\[worker-\d{7}\] .* Exiting: it was asked to leave", run.logs())) == 3


@pytest.mark.timeout(900)
@pytest.mark.soak
def test_unfit_machines_are_refused_with_the_reason_and_the_job_goes_on(jobs, tmp_path):
    # Under any other name the module would not count as installed, and the job would copy it.
    counting, packages = Counting(tmp_path), tmp_path / "site-packages"
    packages.mkdir()
    (packages / "not_everywhere.py").touch()
    model = tmp_path / "model.py"
    model.write_text(f"import not_everywhere\n{counting.model.read_text()}")
    installed = {"PYTHONPATH": str(packages)}
    flags = counting.flags(num_workers=1, num_ps=1, listen="127.0.0.1:0")
    run = jobs.train(model, environment=installed, **flags)
    address, token = join_flags(run)
    words = command("worker", join=address, token_file=token)
    lacks_package = WorkerCommand(jobs, words)
    (tmp_path / "tensorflow.py").write_text("raise ImportError('a broken installation')")
    is_broken = WorkerCommand(jobs, words, {"PYTHONPATH": str(tmp_path)})
    gpus = FakeGpus(tmp_path, BUSY)
    fit = WorkerCommand(jobs, [*words, "--wait-gpu=util<10"], installed | gpus.environment)

    credentials, forged = read_join_token(token), tmp_path / "forged"
    for wrong, reason in (
        (dataclasses.replace(credentials, token="stale"), "refuses this token"),
        (with_certificate(credentials), "another certificate"),
    ):
        write_join_token(forged, wrong)
        done = elasticdl("worker", join=address, token_file=forged)
        assert (done.returncode, reason in done.stderr) == (2, True), done.stderr
    older = "import elasticdl; elasticdl.__version__ = '0.9'; import elasticdl.__main__"
    assert "has ElasticDL 0.9" in WorkerCommand(
        jobs, [sys.executable, "-c", older, *words[3:]]
    ).finish(2)
    assert "not_everywhere" in lacks_package.finish(2)
    assert re.search("crashed 3 times.*a broken installation", is_broken.finish(2), re.DOTALL)

    assert b"PRIVATE KEY" not in token.read_bytes()
    assert Path(run.job_dir, ".run/tls.key").exists()
    store = RemoteStore(run.job_dir, RemoteClient(address, credentials))
    for name in (".run/tls.key", "cache/../.run/tls.key"):
        with pytest.raises(StorageError, match="not for other machines"):
            store.read(name, 0, 100)
    with pytest.raises(StorageError, match="not for other machines"):
        store.upload("job.json", token)

    run.until(lambda s: "GPU 0 is 90% busy" in (s.reason or ""), "the wait for a GPU")
    gpus.set(IDLE)
    status = run.until(lambda s: len(pids_of(s, "worker")) == 2, "the remote worker")
    assert [bool(one.host) for one in status.instances if one.role == "worker"] == [False, True]
    assert has_event(status, "refused: it has ElasticDL 0.9")
    assert has_event(status, "refused: .*not_everywhere")
    counting.finish(run)
    fit.finish(0)
