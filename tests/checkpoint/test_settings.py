"""On a resume, a changed setting takes effect or is refused by name."""

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from axo_core import AxolotlTrainer, newest_checkpoint
from tests.checkpoint.runs import assert_continues, axolotl_trainer, names, small_model, train
from tests.training import with_lora

PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}


def resumed_with(folder, first, then):
    axolotl_trainer(folder, max_steps=4, **first).train()
    trainer = axolotl_trainer(folder, max_steps=4, **first | then)
    return trainer, train(trainer, folder / "checkpoint-2")


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({}, {"learning_rate": 1e-3}),
        ({"learning_rate": 0.0}, {"learning_rate": 1e-3}),
        ({"alternate_lr_scheduler_type": "rex", "embedding_lr_scale": 0.5}, {"learning_rate": 0.03}),
        ({}, {"lr_scheduler_type": "cosine", "warmup_steps": 3}),
        (PLATEAU, {"learning_rate": 1e-3}),
    ],
)
def test_the_rates_are_those_of_a_run_that_began_with_the_new_settings(tmp_path, first, then):
    expected = train(axolotl_trainer(tmp_path / "fresh", max_steps=4, **first | then))
    _, record = resumed_with(tmp_path / "run", first, then)
    rates = [[run.logs[step]["learning_rate"] for step in (3, 4)] for run in (record, expected)]
    assert rates[0] == pytest.approx(rates[1], rel=1e-12)


@pytest.mark.parametrize("then", [{"learning_rate": 1e-3}, {"weight_decay": 0.5}, {"adam_beta2": 0.5}])
def test_the_weights_are_those_of_a_run_that_changes_in_flight(tmp_path, caplog, then):
    class Change(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, lr_scheduler, **kwargs):
            if state.global_step == 2:
                optimizer.param_groups[0]["weight_decay"] = then.get("weight_decay", 0.0)
                lr_scheduler.base_lrs = [then.get("learning_rate", 1e-2)] * 2
                for group in optimizer.param_groups:
                    group.update(lr=lr_scheduler.base_lrs[0], betas=(0.9, then.get("adam_beta2", 0.999)))

    constant = {"lr_scheduler_type": "constant"}
    expected = train(axolotl_trainer(tmp_path / "whole", max_steps=4, callbacks=[Change()], **constant))
    assert resumed_with(tmp_path / "run", constant, then)[1].weights == expected.weights
    [line] = [record.message for record in caplog.records if "other settings" in record.message]
    assert next(iter(then)) in line


def test_what_a_callback_or_a_scheduler_has_moved_is_no_change(tmp_path, caplog):
    class Decay(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **kwargs):
            optimizer.param_groups[0]["weight_decay"] += 0.1

    options = {**PLATEAU, "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}, "max_steps": 5}
    whole = train(axolotl_trainer(tmp_path, callbacks=[Decay()], **options))
    assert whole.logs[4]["learning_rate"] < 1e-3
    assert_continues(
        train(axolotl_trainer(tmp_path, callbacks=[Decay()], **options), tmp_path / "checkpoint-3"), whole, 3
    )
    assert "other settings" not in caplog.text


def test_a_rate_that_is_changed_on_the_same_trainer(tmp_path):
    trainer = axolotl_trainer(tmp_path, max_steps=4, lr_scheduler_type="constant")
    trainer.train()
    trainer.args.learning_rate = 0.5
    assert train(trainer, tmp_path / "checkpoint-3").logs[4]["learning_rate"] == 0.5


def test_new_intervals_take_effect(tmp_path):
    axolotl_trainer(tmp_path, max_steps=2, save_steps=2).train()
    axolotl_trainer(tmp_path, max_steps=7, save_steps=3).train(True)
    assert names(tmp_path) == [f"checkpoint-{step}" for step in (2, 3, 6, 7)]


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({}, {"optim": "sgd"}, "optim is sgd, but"),
        ({}, PLATEAU, "lr_scheduler_type"),
        (PLATEAU, {"lr_scheduler_kwargs": {"patience": 1}}, "lr_scheduler_kwargs is"),
        ({}, {"embedding_lr": 0.1}, "embedding_lr"),
        ({"eval_strategy": "steps", "metric_for_best_model": "loss"}, {"greater_is_better": True}, "greater_is_better"),
    ],
)
def test_a_change_that_cannot_take_effect_is_named(tmp_path, first, then, message):
    with pytest.raises(ValueError, match=message):
        resumed_with(tmp_path, first, then)


