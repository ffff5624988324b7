"""Runs the example configs and scripts as they are, on a tiny model whose tokens are bytes."""

import json
import re
import runpy

import pytest
import torch
from safetensors.torch import load_file

from axo_core import main
from tests.checkpoint import jobs
from tests.cli.conftest import eval_losses, save_model
from tests.paths import ROOT
from tests.tiny import tiny_tokenizer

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


@pytest.mark.slow_except("dpo-")
@pytest.mark.parametrize("lora", ["", "_lora"])
@pytest.mark.parametrize("name", ["dpo", "simpo", "distill"])
def test_the_other_objectives_configs_learn(tiny, tmp_path, name, lora, capsys):
    teacher = ["--teacher_model_name_or_path", save_model(tmp_path / "teacher", "qwen3", seed=1)] * (name == "distill")
    out = tmp_path / "out"
    trainer = main(argv=[EXAMPLES / f"{name}{lora}.yaml", *tiny, *teacher, "--output_dir", out, "--progress", "plain"])
    assert eval_losses(trainer)[-1] < eval_losses(trainer)[0]
    assert logged(out, "eval_distill_divergence" if teacher else "eval_rewards/margins")
    assert ("divergence" if teacher else "margin") in "".join(capsys.readouterr())
    assert (out / "adapter_config.json").exists() == bool(lora)


@pytest.mark.slow
def test_a_teachers_stored_top_k_stands_in_for_it(tiny, tmp_path, monkeypatch):
    teacher, stored = save_model(tmp_path / "teacher", seed=1), tmp_path / "top.parquet"
    run_script(monkeypatch, EXAMPLES / "teacher_top_k.py", teacher, "examples/data/chat.jsonl", stored, "--k", 264)
    words = [EXAMPLES / "distill.yaml", *tiny, "--max_steps", 2, "--teacher_model_name_or_path"]
    live = main(argv=[*words, teacher, "--output_dir", tmp_path / "live"])
    offline = main(argv=[*words, "null", "--dataset", stored, "--output_dir", tmp_path / "stored"])
    assert eval_losses(offline) == pytest.approx(eval_losses(live), rel=1e-4)


def test_a_function_from_the_command_line(tiny, tmp_path):
    group = {"prompt": "2+2?", "responses": ["4", "5", "6"], "scores": [1, 0, 0]}
    (path := tmp_path / "groups.jsonl").write_text(json.dumps(group))
    words = [*tiny, "--dataset", path, "--output_dir", tmp_path / "out", "--max_steps", 3, "--logging_steps", 1]
    main(argv=words, objective=lambda r: (-(r.score * r.logp).sum(1), {"best": r.logp[:, 0]}))
    assert logged(tmp_path / "out", "best")[-1] > logged(tmp_path / "out", "best")[0]


def test_a_teacher_with_another_tokenizer_is_refused(tiny, tmp_path, capsys):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<theirs>"])
    student = ["--model_name_or_path", save_model(tmp_path / "student", tokenizer=tokenizer)]
    teacher = ["--teacher_model_name_or_path", tiny[1]]
    with pytest.raises(SystemExit):
        main(argv=[EXAMPLES / "distill.yaml", *student, *teacher, "--output_dir", tmp_path / "out"])
    assert "has another vocabulary" in capsys.readouterr().err


def test_the_demo_runs_twice_from_any_folder(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs" / "demo").mkdir(parents=True)
    run_script(monkeypatch, EXAMPLES / "demo.py", *tiny, "--max_steps", 6)
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"training, evaluation loss ([\d.]+):", output))
    assert after < before
    assert "axo merge outputs/demo-2 " in output
    assert (tmp_path / "outputs" / "demo-2" / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_focal_loss_from_yaml_on_one_and_two_ranks(tiny, tmp_path, monkeypatch):
    script, config = EXAMPLES / "focal_loss.py", EXAMPLES / "focal_loss.yaml"
    # One step over all the data, so that the two jobs differ in nothing but the layout.
    step = ["--max_steps", 1, "--gradient_accumulation_steps", 64, "--optim", "sgd", "--lora_dropout", 0]
    words = [config, *tiny, *step, "--max_grad_norm", 0, "--output_dir"]
    run_script(monkeypatch, script, *words, tmp_path / "one")
    run_script(monkeypatch, script, *words, tmp_path / "off", "--focal_gamma", 0)
    main(argv=[EXAMPLES / "demo.yaml", *words[1:], tmp_path / "stock", "--warmup_steps", 0])
    jobs.fork(jobs.script, script, *words, tmp_path / "two", ranks=2)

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


@pytest.mark.slow
def test_lora_and_qlora_survive_the_merge_in_plain_transformers(tiny, monkeypatch, capsys):
    run_script(monkeypatch, ROOT / "benchmarks" / "merge_quality.py", *tiny, "--max_steps", 8)
    kept = dict(re.findall(r"\| (Q?LoRA) \|.*\| ([\d.]+)% \|", capsys.readouterr().out))
    assert kept["LoRA"] == "100.0"
    assert float(kept["QLoRA"]) > 80
