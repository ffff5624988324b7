"""The manual's Python blocks run, its links resolve, and it names all that is public."""

import re
import runpy
from dataclasses import fields

import pytest
from transformers import TrainingArguments

import axo_core
import axo_kernels
from axo_core import AxolotlTrainingArguments
from tests.manual import blocks, run
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p.stem != "subclassing"], ids=lambda p: p.name)
def test_code_runs(page):
    assert run(page).keys() > {"__name__", "__builtins__", "model", "tokenizer", "dataset"}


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
