"""The mixed copy of large, sorted data."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elasticdl.data.index import build_manifest
from elasticdl.data.options import DataOptions
from elasticdl.data.reader import open_reader
from elasticdl.data.split import SplitReader
from elasticdl.job.plan import Plan
from elasticdl.worker import mixing
from elasticdl.worker.batches import Batches

RECORDS, DAYS = 200_000, 1000
NUMBERS = np.arange(RECORDS)
SCATTERED = np.random.default_rng(0).permutation(RECORDS)
SORTED = {
    "label": NUMBERS >= RECORDS // 2,
    "day": NUMBERS % (RECORDS // 2) * DAYS // (RECORDS // 2),
}


def indexed(folder, columns, record_bytes=2048):
    """The records only claim to be large."""
    pq.write_table(pa.table({"key": SCATTERED, **columns}), folder / "data.parquet")
    manifest = build_manifest(str(folder / "data.parquet"), DataOptions(), str(folder / "cache"))
    return manifest.model_copy(update={"record_bytes": record_bytes})


def mixed(folder, manifest, seed=0):
    return mixing.mix_if_sorted(open_reader(manifest), manifest, seed, str(folder / "cache"))


def test_a_window_of_the_copy_no_longer_tells_the_label_by_the_day(tmp_path):
    manifest = indexed(tmp_path, SORTED)
    copy, (notice,) = mixed(tmp_path, manifest)
    assert "alike in label, day, so the job trains on a mixed copy" in notice

    def days_with_both_labels(reader):
        window = Batches(reader, manifest, Plan(RECORDS, 16_384), 0).read(0, 1).columns
        return len(np.intersect1d(*(window["day"][window["label"] == each] for each in (0, 1))))

    original = open_reader(manifest)
    assert days_with_both_labels(original) < 0.1 * DAYS
    assert days_with_both_labels(mixing.MixedReader(original, copy, 0)) > 0.9 * DAYS


def test_the_copy_holds_each_training_record_once_and_errors_name_the_original_row(tmp_path):
    manifest = indexed(tmp_path, SORTED)
    whole = open_reader(manifest)
    side = SplitReader(whole, 0.1, 3, held_out=False)
    copy, _ = mixing.mix_if_sorted(side, manifest, 3, str(tmp_path / "cache"))
    reader = mixing.MixedReader(side, copy, 3)
    keys, expected = (each.read([(0, side.records)])["key"].to_numpy() for each in (reader, side))
    np.testing.assert_array_equal(np.sort(keys), np.sort(expected))
    for record in (0, 77_777, side.records - 1):
        assert reader.locate(record) == whole.locate(SCATTERED.tolist().index(keys[record]))


def test_the_copy_depends_on_the_seed_alone(tmp_path):
    manifest = indexed(tmp_path, SORTED)
    first, again, other = (
        open_reader(mixed(tmp_path, manifest, seed)[0]).read([(0, 1000)]) for seed in (0, 0, 1)
    )
    assert first == again != other


def test_a_rare_label_is_found(tmp_path):
    manifest = indexed(tmp_path, SORTED | {"label": NUMBERS >= RECORDS - 100})
    assert mixed(tmp_path, manifest)[0]


@pytest.mark.parametrize("kind", ["float16", "float64", "uint64", "string"])
def test_any_type_of_column_counts(tmp_path, kind):
    day = pa.array(SORTED["day"] * 1.0, mask=SCATTERED % 50 == 0).cast(kind)
    assert mixed(tmp_path, indexed(tmp_path, SORTED | {"day": day}))[0]


@pytest.mark.parametrize(
    ("columns", "record_bytes"),
    [
        pytest.param(SORTED, 100, id="small"),
        pytest.param(SORTED, 100_000, id="few records to a block"),
        pytest.param({name: each[SCATTERED] for name, each in SORTED.items()}, 2048, id="shuffled"),
        pytest.param({"label": SORTED["label"], "same": 0 * NUMBERS}, 2048, id="only by label"),
    ],
)
def test_data_that_needs_no_copy_gets_none(tmp_path, columns, record_bytes):
    assert mixed(tmp_path, indexed(tmp_path, columns, record_bytes)) == (None, [])


def test_too_much_data_gets_a_notice_instead(tmp_path, monkeypatch):
    monkeypatch.setattr(mixing, "MAX_BYTES", 1 << 28)
    copy, (notice,) = mixed(tmp_path, indexed(tmp_path, SORTED))
    assert (copy, "shuffle it once beforehand" in notice) == (None, True)
