"""A job with a separator, weights and a transform, whose tables are in Redis."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import elasticdl
from tests.servers.redis import PASSWORD, Server

MODEL = """
import keras, elasticdl

def custom_model():
    genres = keras.Input((), dtype="string", name="genres")
    shares = keras.Input((None,), name="shares")
    table = elasticdl.Embedding(1, combiner="sum", separator="|", name="table")
    model = keras.Model([genres, shares], table(genres, weights=shares) + table(genres))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model

def transform(columns, mode):
    return {"genres": columns["genres"], "shares": columns["shares"] / 10}, columns["y"]
"""


@pytest.mark.slow
@pytest.mark.soak
def test_the_pieces_are_in_redis_and_each_export_names_its_inputs(
    jobs, tmp_path, monkeypatch, capsys
):
    (tmp_path / "model.py").write_text(MODEL)
    data = {"genres": ["a|b c", "b c", "", "a"], "shares": [[10.0, 5.0], [10.0], [], [0.0]]}
    table = pa.table({k: v * 100 for k, v in (data | {"y": [-1.0, -4.0, 0.0, 1.0]}).items()})
    pq.write_table(table, tmp_path / "data.parquet")
    monkeypatch.setenv("ELASTICDL_REDIS_PASSWORD", PASSWORD)
    with Server() as server:
        run = jobs.train(
            tmp_path / "model.py",
            training_data=tmp_path / "data.parquet",
            minibatch_size=4,
            num_workers=1,
            embedding_store=server.url,
        )
        status = run.finish()
        with elasticdl.RedisTables(server.url, status.name) as tables:
            rows = tables.lookup("table", ["a", "b c", "a|b c"])
    np.testing.assert_allclose(rows.ravel(), [1, -2, 0], atol=0.02)
    takes = "It takes genres: string [batch]; shares: float32 [batch, any]."
    assert status.reason.startswith("transform() is not in the export.")
    assert takes in run.output
    assert takes in Path(status.output, "elasticdl_inputs.json").read_text()
    capsys.readouterr()
    elasticdl.export(run.job_dir, tmp_path / "model.onnx")
    assert takes in capsys.readouterr().err
