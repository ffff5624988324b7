"""Windows can neither rename nor delete a file that is open, or a folder that holds one."""

from pathlib import Path

import psutil
import pytest

from axo_core import prepare_dataset
from tests.tiny import tiny_tokenizer


@pytest.mark.parametrize("weights", [["a", "b"], ["1", "2"], ["1", "0.5"]], ids=["renamed", "whole", "fractional"])
def test_no_file_is_open_when_it_is_renamed_or_deleted(tmp_path, monkeypatch, weights):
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
