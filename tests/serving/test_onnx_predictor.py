import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import elasticdl
from elasticdl.engine.onnx_runtime import COLUMNS_KEY, TRANSFORMED_KEY
from elasticdl.errors import InputError
from elasticdl.serving.onnx_predictor import OnnxPredictor

COLUMNS = {"id": np.arange(5) + 100, "a": np.arange(5), "b": np.full(5, 0.5)}
SAME = helper.make_node("Identity", ["x"], ["out"])


def locate(index):
    return f"data.csv, row {index + 1}"


def saved(folder, node, metadata=None, kind=TensorProto.FLOAT, **shapes):
    inputs = [helper.make_tensor_value_info(n, kind, s) for n, s in shapes.items()]
    output = helper.make_tensor_value_info("out", kind, None)
    graph = helper.make_graph([node], "model", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, folder / "model.onnx")
    return str(folder / "model.onnx")


@pytest.fixture
def adder(tmp_path):
    return saved(tmp_path, helper.make_node("Add", ["a", "b"], ["out"]), a=["n", 1], b=["n", 1])


def test_columns_go_to_the_inputs_of_their_name(adder):
    outputs = OnnxPredictor(adder, "cpu").predict(COLUMNS, locate)
    assert outputs["out"].tolist() == [[0.5], [1.5], [2.5], [3.5], [4.5]]


def test_a_lone_input_with_a_fixed_batch_size_gets_the_columns_that_are_not_kept(tmp_path):
    node = helper.make_node("ReduceSum", ["x"], ["out"], axes=[1], keepdims=0)
    predictor = OnnxPredictor(saved(tmp_path, node, x=[2, 2]), kept=["ID"])
    assert predictor.predict(COLUMNS, locate)["out"].tolist() == [0.5, 1.5, 2.5, 3.5, 4.5]


def test_an_exports_lone_input_is_fed_as_in_the_job(tmp_path):
    def first_output(metadata, shape, columns):
        predictor = OnnxPredictor(saved(tmp_path, SAME, metadata, x=shape))
        return predictor.predict(columns, locate)["out"][0].tolist()

    by_name = {COLUMNS_KEY: "null"}
    transformed = by_name | {TRANSFORMED_KEY: "true"}
    for metadata in (by_name, transformed):
        with pytest.raises(InputError, match='Column "x" is not in the data'):
            first_output(metadata, ["n"], {"a": COLUMNS["a"]})
    assert first_output(transformed, ["n", 3], COLUMNS) == [100, 0, 0.5]
    joined = {COLUMNS_KEY: '["b", "a"]'}
    assert first_output(joined, ["n", 2], COLUMNS | {"x": COLUMNS["id"]}) == [0.5, 0]


@pytest.mark.parametrize("metadata", [{}, {TRANSFORMED_KEY: "true"}])
def test_predict_warns_of_a_missing_transform_even_if_quiet(metadata, tmp_path, capsys):
    (tmp_path / "data.csv").write_text("x\n1.5\n")
    model = saved(tmp_path, SAME, metadata, x=["n"])
    status = elasticdl.predict(model, tmp_path / "data.csv", tmp_path / "out.csv", quiet=True)
    for said in capsys.readouterr().err, status.reason or "":
        assert ("predictions are wrong unless" in said) == bool(metadata)


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_an_export_finds_a_column_by_its_input_layers_name(tmp_path):
    import keras

    from elasticdl.engine.keras.export import onnx_file
    from elasticdl.engine.keras.inputs.signature import Signature
    from elasticdl.engine.keras.step.serving_models import DEFAULT, Endpoint

    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    model = keras.Model({"first": a, "second": b}, keras.layers.Subtract(name="out")([a, b]))
    path = str(tmp_path / "model.onnx")
    onnx_file.write({DEFAULT: Endpoint(model, Signature.declared_by(model))}, {}, path)
    assert OnnxPredictor(path).predict(COLUMNS, locate)["out"][:2].tolist() == [[-0.5], [0.5]]


def test_bad_input_is_named(adder, tmp_path):
    with pytest.raises(InputError, match=r'no provider "tpu".*CPUExecutionProvider'):
        OnnxPredictor(adder, "tpu")
    with pytest.raises(InputError, match='Column "b" is not in the data'):
        OnnxPredictor(adder).predict({"a": COLUMNS["a"]}, locate)
    with pytest.raises(InputError, match='row 2: column "b" has no value'):
        OnnxPredictor(adder).predict(COLUMNS | {"b": np.array([0, np.nan, 0, 0, 0])}, locate)
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(InputError, match=r"cannot load .*text\.onnx"):
        OnnxPredictor(str(tmp_path / "text.onnx"))


def test_a_model_may_be_a_url_and_a_missing_one_is_named(adder, tmp_path):
    assert OnnxPredictor(f"file://{adder}").predict(COLUMNS, locate)["out"][0] == 0.5
    for absent in ("memory://models/absent.onnx", str(tmp_path / "absent.onnx")):
        with pytest.raises(InputError, match=f"no file {absent}. Correct"):
            OnnxPredictor(absent)


def test_bytes_that_are_not_text_are_located(tmp_path):
    predictor = OnnxPredictor(saved(tmp_path, SAME, kind=TensorProto.STRING, x=["n", 1]))
    with pytest.raises(InputError, match=r'row 2: the input "x".*UTF-8'):
        predictor.predict({"x": np.array([b"fine", b"\xff\x00"], object)}, locate)


@pytest.mark.slow
def test_it_imports_no_tensorflow(adder):
    code = (
        "import sys; from elasticdl.serving.onnx_predictor import OnnxPredictor; "
        "OnnxPredictor(sys.argv[1]); sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, adder]).returncode == 0
