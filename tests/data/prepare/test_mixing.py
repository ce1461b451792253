"""The mixed copy of large data."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elasticdl.data.prepare import mixing
from elasticdl.data.prepare.cache import DataCache
from elasticdl.data.prepare.mixing import Selection, mix
from elasticdl.data.prepare.registry import restore_stage
from elasticdl.data.prepare.stages import UnfinishedError
from elasticdl.data.read.reader import open_reader
from elasticdl.errors import StorageError
from elasticdl.job.finite_plans import ShuffledPlan
from elasticdl.worker.batches import Batches
from elasticdl.worker.mixed_reader import MixedReader
from tests.data.rig import index

RECORDS, CLASSES, BATCH = 200_000, 1000, 512
KEYS = np.random.default_rng(0).permutation(RECORDS)
LABELS = np.arange(RECORDS) * CLASSES // RECORDS
# How the label is stored, and how to get it back.
FORMS = {
    "scalars": (pa.array(LABELS), lambda values: values),
    "tensors": (pa.FixedSizeListArray.from_arrays(LABELS.repeat(2), 2), lambda rows: rows[:, 0]),
    "lists": (
        pa.ListArray.from_arrays(np.r_[0, np.cumsum(1 + KEYS % 3)], LABELS.repeat(1 + KEYS % 3)),
        lambda rows: rows[:, 0],
    ),
    "raw records": (pa.array(LABELS).cast("string").cast("binary"), lambda raw: raw.astype(int)),
}


def indexed(folder, columns, record_bytes=2048):
    """The records only claim to be large."""
    pq.write_table(pa.table(columns), folder / "data.parquet")
    manifest = index(folder / "data.parquet", folder / "index")
    return manifest.model_copy(update={"record_bytes": record_bytes})


def mixed(cache, data, seed=0, **selected):
    selection = Selection(data=data, seed=seed, **selected)
    return MixedReader(selection.open(), mix(selection, DataCache(str(cache))), seed)


def keys_of(reader):
    return reader.read([(0, reader.records)])["key"].to_pylist()


def files_in(cache):
    return {str(path) for path in cache.rglob("*.blocks")}


def variety(batches):
    """The mean number of classes in a batch, and in a run of 16 batches."""
    runs = (batches.reshape(-1, size) for size in (BATCH, 16 * BATCH))
    return [np.mean([len(set(run)) for run in each]) for each in runs]


def loss_after(batches):
    """Of a classifier that learns how common each class is, by gradient descent."""
    logits = np.zeros(CLASSES)
    for labels in batches:
        guess = np.exp(logits) / np.exp(logits).sum()
        logits += 20 * (np.bincount(labels, minlength=CLASSES) / BATCH - guess)
    return np.log(np.exp(logits).sum()) - logits.mean()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("runs", [mixing.MOST_RUNS, 3], ids=["two rounds", "four rounds"])
@pytest.mark.slow
def test_data_sorted_by_label_trains_as_well_as_a_true_shuffle(tmp_path, monkeypatch, form, runs):
    monkeypatch.setattr(mixing, "MOST_RUNS", runs)
    values, label_of = FORMS[form]
    manifest = indexed(tmp_path, {"record": values})
    assert RECORDS * manifest.record_bytes > 12 * mixing.PIECE_BYTES

    def trained_on(reader):
        batches = Batches(reader, manifest, ShuffledPlan(RECORDS, BATCH, seed=0))
        return np.array([label_of(batches.read(n, 128).columns["record"]) for n in range(128)])

    shuffled = LABELS[KEYS[: 128 * BATCH]].reshape(128, BATCH)
    assert loss_after(trained_on(open_reader(manifest))) > loss_after(shuffled) + 0.1
    batches = trained_on(mixed(tmp_path / "cache", manifest))
    assert loss_after(batches) == pytest.approx(loss_after(shuffled), abs=0.01)
    assert variety(batches) == pytest.approx(variety(shuffled), rel=0.01)


@pytest.mark.parametrize("sample", [None, 20])
@pytest.mark.parametrize(("records", "size"), [(RECORDS, 2048), (25, 40 << 20), (400, 1 << 20)])
def test_the_copy_holds_each_training_record_once_and_errors_name_the_original_row(
    tmp_path, records, size, sample
):
    manifest = indexed(tmp_path, {"key": KEYS[:records]}, size)
    reader = mixed(tmp_path / "cache", manifest, 3, validation_split=0.1, sample=sample)
    keys = keys_of(reader)
    expected = keys_of(Selection(data=manifest, seed=3, validation_split=0.1, sample=sample).open())
    assert keys != expected and sorted(keys) == sorted(expected)
    assert len(keys) == (sample or records - round(records / 10))
    for record in (0, len(keys) // 3, len(keys) - 1):
        original = KEYS.tolist().index(keys[record])
        assert reader.locate(record) == open_reader(manifest).locate(original)


def test_the_order_depends_on_the_seed_and_not_on_the_size_of_pieces(tmp_path, monkeypatch):
    manifest = indexed(tmp_path, {"key": KEYS}, 8)
    first, other = (keys_of(mixed(tmp_path / "whole", manifest, seed)) for seed in (0, 1))
    monkeypatch.setattr(mixing, "PIECE_BYTES", 400_000)
    monkeypatch.setattr(mixing, "MOST_RUNS", 3)
    monkeypatch.setattr("elasticdl.data.read.reader.BATCH_BYTES", 20_000)
    monkeypatch.setattr("elasticdl.data.blocks._FULL_BYTES", 100_000)  # several files to a piece
    belittled = manifest.model_copy(update={"record_bytes": 1})  # and several turns
    assert first == keys_of(mixed(tmp_path / "cut", belittled)) != other


@pytest.fixture
def selection(tmp_path, monkeypatch):
    """Takes three rounds of nine pieces."""
    monkeypatch.setattr(mixing, "MOST_RUNS", 3)
    return Selection(data=indexed(tmp_path, {"key": KEYS[:2000]}, 128 << 10), seed=0)


def next_round(selection, cache):
    """As another process gets it."""
    with pytest.raises(UnfinishedError) as waiting:
        mix(selection, cache)
    return restore_stage(*cache.stored(waiting.value.stage.key))


def finish(stage, cache):
    for piece in random.Random(0).sample(range(stage.pieces), stage.pieces):
        cache.do(stage, piece)
    return stage


def test_the_bytes_do_not_depend_on_who_did_which_piece_or_how_often(tmp_path, selection):
    cache = DataCache(str(tmp_path / "shared"), has_helpers=True)
    for _ in range(3):
        stage, overtaken = next_round(selection, cache), []

        def overtake(stage=stage, overtaken=overtaken):
            overtaken.append(finish(stage, cache))

        with pytest.raises(ZeroDivisionError):
            cache.do(stage, 4, lambda: 1 / 0)
        cache.do(next_round(selection, cache), 5, overtake)
        assert overtaken
    shared, alone = mix(selection, cache), mix(selection, DataCache(str(tmp_path / "alone")))
    contents = [
        [Path(part.files[0].url).read_bytes() for part in copy.parts] for copy in (shared, alone)
    ]
    assert contents[0] == contents[1] and len(contents[0]) == 9
    assert files_in(tmp_path / "shared") == {part.files[0].url for part in shared.parts}


def test_a_round_is_deleted_once_the_next_is_finished_and_is_not_asked_for_again(
    tmp_path, selection
):
    cache, rounds = DataCache(str(tmp_path / "cache"), has_helpers=True), []
    for _ in range(3):
        stage = next_round(selection, cache)
        assert len(files_in(tmp_path / "cache")) == (9 if rounds else 0)
        rounds.append(finish(stage, cache))
    copy, files = mix(selection, cache), files_in(tmp_path / "cache")
    cache.do(rounds[1], 0)  # of a job that has not heard yet
    assert mix(selection, cache) == copy and files_in(tmp_path / "cache") == files
    assert len(files) == 9


def test_a_piece_whose_input_is_gone_for_no_reason_names_the_cache(tmp_path, selection):
    cache = DataCache(str(tmp_path / "cache"), has_helpers=True)
    first = finish(next_round(selection, cache), cache)
    second = next_round(selection, cache)
    cache.store.delete_all(f"{first.key}/receipts")
    with pytest.raises(StorageError, match=f"{cache.url} was deleted"):
        cache.do(second, 0)
    assert mix(selection, DataCache(cache.url)).records == 2000


@pytest.mark.slow
def test_mixing_takes_bounded_memory_though_the_large_records_lie_together(tmp_path):
    small, large = pa.table({"x": [b""] * 200_000}), pa.table({"x": [bytes(100_000)] * 20})
    with pq.ParquetWriter(tmp_path / "x.parquet", small.schema) as writer:
        for table in (small, *[large] * 100):
            writer.write_table(table)
    manifest = index(tmp_path / "x.parquet", tmp_path / "cache")
    (tmp_path / "selection").write_text(Selection(data=manifest, seed=0).model_dump_json())
    script = f"""
import pyarrow
from elasticdl.data.prepare import cache, mixing
mixing.PIECE_BYTES = 8 << 20
selection = mixing.Selection.model_validate_json(open({str(tmp_path / "selection")!r}).read())
print(mixing.mix(selection, cache.DataCache({str(tmp_path / "cache")!r})).records)
print(pyarrow.default_memory_pool().max_memory())
"""
    records, peak_bytes = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert records == 202_000
    assert peak_bytes < 8 * (8 << 20) < records * manifest.record_bytes / 2
