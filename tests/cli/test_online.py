"""Reinforcement learning and scored answers from the command line."""

import json

import pytest

from axo_core import main
from axo_core.cli.entry import run
from tests.cli.test_eval_and_chat import evaluate
from tests.paths import ROOT

REWARDS = ["examples/rewards.py:starts_with_answer", "examples/rewards.py:starts_with_digit"]


def eval_rewards(trainer):
    return [entry["eval_reward"] for entry in trainer.state.log_history if "eval_reward" in entry]


@pytest.fixture
def gsm8k(tmp_path):
    path = tmp_path / "gsm8k.jsonl"
    rows = ({"question": f"{n}+1?" + "!" * n, "answer": f"Add one.\n#### {n + 1}"} for n in range(6))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow_except("grpo_lora")
@pytest.mark.parametrize("name", ["grpo", "grpo_lora"])
def test_an_example_learns_and_axo_eval_repeats_its_evaluation(base, tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(ROOT)
    short = ["--max_steps", 8, "--eval_steps", 8, "--learning_rate", 0.02, "--eval_fraction", 0.04]
    short += ["--num_generations", 48, "--max_completion_length", 1]  # a random model seldom draws a digit
    trainer = main(argv=[f"examples/{name}.yaml", "--model_name_or_path", base, "--output_dir", tmp_path, *short])
    before, after = eval_rewards(trainer)
    assert after > 1.5 * before > 0
    assert "each of 4 prompts × 48 completions" in capsys.readouterr().err

    assert run(["eval", str(tmp_path)]) != 0  # the folder alone does not get a file run
    assert f"runs only if you name it: --reward_funcs {' '.join(REWARDS)}" in capsys.readouterr().err
    again, last = evaluate(capsys, tmp_path, "--reward_funcs", *REWARDS), trainer.state.log_history[-2]
    for key in ("eval_reward", "eval_entropy", *["eval_kl"] * (name == "grpo")):
        assert again[key] == pytest.approx(last[key], rel=1e-3)


def test_gsm8k_needs_no_python(base, gsm8k, tmp_path, capsys):
    pytest.importorskip("math_verify")
    words = ["--model_name_or_path", base, "--dataset", gsm8k, "--objective", "grpo", "--reward_funcs", "math"]
    words += ["--max_completion_length", 8, "--output_dir", tmp_path / "out", "--max_seq_length", 34]
    with pytest.raises(SystemExit):
        main(argv=words)
    assert "row 4 of dataset has 27 tokens, which leaves no room" in capsys.readouterr().err
    trainer = main(argv=[*words, "--excess_length_strategy", "drop"])
    assert (len(trainer.train_dataset), trainer.args.learning_rate) == (4, 1e-6)
    assert "rewards/math/mean" in trainer.state.log_history[0]
    first = json.loads((tmp_path / "out" / "completions.jsonl").read_text().splitlines()[0])
    assert first["rewards"]["math"] in (0, 1)


def test_answers_are_scored_under_sft_and_by_axo_eval(base, tmp_path, capsys):
    data = tmp_path / "same.jsonl"
    data.write_text("".join(json.dumps({"question": f"{n}?", "answer": "ok"}) + "\n" for n in range(10)))
    scoring = ["--dataset", data, "--reward_funcs", "exact_match", "--max_completion_length", 5]
    steps = ["--max_steps", 20, "--eval_steps", 20, "--eval_on_start", "--eval_fraction", 0.2, "--learning_rate", 0.02]
    trainer = main(argv=["--model_name_or_path", base, "--output_dir", tmp_path / "out", *scoring, *steps])
    assert eval_rewards(trainer) == [0, 1]
    assert evaluate(capsys, tmp_path / "out")["eval_reward"] == 1
    assert evaluate(capsys, base, *scoring)["eval_reward"] == 0
