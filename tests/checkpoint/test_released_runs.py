"""Runs that the first release's `axo train` wrote, in `format_1/runs`. They never change.

Each has its tiny base model, the checkpoint at step 2 of 4 and, under LoRA, the finished adapter.
"""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback

from axo_core import AxolotlTrainingArguments, main, newest_checkpoint
from axo_core.cli.entry import run

RUNS = ["qwen3_moe/full", "gemma3/full", "qwen3_moe/lora", "gemma3/lora", "qwen3_5/lora"]
IDS = torch.arange(3, 20)[None]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1") / "runs", tmp_path / "runs"))


def command(name, *more):
    words = ["--model_name_or_path", f"{Path(name).parent}/base", "--dataset", "chat.jsonl", "--output_dir", name]
    words += ["--learning_rate", 1e-2, "--max_steps", 4, "--per_device_train_batch_size", 2, "--save_steps", 2]
    lora = ["--use_peft", "--lora_r", 2, "--lora_dropout", 0] if name.endswith("lora") else []
    return [*map(str, [*words, *lora, "--resume_from_checkpoint", "auto", *more])]


def loaded(name, folder):
    """By transformers and peft alone."""
    if name.endswith("full"):
        return AutoModelForCausalLM.from_pretrained(folder)
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(f"{Path(name).parent}/base"), folder)


@pytest.mark.parametrize(("name", "more"), [*((name, ()) for name in RUNS), ("qwen3_moe/lora", ["--padding_free"])])
def test_resumes_whole(name, more, caplog):
    expected, seen = loaded(name, f"{name}/checkpoint-2").state_dict(), []
    finished = loaded(name, name)(IDS).logits if name.endswith("lora") else None

    class Compare(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
            seen.append(state.global_step)

    trainer = main(callbacks=[Compare()], argv=command(name, *more))
    assert (seen, trainer.state.global_step) == ([2], 4)
    assert "other settings" not in caplog.text
    if finished is not None:  # the release's unbroken run
        torch.testing.assert_close(trainer.model.eval()(input_ids=IDS).logits, finished, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in RUNS if name.endswith("lora")])
def test_an_adapter_merges(name):
    assert run(["merge", name, "merged"]) == 0
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(IDS).logits, loaded(name, name)(IDS).logits, atol=1e-4, rtol=0)


def test_a_new_rate_and_weight_decay_take_effect(caplog):
    trainer = main(
        argv=command("qwen3_moe/full", "--learning_rate", 0.004, "--weight_decay", 0.1, "--logging_steps", 1)
    )
    assert [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry] == [0.002, 0.001]
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0]
    assert "learning_rate is now 0.004 (was 0.01)" in caplog.text


@pytest.mark.parametrize(
    ("flag", "message"), [(("--optim", "sgd"), "optim is not"), (("--lora_alpha", 5), "is 5, but")]
)
def test_another_optimizer_or_scale_is_refused(capsys, flag, message):
    assert run(["train", *command("gemma3/lora", *flag)]) == 2
    assert message in capsys.readouterr().err


def test_without_checksums_it_is_whole_until_its_structure_breaks():
    assert newest_checkpoint("gemma3/full") == str(Path("gemma3/full/checkpoint-2"))
    path = Path("gemma3/full/checkpoint-2/optimizer.pt")
    path.write_bytes(bytes(path.stat().st_size))
    assert newest_checkpoint("gemma3/full") is None


def test_the_arguments_unpickle():
    args = torch.load("gemma3/lora/checkpoint-2/training_args.bin", weights_only=False)
    assert (type(args), args.learning_rate, args.max_non_finite_steps) == (AxolotlTrainingArguments, 1e-2, 3)


@pytest.mark.parametrize("name", ["gemma3/full", "gemma3/lora", "qwen3_5/lora"])
def test_keeps_its_class_and_targets_through_a_second_resume(name):
    first = main(argv=command(name, "--save_steps", 1))
    second = main(argv=command(name, "--save_steps", 1, "--resume_from_checkpoint", f"{name}/checkpoint-3"))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma3/lora", "qwen3_5/lora"])
def test_an_adapter_is_continued_in_its_own_class(name):
    trainer = main(argv=["--adapter_path", name, "--dataset", "chat.jsonl", "--output_dir", "more", "--max_steps", "1"])
    assert trainer.model.state_dict().keys() == loaded(name, name).state_dict().keys()
