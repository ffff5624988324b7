"""The numbers that end a run describe what ran."""

import json

import pytest
from transformers import DataCollatorWithFlattening

from axo_core.cli.entry import run
from tests.monitoring.rig import At, make, training_logs
from tests.monitoring.two_ranks import LENGTHS, PACKED, axolotl
from tests.tiny import tiny_model


def samples_reported(metrics):
    return round(metrics["train_samples_per_second"] * metrics["train_runtime"])


def steps_reported(metrics):
    return round(metrics["train_steps_per_second"] * metrics["train_runtime"])


def stop(control):
    control.should_training_stop = True


@pytest.mark.parametrize(
    ("options", "samples", "steps"),
    [
        ({"max_steps": 4}, 10, 4),
        ({"max_steps": 2, "gradient_accumulation_steps": 3}, 10, 2),
        ({"num_train_epochs": 9, "callbacks": [At(3, stop)]}, 9, 3),
    ],
)
def test_a_short_batch_counts_its_own_samples(tmp_path, options, samples, steps):
    metrics = make(tmp_path, [5] * 5, per_device_train_batch_size=4, **options).train().metrics
    assert (samples_reported(metrics), steps_reported(metrics)) == (samples, steps)


def test_a_resume_counts_only_its_own_samples(tmp_path):
    options = {"per_device_train_batch_size": 4, "max_steps": 4, "save_strategy": "steps", "save_steps": 1}
    make(tmp_path, [5] * 5, **options).train()
    metrics = make(tmp_path, [5] * 5, **options).train(str(tmp_path / "checkpoint-1")).metrics
    assert (samples_reported(metrics), steps_reported(metrics)) == (6, 3)


def test_a_flattened_row_counts_the_samples_in_it(tmp_path):
    model, parts = tiny_model(), {"data_collator": DataCollatorWithFlattening()}
    trainer = make(tmp_path, [5] * 5, model=model, parts=parts, per_device_train_batch_size=4, max_steps=2)
    assert samples_reported(trainer.train().metrics) == 5


def test_a_packed_row_counts_the_samples_in_it(tmp_path):
    steps_an_epoch = axolotl(tmp_path / "epoch", **PACKED).train().global_step
    metrics = axolotl(tmp_path / "steps", max_steps=2 * steps_an_epoch, **PACKED).train().metrics
    assert samples_reported(metrics) == 2 * len(LENGTHS)


@pytest.mark.parametrize(
    ("ending", "logged_steps"),
    [
        ({"max_steps": 5}, [5]),
        ({"max_steps": 10}, [10]),
        ({"max_steps": 15}, [10, 15]),
        ({"num_train_epochs": 9, "max_epochs": 3}, [10, 12]),
        ({"max_steps": 30, "callbacks": [At(13, stop)]}, [10, 13]),
    ],
)
def test_the_list_of_runs_shows_the_loss_of_the_last_steps(tmp_path, capsys, ending, logged_steps):
    trainer = make(tmp_path / "run", logging_steps=10, run_store=tmp_path / "runs.db", **ending)
    trainer.train()
    assert [logs["step"] for logs in training_logs(trainer)] == logged_steps

    each_step = make(tmp_path / "each", **{key: value for key, value in ending.items() if key != "callbacks"})
    each_step.train()
    last_losses = [logs["loss"] for logs in training_logs(each_step)][[0, *logged_steps][-2] : logged_steps[-1]]
    capsys.readouterr()
    run(["runs", "list", "--json", "--store", str(tmp_path / "runs.db")])
    (listed,) = json.loads(capsys.readouterr().out)
    assert listed["latest"]["loss"] == pytest.approx(sum(last_losses) / len(last_losses))


def test_no_loss_is_logged_where_logging_is_off(tmp_path):
    trainer = make(tmp_path, logging_strategy="no")
    trainer.train()
    assert training_logs(trainer) == []
