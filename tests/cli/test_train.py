import json
import os
import re
import signal
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, GenerationConfig, TrainerCallback
from transformers.trainer_optimizer import _BITSANDBYTES_OPTIMIZERS
from transformers.training_args import OptimizerNames

from axo_core import AxolotlTrainer, AxolotlTrainingArguments, main
from axo_core.cli import foreign_keys
from axo_core.cli.datasets import DataOptions
from axo_core.cli.defaults import BITSANDBYTES_OPTIMIZER, _defaults, make_arguments
from axo_core.cli.entry import run
from axo_core.cli.job import CheckOptions
from axo_core.cli.overview import OVERVIEW
from axo_core.cli.settings import option_types
from axo_core.cli.values import convert
from axo_core.loading.options import ModelOptions
from axo_core.loading.precision import default_precision
from axo_core.monitoring.store import default_store_path
from tests.cli.conftest import eval_losses, files_of, save_model
from tests.paths import ROOT
from tests.tiny import tiny_tokenizer

PAIRS = ROOT / "examples" / "data" / "preferences.jsonl"
OPTIONS = option_types([CheckOptions, DataOptions, ModelOptions, AxolotlTrainingArguments])
AXOLOTL = """\
base_model: NousResearch/Llama-3.2-1B
load_in_8bit: false
datasets:
  - path: teknium/GPT4-LLM-Cleaned
    type: alpaca
val_set_size: 0.1
adapter: lora
lora_r: 16
lora_target_linear: true
sequence_len: 2048
sample_packing: true
wandb_project:
micro_batch_size: 2
num_epochs: 1
optimizer: adamw_8bit
lr_scheduler: cosine
rl: orpo
bf16: auto
resume_from_checkpoint:
flash_attention: true
special_tokens:
  pad_token: "<|end_of_text|>"
"""


class SignalAtStep2(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_run_learns_saves_and_is_recorded(flags, tmp_path, capsys):
    trainer = main(argv=flags(tmp_path, "--eval_fraction", 0.25, "--eval_on_start"))
    assert eval_losses(trainer)[-1] < eval_losses(trainer)[0] - 0.5
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (9, 3)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), trainer.model.state_dict())
    assert f"The model is in {tmp_path}" in capsys.readouterr().out
    assert default_store_path().exists()


def test_an_axolotl_config_gets_one_message_with_every_replacement(tmp_path, capsys):
    (tmp_path / "a.yml").write_text(AXOLOTL)
    assert run([str(tmp_path / "a.yml")]) == 2
    advice = dict(re.findall(r"a.yml:\d+: unknown key (\w+): (.*)", capsys.readouterr().err))
    expected = {
        "base_model": "model_name_or_path",
        "datasets": "use dataset",
        "val_set_size": "eval_fraction",
        "adapter": "use_peft",
        "lora_target_linear": "all linear layers",
        "sequence_len": "max_seq_length",
        "wandb_project": "report_to",
        "micro_batch_size": "per_device_train_batch_size",
        "num_epochs": "num_train_epochs",
        "optimizer": "optim",
        "lr_scheduler": "lr_scheduler_type",
        "rl": "orpo_alpha",
        "flash_attention": "attn_implementation",
        "special_tokens": "pad_token",
    }
    assert advice.keys() == expected.keys()
    assert all(expected[key] in advice[key] for key in expected)


