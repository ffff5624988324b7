"""A new run gets today's defaults, and a resumed one those that it started with."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState

from axo_core import AxolotlTrainingArguments, main
from axo_core.cli.job import Job

FIXTURES = Path(__file__).parents[1] / "checkpoint" / "format_1"
RESUME = ["--resume_from_checkpoint", "auto"]


@dataclass
class OwnRate(AxolotlTrainingArguments):
    learning_rate: float = 3e-3


@dataclass
class AlwaysOrpo(AxolotlTrainingArguments):
    orpo_alpha: float | None = 0.1


@pytest.fixture
def _released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "labels_0_2", tmp_path / "runs"))


def rates(trainer):
    return {group["initial_lr"] for group in trainer.optimizer.param_groups}


@pytest.mark.parametrize(
    ("given", "more", "rate"),
    [
        ({"use_peft": True}, {}, 2e-4),
        ({"adapter_path": "a", "objective": "sft"}, {}, 2e-4),
        ({}, {}, 5e-5),
        ({"use_peft": True, "learning_rate": 0.1}, {}, 0.1),
        ({"use_peft": True, "orpo_alpha": 0.1}, {}, 5e-5),
        ({"use_peft": True, "objective": "distill"}, {}, 5e-5),
        ({"use_peft": True, "objective": "dpo"}, {}, 1e-5),
        ({"objective": "simpo"}, {}, 1e-6),
        ({"use_peft": True}, {"args_cls": OwnRate}, 3e-3),
        ({"use_peft": True}, {"args_cls": AlwaysOrpo}, 5e-5),
    ],
)
def test_the_rate_of_a_new_run(given, more, rate):
    assert Job({"model_name_or_path": "m", "dataset": "d", **given}, **more).args.learning_rate == rate


@pytest.mark.usefixtures("_released")
def test_a_released_run_keeps_its_rate_through_two_resumes(caplog):
    assert rates(main(argv=["lora.yaml", *RESUME])) == {5e-5}
    assert rates(main(argv=["lora.yaml", *RESUME, "--max_steps", 5])) == {5e-5}
    assert "other settings" not in caplog.text
    record = json.loads(Path("lora/checkpoint-4/run_config.json").read_text())
    earlier = {"learning_rate": 5e-5, "train_on": "assistant", "max_seq_length": 2048, "bf16_on_cpu": False}
    earlier["padding_free"] = False
    assert record["defaults"] == earlier
    assert rates(main(argv=["lora.yaml", *RESUME, "--max_steps", 6, "--learning_rate", 0.01])) == {0.01}


@pytest.mark.usefixtures("_released")
def test_a_new_run_records_its_defaults_and_keeps_them_when_they_change(monkeypatch):
    words = ["lora.yaml", *RESUME, "--output_dir", "new"]
    assert rates(main(argv=[*words, "--max_steps", 2])) == {2e-4}
    monkeypatch.setattr("axo_core.cli.lasting_defaults.for_new_run", lambda *_: {"learning_rate": 0.5})
    assert rates(main(argv=words)) == {2e-4}
    assert rates(main(argv=[*words, "--output_dir", "newer", "--max_steps", 1])) == {0.5}
    assert rates(main(argv=[*words, "--output_dir", "fork", "--resume_from_checkpoint", "new/checkpoint-2"])) == {2e-4}


@pytest.mark.usefixtures("_released")
def test_a_cpu_with_bfloat16_computes_in_it_and_a_resume_keeps_the_precision(monkeypatch):
    def precision(*words, native):
        monkeypatch.setattr("axo_core.cli.lasting_defaults.has_native_bfloat16", lambda: native)
        AcceleratorState._reset_state(reset_partial_state=True)
        return main(argv=["lora.yaml", *RESUME, *words]).accelerator.mixed_precision

    try:
        assert precision("--output_dir", "new", "--max_steps", 2, native=True) == "bf16"
        assert precision("--output_dir", "new", native=False) == "bf16"
        assert precision(native=True) == "no"  # the released run
        assert precision("--output_dir", "declined", "--max_steps", 1, "--bf16", "false", native=True) == "no"
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(("folder", "name"), [("runs", "gemma3/lora"), ("ranked", "run")])
def test_a_run_of_either_release_gets_the_old_defaults(folder, name):
    given = {"model_name_or_path": "m", "dataset": "d", "use_peft": True}
    job = Job(given).resuming(str(FIXTURES / folder / name / "checkpoint-2"))
    assert (job.args.learning_rate, job.data.train_on, job.args.max_seq_length) == (5e-5, "assistant", 2048)
    assert job.args.padding_free is False  # so its dropout draws the masks that the unbroken run drew
    for packed in ({"sample_packing": True}, {"objective": "simpo"}):
        assert Job(given | packed).resuming(str(FIXTURES / folder / name / "checkpoint-2")).args.padding_free is None