@pytest.mark.parametrize("change", [{"lora_alpha": 3}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 2}}])
def test_another_lora_scale_is_refused(tmp_path, change):
    axolotl_trainer(tmp_path, model=with_lora(small_model()), max_steps=1).train()
    with pytest.raises(ValueError, match=f"{next(iter(change))} is .*, but"):
        axolotl_trainer(tmp_path, model=with_lora(small_model(), **change)).train(True)


def test_lora_may_change_its_dropout_and_how_it_names_its_modules(tmp_path):
    axolotl_trainer(tmp_path, model=with_lora(small_model(), target_modules=["q_proj"]), max_steps=1).train()
    model = with_lora(small_model(), target_modules=".*q_proj", lora_dropout=0.1)
    assert list(train(axolotl_trainer(tmp_path, model=model, max_steps=2), True).batches) == [2]


class BestAtFive(AxolotlTrainer):
    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_loss"] = abs(self.state.global_step - 5)
        return output


def patient(folder, patience=3):
    options = {"eval_strategy": "steps", "load_best_model_at_end": True, "max_steps": 14}
    return axolotl_trainer(folder, cls=BestAtFive, callbacks=[EarlyStoppingCallback(patience)], **options)


@pytest.mark.parametrize(("step", "patience", "end"), [(6, 3, 8), (8, 3, 8), (8, 5, 10)])
def test_early_stopping_goes_on_counting(tmp_path, step, patience, end):
    whole = train(patient(tmp_path))
    assert whole.steps == 8
    resumed = train(patient(tmp_path, patience), tmp_path / f"checkpoint-{step}")
    assert (resumed.steps, resumed.weights) == (end, whole.weights)


def test_a_stateful_callback_may_join_on_a_resume(tmp_path):
    axolotl_trainer(tmp_path, max_steps=1).train()
    assert train(patient(tmp_path), True).steps == 8


def test_a_run_that_scaled_its_loss_goes_on_without(tmp_path):
    axolotl_trainer(tmp_path, max_steps=1).train()
    torch.save(torch.amp.GradScaler("cpu").state_dict(), tmp_path / "checkpoint-1" / "scaler.pt")
    assert train(axolotl_trainer(tmp_path, max_steps=2), True).steps == 2


def test_an_adapter_resumes_only_on_its_base(tmp_path):
    axolotl_trainer(tmp_path, model=with_lora(small_model()), max_steps=1).train()
    with pytest.raises(ValueError, match=r"trained on another base model: .*q_proj"):
        axolotl_trainer(tmp_path, model=with_lora(small_model(seed=1)), max_steps=2).train(True)
    rounded = with_lora(small_model().bfloat16().float())
    assert list(train(axolotl_trainer(tmp_path, model=rounded, max_steps=2), True).batches) == [2]


@pytest.mark.parametrize("start", [None, "checkpoint-1"])
def test_the_newest_checkpoint_is_not_a_higher_one_that_an_earlier_run_left(tmp_path, start):
    axolotl_trainer(tmp_path, max_steps=4).train()
    second = {"learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    axolotl_trainer(tmp_path, max_steps=2, **second).train(start and tmp_path / start)
    assert list(train(axolotl_trainer(tmp_path, max_steps=4, **second), True).batches) == [3, 4]
    assert newest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-4")
