"""What reaches a model's inputs, from files through a job's first task, run in this process."""

import itertools
import json
import runpy
import zlib
from decimal import Decimal

import keras
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import elasticdl
from elasticdl.data.options import DataOptions
from elasticdl.data.prepare.cache import DataCache
from elasticdl.engine.module import UserModule
from elasticdl.engine_registry import KERAS
from elasticdl.errors import InputError
from elasticdl.job.code import ModelRef
from elasticdl.job.mode import Mode
from elasticdl.job.spec import JobSpec, Scoring, Settings
from elasticdl.jobdir.directory import JobDirectory
from elasticdl.worker.batches import Batches
from elasticdl.worker.tasks.discovery import Discoverer
from tests.data.rig import put

ENGINE = KERAS.load()
BIG = 2**60 + 1


def model_for(dtype, shape=(), vocabulary=None):
    def model():
        user = keras.Input(shape, dtype=dtype, name="user")
        ids = keras.layers.StringLookup(vocabulary=vocabulary)(user) if vocabulary else user
        vector = elasticdl.Embedding(2, combiner="mean" if shape else None)(ids)
        made = keras.Model(user, keras.layers.Dense(1)(vector))
        made.compile("sgd", "mse")
        return made

    return model


def passing(change=lambda values: values):
    return lambda columns, mode: (change(columns["user"]), columns["y"].astype(np.float32))


def crc(values):
    return np.array([zlib.crc32(str(each).encode()) for each in values])


class Files:
    """Writes a column "user" and a label, in the format that the values stand for."""

    def __init__(self, folder):
        self._paths = (folder / f"data-{number}" for number in itertools.count())

    def __call__(self, values):
        path = next(self._paths)
        if isinstance(values, str):  # CSV cells
            put(path, "user,y\n" + "".join(f"{cell},1\n" for cell in values.split(",")))
        elif isinstance(values, list):
            put(path, "".join(json.dumps({"user": each, "y": 1}) + "\n" for each in values))
        else:
            pq.write_table(pa.table({"user": values, "y": [1] * len(values)}), path)
        return str(path)


def discover(engine, spec, directory, module):
    return Discoverer(engine, spec, directory, module, DataCache(directory.cache_url)).run()


class FirstTask:
    def __init__(self, folder, module, data, label="y", start=None, **flags):
        self._folder, self._module = folder, module
        settings = Settings(
            model=ModelRef(module="model"),
            training_data=data,
            label_column=None if module.transform or module.feed else label,
            checkpoint_dir_for_init=start,
            init_partial=bool(start),
            data_options=DataOptions.from_flags(**flags),
        )
        place = str(folder / "job")
        self._spec = JobSpec(name="j", job_dir=place, run="r", settings=settings, code_digest="")
        self.summary, context = discover(ENGINE, self._spec, JobDirectory(place), module)
        self.trained = self._features(context, context.discovery.training)

    def predicted(self, data):
        scoring = Scoring(
            kind="predict",
            data=data,
            trained_job_dir=self._spec.job_dir,
            discovery_file=self.summary.discovery_file,
            checkpoint_files=(),
        )
        spec = self._spec.replace(scoring=scoring, output="out.csv")
        _, context = discover(
            ENGINE, spec, JobDirectory(str(self._folder / "scoring")), self._module
        )
        return self._features(context, context.discovery.validation)

    def _features(self, context, manifest):
        columns = Batches.in_order(self._spec, manifest).read(0, 1).columns
        converter = context.replica._assembly.converter
        made = converter.convert(columns, Mode.PREDICTION, 0, str, context.replica.signature)
        return tf.nest.map_structure(np.ndarray.tolist, made.features)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


