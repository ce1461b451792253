"""The real stages in a shared cache: prepared by two processes, taken over, and restored."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pyarrow as pa
import pytest

from elasticdl.client.submit.frames import Frames
from elasticdl.data.frame_names import frame_file
from elasticdl.data.options import DataOptions
from elasticdl.data.prepare import mixing, pieces
from elasticdl.data.prepare.cache import DataCache
from elasticdl.data.prepare.entries import block_sizes
from elasticdl.data.prepare.holds import Holder
from elasticdl.data.prepare.index import build_manifest
from elasticdl.errors import InputError
from elasticdl.job import shuffle
from elasticdl.job.discovery import CandidateData, Discovery
from elasticdl.job.spec import Scoring
from elasticdl.jobdir.directory import JobDirectory
from elasticdl.worker.tasks import lost_data
from tests.client.stored import spec_for
from tests.data.prepare.fake_stage import values_of

RECORDS = 20_000
ENGINE = SimpleNamespace(
    index=lambda _, source, options, cache, like=None: build_manifest(
        source, options, cache, like=like
    )
)
MODULE = SimpleNamespace(custom_data_reader=None)
PREPARING = """
import pathlib, sys
from tests.worker import test_shared_cache as test
test.pieces.PIECE_BYTES = test.mixing.PIECE_BYTES = 16 << 10
print(flush=True)
sys.stdin.read()
training, mixed = test.prepare(pathlib.Path(sys.argv[1]), sys.argv[2])
test.cache_of(pathlib.Path(sys.argv[1]), sys.argv[2]).keep_only([training, mixed])
print(test.values_of(mixed))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for module in (pieces, mixing):
        monkeypatch.setattr(module, "PIECE_BYTES", 16 << 10)
    (tmp_path / "data.csv").write_text("x,y\n" + "".join(f"{x},0\n" for x in range(RECORDS)))
    return tmp_path


def cache_of(folder, job):
    return DataCache(str(folder / "cache"), holder=Holder(job, job, job))


def prepare(folder, job, seed=0, **flags):
    cache = cache_of(folder, job)
    training = build_manifest(str(folder / "data.csv"), DataOptions.from_flags(**flags), cache)
    return training, mixing.mix(mixing.Selection(data=training, seed=seed), cache)


def restore(folder, found, spec):
    directory, cache = JobDirectory(spec.job_dir), cache_of(folder, "a")
    return lost_data.with_data_restored(found, ENGINE, spec, directory, MODULE, cache, trains=True)


@pytest.mark.slow
def test_two_processes_prepare_at_once_and_a_third_job_does_no_piece(folder, monkeypatch):
    ends = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [subprocess.Popen([sys.executable, "-c", PREPARING, folder, j], **ends) for j in "ab"]
    for process in both:
        process.stdout.readline()
    for process in both:
        process.stdin.close()
    orders = [process.stdout.read().strip() for process in both]
    assert [process.wait() for process in both] == [0, 0]
    monkeypatch.setattr(DataCache, "_found", pytest.fail)
    training, mixed = prepare(folder, "c")
    assert orders == [str(values_of(mixed))] * 2
    assert sorted(values_of(mixed)) == values_of(training) == [*range(RECORDS)]
    assert min(len(training.parts), len(mixed.parts)) > 4
    stored = {f"{path.parent.name}/{path.name}" for path in folder.glob("cache/*/*.blocks")}
    assert stored == block_sizes([training, mixed]).keys()


@pytest.mark.slow
def test_another_seed_other_options_or_a_rewritten_file_take_no_old_entry(folder):
    _, mixed = prepare(folder, "a")
    assert values_of(prepare(folder, "b", seed=1)[1]) != values_of(mixed)
    assert values_of(prepare(folder, "c", column_types="x=string")[0])[:2] == ["0", "1"]
    was = (data := folder / "data.csv").stat()
    data.write_text(data.read_text().replace("\n0,0\n", "\n7,0\n"))
    os.utime(data, ns=(was.st_atime_ns, was.st_mtime_ns + 10**9))
    assert (data.stat().st_size, values_of(prepare(folder, "d")[1]).count(7)) == (was.st_size, 2)


@pytest.mark.slow
def test_an_emptied_cache_is_filled_again_in_the_same_order_or_the_job_says_why(
    folder, monkeypatch
):
    (training, mixed), spec = prepare(folder, "a"), spec_for(folder / "job")
    monkeypatch.setattr(shuffle, "WHOLE_BYTES", 1 << 10)
    order, source = values_of(mixed), str(folder / "data.csv")
    spec = spec.replace(
        settings=spec.settings.replace(training_data=source, validation_data=source)
    )

    def restored(training=training, seed=0):
        shutil.rmtree(folder / "cache")
        job = spec.replace(settings=spec.settings.replace(seed=seed))
        found = Discovery.model_construct(training=training, mixed=mixed, validation=training)
        return restore(folder, found, job)

    found = restored()
    assert values_of(found.mixed) == order
    assert values_of(found.training) == values_of(found.validation) == [*range(RECORDS)]
    with pytest.raises(InputError, match="another order"):
        restored(seed=1)
    with pytest.raises(InputError, match=f"deleted from {folder}/cache.*custom reader"):
        restored(training.model_copy(update={"formats": ("custom",)}))


@pytest.mark.parametrize("kind", ["delta", "frame"])
def test_lost_data_is_read_again_from_where_the_job_first_read_it(tmp_path, kind):
    spec, table = spec_for(tmp_path / "job"), pa.table({"x": [1, 2, 3]})
    if kind == "delta":
        write = pytest.importorskip("deltalake").write_deltalake
        write(source := str(tmp_path / "table"), table)
        write(source, pa.table({"x": [7, 8, 9]}), mode="overwrite")
        spec, first = spec.replace(table_versions={source: 0}), f"{source}@v0"
    else:
        [source] = (frames := Frames()).named("training_data", table)
        frames.write(store := JobDirectory(spec.job_dir).store)
        first = store.url_of(frame_file(source))
    flags = dict.fromkeys(("training_data", "validation_data", "candidates"), source)
    spec = spec.replace(settings=spec.settings.replace(**flags))
    data = build_manifest(first, DataOptions(), cache_of(tmp_path, "a"))
    candidates = CandidateData.model_construct(manifest=data, id_column="x")
    found = Discovery.model_construct(training=data, validation=data, candidates=candidates)

    def restored(spec):
        shutil.rmtree(tmp_path / "cache")
        return restore(tmp_path, found, spec)

    again = restored(spec)
    for manifest in (again.training, again.validation, again.candidate_manifest):
        assert values_of(manifest) == [1, 2, 3]
    scoring = spec.replace(scoring=Scoring.model_construct(data=source))
    assert values_of(restored(scoring).validation) == [1, 2, 3]
    if kind == "delta":
        with pytest.raises(InputError, match="other records"):
            restored(spec.replace(table_versions={source: 1}))
