"""One detached job with the options that no other job has, and what each of them did."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from elasticdl.snapshot.reader import CheckpointReader
from tests.end_to_end.harness import MODELS, Jobs, elasticdl, wait_until
from tests.weights.rig import rows_in

pytestmark = pytest.mark.slow

ROWS = np.arange(4000)
SHOPS = np.array(["north", "north", "north", "south", "south", "east"])[ROWS % 6]  # commonest first
PRICES = 100.0 + ROWS % 11
HAS_PRICE, SOLD = ROWS % 7 != 3, ROWS % 2
FORMAT = {
    "delimiter": "~",
    "column_names": "row,shop,price,sold",
    "column_types": "sold=float32",
    "na_values": "ask",
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    data, controls = folder / "sales.csv", folder / "controls"
    cells = zip(ROWS, SHOPS, np.where(HAS_PRICE, PRICES.astype(str), "ask"), SOLD, strict=True)
    data.write_text("".join("~".join(map(str, line)) + "\n" for line in cells))
    controls.mkdir()
    with Jobs(folder) as jobs:
        run = jobs.train(
            MODELS / "shops.py",
            model_params=f"records={len(ROWS)};controls={str(controls)!r}",
            training_data=data,
            validation_split=0.25,
            class_weight="0=1,1=5",
            distribute_embeddings="count",
            minibatch_size=10,
            num_workers=2,
            worker_threads=3,
            backend="local",
            detach=True,
            **FORMAT,
        )
        wait_until(lambda: run.client.poll() is not None, "the command to return", run.explain)
        assert run.client.returncode == 0, run.explain()
        run.progress()
        reports = [controls / f"trained-{pid}" for pid in run.ready("worker", 2)]
        (controls / "watch").touch()
        run.until(lambda _: all(one.exists() for one in reports), "both workers to train")

        scaled = elasticdl("scale", run.job_dir, num_ps=2)
        assert scaled.returncode == 0, scaled.stderr
        run.ready("ps", 2)
        run.progress()
        run.until(lambda status: status.records_per_second, "a speed")
        running = json.loads(elasticdl("status", run.job_dir, json=True).stdout)

        (controls / "slow").unlink()
        run.until(lambda status: status.ended, "the end")
        status = run.finish(patiently=True)
        assert status.state == "succeeded", run.explain()
        evaluated = " ".join(file.read_text() for file in controls.glob("evaluated-*"))
        yield SimpleNamespace(
            run=run,
            data=data,
            running=running,
            status=status,
            workers=[json.loads(one.read_text()) for one in reports],
            is_held_out=np.isin(ROWS, np.array(evaluated.split(), int)),
        )


def table_of(run, key):
    """A row for each record, with zeros where the table has none."""
    files = run.job.trained().checkpoint.files
    rows = rows_in(CheckpointReader(run.job.directory.store, files), key)
    table = np.zeros((len(ROWS), len(next(iter(rows.values())))))
    table[list(rows)] = list(rows.values())
    return table


def inputs():
    import tensorflow as tf

    columns = {"row": ROWS, "shop": SHOPS[:, None], "price": PRICES[:, None].astype(np.float32)}
    return {name: tf.constant(values) for name, values in columns.items()}


def weights_of(job):
    return np.where(SOLD, 5, 1) * (HAS_PRICE & ~job.is_held_out)


def adapted_inputs(job):
    trained = PRICES[weights_of(job) > 0]
    numbers = [["north", "south", "east"].index(shop) + 1 for shop in SHOPS]
    return np.stack([numbers, (PRICES - trained.mean()) / trained.std()], axis=1)


def test_it_runs_on_without_its_command_and_shows_its_progress(job):
    running = job.running
    assert (running["state"], running["num_ps"]) == ("running", 2)
    assert 0 < running["records_done"] < running["records_total"] == (~job.is_held_out).sum()
    assert 0 < running["records_per_second"] < 1000  # a batch of ten takes half a second
    assert [one["role"] for one in running["instances"]].count("ps") == 2
    assert all(one["pid"] and not one["pod"] for one in running["instances"])


def test_both_workers_get_the_threads_and_the_column_types(job):
    assert job.workers == [{"threads": 3, "label": "float32"}] * 2


def test_records_count_by_their_class_unless_held_out_or_dropped(job):
    assert job.is_held_out.mean() == pytest.approx(0.25, abs=0.03)
    assert "val_loss" in job.status.metrics
    assert job.status.accounting.records_dropped == (~HAS_PRICE & ~job.is_held_out).sum() > 0
    assert "count" in job.status.tables  # too small to become one by itself
    np.testing.assert_allclose(table_of(job.run, "count")[:, 0], weights_of(job), atol=1e-5)


def test_a_frozen_table_keeps_its_initial_rows(job):
    assert set(table_of(job.run, "frozen")[weights_of(job) > 0, 0]) == {1}


def test_what_adapt_learnt_reaches_every_worker_and_the_saved_model(job):
    import tensorflow as tf

    expected = adapted_inputs(job)
    seen = table_of(job.run, "seen")
    np.testing.assert_allclose(seen, expected * weights_of(job)[:, None], atol=5e-3)
    served = tf.saved_model.load(job.status.output).signatures["tower"]
    (tower,) = served(**inputs()).values()
    np.testing.assert_allclose(tower[:, 1:], expected, atol=1e-3)


@pytest.mark.soak
def test_one_signature_is_exported_from_the_checkpoint_and_starts_a_new_job(job, jobs, tmp_path):
    import keras

    file = tmp_path / "tower.keras"
    refusal = elasticdl("export", job.run.job_dir, format="onnx", output=file)
    assert (refusal.returncode, ".onnx" in refusal.stderr) == (2, True)
    done = elasticdl("export", job.run.job_dir, format="keras", signature="tower", output=file)
    assert done.returncode == 0, done.stderr
    tower = keras.saving.load_model(file)(inputs())
    expected = np.column_stack([weights_of(job), adapted_inputs(job)])
    np.testing.assert_allclose(tower, expected, atol=1e-3)

    run = jobs.train(
        MODELS / "shops.py",
        model_params=f"records={len(ROWS)}",
        training_data=job.data,
        checkpoint_dir_for_init=file,
        init_partial=True,
        distribute_embeddings="count",
        minibatch_size=500,
        num_workers=1,
        **FORMAT,
    )
    run.finish()
    assert 'It has nothing for "' in run.output
    counts = table_of(run, "count")[:, 0]
    np.testing.assert_allclose(counts, weights_of(job) + HAS_PRICE, atol=1e-5)
    shop_numbers = table_of(run, "seen")[:, 0]  # the file lacks this table, so it starts afresh
    np.testing.assert_allclose(shop_numbers, expected[:, 1] * HAS_PRICE, atol=1e-5)
