import shlex
import sys
import tomllib

import pytest

from axo_core.extras import EXTRAS, require_extra
from tests.paths import ROOT


def test_the_table_is_that_of_pyproject():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra: packages for extra, packages in declared.items() if extra != "dev"} == EXTRAS


@pytest.mark.parametrize("module", ["not_there", "not_there.part"])
def test_the_command_installs_the_packages_themselves_into_this_interpreter(module, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/bin/python")
    with pytest.raises(ValueError, match=f"load_in_4bit needs {module}") as caught:
        require_extra(module, "bitsandbytes", "load_in_4bit")
    words = shlex.split(str(caught.value).partition("Run: ")[2])
    assert words[-2:] == ["bitsandbytes>=0.50", "peft>=0.22"]
    assert {"/my env/bin/python", "pip", "install"} <= set(words)
