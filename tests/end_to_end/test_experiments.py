"""The MLflow recipe of docs/experiments.md, with a config file and --keep-best."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import elasticdl
from tests.end_to_end.clicks import write_clicks
from tests.end_to_end.harness import MODELS

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "experiments.md"
CONFIG = f"""
model: {MODELS / "ranker.py"}
training-data: train.parquet
validation-data: opposite.parquet
num-epochs: 3
num-workers: 1
keep-checkpoint-max: 1
batches-per-step: 2
job-dir: job
"""


@pytest.mark.soak
def test_the_mlflow_recipe_logs_the_job_and_its_best_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")  # so that what the recipe sets is undone
    import mlflow

    # The more the model learns, the worse it does on these, so an early epoch is the best.
    table = pq.read_table(write_clicks(tmp_path / "train.parquet", 640)).to_pydict()
    table["click"] = [1 - click for click in table["click"]]
    pq.write_table(pa.table(table), "opposite.parquet")
    Path("ranker.yaml").write_text(CONFIG)
    (recipe,) = re.findall(r"```python\n(import mlflow.*?)```", PAGE.read_text(), re.DOTALL)
    exec(recipe, names := {})

    status, client = names["status"], mlflow.MlflowClient()
    run = client.get_run(mlflow.last_active_run().info.run_id)
    curve = {one.step: one.value for one in client.get_metric_history(run.info.run_id, "val_auc")}
    assert (run.info.status, sorted(curve)) == ("FINISHED", [5, 10, 15])
    assert run.data.params["batches_per_step"] == "2"
    assert run.data.metrics["best_val_auc"] == curve[status.best.step] == max(curve.values())
    artifacts = {one.path for one in client.list_artifacts(run.info.run_id)}
    assert artifacts == {"ranker.yaml", "best.keras"}

    best, last = elasticdl.checkpoints("job")
    assert (best.step, last.step, status.metrics) == (status.best.step, 15, last.metrics)
    exported = pq.read_table(elasticdl.export("job@best", "users.parquet", table="users"))
    vectors = sorted(exported.column(1).to_pylist())
    assert vectors == sorted(best.table("users")[1].tolist())
    assert vectors != sorted(last.table("users")[1].tolist())
