from importlib.util import find_spec
from pathlib import Path

import grimp
import psutil
import pytest

from axo_core import prepare_dataset
from axo_core.data.cache import code_files
from tests.tiny import tiny_tokenizer


def test_the_key_covers_all_code_that_prepares_rows():
    graph = grimp.build_graph("axo_core", cache_dir=None)
    writers = graph.find_modules_that_directly_import("axo_core.data.cache")
    used = writers.union(*map(graph.find_upstream_modules, writers))
    assert len(used) > 15
    assert {Path(find_spec(module).origin) for module in used} <= set(code_files())


@pytest.mark.parametrize("weights", [["a", "b"], ["1", "2"], ["1", "0.5"]], ids=["renamed", "whole", "fractional"])
def test_no_file_is_open_when_it_is_renamed_or_deleted(tmp_path, monkeypatch, weights):
    """Windows can neither rename nor delete a file that is open, or a folder that holds one."""
    (path := tmp_path / "rows.csv").write_text("prompt,completion,w\n" + "".join(f"q,a,{w}\n" for w in weights))
    held = []

    def watching(action):
        def watched(self, *args, **kwargs):
            files = (Path(file.path) for file in psutil.Process().open_files())
            held.append([file for file in files if file.is_relative_to(self)])
            return action(self, *args, **kwargs)

        return watched

    for name in ("rename", "unlink"):
        monkeypatch.setattr(Path, name, watching(getattr(Path, name)))
    assert len(prepare_dataset(str(path), tiny_tokenizer(), keep_columns=["w"])) == 2
    assert len(held) >= 2
    assert not any(held)
