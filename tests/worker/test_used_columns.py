"""Data of several pieces is read in full once, and only for the columns that the model uses."""

import gzip
import json
import zlib

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import elasticdl
from elasticdl.data.prepare import pieces, scan
from elasticdl.data.prepare.cache import DataCache
from elasticdl.engine.module import UserModule
from elasticdl.engine_registry import KERAS
from elasticdl.errors import InputError
from elasticdl.job.code import ModelRef
from elasticdl.job.spec import JobSpec, Scoring, Settings
from elasticdl.jobdir.directory import JobDirectory
from elasticdl.worker.tasks.discovery import Discoverer
from tests.data.rig import WRITERS, as_lists, put

ENGINE = KERAS.load()
ROWS, FILE_ROWS = np.arange(1000), 250
PRICES = np.random.default_rng(0).integers(10, 10_000, 990).tolist()
# The head of the data, which is its first file, does not show that prices have fractions.
NARROW = {"User": ROWS % 7, "price": np.array([*PRICES, *[0.5] * 10], object), "y": ROWS % 2}
WIDE = {"note": ROWS.astype(str), **NARROW, "row": ROWS}


def named():
    user, price = keras.Input((), dtype="string", name="user"), keras.Input((1,), name="price")
    joined = keras.layers.Concatenate()([elasticdl.Embedding(2)(user), price])
    model = keras.Model({"user": user, "price": price}, keras.layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    return model


def side_by_side():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def hashing(columns, mode):
    users = np.array([str(zlib.crc32(str(each).encode())) for each in columns["user"]], object)
    return {"user": users, "price": columns["price"]}, columns["y"]


class Discoveries:
    def __init__(self, folder, monkeypatch):
        self._folder, self._patch, self._count = folder, monkeypatch, 0
        self.full_passes, index = 0, ENGINE.index

        def counting(*arguments):
            manifest = index(*arguments)
            self.full_passes += not manifest.options.head_only
            return manifest

        monkeypatch.setattr(scan, "_HEAD_RECORDS", FILE_ROWS)
        monkeypatch.setattr(ENGINE, "index", counting)

    def file(self, columns, kind="csv"):
        self._count += 1
        folder = self._folder / f"data-{self._count}"
        for first in range(0, len(ROWS), FILE_ROWS):
            part = {name: values[first : first + FILE_ROWS] for name, values in columns.items()}
            WRITERS[kind](put(folder / f"{first:04}", b""), part)
        return str(folder)

    def train(self, module, data, piece_bytes=2048, **flags):
        self._patch.setattr(pieces, "PIECE_BYTES", piece_bytes)
        label = None if module.transform else "y"
        settings = Settings(
            model=ModelRef(module="m"), training_data=data, label_column=label, **flags
        )
        self._spec = JobSpec(name="j", job_dir="", run="r", settings=settings, code_digest="")
        self._summary, context = self._run(self._spec, module)
        self._trained_dir = context.spec.job_dir
        return context

    def predict(self, module, data, *kept):
        scoring = Scoring(
            kind="predict",
            data=data,
            keep_columns=kept,
            trained_job_dir=self._trained_dir,
            discovery_file=self._summary.discovery_file,
            checkpoint_files=(),
        )
        return self._run(self._spec.replace(scoring=scoring, output="a.csv"), module)[1]

    def _run(self, spec, module):
        self._count, self.full_passes = self._count + 1, 0
        spec = spec.replace(job_dir=str(self._folder / f"job-{self._count}"))
        directory = JobDirectory(spec.job_dir)
        return Discoverer(ENGINE, spec, directory, module, DataCache(directory.cache_url)).run()


@pytest.fixture
def discoveries(tmp_path, monkeypatch):
    return Discoveries(tmp_path, monkeypatch)


def batches_of(context):
    batches = [as_lists(columns) for columns in context.training.first_epoch()]
    return [{name: batch[name] for name in NARROW} for batch in batches]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet-small-groups"])
@pytest.mark.slow
def test_unused_columns_are_left_out_and_change_nothing(discoveries, kind):
    module = UserModule(named)
    whole = discoveries.train(module, discoveries.file(NARROW, kind), piece_bytes=2**30)
    wide = discoveries.train(module, discoveries.file(WIDE, kind))
    assert discoveries.full_passes == 1
    assert wide.discovery.training.unused_columns == ("note", "row")
    assert wide.discovery.training.columns == whole.discovery.training.columns
    assert batches_of(wide) == batches_of(whole)


def test_a_transform_gets_every_column_after_one_pass(discoveries):
    module, data = UserModule(named, transform=hashing), discoveries.file(WIDE)
    whole = discoveries.train(module, data, piece_bytes=2**30).discovery.training
    cut = discoveries.train(module, data).discovery.training
    assert discoveries.full_passes == 1
    assert (cut.columns, cut.options) == (whole.columns, whole.options)
    assert (len(cut.columns), cut.options.text_columns) == (len(WIDE), ("User",))


def test_a_head_that_misleads_is_overruled(discoveries):
    def transform(columns, mode):
        is_head = columns["row"].max() < FILE_ROWS
        ids = hashing(columns, mode)[0]["user"] if is_head else columns["note"].astype(str)
        return {"user": ids.astype(object), "price": columns["price"]}, columns["y"]

    module = UserModule(named, transform=transform)
    training = discoveries.train(module, discoveries.file(WIDE)).discovery.training
    assert discoveries.full_passes > 1
    assert training.options.text_columns == ("note",)
    assert [column.dtype for column in training.columns[:2]] == ["string", "int64"]


def test_columns_that_are_joined_into_one_input_are_all_kept(discoveries):
    training = discoveries.train(UserModule(side_by_side), discoveries.file(WIDE))
    assert len(training.discovery.training.columns) == len(WIDE)


def test_predicting_keeps_what_is_asked_for_and_errors_list_every_column(discoveries):
    module, data = UserModule(named), discoveries.file(WIDE)
    discoveries.train(module, data)
    assert discoveries.predict(module, data, "ROW").scored.manifest.unused_columns == ("note",)
    with pytest.raises(InputError, match="It has: User, price, y, note, row"):
        discoveries.predict(module, data, "id")
    with pytest.raises(InputError, match=r'"price" is not in(.|\n)*The data has: User, cost'):
        discoveries.predict(module, discoveries.file({"User": ROWS, "cost": ROWS}))
    with pytest.raises(InputError, match=r"now has transform or feed.*did not copy note, row"):
        discoveries.predict(UserModule(named, transform=hashing), data)


def write_awkward(path, kind):
    """NARROW, and a column that no model could take."""
    table = pa.table({name: list(values) for name, values in NARROW.items()})
    if kind == "parquet":
        odd = pa.array([[("a", 1)]] * len(table), pa.map_(pa.string(), pa.int64()))
        pq.write_table(table.append_column("odd", odd), path, row_group_size=FILE_ROWS)
    elif kind == "npz":
        np.savez(path, odd=ROWS.astype(object), **{n: table[n].to_numpy() for n in NARROW})
    elif kind == "jsonl":
        path.write_text("\n".join(json.dumps(r | {"odd": [{"a": 1}]}) for r in table.to_pylist()))
    else:
        lines = (
            f"{user}\t{price}\t{y}\t1,234\n"
            for user, price, y in zip(*NARROW.values(), strict=True)
        )
        path.write_text("User\tprice\ty\todd\n" + "".join(lines))
    return str(path)


@pytest.mark.parametrize("piece_bytes", [2048, 2**30])
@pytest.mark.parametrize("kind", ["tsv", "jsonl", "parquet", "npz"])
@pytest.mark.slow
def test_an_unused_column_may_hold_anything(discoveries, tmp_path, kind, piece_bytes):
    data = write_awkward(tmp_path / f"data.{kind}", kind)
    training = discoveries.train(UserModule(named), data, piece_bytes).discovery.training
    assert (training.records, training.unused_columns) == (len(ROWS), ("odd",))


def test_validation_data_may_hold_anything_beside_data_that_is_copied_whole(discoveries, tmp_path):
    awkward = write_awkward(tmp_path / "data.jsonl", "jsonl")
    module, data = UserModule(named), discoveries.file(WIDE)
    found = discoveries.train(module, data, 2**30, validation_data=awkward).discovery
    assert (found.training.unused_columns, found.validation.unused_columns) == ((), ("odd",))
    with pytest.raises(InputError, match='"odd" must be a plain value'):
        discoveries.train(UserModule(side_by_side), awkward)


def test_one_large_file_that_cannot_be_cut_loses_its_unused_columns(discoveries, tmp_path):
    WRITERS["csv"](plain := tmp_path / "plain", WIDE)
    data = put(tmp_path / "data.csv.gz", gzip.compress(plain.read_bytes()))
    training = discoveries.train(UserModule(named), str(data)).discovery.training
    assert (discoveries.full_passes, training.unused_columns) == (1, ("note", "row"))
