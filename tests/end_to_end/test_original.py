"""Modules of each generation of the original ElasticDL, with its command lines."""

import json

import numpy as np
import pytest

from elasticdl.data import Writer
from tests.end_to_end.harness import MODELS, command, elasticdl

pytestmark = pytest.mark.slow
ZOO = MODELS / "old_zoo"


def write_examples(folder, seed):
    ids = np.random.default_rng(seed).integers(0, 20, (600, 2)) + np.array([0, 10**12])
    with Writer(folder, format="recordio") as writer:
        writer.write({"ids": ids, "label": ids[:, 0] % 2})
    return ids[:, 0] % 2


def test_an_early_module_trains_and_predicts(jobs, tmp_path):
    write_examples(tmp_path / "train", 0)
    labels, saved = write_examples(tmp_path / "test", 1), tmp_path / "checkpoints"
    model = [f"--model_zoo={ZOO}", "--model_def=early.clicks.custom_model", "--loss=my_loss"]
    words = f"""
        --model_params=dim=3 --optimizer=common.sizes.other_optimizer --dataset_fn=dataset_fn
        --training_data={tmp_path}/train --evaluation_data={tmp_path}/test --num_epochs=2
        --minibatch_size=20 --num_minibatches_per_task=2 --num_workers=1 --num_ps_pods=2
        --checkpoint_dir={saved} --checkpoint_steps=0 --keep_checkpoint_max=0 --grads_to_wait=2
        --evaluation_throttle_secs=15 --log_level=INFO --job_name=test-early
        --output={tmp_path}/model
    """.split()
    run = jobs.follow(command("train", *model, *words), saved)
    status = run.finish()

    assert status.records_done == 1200
    assert status.metrics["val_logits_accuracy"] == 1 and status.metrics["val_probs_auc"] > 0.99
    assert "--evaluation-throttle-secs has no effect" in run.output and "dim is 3" in run.logs()
    assert (tmp_path / "model" / "saved_model.pb").exists()

    words = f"""
        --checkpoint_filename_for_init={saved} --prediction_data={tmp_path}/test --num_workers=1
        --job_dir={tmp_path}/predict
    """.split()
    jobs.follow(command("predict", *model, *words), tmp_path / "predict", cwd=tmp_path).finish()
    [processed] = tmp_path.glob("worker-*.txt")
    assert np.loadtxt(processed).round().tolist() == labels.tolist()


@pytest.mark.soak
def test_a_late_module_trains_from_its_own_reader_and_evaluates(jobs):
    words = f"""
        --model_zoo={ZOO} --model_def=late.points.CustomModel --training_data=points
        --validation_data=points --data_reader_params=rows=200 --minibatch_size=10 --max_step=50
        --evaluation_steps=25 --num_workers=2 --use_async --lr_staleness_modulation=True
        --get_model_steps 2 --log_loss_steps=20 --distribution_strategy=ParameterServerStrategy
    """.split()
    run = jobs.train(None, *words)
    status = run.finish()

    assert status.records_done == 500 and status.metrics["val_accuracy"] > 0.95
    assert "at step 40" in run.logs()
    done = elasticdl(
        "evaluate",
        f"--checkpoint_dir_for_init={run.job_dir}/version-50",
        "--evaluation_data=points",
        "--distribution_strategy=Local",
        json=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["metrics"] == pytest.approx(status.metrics)
