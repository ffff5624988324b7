import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
import yaml
from transformers import HfArgumentParser, TrainingArguments

from axo_core.cli.datasets import DataOptions
from axo_core.cli.settings import build, read_settings
from axo_core.cli.values import field_types
from axo_core.loading.options import ModelOptions


@dataclass
class Group:
    name: str
    lr: float


@dataclass
class Own:
    mode: Literal["fast", "exact"] = "fast"
    betas: tuple[float, float] = (0.9, 0.99)
    weights: list[float] = field(default_factory=list)
    groups: list[Group] | None = None
    teacher: Path | None = None
    cap: float | None = 0.5
    anything: Any = None
    hidden: "NotImportedAtRunTime" = None  # noqa: F821


CLASSES = [DataOptions, ModelOptions, TrainingArguments, Own]
CLEAN = """\
dataset: chat.jsonl
learning_rate: 0.0001
save_strategy: "no"
use_peft: true
lora_target_modules:
  - q_proj
  - v_proj
columns:
  prompt: q
"""
MEANING = {
    "dataset": "chat.jsonl",
    "learning_rate": 1e-4,
    "save_strategy": "no",
    "use_peft": True,
    "lora_target_modules": ["q_proj", "v_proj"],
    "columns": {"prompt": "q"},
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, *flags):
        Path("c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_settings(["c.yaml", *flags], CLASSES)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# café\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\t\n"),
        CLEAN.replace("\n", "\t# why\n"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(": ", ":\t").replace("- ", "-\t"),
        CLEAN.replace(" ", "\xa0"),
        f"```yaml\n{CLEAN}```\n",
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", "'1E-4'"),
        CLEAN.replace('"no"', "no"),
        CLEAN.replace('"no"', "False"),
        CLEAN.replace("true", "Yes"),
        CLEAN.replace("learning_rate", "Learning-Rate "),
        CLEAN + "use_peft: true\n",
        CLEAN + "max_steps:\n",
        f"---\n{CLEAN}---\n",
        CLEAN.replace("  prompt: q", "  <<: {prompt: q}"),
        '{\n\t"dataset": "chat.jsonl",\n\t"learning_rate": 1e-4, "save_strategy": "no", "use_peft": true,\n'
        '\t"lora_target_modules": ["q_proj", "v_proj"], "columns": {"prompt": "q"}\n}',
    ],
    ids=range(23),
)
def test_a_config_as_people_type_it_means_the_same(read, content):
    assert read(content) == MEANING


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("run_name: 1e-4", "1e-4"),
        ("run_name: no", "no"),
        ("run_name: 2024-01-02", "2024-01-02"),
        ("run_name: 'null'", "null"),
        ("run_name: None", None),
        (r'{"eos_token": "\ud83d\ude00"}', "😀"),
        ("model_revision: 0123456", "0123456"),
        ("seed: 010", 10),
        ("max_steps: 1e3", 1000),
        ("max_steps: 10_000", 10000),
        ("warmup_steps: 10", 10),
        ("warmup_steps: .1", 0.1),
        ("report_to: none", "none"),
        ("fsdp: true", True),
        ("fsdp: [full_shard]", ["full_shard"]),
        ("resume_from_checkpoint: auto", "auto"),
        ("resume_from_checkpoint: n", "n"),
        ("lr_scheduler_type: Cosine", "cosine"),
        ("keep_columns: weight", ["weight"]),
        ("columns: {answer: no, question: 1}", {"answer": "no", "question": "1"}),
        ("chat_template: |\n  a:\tb \n  \tc", "a:\tb \n\tc"),
        ("deepspeed: {a: 1e-4, b: no, c: '1', d: none}", {"a": 1e-4, "b": False, "c": "1", "d": "none"}),
        ("chat_template: |\n  \ta\n  \xa0b", "\ta\n\xa0b"),
        ('run_name: "a\\\tb\xa0\n  c"', "a\tb\xa0 c"),
        ("run_name: a\tb\xa0c", "a\tb\xa0c"),
        ("max_grad_norm: .inf", float("inf")),
        ("mode: exact", "exact"),
        ("betas: [0.9, 1e-2]", (0.9, 0.01)),
        ("groups: [{name: 7, lr: 1e-5}]", [Group("7", 1e-5)]),
        ("groups:\n\t- name: a\n\t  lr: 1", [Group("a", 1)]),
        ("teacher: big", Path("big")),
        ("cap: null", None),
        ("hidden: 3", 3),
    ],
)
def test_a_value_is_read_as_its_option_declares(read, line, value):
    (found,) = read(line).values()
    assert found == value
    assert type(found) is type(value)


