"""`axo convert`. The configs in foreign/ are written in the styles of Axolotl's and TRL's documentation."""

import json
import re
from pathlib import Path

import pytest
import yaml

from axo_core import main
from axo_core.cli.entry import run
from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.parallel.engines import engine, in_use
from tests.paths import ROOT

CONFIGS = sorted(Path(__file__).with_name("foreign").iterdir())
ENGINES = {"axolotl-deepspeed": "zero2", "axolotl-fsdp": "fsdp2"}
RECORDS = {
    "instructions": lambda n: {"instruction": f"Add {n}.", "input": "1", "output": str(n + 1)},
    "conversations": lambda n: {"conversations": [{"from": "human", "value": f"{n}?"}, {"from": "gpt", "value": "ok"}]},
    "preferences": lambda n: {"prompt": f"{n}?", "chosen": "yes", "rejected": "no"},
    "corpus": lambda n: {"content": f"Document {n}."},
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
    "trl-lora": {"train_on": "all", "lora_target_modules": ["q_proj", "v_proj"], "excess_length_strategy": "truncate"},
    "trl-dpo": {"objective": "dpo", "dpo_beta": 0.2, "learning_rate": 1e-6, "dpo_label_smoothing": None},
    "trl-orpo": {"orpo_alpha": 0.1, "disable_dropout": True},
}


def converted(capsys, path, status=0):
    capsys.readouterr()
    assert run(["convert", str(path)]) == status, capsys.readouterr().err
    out, err = capsys.readouterr()
    return out, err


def written(folder, text, name="config.yml"):
    (folder / name).write_text(text)
    return folder / name


def train_a_step(words, name=None):
    if name is None:
        return main(argv=words).state.global_step
    with engine(name) as settings:
        trainer = main(argv=[*words, *(["--deepspeed", json.dumps(settings["deepspeed"])] if name == "zero2" else [])])
        return trainer.state.global_step if in_use(trainer) == name else None


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_it_converts_and_trains_a_step(path, tmp_path, capsys):
    text, _ = converted(capsys, path)
    result = yaml.safe_load(text)
    assert {key: result.get(key) for key in MEANINGS[path.stem]} == MEANINGS[path.stem]
    for name, record in RECORDS.items():
        data = written(tmp_path, "".join(json.dumps(record(n)) + "\n" for n in range(20)), f"{name}.jsonl")
        text = re.sub(rf"example/{name}[\w:@]*", str(data), text)
    model = save_model(tmp_path / "model", hidden_size=64, intermediate_size=64, max_position_embeddings=32768)
    words = [written(tmp_path, text), "--model_name_or_path", model, "--output_dir", tmp_path / "run", "--max_steps", 1]
    if path.stem in ENGINES:
        assert fork(train_a_step, words, ENGINES[path.stem], ranks=2) == [1, 1]
    else:
        assert train_a_step(words) == 1


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_no_key_is_dropped_without_being_listed(path, tmp_path, capsys):
    """A key that is neither in the result nor listed must at least shape the result, unless it says a default."""
    given, (text, notes) = yaml.safe_load(path.read_text()), converted(capsys, path)
    silent = []
    for key in (key for key in given if not re.search(rf"\b{key}\b", text + notes)):
        run(
            ["convert", str(written(tmp_path, yaml.safe_dump({k: v for k, v in given.items() if k != key}), path.name))]
        )
        if yaml.safe_load(capsys.readouterr().out) == yaml.safe_load(text):
            silent.append((key, given[key]))
    defaults = [
        ("num_epochs", 1),
        ("micro_batch_size", 1),
        ("lr_scheduler", "cosine"),
        ("saves_per_epoch", 1),
        ("beta", 0.1),
    ]
    assert [each for each in silent if each[1] and each not in [*defaults, ("loss_type", ["sigmoid"])]] == []


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ("rl: grpo", "rl: grpo"),
        ("relora_steps: 100", "relora_steps"),
        ("val_set_size: 200", "val_set_size"),
        ("rl: simpo", "cpo_alpha"),
        ("tokenizer_config: a/other", "tokenizer_config: .*save them with the model"),
        ("base_model_config: a/other", "base_model_config"),
        ("s2_attention: true", "s2_attention"),
        ("optimizer: came_pytorch", "optim"),
        ("plugins: [axolotl.integrations.spectrum.SpectrumPlugin]", "SpectrumPlugin"),
        ("test_datasets: [{path: a.jsonl, type: stepwise_supervised}]", r"test_datasets\[0\].type"),
    ],
)
def test_what_would_change_training_gives_status_2(tmp_path, capsys, more, named):
    text, notes = converted(capsys, written(tmp_path, f"base_model: a/b\ndatasets: [{{path: c/d}}]\n{more}\n"), 2)
    assert re.search(named, notes.partition("training would differ")[2])
    assert yaml.safe_load(text)["dataset"] == "c/d"


def test_the_models_own_tokenizer_and_config_change_nothing(tmp_path, capsys):
    text = "base_model: a/b\ndatasets: [c/d]\ntokenizer_config: a/b\nbase_model_config: a/b\ns2_attention: false\n"
    assert "tokenizer_config: left out" in converted(capsys, written(tmp_path, text))[1]


def test_a_quoted_number_is_a_number_where_the_key_takes_one(tmp_path, capsys):
    text = 'base_model: a/b\ndatasets: [c/d]\nval_set_size: "0.05"\nnum_epochs: "2"\nrevision_of_model: "0123"\n'
    result = yaml.safe_load(converted(capsys, written(tmp_path, text))[0])
    assert [result[key] for key in ("eval_fraction", "num_train_epochs", "model_revision")] == [0.05, 2, "0123"]


def test_a_secret_is_not_printed(tmp_path, capsys):
    assert "hf_abc" not in "".join(converted(capsys, written(tmp_path, "base_model: a/b\nhub_token: hf_abc123\n")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist|no .*config"),
        ("lr: 1", "neither Axolotl's"),
        ("base_model: a\nspecial_tokens: 3", "another kind"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, capsys, text, message):
    assert run(["convert", str(tmp_path / "gone.yml" if text is None else written(tmp_path, text))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.parametrize("name", ["axolotl-full.yml", "trl-sft.yaml"])
def test_axo_train_points_to_it(name, capsys):
    assert run(["train", str(CONFIGS[0].with_name(name))]) == 2
    assert "`axo convert CONFIG`" in capsys.readouterr().err


def test_the_migration_page_has_the_table_of_keys():
    from axo_core.cli.foreign_keys import table

    assert table() in (ROOT / "docs" / "migrating.md").read_text()
