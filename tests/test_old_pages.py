"""The Python blocks of the pages that still assume a `model`, a `tokenizer` and a `dataset` run."""

import pytest

from tests.manual import blocks, run
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p.stem not in ("subclassing", "tutorial")], ids=lambda p: p.name
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(page).keys() > {"__name__", "__builtins__", "model", "tokenizer", "dataset"}
