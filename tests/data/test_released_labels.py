"""Runs of axo-core 0.2, at step 2 of 4, whose data is now read differently. They never change."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from axo_core import main
from axo_core.cli.entry import run

RESUME = ["--resume_from_checkpoint", "auto"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    folder = Path(__file__).parents[1] / "checkpoint" / "format_1" / "labels_0_2"
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "runs"))


def test_turns_that_are_now_masked_resume_with_the_corrected_labels(caplog, capsys):
    assert run(["train", "marks.yaml", *RESUME, "--chat_template", "plain"]) == 2
    assert main(argv=["marks.yaml", *RESUME]).state.global_step == 4
    assert "goes on with the corrected labels" in caplog.text
    capsys.readouterr()
    # The new checkpoint has the present labels, and is held to them.
    assert run(["train", "marks.yaml", *RESUME, "--max_steps", "5", "--train_on", "all"]) == 2
    message = capsys.readouterr().err
    assert "differ in their labels" in message
    assert "from before axo-core 0.3" not in message


@pytest.mark.parametrize(
    ("name", "changed", "told", "flags"),
    [
        ("calls", [], "ignore_data_skip=True goes on", ["--ignore_data_skip"]),
        # A script gets the new default. The command keeps the run's.
        ("reasoning", ["--train_on", "auto"], 'set train_on="assistant"', []),
    ],
)
def test_other_samples_are_told_what_to_pass(name, changed, told, flags, capsys):
    assert run(["train", f"{name}.yaml", *RESUME, *changed]) == 2
    message = capsys.readouterr().err
    assert told in message
    assert ("so each turn is a sample" in message) == (name == "reasoning")
    assert main(argv=[f"{name}.yaml", *RESUME, *flags]).state.global_step == 4


def test_an_adapter_without_the_stop_tokens_row_resumes_as_it_was_and_is_told(caplog):
    before = load_file("lora/checkpoint-2/adapter_model.safetensors")
    assert main(argv=["lora.yaml", *RESUME]).state.global_step == 4
    assert load_file("lora/adapter_model.safetensors").keys() == before.keys()
    assert "<|im_end|>, which this model was never trained on" in caplog.text
