"""The subclassing page's trainers are exact in every layout."""

import ast
import re
from functools import cache

import pytest
import torch

from tests import reference
from tests.checkpoint.jobs import fork
from tests.pages.blocks import blocks
from tests.pages.runner import run_page
from tests.parallel.steps import step_error
from tests.paths import ROOT
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer

PAGE = ROOT / "docs" / "guides" / "subclassing.md"
ROWS = [
    {**row, "weight": 1.0 + i, "question": i // 3, "reward": float(i * i % 5)}
    for i, row in enumerate(token_rows([14, 3, 9, 20, 2, 7, 11, 5, 6]))
]
PACKED = {"sample_packing": True, "max_seq_length": 32}
TEACHER = reference.reference_copy(tiny_model(seed=1))
NAMES = ["WeightedTrainer", "PerSampleTrainer", "GroupRelativeTrainer", "SelectiveTrainer", "ValueHeadTrainer"]


@cache
def classes():
    """What the page defines, without the runs that follow each definition."""
    tree = ast.parse("".join(block.code for block in blocks(PAGE) if block.language == "python"))
    tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]
    names = {"__name__": "page"}
    exec(compile(tree, PAGE.name, "exec"), names)
    return names


def means(model):
    each = (reference.next_token_logprobs(model, row["input_ids"])[reference.trained(row["labels"])] for row in ROWS)
    return torch.stack([logprobs.mean() for logprobs in each])


def group_relative(model):
    rewards = torch.tensor([row["reward"] for row in ROWS]).view(3, 3)
    return -((rewards - rewards.mean(1, keepdim=True)).flatten() * means(model)).mean()


def selective(model):
    def weigh(row, logprobs):
        teachers = reference.next_token_logprobs(TEACHER, row["input_ids"])[reference.trained(row["labels"])]
        return logprobs * (teachers > logprobs)

    return reference.token_loss(model, ROWS, weigh)


def value_head(model):
    def weigh(row, logprobs):
        output = model(input_ids=torch.tensor([row["input_ids"]]), output_hidden_states=True)
        entropy = torch.distributions.Categorical(logits=output.logits[0, :-1].detach()).entropy()
        error = model.value_head(output.hidden_states[-1][0, :-1])[:, 0] - entropy
        return logprobs - 0.1 * error[reference.trained(row["labels"])] ** 2

    return reference.token_loss(model, ROWS, weigh)


FORMULAS = {
    "WeightedTrainer": lambda model: reference.token_loss(model, ROWS, lambda row, logprobs: row["weight"] * logprobs),
    "PerSampleTrainer": lambda model: -means(model).mean(),
    "GroupRelativeTrainer": group_relative,
    "SelectiveTrainer": selective,
    "ValueHeadTrainer": value_head,
}


def setup_of(name, **overrides):
    model, options = tiny_model(**overrides), {"cls": classes()[name], "remove_unused_columns": False}
    if name == "ValueHeadTrainer":
        torch.manual_seed(0)
        model.value_head, options["ddp_find_unused_parameters"] = torch.nn.Linear(32, 1), False
    if name == "SelectiveTrainer":
        options["trainer_options"] = {"teacher": tiny_model(seed=1)}
    if name == "GroupRelativeTrainer":
        options |= {"keep_together": "question", "tree_packing": True}
    return model, options


def error(folder, name, **layout):
    model, options = setup_of(name)
    return step_error(folder, model, ROWS, FORMULAS[name], **options, **layout)


def errors_on_ranks(folder):
    return {(name, n): error(folder, name, **PACKED, sequence_parallel_degree=n) for name in NAMES for n in (1, 2)}


def test_the_callback_shows_an_answer_at_each_evaluation(tmp_path, capsys):
    run_page(PAGE, tmp_path)
    assert len(re.findall(r"^step [12]: ['\"]", capsys.readouterr().out, re.MULTILINE)) == 2


@pytest.mark.parametrize("name", NAMES)
def test_one_loss_serves_packed_and_padded_batches(tmp_path, name):
    assert error(tmp_path, name, **PACKED) < 1e-5
    for padding_free in () if name == "GroupRelativeTrainer" else (None, False):
        assert error(tmp_path, name, per_device_train_batch_size=2, padding_free=padding_free) < 1e-5


@pytest.mark.slow
def test_two_ranks_and_sequence_parallelism(tmp_path):
    found = fork(errors_on_ranks, tmp_path, ranks=2)[0]
    assert {key: value for key, value in found.items() if not value < 1e-5} == {}


@pytest.mark.slow_except("*-False", "WeightedTrainer-True")
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_check_exactness_agrees(tmp_path, name, bf16):
    model, options = setup_of(name, attention_dropout=0.3)
    assert make_trainer(tmp_path, model, ROWS, bf16=bf16, **options, **PACKED).check_exactness().passed