def test_the_table_of_foreign_keys_leads_to_real_options():
    assert not foreign_keys.ADVICE.keys() & OPTIONS.keys()
    named = {word for text in foreign_keys.ADVICE.values() for word in re.findall(r"\b[a-z]+(?:_[a-z0-9]+)+", text)}
    assert named - OPTIONS.keys() == {"flash_attention_2", "one_cycle", "group_by_length", "axo_core"}
    assert set(foreign_keys.RENAMED.values()) <= OPTIONS.keys()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--dataset gone.jsonl", "gone.jsonl.* does not exist"),
        ("--dataset empty.jsonl", "empty"),
        ("--dataset null", "dataset is not set"),
        ("--max_seq_length 4", "trainable token"),
        ("--max_seq_length 0", "max_seq_length is 0"),
        ("--max_seq_length -5", "max_seq_length is -5"),
        ("--learning_rate -1e-4", "cannot be negative"),
        ("--max_steps 0", "nothing would be trained"),
        ("--sample_paking", "did you mean sample_packing"),
        ("--eval_fraction 10", "between 0 and 1"),
        ("--eval_strategy epoch", "Set eval_dataset or eval_fraction"),
        ("--orpo_alpha 0.1", "no chosen and rejected"),
        (f"--max_seq_length 512 --dataset {PAIRS}", "Set orpo_alpha"),
        ("--model_name_or_path ./gone", "does not exist"),
        ("--model_name_or_path .", "config.json is missing"),
        ("--adapter_path gone", "no adapter folder"),
        ("--output_dir empty.jsonl/out", "not a writable folder"),
        ("--resume_from_checkpoint true", "no whole checkpoint"),
        ("--resume_from_checkpoint gone", "no checkpoint gone"),
    ],
)
def test_a_mistake_is_reported_before_the_weights_are_read(flags, tmp_path, monkeypatch, capsys, more, message):
    monkeypatch.chdir(tmp_path)
    (save_model(tmp_path / "model") / "model.safetensors").unlink()
    (tmp_path / "empty.jsonl").touch()
    assert run(["train", *flags("out", *more.split(maxsplit=3), model="model")]) == 2
    assert re.search(f"axo: error: .*{message}", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("more", "module", "packages"),
    [
        ("--use_peft", "peft", '"peft>=0.22"'),
        ("--use_peft --load_in_4bit", "bitsandbytes", '"bitsandbytes>=0.50" "peft>=0.22"'),
        ("--optim adamw_8bit", "bitsandbytes", '"bitsandbytes>=0.50" "peft>=0.22"'),
        ("--deepspeed zero2.json", "deepspeed", '"deepspeed>=0.20" "ninja"'),
        ("--fp8", "torchao", '"torchao"'),
        ("--report_to swanlab", "swanlab", '"swanlab"'),
    ],
)
def test_a_missing_library_comes_with_its_command_before_the_model_is_read(
    flags, tmp_path, monkeypatch, capsys, more, module, packages
):
    monkeypatch.setitem(sys.modules, module, None)
    assert run(["train", *flags(tmp_path, *more.split(), model="./never-read")]) == 2
    assert re.search(f"needs {module}, .*pip install.* {packages}$", capsys.readouterr().err)


def test_the_optimizers_that_need_bitsandbytes_are_those_of_transformers():
    ours = {name for name in OptimizerNames if BITSANDBYTES_OPTIMIZER.match(name.value)}
    assert ours == set(_BITSANDBYTES_OPTIMIZERS)


def test_an_interrupted_run_continues_with_the_same_command_and_is_never_overwritten(flags, tmp_path, capsys):
    main(argv=flags(tmp_path / "whole", "--use_peft"))
    out = tmp_path / "broken"
    command = flags(out, "--use_peft", "--resume_from_checkpoint", "auto")
    with pytest.raises(SystemExit) as stop:
        main(callbacks=[SignalAtStep2], argv=command)
    assert stop.value.code == 75
    assert re.search("stopped at step 2.*--resume_from_checkpoint auto", capsys.readouterr().err)
    assert not (out / "adapter_model.safetensors").exists()

    before = files_of(out)
    other = save_model(tmp_path / "other", seed=1)
    for words, message in [
        (flags(out, "--use_peft"), "checkpoints of an earlier run"),
        (flags(out, "--use_peft", "--resume_from_checkpoint", tmp_path / "whole" / "checkpoint-4"), "earlier run"),
        ([*command, "--model_name_or_path", str(other)], "wrong base model"),
        ([*command, "--lora_alpha", "7"], "lora_alpha is 7, but"),
        ([*command, "--use_rslora"], "use_rslora is True, but"),
        ([*command, "--lora_target_modules", "q_proj"], "lora_target_modules is ['q_proj'], but"),
    ]:
        assert run(["train", *words]) == 2
        assert message in capsys.readouterr().err
    assert files_of(out) == before

    for _ in range(2):  # the second time, the run is already complete
        assert run(["train", *command]) == 0
        weights = [load_file(folder / "adapter_model.safetensors") for folder in (out, tmp_path / "whole")]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_model_or_damaged_checkpoints_in_the_output_folder_are_kept(flags, base, tmp_path, capsys):
    assert run(["train", *flags(base, "--resume_from_checkpoint", "auto")]) == 2
    assert "already holds a model" in capsys.readouterr().err
    (tmp_path / "checkpoint-3").mkdir()
    assert run(["train", *flags(tmp_path, "--resume_from_checkpoint", "auto")]) == 2
    assert "is whole" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [False, True])
