"""Which engine a submission gets, and what is refused because of it."""

import json
import subprocess
import sys

import pytest

import elasticdl
from elasticdl.client.api.training import training_submission
from elasticdl.client.submit import engines
from elasticdl.errors import InputError
from elasticdl.job.resumption import require_same_job
from elasticdl.job.spec import JobSpec
from elasticdl.jobdir.directory import JobDirectory
from elasticdl.jobdir.outputs import require_safe_outputs
from elasticdl.jobdir.result import has_output
from elasticdl.process.environment import given_engine, required_environment
from elasticdl.storage import open_store
from tests.client.stored import CODE, finish, spec_for, stored

TORCH = "import torch\ndef optimizer(parameters): return torch.optim.SGD(parameters)\n"
ON_PODS = {"image_name": "image", "volume": "claim_name=c,mount_path=/d", "yaml": "job.yaml"}

# Stand-ins, which spare each probe the seconds that a framework takes to import.
LIBRARIES = {
    "keras/__init__.py": "class Model: ...",
    "torch/__init__.py": "from torch import nn",
    "torch/nn/__init__.py": "from torch.nn.modules.module import Module",
    "torch/nn/modules/module.py": "class Module: ...",
    "zoo.py": "import keras, torch\nclass Ranker(torch.nn.Module): ...\n"
    "def build(kind): return {'keras': keras.Model, 'torch': Ranker}[kind]()",
}


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("x,label\n1,0\n")

    def spec_of(source, **options):
        (tmp_path / "model.py").write_text(source)
        data = "/d/a.csv" if "image_name" in options else "a.csv"
        return training_submission("model.py", {"training_data": data, **options})[0]

    return spec_of


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ("import keras", "keras"),
        ("from tensorflow.keras import layers\nimport pandas", "keras"),
        ("import elasticdl, library\nlayer = elasticdl.Embedding", "keras"),
        ("import json", "keras"),
        ("import keras\nif __name__ == '__main__':\n    import torch.optim", "keras"),
        (TORCH, "torch"),
        ("import torch as th, timm\noptimizer = th.optim.SGD", "torch"),
        ("def optimizer(parameters):\n    from torch.optim import SGD", "torch"),
        ("from torch import nn, optim", "torch"),
        ("import elasticdl\nlayer = elasticdl.torch.Embedding", "torch"),
        ("from helper import *", "torch"),
    ],
)
def test_plain_imports_settle_it_with_no_probe(submit, tmp_path, monkeypatch, source, engine):
    monkeypatch.delattr(engines, "probed")
    monkeypatch.setattr("elasticdl.client.submit.dependencies._probed", lambda *_: [])
    (tmp_path / "helper.py").write_text(TORCH)
    assert submit(source, **ON_PODS).engine == engine


