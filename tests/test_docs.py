"""The manual's examples run as they stand, its links resolve, and its generated pages are those of the code."""

import re
import runpy
from dataclasses import fields

import pytest
import yaml
from markdown_it import MarkdownIt
from transformers import TrainingArguments

from axo_core import AxolotlTrainingArguments
from tests.pages.blocks import blocks
from tests.pages.runner import run_page
from tests.paths import ROOT
from tools import reference, site

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
GENERATED = [page for page in PAGES if reference.NOTICE in page.read_text()]
MANUAL = [ROOT / "README.md", DOCS / "tutorial.md", *sorted(DOCS.glob("*/*.md"))]
WRITTEN = [page for page in MANUAL if page not in GENERATED]
NOT_RUN = [block for page in WRITTEN for block in blocks(page) if block.needs]
MOST_NOT_RUN = 6


def name(page):
    return page.relative_to(ROOT).as_posix()


# The topics' own tests run such jobs too.
@pytest.mark.slow_cases("*/long-context.md", "*/distributed.md", "*/vision.md", "*/monitoring.md")
@pytest.mark.parametrize("page", [page for page in WRITTEN if blocks(page)], ids=name)
def test_examples_run(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("block", NOT_RUN, ids=lambda block: block.where)
def test_few_examples_are_not_run(block):
    assert len(NOT_RUN) <= MOST_NOT_RUN
    pytest.skip(f"{block.where} needs {block.needs}")


def test_the_generated_pages_are_current():
    current = reference.pages()
    assert [name(page) for page, text in current.items() if page.read_text() != text] == [], "Run `make reference`."
    assert set(GENERATED) == current.keys()


def test_every_argument_is_in_the_reference():
    ours = {each.name for each in fields(AxolotlTrainingArguments)} - {each.name for each in fields(TrainingArguments)}
    assert ours - set(re.findall(r"^\| `(\w+)`", (DOCS / "reference" / "arguments.md").read_text(), re.M)) == set()


def anchors(page):
    tokens = MarkdownIt().parse(page.read_text())
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.is_file(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("axo_core/**/*.py"), *ROOT.glob("examples/**/*.py"), *ROOT.glob("examples/**/*.yaml")]
    named = {page for source in sources for page in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text())}
    assert {page for page in named if not (ROOT / page).exists()} == set()


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [name(page) for page in PAGES if page.is_relative_to(DOCS) and f"({name(page)})" not in readme] == []


def test_the_site_has_every_page_and_the_files_that_they_link_to(tmp_path):
    site.stage(ROOT, tmp_path)
    parts = [part for entry in yaml.safe_load((tmp_path / "mkdocs.yml").read_text())["nav"] for part in entry.values()]
    listed = [page for part in parts for page in ([part] if isinstance(part, str) else part)]
    assert sorted(listed) == sorted(map(name, PAGES))
    for page in listed:
        test_links_resolve(tmp_path / "pages" / page)


def test_the_plots_are_drawn_from_the_benchmark_tables(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["plots.py", "--out", str(tmp_path)])
    script = runpy.run_path(str(ROOT / "benchmarks" / "plots.py"), run_name="__main__")
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    assert {path.name for path in tmp_path.iterdir()} == set(re.findall(r"\(images/(.*?)\)", page))
    peers = ("TRL's ORPOTrainer, accumulated", "TRL's ORPOTrainer, sorted")
    assert script["table"](page, "ORPO")["trainer"] == ("AxolotlTrainer", *peers)
