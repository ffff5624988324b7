import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from axo_core import CheckpointMixin, DataPositionMixin, HubMixin, RngLoaderMixin, newest_checkpoint
from tests.checkpoint.runs import (
    USUAL,
    At,
    Resumable,
    assert_continues,
    names,
    small_model,
    stock_trainer,
    train,
)
from tests.tiny import tiny_tokenizer


@pytest.fixture(scope="module", params=[Resumable, Trainer], ids=["ours", "stock"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, train(stock_trainer(folder, request.param, max_steps=4))


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-4"))


@pytest.mark.parametrize("cls", [Resumable, Trainer])
def test_either_trainer_resumes_the_checkpoints_of_either(saved, copy, cls):
    assert_continues(train(stock_trainer(copy, cls, max_steps=4), True), saved[1], after=3)
    weights = AutoModelForCausalLM.from_pretrained(copy / "checkpoint-4").named_parameters()
    assert {name: weight.tolist() for name, weight in weights} == saved[1].weights


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)], ids=["missing", "cut"])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"]
)
def test_a_damaged_checkpoint_is_passed_over_or_refused_by_the_name_of_its_file(copy, caplog, name, damage):
    damage(copy / "checkpoint-3" / name)
    assert newest_checkpoint(copy) == str(copy / "checkpoint-2")
    assert f"checkpoint-3/{name}" in caplog.text
    with pytest.raises(ValueError, match=f"checkpoint-3/{name}"):
        stock_trainer(copy).train(copy / "checkpoint-3")


def test_when_the_newest_checkpoint_lacks_a_file_the_one_before_is_used(saved, copy, caplog):
    (copy / "checkpoint-3" / "optimizer.pt").unlink()
    shutil.copytree(copy / "checkpoint-1", copy / "checkpoint-9-tmp")
    assert_continues(train(stock_trainer(copy, max_steps=4), True), saved[1], after=2)
    assert "Skipping the damaged checkpoint-3" in caplog.text
    assert (copy / "checkpoint-3" / "optimizer.pt").exists()


def test_a_finished_run_takes_no_further_step(saved):
    assert_continues(train(stock_trainer(saved[0], max_steps=4), True), saved[1], after=4)


def test_nothing_to_resume(tmp_path):
    assert newest_checkpoint(tmp_path / "absent") is None
    with pytest.raises(ValueError, match="no whole checkpoint"):
        stock_trainer(tmp_path).train(True)
    with pytest.raises(FileNotFoundError, match="checkpoint-7"):
        stock_trainer(tmp_path).train(str(tmp_path / "checkpoint-7"))


def test_a_later_format_is_an_error_and_is_not_passed_over(copy):
    (copy / "checkpoint-3" / "manifest.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        newest_checkpoint(copy)


@pytest.mark.parametrize("cls", [Resumable, Trainer])
def test_a_checkpoint_of_the_model_alone_resumes_with_a_warning(tmp_path, caplog, cls):
    stock_trainer(tmp_path, cls, max_steps=1, save_only_model=True).train()
    assert list(train(stock_trainer(tmp_path, max_steps=2), True).batches) == [2]
    assert "optimizer and the schedule start afresh" in caplog.text


def test_rotation_counts_only_whole_checkpoints_and_prefers_this_runs(copy):
    shutil.copytree(copy / "checkpoint-3", copy / "checkpoint-30")
    (copy / "checkpoint-2" / "optimizer.pt").unlink()
    stock_trainer(copy, max_steps=4, save_total_limit=3).train(copy / "checkpoint-3")
    assert names(copy) == ["checkpoint-1", "checkpoint-3", "checkpoint-4"]


def test_a_checkpoint_that_the_user_thinned_stays_while_there_is_room(copy):
    for step in (1, 2):
        (copy / f"checkpoint-{step}" / "optimizer.pt").unlink()
    stock_trainer(copy, max_steps=4, save_total_limit=3).train(True)
    assert names(copy) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]


class BestAtTwo(Resumable):
    def evaluate(self, *args, **kwargs):
        return {"eval_loss": abs(self.state.global_step - 2)}


BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_total_limit": 1}


