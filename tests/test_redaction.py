"""No secret reaches a file, a log or a message."""

import copy
import json
import os
import pickle
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainingArguments

from axo_core import AxolotlTrainer, AxolotlTrainingArguments
from axo_core.cli.entry import run
from axo_core.cli.settings import read_settings
from axo_core.redaction import pickled_without_secrets
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import LENGTHS, USUAL, Resumable, axolotl_trainer, numbered, small_model, stock_trainer
from tests.parallel.engines import engine

LONG = "zq" + "7Kp" * 40


@dataclass
class Tracked(AxolotlTrainingArguments):
    wandb_api_key: str | None = None
    tracker: dict = field(default_factory=dict)
    think_token: str = "<think>"
    reward_key: str = "reward"


def files_with(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert any(path.name == "training_args.bin" for path in files)
    return [path.name for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]


def test_no_file_or_log_of_a_run_has_a_secret(tmp_path, capfd, caplog):
    secrets = {"hub_token": "hf_x", "wandb_api_key": "0123abcd-key", "tracker": {"auth": {"api_key": "nested-key"}}}
    options = {**USUAL, "max_steps": 1, "report_to": "tensorboard", "run_store": tmp_path / "runs.db"}
    args = Tracked(str(tmp_path), **options, **secrets)
    trainer = AxolotlTrainer(small_model(), args, train_dataset=numbered(LENGTHS))
    trainer.train()
    trainer.save_model()
    trainer.create_model_card()
    words = ("hf_x", "0123abcd-key", "nested-key")
    assert files_with(tmp_path, *words) == []
    said = "".join(capfd.readouterr()) + caplog.text + str(args) + args.to_json_string()
    assert [word for word in words if word in said] == []
    assert "hf_x" not in repr(args)
    saved = torch.load(tmp_path / "training_args.bin", weights_only=False)
    assert (saved.hub_token, saved.think_token, saved.reward_key) == (None, "<think>", "reward")
    assert trainer.args is args
    assert copy.deepcopy(args).hub_token == "hf_x"


def train_under_deepspeed(folder, name):
    with engine(name) as options:
        options["deepspeed"]["comet"] = {"enabled": False, "api_key": "0123abcd-key"}
        config = folder.parent / f"config-{os.environ['RANK']}.json"
        config.write_text(json.dumps(options["deepspeed"]))
        trainer = axolotl_trainer(
            folder, max_steps=1, deepspeed=str(config) if name == "zero3" else options["deepspeed"]
        )
        trainer.train()
        trainer.save_model()


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_nor_does_a_checkpoint_of_deepspeed(tmp_path, name):
    pytest.importorskip("deepspeed")
    fork(train_under_deepspeed, tmp_path / "run", name, ranks=2)
    assert list(tmp_path.glob("run/checkpoint-1/global_step1/*optim_states.pt"))
    assert files_with(tmp_path / "run", "0123abcd-key") == []


def test_a_push_gets_the_token_and_its_files_do_not(tmp_path, monkeypatch):
    uploads = []

    class Hub:
        def upload_folder(self, token, **kwargs):
            uploads.append(token)

    class Pushing(Resumable):
        def init_hf_repo(self):
            self.hub_model_id, self.push_in_progress = "a/b", None

        def _finish_current_push(self):
            pass

    monkeypatch.setattr("transformers.trainer.hf_api", Hub)
    stock_trainer(tmp_path, Pushing, max_steps=1, push_to_hub=True, hub_token="hf_x").train()
    assert uploads == ["hf_x"]
    assert files_with(tmp_path, "hf_x") == []


@pytest.mark.parametrize("secret", ["hf_x", LONG])
@pytest.mark.parametrize(
    "lines",
    [
        'hub_token: "{}',
        "hub_token: {}: b",
        "hub_token {}",
        "hub_token={}",
        "hub_token:{}",
        "hub_token: *{}",
        "hub_token: !{} a",
        "hub_token: “{}”",
        'hub_token:\n  "{}',
        "hub_token: {}\n  stray: 1",
        "Hub-Token: [{}",
        "wandb_api_key: {}: b",
        "  hub_token {}",
        "hub_token {}: b",
        "hub_token: !{}!a b",
        "hub_token: &{0} a\nrun_name: &{0} b",
        "tracker: {{password: {}, a: [}}",
    ],
)
def test_an_error_in_a_config_does_not_quote_a_secret(tmp_path, lines, secret):
    path = tmp_path / "config.yaml"
    path.write_text(f"seed: 1\n{lines.format(secret)}\nmax_steps: 2\n")
    with pytest.raises(ValueError, match=r"config\.yaml:\d") as error:
        read_settings([str(path)], [TrainingArguments])
    assert secret[:8] not in str(error.value)
    assert error.value.__cause__ is None
    assert error.value.__context__ is None or error.value.__suppress_context__


def test_a_further_reference_to_a_secret_is_not_pickled_either():
    key = "0123abcd-key"
    args = SimpleNamespace(api_key=key, client=SimpleNamespace(login=("me", key)), password="no", strategy="no")
    working = pickled_without_secrets(args)
    assert working == args
    saved = pickle.loads(pickle.dumps(working))
    assert (saved.api_key, saved.client.login, saved.password, saved.strategy) == (None, ("me", None), None, "no")


@pytest.mark.parametrize(
    "words",
    [
        ["--hub_token", "hf_x", "again"],
        ["hub_token=hf_x", "seed=1"],
        ["hub_token=hf_x"],
        ["--hub_token:hf_x"],
        ["--seed", "1", "hub_token=hf_x"],
        ["--model_name_or_path", "https://me:hf_x@example.invalid/a/b", "--dataset", "d"],
    ],
)
def test_nor_does_an_error_in_the_flags(capsys, words):
    assert run(["train", *words]) == 2
    assert "hf_x" not in capsys.readouterr().err
