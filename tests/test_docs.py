"""The manual's Python blocks run, its links resolve, and its example losses are exact."""

import re
import runpy
from dataclasses import fields

import pytest
import torch
from datasets import Dataset
from transformers import TrainingArguments

import axo_core
import axo_kernels
from axo_core import AxolotlTrainingArguments
from tests import reference
from tests.paths import ROOT
from tests.tiny import tiny_model, tiny_tokenizer, token_rows
from tests.training import make_trainer, one_step

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ROWS = token_rows([14, 3, 9, 20, 2, 7, 11])


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page):
    data = Dataset.from_list([{**row, "length": len(row["input_ids"])} for row in token_rows([40, 13, 90, 25] * 6)])
    names = {"__name__": "page", "model": tiny_model(), "tokenizer": tiny_tokenizer(), "dataset": data}
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    return names


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p.stem != "subclassing"], ids=lambda p: p.name)
def test_code_runs(page):
    assert run(page).keys() > {"__name__", "__builtins__", "model", "tokenizer", "dataset"}


def test_the_subclassing_examples_run_and_are_exact(tmp_path, capsys):
    names = run(ROOT / "docs" / "subclassing.md")
    assert len(re.findall(r"^step [12]: ['\"]", capsys.readouterr().out, re.MULTILINE)) == 2
    rows = [{**row, "weight": 1.0 + i} for i, row in enumerate(ROWS)]
    student, teacher = (reference.reference_copy(tiny_model(seed=seed)) for seed in (0, 1))

    def divergence(row, _):
        ids, trained = torch.tensor([row["input_ids"]]), reference.trained(row["labels"])
        p, q = (model(input_ids=ids).logits[0, :-1][trained].double().softmax(-1) for model in (teacher, student))
        return -(p * (p / q).log()).sum(-1)

    for name, weigh, options in (
        ("WeightedTrainer", lambda row, logprobs: row["weight"] * logprobs, {}),
        ("FocalTrainer", lambda _, logprobs: (1 - logprobs.exp()) ** 2 * logprobs, {}),
        ("DistillingTrainer", divergence, {"teacher": tiny_model(seed=1)}),
    ):
        layout = {"sample_packing": True, "max_seq_length": 24, "gradient_accumulation_steps": 4}
        found, _ = one_step(make_trainer(tmp_path, tiny_model(), rows, names[name], options, **layout))
        expected = reference.gradients(student, reference.token_loss(student, rows, weigh))
        assert reference.relative_error(found, expected) < 1e-5, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path


def test_the_plots_are_drawn_from_the_benchmark_tables(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["plots.py", "--out", str(tmp_path)])
    script = runpy.run_path(str(ROOT / "benchmarks" / "plots.py"), run_name="__main__")
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    assert {path.name for path in tmp_path.iterdir()} == set(re.findall(r"\(images/(.*?)\)", page))
    assert script["table"](page, "ORPO")["trainer"] == ("AxolotlTrainer", "TRL's ORPOTrainer")


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_public_name_is_documented():
    words = {word for page in PAGES for word in re.findall(r"\w+", page.read_text())}
    assert {*axo_core.__all__, *axo_kernels.__all__} - words == set()


def test_every_argument_is_documented():
    ours = {option.name for option in fields(AxolotlTrainingArguments)} - {
        option.name for option in fields(TrainingArguments)
    }
    assert ours - set(re.findall(r"`(\w+)`", (ROOT / "docs" / "arguments.md").read_text())) == set()