def test_the_template_and_its_stop_token_are_saved(flags, tmp_path, lora):
    model = save_model(tmp_path / "base", tokenizer=tiny_tokenizer(None))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    main(
        argv=flags(
            tmp_path / "out", "--chat_template", template, "--added_tokens", "<eot>", "--use_peft", lora, model=model
        )
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == template
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [*tokenizer.encode("<eot>"), 2]


def test_an_adapter_is_continued_where_it_ended(flags, chat, tmp_path, capsys):
    measured = ["--eval_dataset", chat, "--eval_on_start"]
    first = eval_losses(main(argv=flags(tmp_path / "a", "--use_peft", "--lora_r", 4, *measured)))
    again = flags(tmp_path / "b", "--adapter_path", tmp_path / "a", *measured, model=None)
    for more, message in [(["--lora_r", "8"], "has 4"), (["--added_tokens", "<x>"], "does not train")]:
        assert run(["train", *again, *more]) == 2
        assert message in capsys.readouterr().err
    second = eval_losses(main(argv=[*again, "--lora_r", "4"]))
    assert second[0] == pytest.approx(first[-1], abs=1e-6)
    assert second[-1] < second[0]


class Recording(AxolotlTrainer):
    """Keeps the last step's gradients."""

    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        self.gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
        return loss


@pytest.mark.parametrize(
    "task", ["--added_tokens ok", "--load_in_4bit", "--load_in_8bit", "--load_in_4bit --orpo_alpha 0.5"]
)
def test_the_fused_loss_gives_an_adapter_the_gradients_of_plain_logits(flags, tmp_path, task):
    more = ["--use_peft", "--lora_dropout", 0, "--max_steps", 2, "--optim", "sgd", *task.split()]
    if "orpo" in task:
        more += ["--dataset", PAIRS, "--max_seq_length", 512]
    fused, plain = (main(Recording, argv=flags(tmp_path / on, *more, "--fused_loss", on)) for on in ("yes", "no"))
    assert all(gradient.abs().max() > 0 for gradient in fused.gradients.values())
    tolerance = 2e-2 if "8bit" in task else 1e-4  # 8-bit layers round their inputs
    for name, expected in plain.gradients.items():
        assert (fused.gradients[name] - expected).norm() <= tolerance * expected.norm(), name
    assert fused._runner.scorer(fused.model).can_fuse()
    assert getattr(fused.model, "is_quantized", False) == ("load_in" in task)


def test_named_evaluation_sets_and_kept_columns_reach_a_subclass(flags, tmp_path):
    data = tmp_path / "weighted.jsonl"
    data.write_text("".join(json.dumps({"q": "a", "r": "b", "weight": 0.5}) + "\n" for _ in range(4)))
    seen = []

    class Weighted(AxolotlTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen.extend(inputs.pop("weight").tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    more = ["--dataset", data, "--columns", "{prompt: q, completion: r}", "--keep_columns", "weight", "--max_steps", 1]
    sets = json.dumps({"one": str(data), "two": [str(data)]})
    trainer = main(Weighted, argv=flags(tmp_path / "out", *more, "--eval_dataset", sets))
    assert {"eval_one_loss", "eval_two_loss"} <= {key for entry in trainer.state.log_history for key in entry}
    assert set(seen) == {0.5}


@dataclass
class Mine(AxolotlTrainingArguments):
    temperature: float = 1.0
    logging_steps: float = 3


def test_a_subclass_gets_its_fields_in_the_help_and_keeps_its_defaults(flags, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(args_cls=Mine, argv=["--help"])
    assert stop.value.code == 0
    shown = capsys.readouterr().out
    assert "--temperature  (a number; default: 1.0)" in shown
    assert "--logging_steps  (a number; default: 3)" in shown
    args = main(args_cls=Mine, argv=flags(tmp_path, "--temperature", "1e-1", "--run_store", "none")).args
    assert (args.temperature, args.logging_steps, args.run_store) == (0.1, 3, None)

    class Local(AxolotlTrainingArguments):
        temperature: float = 1.0

    for message in ("@dataclass", "outside any function"):
        with pytest.raises(SystemExit):
            main(args_cls=Local, argv=flags(tmp_path))
        assert message in capsys.readouterr().err
        dataclass(Local)


def test_help_is_short_and_searchable(capsys):
    def listed(*words):
        assert run(["train", "--help", *words]) == 0
        return set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))

    assert {"dataset", "sample_packing", "use_peft", "learning_rate"} < listed()
    assert len(listed()) < 40
    assert listed("all") == OPTIONS.keys()
    assert listed("adam") >= {"adam_beta1", "adam_epsilon"}
    assert "dataset" not in listed("adam")


def test_the_overview_has_real_options_with_their_defaults():
    assert set(re.findall(r"^  --(\w+)", OVERVIEW, re.MULTILINE)) <= OPTIONS.keys()
    data = DataOptions("d")
    actual = vars(CheckOptions()) | vars(data) | vars(ModelOptions("m"))
    actual |= vars(make_arguments(AxolotlTrainingArguments, {}, data, {}))
    stated = dict(re.findall(r"^  --(\w+) .*\[(.*)\]$", OVERVIEW, re.MULTILINE))
    assert {key: convert(text, OPTIONS[key]) for key, text in stated.items()} == {key: actual[key] for key in stated}


@pytest.mark.parametrize(("given", "on"), [({}, True), ({"fp16": True}, False), ({"dtype": "float32"}, False)])
def test_bf16_is_the_default_where_a_gpu_reports_it(monkeypatch, given, on):
    for name in ("accelerator.is_available", "cuda.is_available", "cuda.is_bf16_supported"):
        monkeypatch.setattr(f"torch.{name}", lambda *_: True)
    assert default_precision(given).get("bf16", False) == on
    assert "use_cpu" not in _defaults(given, DataOptions("d"))


@pytest.mark.parametrize(("more", "rows"), [([], 8), (["--excess_length_strategy", "truncate"], 10)])
def test_without_packing_long_samples_follow_the_strategy_too(flags, tmp_path, more, rows):
    trainer = main(argv=flags(tmp_path, "--no_sample_packing", "--max_seq_length", 34, "--max_steps", 1, *more))
    assert len(trainer.train_dataset) == rows
    assert max(trainer.train_dataset["length"]) == 34


def test_several_gpus_without_a_launcher_get_the_command(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(AxolotlTrainingArguments, "n_gpu", 4)
    assert run(["train", *flags(tmp_path, model="./never-read")]) == 2
    assert "torchrun --nproc-per-node 4 -m axo_core train" in capsys.readouterr().err


@pytest.mark.parametrize("more", [[], ["--dataloader_persistent_workers"]], ids=["new workers", "kept workers"])
def test_workers_do_not_change_what_a_stream_trains(flags, tmp_path, more):
    def losses(workers, *more):
        words = ["--no_sample_packing", "--streaming", "--per_device_train_batch_size", 4, "--max_steps", 5]
        words += ["--logging_steps", 1, "--save_strategy", "no", "--dataloader_num_workers", workers, *more]
        trainer = main(argv=flags(tmp_path / str(workers), *words))
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    assert losses(2, *more) == losses(0)


def test_a_padded_stream_is_not_dispatched_beside_other_accelerator_options(flags, tmp_path):
    words = ["--no_sample_packing", "--streaming", "--max_steps", 1, "--accelerator_config", '{"non_blocking": true}']
    accelerator = main(argv=flags(tmp_path, *words)).accelerator
    assert (accelerator.dispatch_batches, accelerator.non_blocking) == (False, True)
