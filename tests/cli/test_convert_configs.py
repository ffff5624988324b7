"""Whole configs convert and train. Those in foreign/ are written in the styles of Axolotl's and TRL's documentation."""

import json
import re

import pytest
import yaml

from axo_core import main
from axo_core.cli.entry import run
from tests.checkpoint.jobs import fork
from tests.cli.converting import CONFIGS, converted, lost_keys, written
from tests.parallel.engines import engine, in_use

ENGINES = {"axolotl-deepspeed": "zero2", "axolotl-fsdp": "fsdp2"}
RECORDS = {
    "instructions": lambda n: {"instruction": f"Add {n}.", "input": "1", "output": str(n + 1), "body": f"{n}."},
    "completions": lambda n: {"prompt": f"{n}? ", "completion": "ok"},
    "conversations": lambda n: {"conversations": [{"from": "human", "value": f"{n}?"}, {"from": "gpt", "value": "ok"}]},
    "preferences": lambda n: {"prompt": f"{n}?", "chosen": "yes", "rejected": "no"},
    "corpus": lambda n: {"content": f"Document {n}."},
}
# The keys that have no equivalent, in the configs that have some.
LOSSES = {
    "axolotl-orpo": ["datasets[0].type", "per_device_train_batch_size"],
    "axolotl-several": ["datasets"],
    "axolotl-pretraining": ["pretraining_dataset"],
}
# What the configs mean, where that is not said by a key of the same name.
MEANINGS = {
    "axolotl-full": {
        "eval_steps": 0.5,
        "save_strategy": "epoch",
        "warmup_steps": 0.1,
        "activation_checkpointing": True,
    },
    "axolotl-lora": {"alternate_lr_scheduler_type": "rex", "save_steps": 0.125, "use_peft": True, "eval_steps": None},
    "axolotl-qlora": {"use_bnb_nested_quant": True, "lora_dropout": 0, "train_sampling_strategy": "group_by_length"},
    "axolotl-dpo": {"objective": "dpo", "dpo_beta": 0.05, "lr_scheduler_type": "cosine", "num_train_epochs": 1},
    "axolotl-orpo": {"orpo_alpha": 0.2, "eval_fraction": 0.1, "per_device_eval_batch_size": 2},
    "axolotl-simpo": {"objective": "simpo", "simpo_beta": 2.5, "per_device_train_batch_size": 1},
    "axolotl-pretraining": {
        "streaming": True,
        "dataset": [{"path": "example/corpus:sample", "columns": {"text": "content"}}],
    },
    "axolotl-several": {"eval_dataset": "example/instructions@test", "added_tokens": ["<think>", "</think>"]},
    "axolotl-deepspeed": {"sequence_parallel_degree": 2, "max_seq_length": 32768},
    "axolotl-fsdp": {"fsdp": True},
    "trl-sft": {"eval_dataset": "example/conversations@test", "max_seq_length": 1024, "activation_checkpointing": True},
    "trl-lora": {"lora_target_modules": ["q_proj", "v_proj"], "excess_length_strategy": "truncate"},
    "trl-dpo": {"objective": "dpo", "dpo_beta": 0.2, "learning_rate": 1e-6, "dpo_label_smoothing": None},
    "trl-orpo": {"orpo_alpha": 0.1, "disable_dropout": True},
    "trl-simpo": {"objective": "simpo", "simpo_beta": 2.5, "simpo_gamma": 1.0},
    "trl-text": {"trl_tokenization": {"trainer": "sft", "dataset_text_field": "body"}},
    "trl-completions": {"trl_tokenization": {"trainer": "sft"}, "chat_template": None},
}


def with_model(path, model, folder):
    """A copy of a config that names a model which can be read."""
    return written(folder, re.sub(r"example/model[\w.-]*", str(model), path.read_text()), path.name)


def train_a_step(words, name=None):
    if name is None:
        return main(argv=words).state.global_step
    with engine(name) as settings:
        trainer = main(argv=[*words, *(["--deepspeed", json.dumps(settings["deepspeed"])] if name == "zero2" else [])])
        return trainer.state.global_step if in_use(trainer) == name else None


@pytest.mark.slow_cases("axolotl-deepspeed", "axolotl-fsdp")
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_it_converts_and_trains_a_step(path, chat_model, tmp_path, capsys):
    text, notes = converted(capsys, with_model(path, chat_model, tmp_path), 2 if path.stem in LOSSES else 0)
    assert lost_keys(notes) == LOSSES.get(path.stem, [])
    result = yaml.safe_load(text)
    assert {key: result.get(key) for key in MEANINGS[path.stem]} == MEANINGS[path.stem]
    for name, record in RECORDS.items():
        data = written(tmp_path, "".join(json.dumps(record(n)) + "\n" for n in range(20)), f"{name}.jsonl")
        text = re.sub(rf"example/{name}[\w:@]*", str(data), text)
    words = [written(tmp_path, text), "--output_dir", tmp_path / "run", "--max_steps", 1]
    if path.stem in ENGINES:
        assert fork(train_a_step, words, ENGINES[path.stem], ranks=2) == [1, 1]
    else:
        assert train_a_step(words) == 1


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_no_key_is_dropped_without_being_listed(path, chat_model, tmp_path, capsys):
    """A key that is neither in the result nor listed must shape it or the status, unless it says a default."""
    path = with_model(path, chat_model, tmp_path)
    given = yaml.safe_load(path.read_text())
    status = 2 if path.stem in LOSSES else 0
    text, notes = converted(capsys, path, status)
    silent = []
    for key in (key for key in given if not re.search(rf"\b{key}\b", text + notes)):
        without = written(tmp_path, yaml.safe_dump({k: v for k, v in given.items() if k != key}), path.name)
        outcome = run(["convert", str(without)]), yaml.safe_load(capsys.readouterr().out)
        if outcome == (status, yaml.safe_load(text)):
            silent.append((key, given[key]))
    defaults = [
        ("num_epochs", 1),
        ("micro_batch_size", 1),
        ("lr_scheduler", "cosine"),
        ("saves_per_epoch", 1),
        ("beta", 0.1),
    ]
    assert [each for each in silent if each[1] and each not in [*defaults, ("loss_type", ["sigmoid"])]] == []
