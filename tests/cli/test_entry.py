import logging
import re

import pytest

from axo_core.cli.entry import VERBS, run
from axo_core.cli.errors import exit_status
from axo_core.import_notices import without_import_notices
from tests.launch import launch


def failing(error):
    def command():
        raise error

    return command


def test_help_lists_the_verbs_without_loading_torch():
    output = launch(1, "-X", "importtime", "-m", "axo_core", "--help").stdout
    assert all(f"\n  {verb} " in output for verb in VERBS)
    assert "torch" not in output
    assert "pydantic" not in output


@pytest.mark.parametrize("verb", VERBS)
def test_no_verbs_help_loads_torch(verb):
    output = launch(1, "-X", "importtime", "-m", "axo_core", verb, "--help").stdout
    assert f"usage: axo {verb}" in output
    assert not re.search(r"\| +(torch|transformers|numpy)$", output, re.MULTILINE)


def test_only_torchaos_harmless_notices_are_hidden_and_only_during_a_command(caplog):
    harmless = "Failed to load torchao/_C_mxfp8.so: no CUDA"
    with without_import_notices():
        for message in (harmless, "Failed to load torchao/_C.so"):
            logging.getLogger("torchao").warning(message)
    logging.getLogger("torchao").warning(harmless)
    assert caplog.messages == ["Failed to load torchao/_C.so", harmless]


def test_a_library_that_transformers_misses_is_a_mistake(capsys):
    assert exit_status(failing(ImportError("pip install galore-torch"))) == 2
    assert "galore-torch" in capsys.readouterr().err


def test_no_verb_or_a_wrong_one_is_a_mistake(capsys):
    assert run([]) == 2
    assert run(["marge"]) == 2
    assert "Did you mean 'merge'?" in capsys.readouterr().err


def test_a_usage_error_of_a_verb_keeps_its_status(capsys):
    assert run(["merge"]) == 2
    assert run(["merge", "--help"]) == 0
    assert "ADAPTER" in capsys.readouterr().out


def test_a_message_cannot_drive_the_terminal(capsys):
    assert exit_status(failing(ValueError("a\x1b[2Jb"))) == 2
    message = capsys.readouterr().err
    assert "a\\x1b[2Jb" in message
    assert __file__ in message  # raised outside the package, so it says where


def test_faults_keep_their_traceback(monkeypatch):
    with pytest.raises(KeyError):
        exit_status(failing(KeyError("x")))
    monkeypatch.setenv("AXO_TRACEBACK", "1")
    with pytest.raises(ValueError):
        exit_status(failing(ValueError("x")))


def test_ctrl_c_is_status_130():
    assert exit_status(failing(KeyboardInterrupt())) == 130