TEXT_DAYS = [
    ("101.0,,105.0", ["101", "", "105"]),
    ("101.0,abc,101", ["101", "abc", "101"]),
    ("007,7,1.10,1.1", ["007", "7", "1.10", "1.1"]),
    ("NA,101,None", ["NA", "101", "None"]),
    (f"{BIG}.0,{BIG + 1},,0.5", [str(BIG), str(BIG + 1), "", "0.5"]),
    ([101.0, None, 12345678901], ["101", "", "12345678901"]),
    ([101.0, "007", BIG], ["101", "007", str(BIG)]),
    (pa.array([12345678901.0, float("nan"), None]), ["12345678901", "", ""]),
    (pa.array([BIG, None]), [str(BIG), ""]),
    (pa.array(["101.0", "x"]), ["101", "x"]),
    (pa.array([Decimal(BIG), Decimal(101)], pa.decimal128(38, 9)), [str(BIG), "101"]),
]


@pytest.mark.parametrize("first", ["101,102", "101.0,,102.0", "101,x", pa.array([101, 102])])
@pytest.mark.parametrize(
    "transform", [None, passing(), passing(lambda v: v.astype(str))], ids=["none", "as is", "str"]
)
@pytest.mark.slow
def test_a_string_input_gets_each_id_whatever_stands_beside_it(tmp_path, files, first, transform):
    module = UserModule(model_for("string"), transform=transform)
    job = FirstTask(tmp_path, module, files(first))
    ending = ".0" if str(first).startswith("101.0") else ""

    def spelt(ids):
        return [each + ending if each.isdigit() and each != "007" else each for each in ids]

    assert job.trained[0] == "101" + ending
    days, expected = zip(*TEXT_DAYS, strict=True)
    assert job.predicted(tuple(map(files, days))) == spelt(itertools.chain(*expected))
    for day, ids in TEXT_DAYS[0], TEXT_DAYS[7]:
        assert job.predicted(files(day)) == spelt(ids)


@pytest.mark.parametrize(("day", "expected"), TEXT_DAYS, ids=lambda each: str(each)[:20])
@pytest.mark.slow
def test_a_new_job_gives_a_string_input_the_same_ids(tmp_path, files, day, expected):
    job = FirstTask(tmp_path, UserModule(model_for("string")), files(day))
    assert [each.removesuffix(".0") for each in job.trained] == expected
    assert job.predicted(files(",".join(expected))) == job.trained


@pytest.mark.parametrize(
    ("cells", "respelt"),
    [
        ("1.0,1.5,2.0", "1,1.5,2"),
        ("1.00,1.50,2.00", "1,1.50,2.0"),
        ("1,2,3.0,4.00,x", "1.0,2.00,3,4.0,x"),
        ("True,False,", "TRUE,FALSE,"),
        ("true,false,maybe", "True,FALSE,maybe"),
    ],
)
def test_training_keeps_its_spelling_and_later_data_takes_it(tmp_path, files, cells, respelt):
    job = FirstTask(tmp_path, UserModule(model_for("string")), files(cells))
    assert job.trained == job.predicted(files(respelt)) == cells.split(",")


def test_an_id_that_the_training_data_spells_in_two_ways_is_one(tmp_path, files):
    module = UserModule(model_for("string"))
    job = FirstTask(tmp_path / "a", module, (files("101,102,103"), files("101.0,,104.0")))
    assert job.trained == ["101", "102", "103", "101", "", "104"]
    job = FirstTask(tmp_path / "b", module, (files("true,true,false"), files([True])))
    assert job.trained == ["true", "true", "false", "true"]
    assert job.predicted(files(pa.array([True, False]))) == ["true", "false"]


@pytest.mark.parametrize("cells", ["1.0,2.0,beta", "1.0,2.0,2.5"])
def test_a_transform_gets_the_cells_as_they_are_written(tmp_path, files, cells):
    seen = passing(lambda v: np.where(v.astype(str) == "1.0", "first", v.astype(str)))
    job = FirstTask(tmp_path, UserModule(model_for("string"), transform=seen), files(cells))
    assert job.trained == job.predicted(files(cells)) == ["first", *cells.split(",")[1:]]


