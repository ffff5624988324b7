"""What the tests of `axo convert` share."""

import re
from pathlib import Path

from axo_core.cli.entry import run

CONFIGS = sorted(Path(__file__).with_name("foreign").iterdir())
CHAT = "path: c/d, type: chat_template"


def converted(capsys, path, status=0):
    capsys.readouterr()
    assert run(["convert", str(path)]) == status, capsys.readouterr().err
    out, err = capsys.readouterr()
    return out, err


def written(folder, text, name="config.yml"):
    (folder / name).write_text(text)
    return folder / name


def lost_keys(notes):
    return re.findall(r"^  (.*?): ", notes.partition("the run would differ:")[2], re.MULTILINE)