@pytest.mark.parametrize(
    ("imports", "kind", "engine"),
    [
        ("keras, torch.optim", "keras", "keras"),
        ("keras, torch", "torch", "torch"),
        ("json", "torch", "torch"),
        ("torch.nn", "keras", "keras"),
        ("torch.nn", "unknown", "torch"),
        ("keras, torch.nn", "unknown", "keras"),
    ],
)
@pytest.mark.slow
def test_else_the_model_does_if_it_can_be_built(
    submit, tmp_path, monkeypatch, imports, kind, engine
):
    for name, source in (LIBRARIES | {"torch/optim.py": ""}).items():
        (file := tmp_path / "installed" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"), prepend=":")
    monkeypatch.setattr(engines, "require_usable_engine", lambda *_: None)
    monkeypatch.setattr("elasticdl.client.submit.dependencies._probed", lambda *_: [])
    source = f"import zoo, {imports}\ndef custom_model(kind): return zoo.build(kind)"
    assert submit(source, model_params=f"kind={kind!r}", **ON_PODS).engine == engine


def test_a_module_that_submits_itself_is_probed_once(submit, tmp_path):
    source = (
        "import elasticdl, numpy\nwith open('imports', 'a') as file: file.write('x')\n"
        "elasticdl.train('model.py', training_data='a.csv')"
    )
    assert submit(source).engine == "keras"
    assert (tmp_path / "imports").read_text() == "x"


def test_without_torch_the_command_names_the_extra_and_leaves_nothing(submit, tmp_path):
    (tmp_path / "model.py").write_text(TORCH)
    main = "import sys; sys.modules['torch'] = None; from elasticdl.cli.main import main; main()"
    train = ("train", "model.py", "--training-data", "a.csv", "--job-dir", "job")
    done = subprocess.run([sys.executable, "-c", main, *train], capture_output=True, text=True)
    assert done.returncode == 2
    assert "not installed: torch" in done.stderr and "elasticdl[torch]" in done.stderr
    assert not (tmp_path / "job").exists()


def test_only_the_pods_of_a_job_need_its_framework(submit, without_torch):
    assert submit(TORCH, **ON_PODS).engine == "torch"


@pytest.mark.parametrize(
    ("source", "file", "wanted"),
    [(TORCH, "a.keras", ".safetensors"), ("import keras", "a.safetensors", ".keras")],
)
def test_the_other_engines_weights_are_refused(submit, tmp_path, source, file, wanted):
    (tmp_path / file).write_text("weights")
    with pytest.raises(InputError, match=f"{file} holds the weights of .* or a {wanted} file"):
        submit(source, checkpoint_dir_for_init=file)


def test_a_file_of_the_engines_own_weights_is_pinned(submit, tmp_path):
    (tmp_path / "a.safetensors").write_text("weights")
    assert submit(TORCH, checkpoint_dir_for_init="a.safetensors", **ON_PODS).origin.digest


@pytest.mark.parametrize(
    ("engine", "output", "format", "message"),
    [
        ("torch", "out", "savedmodel", "PyTorch model has no format savedmodel.*pt2, onnx or safe"),
        ("torch", "out.keras", None, "PyTorch model has no format keras"),
        ("torch", "out", None, r"must end in \.pt2"),
        ("torch", "out.pt2", None, r"elasticdl\[torch\]"),
        ("keras", "out.pt2", None, "Keras model has no format pt2.*savedmodel, keras or onnx"),
        ("keras", "out", "safetensors", "Keras model has no format safetensors"),
    ],
)
def test_an_export_is_refused_by_name(tmp_path, without_torch, engine, output, format, message):
    JobDirectory(str(tmp_path / "job")).admit(spec_for(tmp_path / "job", engine=engine), CODE)
    with pytest.raises(InputError, match=message):
        elasticdl.export(tmp_path / "job", tmp_path / output, format=format)


def test_a_job_that_was_stored_without_an_engine_is_the_same_keras_job():
    spec = spec_for("/job")
    earlier = spec.model_dump(mode="json", exclude={"engine"}) | {"format_version": 3}
    opened = JobSpec.decode(json.dumps(earlier).encode(), "job.json")
    assert (opened.engine, opened.identity) == ("keras", spec.identity)


def test_force_carries_no_job_over_to_another_engine():
    names = {"job": "job", "handle": "job", "chosen_by": "--job-dir"}
    with pytest.raises(InputError, match=r"its model was a keras\.Model"):
        require_same_job(spec_for("/job", engine="torch"), spec_for("/job"), force=True, **names)


def test_a_fork_server_learns_the_engine_of_its_own_job(monkeypatch):
    for engine in ("torch", "keras"):  # the second inherits the variables of the first
        for name, value in required_environment(spec_for("/job", engine=engine)).items():
            monkeypatch.setenv(name, value)
        assert given_engine() == engine


@pytest.mark.parametrize("folder", ["job/model", "out"])
def test_a_pytorch_job_has_its_output_while_the_program_is_there(tmp_path, folder):
    output = str(tmp_path / folder) if folder == "out" else None
    directory = finish(stored(tmp_path / "job", engine="torch", output=output))
    assert has_output(directory, directory.spec(), directory.status())
    (tmp_path / folder / "model.pt2").unlink()
    assert not has_output(directory, directory.spec(), directory.status())


def test_a_users_file_stands_only_in_the_way_of_the_engine_that_would_replace_it(tmp_path):
    open_store(tmp_path / "out").write("model.pt2", b"mine")
    spec = spec_for(tmp_path / "job", output=str(tmp_path / "out"))
    require_safe_outputs(spec)
    with pytest.raises(InputError, match=r"out/model\.pt2"):
        require_safe_outputs(spec.replace(engine="torch"))