@pytest.mark.parametrize("first", ["101,ab", "101,102"])
@pytest.mark.slow
def test_feed_gives_a_string_input_the_same_ids(tmp_path, files, first):
    def feed(dataset, mode, _):
        return dataset.map(lambda row: (row[0], tf.strings.to_number(row[1])))

    module = UserModule(model_for("string"), feed=feed)
    job = FirstTask(tmp_path / "a", module, files(first))
    assert job.predicted(files("101.0,")) == [b"101", b""]
    job = FirstTask(tmp_path / "b", module, files("1.10,1.1,NA"))
    assert job.trained == [b"1.10", b"1.1", b"NA"]


@pytest.mark.parametrize("cells", ["101,102", "101,ab", "101.0,,102.0", "101,1.10,1.1,NA"])
def test_a_transform_that_hashes_gets_the_same_ids(tmp_path, files, cells):
    job = FirstTask(tmp_path, UserModule(model_for("int64"), transform=passing(crc)), files(cells))
    assert job.trained == crc(cells.split(",")).tolist()
    assert job.predicted(files("101.0,"))[0] == job.predicted(files("101"))[0] == job.trained[0]


def test_a_transform_that_looks_up_printed_numbers_gets_numbers(tmp_path, files):
    known = passing(lambda v: np.array([{"1.0": 1, "nan": 2}.get(str(each), 0) for each in v]))
    module = UserModule(model_for("int64"), transform=known)
    assert FirstTask(tmp_path, module, files(pa.array([1.0, None, 3.0]))).trained == [1, 2, 0]


def test_each_column_takes_the_spelling_of_its_own_vocabulary(tmp_path):
    def model():
        inputs = {name: keras.Input((), dtype="string", name=name) for name in ("a", "b")}
        ids = keras.layers.StringLookup(vocabulary=["1", "2"])(inputs["a"])
        vectors = [elasticdl.Embedding(2)(each) for each in (ids, inputs["b"])]
        made = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Add()(vectors)))
        made.compile("sgd", "mse")
        return made

    data = str(put(tmp_path / "a.csv", "a,b,y\n1.0,1.0,1\n2.0,2.0,0\n"))
    job = FirstTask(tmp_path, UserModule(model), data)
    assert job.trained == {"a": ["1", "2"], "b": ["1.0", "2.0"]}


@pytest.mark.parametrize(
    ("terms", "cells"), [("1.0,2.0", "1,2"), ("1,2", "1.0,2.0"), ("1,1.0,2", "1,1.0,2.0")]
)
def test_a_warm_start_takes_the_spelling_of_a_keras_file(tmp_path, files, terms, cells):
    terms, start = terms.split(","), str(tmp_path / "base.keras")
    model_for("string", vocabulary=terms)().save(start)
    module = UserModule(model_for("string", vocabulary=list("abc")[: len(terms)]))
    assert FirstTask(tmp_path, module, files(cells), start=start).trained == terms


ADAPTED = """
import keras

def custom_model():
    user = keras.Input((), dtype="string", name="user")
    ids = keras.layers.StringLookup(name="lookup")(user)
    model = keras.Model(user, keras.layers.Embedding(9, 1)(ids))
    model.compile("sgd", "mse")
    return model

def adapt(model, dataset):
    model.get_layer("lookup").adapt(dataset.map(lambda user, y: user))
"""


@pytest.mark.slow
def test_exports_take_the_training_datas_cells_as_they_are_written(jobs, tmp_path, files):
    model, cells = put(tmp_path / "model.py", ADAPTED), ["1.0", "1.5", "2.0"]
    data = {"training_data": files(",".join(cells)), "label_column": "y", "num_workers": 1}
    job = jobs.train(model, **data)
    job.finish()
    saved, portable, respelt = tmp_path / "saved", tmp_path / "m.onnx", files("1,1.5,2,unknown")
    elasticdl.export(job.job_dir, saved)
    elasticdl.export(job.job_dir, portable, format="onnx")
    elasticdl.predict(portable, respelt, tmp_path / "out.parquet", quiet=True)
    scores = np.ravel(pq.read_table(tmp_path / "out.parquet").column(0).to_pylist())
    assert len(set(scores)) == 4
    served = tf.saved_model.load(saved).signatures["serving_default"](user=tf.constant(cells))
    np.testing.assert_allclose(np.ravel(*served.values()), scores[:3], rtol=1e-5)

    names = runpy.run_path(str(model))
    module = UserModule(names["custom_model"], adapt=names["adapt"])
    warm = FirstTask(tmp_path / "warm", module, files("1,3"), start=str(job.job_dir))
    assert warm.trained == ["1.0", "3.0"]


