"""However a table was saved, a synchronous job ends with the same weights."""

import pandas as pd
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import elasticdl
from tests.data.rig import put
from tests.data.spellings import SPELLINGS, clean_rows, saved
from tests.end_to_end.harness import MODELS, command, succeeding

pytestmark = pytest.mark.slow

ROWS_EACH = 20


def test_a_folder_of_every_spelling_gives_the_clean_file_s_weights(jobs, tmp_path):
    put(tmp_path / "clean.csv", saved(clean_rows(ROWS_EACH * len(SPELLINGS))))
    # The first file's header is the one that the model's inputs must find their columns in.
    names = sorted(SPELLINGS, key=lambda name: name != "header spaces")
    for number, name in enumerate(names):
        rows = clean_rows(ROWS_EACH, first=number * ROWS_EACH)
        put(tmp_path / f"messy/{number:02} {name}.csv", SPELLINGS[name](rows))
    runs = [
        jobs.train(
            MODELS / "sales.py", training_data=tmp_path / data, grads_to_wait=2, num_workers=1
        )
        for data in ("clean.csv", "messy")
    ]
    clean, messy = (run.finish() for run in runs)
    assert clean.weights_sha256 is not None
    assert messy.weights_sha256 == clean.weights_sha256


@pytest.mark.soak
def test_an_id_is_the_same_in_each_file_in_the_table_and_in_predictions(jobs, tmp_path):
    def clicks(name, items):
        rows = [f"7,{item},0.5,{row % 2}\n" for row, item in enumerate(items)]
        return put(tmp_path / name, "".join(["user,item,price,click\n", *rows]))

    def frame(items):
        return pd.DataFrame({"user": 7, "item": items, "price": 0.5, "click": 1})

    items = ["1.10", "1.1", "12E3", "+4930", "101", "NA"]
    days = [clicks("mon.csv", items * 4), clicks("tue.csv", ["101.0", "", "102.0"])]
    write_deltalake(lake := tmp_path / "lake", frame([101, 103]))
    days += [lake, frame([101, 104])]
    model = put(
        tmp_path / "model.py", (MODELS / "ranker.py").read_text().partition("def callbacks")[0]
    )
    job = jobs.folder / "job"
    data = {"training_data": days, "validation_data": days[::-1], "label_column": "click"}
    # Nothing is read before the table has changed, and the directory with the frames has moved.
    elasticdl.train(model, job_dir=jobs.folder / "first", num_workers=0, detach=True, **data)
    succeeding("stop", jobs.folder / "first")
    write_deltalake(lake, frame([105]), mode="overwrite")
    (jobs.folder / "first").rename(job)
    assert jobs.follow(command("resume", job, num_workers=1), job).finish().records_done == 31
    elasticdl.export(job, tmp_path / "items.parquet", table="items")
    ids = pq.read_table(tmp_path / "items.parquet")["id"].to_pylist()
    assert sorted(ids) == sorted([*items, "", "102", "103", "104"])

    asked = [
        clicks("wed.csv", ["101.0", "", "999.0"]),
        clicks("thu.csv", ["101", "NA"]),
        frame([101]),
    ]
    elasticdl.export(job, tmp_path / "model.onnx")
    elasticdl.predict(job, asked, tmp_path / "job.parquet", num_workers=1)
    elasticdl.predict(tmp_path / "model.onnx", asked, tmp_path / "onnx.parquet")
    scores, by_onnx = (
        pq.read_table(tmp_path / f"{name}.parquet").column(0).to_pylist()
        for name in ("job", "onnx")
    )
    assert scores[0] == pytest.approx(scores[3], abs=1e-6)
    assert scores[0] == pytest.approx(scores[5], abs=1e-6)
    assert len({round(score, 5) for score in scores}) == 4
    assert by_onnx == pytest.approx(scores, abs=1e-6)
