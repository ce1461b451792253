import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from elasticdl.client.api.training import training_submission
from elasticdl.client.jobs.finding import find_job
from elasticdl.client.options.commands import TrainOptions
from elasticdl.options.flags import given
from elasticdl.snapshot.reader import CheckpointReader
from tests.end_to_end.clicks import write_clicks
from tests.end_to_end.harness import MODELS, elasticdl

RANKER = MODELS / "ranker.py"


def users_of(run):
    checkpoint = CheckpointReader(run.job.directory.store, run.job.trained().checkpoint.files)
    chunks = checkpoint.rows("users")
    return {
        id_: row.tolist() for ids, rows, _ in chunks for id_, row in zip(ids, rows, strict=True)
    }


def start_from(job, **flags):
    """What a worker makes of these flags, with no job around it."""
    from elasticdl.engine.keras.warm_start.opening import open_warm_start
    from tests.end_to_end.models import ranker

    options = given(flags | {"checkpoint_dir_for_init": job}, TrainOptions)
    spec, _ = training_submission(str(RANKER), options)
    model, earlier = ranker.custom_model(), find_job(job)
    start = open_warm_start(spec, model)
    start.apply(model)
    files = earlier.trained().checkpoint.files
    start.continued(CheckpointReader(earlier.directory.store, files).model)
    return start


@pytest.mark.slow
def test_yesterdays_job_carries_on_with_todays_ids_on_other_shards(jobs, tmp_path):
    monday = write_clicks(tmp_path / "monday.parquet", 3000)
    table = pq.read_table(write_clicks(tmp_path / "tuesday.parquet", 200, seed=1))
    users = pc.add(table["user"], pa.scalar(50 * 2**40))  # ten old ones, and fifty new
    pq.write_table(table.set_column(1, "user", users), tmp_path / "tuesday.parquet")
    flags = {"validation_data": write_clicks(tmp_path / "test.parquet", 500, 2), "num_workers": 1}

    first = jobs.train(RANKER, training_data=monday, job_name="monday", num_ps=2, **flags)
    before = first.finish()
    flags |= {"training_data": tmp_path / "tuesday.parquet", "num_ps": 3}
    second = jobs.train(RANKER, checkpoint_dir_for_init="monday", init_optimizer="keep", **flags)
    after = second.finish()

    old, new, today = users_of(first), users_of(second), set(users.to_pylist())
    assert new.keys() == old.keys() | today != old.keys()
    assert {id_ for id_ in old if old[id_] != new[id_]} == today & old.keys() != set()
    assert after.records_done == 200
    assert after.metrics["val_auc"] > before.metrics["val_auc"] - 0.02 > 0.75
    assert "with its optimizer's state" in second.output

    reset = start_from("monday", init_optimizer="reset", **flags)
    assert "with a fresh optimizer" in reset.notice
    assert "with its optimizer's state" in start_from("monday", **flags).notice

    wrong = elasticdl("train", RANKER, checkpoint_dir_for_init="monday@5", **flags)
    assert wrong.returncode == 2 and "no checkpoint at step 5. It has: 47" in wrong.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"checkpoint_dir_for_init": "nobody"}, 'There is no job "nobody"'),
        ({"checkpoint_dir_for_init": "none.keras"}, "There is no file none.keras"),
        ({"init_partial": True}, "need --checkpoint-dir-for-init"),
    ],
)
@pytest.mark.slow
def test_a_wrong_origin_is_refused_at_once(flags, message, tmp_path):
    done = elasticdl(
        "train", RANKER, training_data=write_clicks(tmp_path / "a.parquet", 9), **flags
    )
    assert done.returncode == 2 and message in done.stderr