def test_whatever_a_yaml_writer_saves_is_read_back(read):
    rng = random.Random(0)
    pieces = [
        "no",
        "1e-4",
        "null",
        "~",
        ": ",
        " #",
        "\t",
        "\n",
        "é",
        "'",
        '"',
        "{",
        "[",
        "- ",
        "0x1F",
        "\xa0",
        "a",
        "|",
    ]
    for _ in range(100):
        text = ["x" + "".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(2)]
        settings = {"run_name": text[0], "added_tokens": text, "learning_rate": 10 ** rng.uniform(-9, 2)}
        assert read(yaml.safe_dump(settings)) == settings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nuse_peft: true\nseed: 2", r"c.yaml:3: seed is set again.*c.yaml:1"),
        ("columns:\n  a: b\n  a: c", r"c.yaml:3: a is set again"),
        ("columns:\n  a: b\n\tc: d", r"c.yaml:3: not valid YAML(.|\n)*spaces and not tabs"),
        ("columns:\n\ta: b\nlora_target_modules:\n  - q", "c.yaml:4: not valid YAML: tabs are mixed with spaces"),
        ("chat_template: |\n\ta", "c.yaml:2: not valid YAML"),
        ("max_steps: 2.000", "expected a whole number, but found '2.000'"),
        ("seed: 1\nlearning_rate:1e-4\nuse_peft: true", r"c.yaml:3: not valid YAML in what starts on line 2"),
        ("seed = 1", "key: value"),
        ("# nothing", "is empty"),
        ("seed: 1\n---\nseed: 2", "c.yaml:3: a second YAML document"),
        ("learning_rate: 0,001", "c.yaml:1: learning_rate: expected a number.*no comma"),
        ("learning_rate: nan", "expected a number"),
        ("max_steps: 1.5", "whole number"),
        ("use_peft: lora", "true or false"),
        ("pad_token: [PAD]", "put it in quotes"),
        ("eos_token: “<end>”", "typographic quotes"),
        ("dtype: half", "one of auto, bfloat16"),
        ("lr_scheduler_type: cosin", "one of linear, cosine"),
        ("betas: [1]", "expected 2 values"),
        ("groups: [{name: a}]", "the keys are name, lr"),
        ("seed: !ENV SEED", "c.yaml:1: a tag is not supported"),
        ("anything: !!python/name:os.getcwd ''", "not supported"),
        ("learning_rat: 1", "unknown key learning_rat: did you mean learning_rate"),
        ("base_modle: x", "if you meant base_model, use model_name_or_path"),
        ("anything: &a [*a]", "nests deeper"),
        ("anything: " + "[" * 600, "nests deeper"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "expands to over"),
        ("#" * 300_000, "too large"),
    ],
    ids=range(28),
)
def test_a_mistake_is_named_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_flags_win_over_the_config(read):
    flags = "--learning-rate=2e-5 --no_use_peft --lora_target_modules a b --eval_on_start --max_steps -1 --weights -1 2"
    assert read(CLEAN, *flags.split(), "--columns", '{"text": "t"}', "--added_tokens", "[PAD]") == MEANING | {
        "learning_rate": 2e-5,
        "use_peft": False,
        "lora_target_modules": ["a", "b"],
        "eval_on_start": True,
        "max_steps": -1,
        "weights": [-1, 2],
        "columns": {"text": "t"},
        "added_tokens": ["[PAD]"],
    }


@pytest.mark.parametrize("line", ["--config c.yaml --seed 1", "--seed 1 c.yaml", "--seed 1 --use_peft c.yaml"])
def test_the_config_may_stand_anywhere(read, line):
    read(CLEAN)
    assert read_settings(line.split(), CLASSES) == MEANING | {"seed": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--seed", "needs a value"),
        ("--run_name my run", "takes one value"),
        ("c.yaml seed=1", "one config and then --key value"),
        ("gone.yaml", "gone.yaml does not exist"),
        (".", "is a folder"),
        ("--lr 1", "command line: unknown key lr: use learning_rate"),
    ],
)
def test_mistakes_in_flags(line, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_settings(line.split(), CLASSES)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_r": 8}, "lora_r would have no effect. Set use_peft"),
        ({"use_peft": True, "use_bnb_nested_quant": True}, "Set load_in_4bit"),
        ({"load_in_4bit": True}, "needs use_peft"),
        ({"use_peft": True, "lora_r": 0}, "must be positive"),
        ({"model_name_or_path": None}, "model_name_or_path is not set"),
    ],
)
def test_model_options_that_cannot_work_are_refused(settings, message):
    settings = {"model_name_or_path": "m", **settings}
    with pytest.raises(ValueError, match=message):
        build(ModelOptions, settings).refuse_ineffective(settings)


def test_names_separated_by_commas_are_a_list_and_a_regex_is_not():
    assert ModelOptions("m", lora_target_modules=["q_proj, v_proj"]).lora_target_modules == ["q_proj", "v_proj"]
    assert ModelOptions("m", lora_target_modules=[".*[qv]_proj"]).lora_target_modules == ".*[qv]_proj"


def test_types_are_as_declared_after_transformers_parser_has_seen_them():
    @dataclass
    class Parsed:
        engine: dict | str | None = None

    HfArgumentParser(Parsed)
    assert field_types(Parsed) == {"engine": dict | str | None}