def test_the_best_checkpoint_outlives_rotation_and_an_interruption_keeps_the_newest_too(tmp_path):
    stop = At(4, lambda: signal.raise_signal(signal.SIGTERM))
    trainer = stock_trainer(tmp_path, BestAtTwo, callbacks=[stop], enable_jit_checkpoint=True, **BEST)
    stopped = train(trainer)
    assert stopped.interrupted
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    last = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4").named_parameters()
    assert stopped.weights == {name: weight.tolist() for name, weight in last}
    assert trainer._get_output_dir(None) == str(tmp_path)
    for name in names(tmp_path):
        state = json.loads((tmp_path / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-2")
    resumed = train(stock_trainer(tmp_path, BestAtTwo, **BEST), True)
    best = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2").named_parameters()
    assert resumed.weights == {name: weight.tolist() for name, weight in best}


@pytest.mark.parametrize("step", [3, 5, 10])
def test_a_signal_brings_no_evaluation_or_save_that_the_unbroken_run_lacks(tmp_path, step):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "enable_jit_checkpoint": True}
    whole = train(stock_trainer(tmp_path / "whole", **options))
    stop = At(step, lambda: signal.raise_signal(signal.SIGINT))
    stopped = train(stock_trainer(tmp_path, callbacks=[stop], **options))
    assert (stopped.steps, stopped.interrupted) == (step, step < 10)
    trainer = stock_trainer(tmp_path, **options)
    assert_continues(train(trainer, True), whole, after=step)
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [5, 10]


def test_pushes_and_callbacks_see_the_renamed_folder_and_a_subclasss_files_stay(tmp_path):
    seen = []

    class Hub(Trainer):
        def init_hf_repo(self):
            self.push_in_progress = None

        def _push_from_checkpoint(self, folder):
            seen.append((folder, newest_checkpoint(tmp_path)))

    class Watch(TrainerCallback):
        def on_save(self, *args, **kwargs):
            seen.append(sorted(path.name for path in tmp_path.glob("checkpoint-1/*.txt")))

    class Subclass(CheckpointMixin, Hub):
        def _save_checkpoint(self, model, trial):
            folder = Path(self._get_output_dir(trial), "checkpoint-1")
            folder.mkdir()
            (folder / "before.txt").write_text("a")
            super()._save_checkpoint(model, trial)
            (folder / "then.txt").write_text("b")

    stock_trainer(tmp_path, Subclass, callbacks=[Watch()], max_steps=1, push_to_hub=True).train()
    assert seen == [(str(tmp_path / "checkpoint-1"),) * 2, ["before.txt", "then.txt"]]


def test_weights_that_a_subclass_saves_first_stay_also_where_a_checkpoint_is_replaced(copy):
    class Subclass(Resumable):
        def _save_checkpoint(self, model, trial):
            folder = copy / f"checkpoint-{self.state.global_step}"
            folder.mkdir(exist_ok=True)
            (folder / "average.safetensors").write_text("new")
            super()._save_checkpoint(model, trial)

    for name in ("average.safetensors", "rng_state_7.pth"):
        (copy / "checkpoint-3" / name).write_text("old")
    stock_trainer(copy, Subclass, max_steps=4).train(copy / "checkpoint-2")
    assert [(copy / f"checkpoint-{step}" / "average.safetensors").read_text() for step in (3, 4)] == ["new", "new"]
    assert not (copy / "checkpoint-3" / "rng_state_7.pth").exists()


def test_a_resume_checks_then_starts_the_engine_then_restores_what_is_registered(tmp_path):
    events = []

    class Subclass(Resumable):
        def _check_resume(self, folder):
            super()._check_resume(folder)
            events.append(("check", self.optimizer))

        def _engine_started(self, resumed):
            super()._engine_started(resumed)
            events.append(("engine", resumed, bool(self.optimizer.state)))

    class Step:
        def save(self, folder):
            (folder / "step.txt").write_text(str(trainer.state.global_step))

        def restore(self, folder):
            events.append(("restore", (folder / "step.txt").read_text(), bool(trainer.optimizer.state)))

    for resumed in (None, tmp_path / "checkpoint-1"):
        trainer = stock_trainer(tmp_path, Subclass, max_steps=2)
        trainer._checkpointer.register("step", Step())
        trainer.train(resumed)
    assert events == [("engine", None, False), ("check", None), ("engine", resumed, False), ("restore", "1", True)]


@pytest.mark.parametrize("mixin", [CheckpointMixin, RngLoaderMixin, DataPositionMixin, HubMixin])
def test_each_mixin_is_one_class(mixin):
    assert mixin.__bases__ == (Trainer,)


def trl_trainer(base, mixin, output_dir):
    options = {**USUAL, "max_steps": 3, "bf16": False, "gradient_checkpointing": False}
    rows = [{"prompt": f"{n} + {n} =", "chosen": f" {2 * n}", "rejected": " no" * n} for n in range(1, 5)]
    parts = {"args": DPOConfig(str(output_dir), **options), "ref_model": small_model()}
    if base is SFTTrainer:
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
        parts = {"args": SFTConfig(str(output_dir), **options)}
    cls = type("Mixed", (mixin, base), {})
    return cls(small_model(), train_dataset=Dataset.from_list(rows), processing_class=tiny_tokenizer(), **parts)


@pytest.mark.slow_except("Trainer-*", "SFTTrainer-*")
@pytest.mark.parametrize("mixin", [CheckpointMixin, RngLoaderMixin, DataPositionMixin])
@pytest.mark.parametrize("base", [Trainer, SFTTrainer, DPOTrainer])
def test_each_mixin_works_alone(tmp_path, base, mixin):
    def build():
        if base is Trainer:
            return stock_trainer(tmp_path, type("Mixed", (mixin, base), {}), max_steps=3)
        return trl_trainer(base, mixin, tmp_path)

    whole = train(build())
    assert (tmp_path / "checkpoint-3" / "manifest.json").exists() == (mixin is CheckpointMixin)
    assert (tmp_path / "checkpoint-3" / "data_position.json").exists() == (mixin is DataPositionMixin)
    for step in (2, 1):
        assert_continues(train(build(), str(tmp_path / f"checkpoint-{step}")), whole, after=step)
