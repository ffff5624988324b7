"""Runs of 0.3's `axo train` at step 1 of 3, in `format_1/runs_0_3`. They never change.

`logs.json` has what the unbroken runs logged. `sft` alone was started with `max_tokens_per_pass` and
`model_init_kwargs`, which its checkpoint must bring back, and its folder has a higher checkpoint of an earlier run.
`grpo` and `outside` train their first rollouts in all three steps, and a `rollout_func` sampled those of `outside`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from axo_core import AxolotlTrainer, main
from axo_core.checkpoint.fingerprint import fingerprint
from axo_core.checkpoint.manifest import seal
from axo_core.checkpoint.reference import ReferenceScores
from axo_core.cli.entry import run

FIXTURE = Path(__file__).with_name("format_1") / "runs_0_3"
RESUME = ["--resume_from_checkpoint", "auto"]
RUNS = {  # with the files that each is there for, and the keys of its data's fingerprint
    "sft": {"passes.json", "model_init_kwargs.json", "base_model.json", "label_rules", "template_date"},
    "grpo": {"batch_source.pt", "reference_scores.safetensors", "some prompt_ids"},
    "outside": {"batch_source.pt"},
    "kto": {"reference_scores.safetensors", "groups"},
    "reward": {"head_config.json", "margin"},
    "classify": {"head_config.json", "label"},
    "images": {"processor_config.json", "images"},
}


class WithOutsideSampler(AxolotlTrainer):
    def __init__(self, **parts):
        super().__init__(**parts, rollout_func=lambda prompts, trainer: pytest.fail("it sampled again"))


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "runs"))


def read(path):
    return json.loads(path.read_text())


def lasting_state(folder):
    """What a checkpoint of these runs hands on to the next unchanged."""
    records = ("passes.json", "model_init_kwargs.json", "head_config.json", "settings.json")
    state = {name: read(folder / name) for name in records if (folder / name).exists()}
    state["defaults"] = read(folder / "run_config.json")["defaults"]
    state["data"] = read(folder / "data_position.json")["data"]
    if (folder / "batch_source.pt").exists():
        state["rollouts"] = torch.load(folder / "batch_source.pt")
    reference = ReferenceScores.load(folder)
    if reference is not None:
        scores = {key: values.tolist() for key, values in reference.scores.items()}
        state["reference"] = vars(reference) | {"scores": scores, "witness": reference.witness.tolist()}
    return state


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_all_that_it_stored(name):
    before = lasting_state(FIXTURE / name / "checkpoint-1")
    assert RUNS[name] <= {*read(FIXTURE / name / "checkpoint-1" / "manifest.json")["files"], *before["data"]}
    trainer = main(WithOutsideSampler if name == "outside" else AxolotlTrainer, argv=[f"{name}.yaml", *RESUME])
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    for log, expected in zip(logs, read(FIXTURE / "logs.json")[name], strict=True):
        assert {key: log[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    after = lasting_state(Path(name, "checkpoint-2"))
    for part, stored in before.items():
        assert {key: after[part][key] for key in stored} == stored, part
    for path in (FIXTURE / name).glob("completions.jsonl"):
        assert Path(name, path.name).read_text() == path.read_text()


def test_the_fingerprint_of_a_list_of_prompts():
    assert fingerprint([{"prompt": "Hi"}, {"prompt_ids": [1, 2]}]) == {
        "rows": 2,
        "prompts": "37cfe204d2a4a2b4933a3844d6d550d8",
    }


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("sft", file) for file in ("passes.json", "model_init_kwargs.json", "run_config.json", "settings.json")),
        ("classify", "head_config.json"),
    ],
)
def test_a_record_of_a_later_format_is_refused(capsys, name, file):
    path = Path(name, "checkpoint-1", file)
    path.write_text(json.dumps(read(path) | {"format": 2}))
    seal(path.parent)
    assert run(["train", f"{name}.yaml", "--resume_from_checkpoint", str(path.parent)]) == 2
    assert f"{file} has format 2, and this axo-core reads up to 1" in capsys.readouterr().err


def test_completions_of_a_later_format_are_set_aside_whole(caplog):
    path = Path("grpo/completions.jsonl")
    later = path.read_text().replace('"format_version": 1', '"format_version": 2')
    path.write_text(later)
    main(argv=["grpo.yaml", *RESUME])
    assert (path.read_text(), Path("grpo/completions.1.jsonl").read_text()) == ("", later)
    assert "or are from a later axo-core. It is kept as completions.1.jsonl" in caplog.text