@pytest.mark.parametrize("first", ["101,102", "101.0,102.0", "101,007"])
@pytest.mark.parametrize("transform", [None, passing()], ids=["none", "as is"])
@pytest.mark.slow
def test_an_integer_input_gets_each_id_with_all_its_bits(tmp_path, files, first, transform):
    job = FirstTask(tmp_path, UserModule(model_for("int64"), transform=transform), files(first))
    assert job.predicted(files(f"{BIG},{BIG + 1}")) == [BIG, BIG + 1]
    assert job.predicted(files(f"101.0,{BIG}.0,{BIG + 1}")) == [101, BIG, BIG + 1]
    assert job.predicted(files(f"007,101.0,{BIG}")) == [7, 101, BIG]
    assert job.predicted(files(f"{2**64 - 1},1")) == [-1, 1]


@pytest.mark.parametrize(
    ("dtype", "values", "place"),
    [
        ("string", "101,1.15292E+18", r"row 2 \(line 3\)"),
        ("int64", "101,1.23457E+11", r"row 2 \(line 3\)"),
        ("int64", pa.array([1.0, float(2**53 + 1)]), "row 2"),
        ("string", pa.array([1.0, 2.0**24 + 2], pa.float32()), "row 2"),
    ],
    ids=lambda each: str(each)[:16],
)
def test_ids_that_were_rounded_in_the_file_are_refused(tmp_path, files, dtype, values, place):
    with pytest.raises(InputError, match=f"{place}: .* has lost its last digits"):
        FirstTask(tmp_path, UserModule(model_for(dtype)), files(values))


@pytest.mark.parametrize("transform", [None, passing()], ids=["none", "as is"])
@pytest.mark.parametrize(("dtype", "blank"), [("int64", 0), ("string", "")])
def test_lists_keep_their_ids_and_are_padded_to_a_fixed_length(
    tmp_path, files, dtype, blank, transform
):
    lists, kind = [[BIG, None], [BIG + 1], None], type(blank)
    job = FirstTask(
        tmp_path, UserModule(model_for(dtype, (3,)), transform=transform), files(pa.array(lists))
    )
    expected = [[kind(BIG), blank, blank], [kind(BIG + 1), blank, blank], [blank] * 3]
    assert job.trained == job.predicted(files(lists)) == expected


def test_a_vector_that_lacks_a_number_is_not_padded(tmp_path, files):
    def model():
        made = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        made.compile("sgd", "mse")
        return made

    module = UserModule(model, transform=passing(lambda v: np.stack([v, v], axis=1)))
    with pytest.raises(InputError, match=r"has the shape \(2,\) per record"):
        FirstTask(tmp_path, module, files("1,2"))


@pytest.mark.parametrize("dtype", ["int64", "string"])
def test_ids_that_lack_a_field_are_not_padded(tmp_path, files, dtype):
    module = UserModule(model_for(dtype, (3,)), transform=passing(lambda v: np.stack([v, v], 1)))
    with pytest.raises(InputError, match=r"has the shape \(2,\) per record"):
        FirstTask(tmp_path, module, files("1,2"))


def test_lists_that_the_modules_code_makes_are_padded(tmp_path, files):
    def feed(dataset, mode, _):
        return dataset.map(lambda row: (tf.strings.split(row[0], "-"), 1.0))

    split, model = passing(lambda v: [each.split("-") for each in v]), model_for("string", (3,))
    job = FirstTask(tmp_path / "a", UserModule(model, transform=split), files("a-b,c"))
    assert job.trained == [["a", "b", ""], ["c", "", ""]]
    assert job.predicted(files("d")) == [["d", "", ""]]
    job = FirstTask(tmp_path / "b", UserModule(model, feed=feed), files("a,c"))
    assert job.trained == [[b"a", "", ""], [b"c", "", ""]]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda v: (v // 2).astype(str), ["0", "50"]),
        (lambda v: np.where(v == 0, "nobody", v.astype(str)), ["nobody", "101"]),
        (lambda v: np.array([{0: "nobody"}.get(each, str(each)) for each in v]), ["nobody", "101"]),
    ],
)
def test_a_transform_that_uses_an_id_as_a_number_gets_a_number(tmp_path, files, change, expected):
    module = UserModule(model_for("string"), transform=passing(change))
    assert FirstTask(tmp_path, module, files("101,102")).predicted(files("0,101")) == expected


