import pytest

from axo_core.cli.entry import VERBS, run
from axo_core.cli.errors import exit_status
from tests.launch import launch


def failing(error):
    def command():
        raise error

    return command


def test_help_lists_the_verbs_without_loading_torch():
    output = launch(1, "-X", "importtime", "-m", "axo_core", "--help").stdout
    assert all(f"\n  {verb} " in output for verb in VERBS)
    assert "torch" not in output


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
