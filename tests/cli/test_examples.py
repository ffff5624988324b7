"""Runs the example configs and scripts as they are, on a tiny model whose tokens are bytes."""

import json
import re
import runpy

import pytest
import torch
from safetensors.torch import load_file

from axo_core import main
from tests.cli.conftest import eval_losses
from tests.launch import launch
from tests.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def tiny(base, monkeypatch):
    monkeypatch.chdir(ROOT)
    return ["--model_name_or_path", str(base), "--max_seq_length", "512", "--learning_rate", "1e-2"]


def run_script(monkeypatch, path, *words):
    monkeypatch.setattr("sys.argv", [str(path), *map(str, words)])
    runpy.run_path(str(path), run_name="__main__")


def logged(folder, key):
    lines = [json.loads(line) for line in (folder / "logging.jsonl").read_text().splitlines()]
    return [line[key] for line in lines if key in line]


@pytest.mark.parametrize("name", ["orpo", "orpo_lora"])
def test_orpo_configs_raise_the_margin(tiny, tmp_path, name):
    trainer = main(argv=[EXAMPLES / f"{name}.yaml", *tiny, "--output_dir", tmp_path, "--num_train_epochs", 1])
    assert eval_losses(trainer)[-1] < eval_losses(trainer)[0] - 0.1
    assert len(logged(tmp_path, "eval_rewards/margins")) == 2
    assert (tmp_path / "adapter_config.json").exists() == ("lora" in name)


def test_the_demo_runs_twice_from_any_folder(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs" / "demo").mkdir(parents=True)
    run_script(monkeypatch, EXAMPLES / "demo.py", *tiny, "--max_steps", 6)
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"training, evaluation loss ([\d.]+):", output))
    assert after < before
    assert "axo merge outputs/demo-2 " in output
    assert (tmp_path / "outputs" / "demo-2" / "adapter_model.safetensors").exists()


def test_focal_loss_from_yaml_on_one_and_two_ranks(tiny, tmp_path, monkeypatch):
    script, config = EXAMPLES / "focal_loss.py", EXAMPLES / "focal_loss.yaml"
    # One step over all the data, so that the two jobs differ in nothing but the layout.
    step = ["--max_steps", 1, "--gradient_accumulation_steps", 64, "--optim", "sgd", "--lora_dropout", 0]
    words = [config, *tiny, *step, "--max_grad_norm", 0, "--output_dir"]
    run_script(monkeypatch, script, *words, tmp_path / "one")
    run_script(monkeypatch, script, *words, tmp_path / "off", "--focal_gamma", 0)
    main(argv=[EXAMPLES / "demo.yaml", *words[1:], tmp_path / "stock", "--warmup_steps", 0])
    launch(2, script, *words, tmp_path / "two")

    def update(name):
        weights = load_file(tmp_path / name / "adapter_model.safetensors")
        return torch.cat([weights[key].flatten() for key in sorted(weights) if "lora_B" in key])

    def distance(a, b):
        return (update(a) - update(b)).norm() / update(b).norm()

    assert distance("two", "one") < 1e-5
    assert distance("off", "stock") < 1e-5
    assert distance("one", "stock") > 1e-3
    for key in ("eval_loss", "eval_target_probability", "target_probability"):
        assert logged(tmp_path / "two", key)[0] == pytest.approx(logged(tmp_path / "one", key)[0], rel=1e-3)


def test_lora_and_qlora_survive_the_merge_in_plain_transformers(tiny, monkeypatch, capsys):
    run_script(monkeypatch, ROOT / "benchmarks" / "merge_quality.py", *tiny, "--max_steps", 8)
    kept = dict(re.findall(r"\| (Q?LoRA) \|.*\| ([\d.]+)% \|", capsys.readouterr().out))
    assert kept["LoRA"] == "100.0"
    assert float(kept["QLoRA"]) > 80