def test_a_gap_cannot_change_the_ids_that_a_transform_makes(tmp_path, files):
    hashed = passing(lambda values: crc(values // 2))
    job = FirstTask(tmp_path, UserModule(model_for("int64"), transform=hashed), files("101,102"))
    assert job.predicted(files("101.0,102.0")) == job.trained
    with pytest.raises(InputError, match=r'"user" holds integers .* "user=string"'):
        job.predicted(files("101.0,,102.0"))


@pytest.mark.parametrize("respelt", ["1/2/2024", "02.01.2024", "45293"])
def test_dates_that_a_spreadsheet_respelt_are_refused_as_ids(tmp_path, files, respelt):
    module, clean = UserModule(model_for("string")), files("2024-01-02")
    with pytest.raises(InputError, match="would take one date for two ids"):
        FirstTask(tmp_path, module, (clean, files(respelt)))
    job = FirstTask(tmp_path, module, clean)
    with pytest.raises(InputError, match="would take one date for two ids"):
        job.predicted(files(respelt))


def test_a_vocabulary_or_a_flag_keeps_a_point_zero(tmp_path, files):
    module = UserModule(model_for("string", vocabulary=["4.0", "4.5"]))
    assert FirstTask(tmp_path / "a", module, files("4.0,4.5")).trained == ["4.0", "4.5"]
    module = UserModule(model_for("string"))
    job = FirstTask(tmp_path / "b", module, files("1.0,1"), column_types="user=string")
    assert job.trained == job.predicted(files("1.0,1")) == ["1.0", "1"]


@pytest.mark.parametrize(
    "content",
    ["who,out\nann,1\n", "Report,Q\nwho,out\nann,1\n", "Report,2024\n\nout,who\n1,ann\n"],
)
def test_the_models_names_settle_the_header(tmp_path, content):
    def transform(columns, mode):
        return columns["who"], columns["out"]

    module = UserModule(model_for("string"), transform=transform)
    assert FirstTask(tmp_path, module, str(put(tmp_path / "a.csv", content))).trained == ["ann"]


def test_a_first_record_is_no_header_to_a_transform_that_goes_by_position(tmp_path):
    def transform(columns, mode):
        words, kinds = columns.values()
        return words, (kinds == "spam").astype(np.float32)

    module = UserModule(model_for("string"), transform=transform)
    data = str(put(tmp_path / "a.csv", "buy,spam\nhi,ham\nwin,spam\n"))
    with pytest.raises(InputError, match=r"no header: line 1.*--column-names"):
        FirstTask(tmp_path, module, data)
    assert FirstTask(tmp_path, module, data, column_names="a,b").trained == ["buy", "hi", "win"]


def test_an_onnx_file_reads_ids_as_a_job_does(tmp_path, files):
    text = onnx.TensorProto.STRING
    user, out = (onnx.helper.make_tensor_value_info(name, text, ["n"]) for name in ("user", "out"))
    node = onnx.helper.make_node("Identity", ["user"], ["out"])
    graph = onnx.helper.make_graph([node], "model", [user], [out])
    opsets = [onnx.helper.make_opsetid("", 12)]
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "m.onnx"
    )
    for number, (day, expected) in enumerate(TEXT_DAYS):
        output = tmp_path / f"out-{number}.parquet"
        elasticdl.predict(tmp_path / "m.onnx", files(day), output, quiet=True)
        assert pq.read_table(output).column(0).to_pylist() == expected
