"""How reward functions are called and loaded, what they may return, and bad input to a run."""

import asyncio
import json
import logging
import math
from functools import partial

import pytest
import torch
from rich.console import Console
from transformers import AutoModelForSequenceClassification, TrainerState

from axo_core import LivePanelCallback, prepare_dataset
from axo_core.checkpoint.public_copy import copy_output
from axo_core.monitoring.panel import PanelDisplay
from axo_core.rollouts.rewards import answers
from axo_core.rollouts.rewards.sources import load_rewards
from tests.rollouts.online import GROUP, LONGEST, PROMPTS, STOPS, online_trainer, policy, varied
from tests.tiny import tiny_config, tiny_tokenizer
from tests.training import make_trainer

CPU = torch.device("cpu")


def test_functions_are_called_as_trl_calls_them(tmp_path):
    rows = [{"prompt": "Hi", "answer": "a"}, {"prompt": [{"role": "user", "content": "Hi"}], "answer": "b"}]
    seen, both_started = {}, asyncio.Barrier(2)

    def first(**keywords):
        seen.update(keywords)
        keywords["log_metric"]("own", 3)
        keywords["log_extra"]("note", list("abcdef"))
        return [1.0, 2.0, None, 4.0, 5.0, None]

    async def later(completions, value):
        await asyncio.wait_for(both_started.wait(), 60)
        return [None if at == 2 else value for at in range(len(completions))]

    rewards = [first, partial(later, value=1), partial(later, value=True)]
    trainer = online_trainer(
        tmp_path, rows=tuple(rows), rewards=rewards, reward_weights=[1, 10, 0.5], curriculum_sampling=True
    )
    trainer.train()

    texts = tiny_tokenizer().batch_decode(seen["completion_ids"], skip_special_tokens=True)
    assert seen["completions"] == [*texts[:3], *([{"role": "assistant", "content": text}] for text in texts[3:])]
    assert seen["prompts"] == [row["prompt"] for row in rows for _ in range(GROUP)]
    assert seen["answer"] == list("aaabbb")
    assert isinstance(seen["trainer_state"], TrainerState)
    log = trainer.state.log_history[0]
    assert (log["reward"], log["rewards/first/mean"], log["own"]) == pytest.approx((10.5 + 12 / 5, 3, 3))
    assert log["rewards/later_1/mean"] == log["rewards/later_2/mean"] == 1
    assert log["num_tokens"] == 6 * 21 + sum(map(len, seen["completion_ids"]))  # text has the template's 19 tokens too

    lines = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert [(line["completion"], line["reward"], line["extra"]["note"]) for line in lines] == list(
        zip(texts[:3], [11.5, 12.5, None], "abc", strict=True)
    )
    assert [line["advantage"] for line in lines] == pytest.approx([-0.707, 0.707, 0], abs=1e-3)
    copy_output(tmp_path, tmp_path.with_name("pushed"))
    assert [path.name for path in tmp_path.with_name("pushed").glob("*.jsonl")] == ["logging.jsonl"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: {}["x"], r"raised KeyError\('x'\) \(.*test_rewards.py, line \d+\)"),
        (lambda: [1.0], "returned 1 rewards for 2 completions"),
        (lambda: 1.0, "returned 1.0 for 2 completions"),
        (lambda: [1.0, math.nan], "returned nan for completion 1"),
        (lambda: torch.tensor([math.inf, 0]), "inf.* for completion 0"),
        (lambda: ["1", "0"], "returned '1' for completion 0"),
        (lambda: [[1.0], [0.0]], r"returned \[1.0\] for completion 0"),
        (lambda: asyncio.sleep("long"), "raised TypeError"),
    ],
)
def test_what_is_no_reward_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        load_rewards(function, CPU).score({}, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rewards": "exact_match"}, "takes 'answer', but train_dataset has no such column"),
        ({"rewards": None}, "needs reward_funcs"),
        ({"rewards": "maths"}, "none of exact_match, math"),
        ({"rewards": f"{__file__}:absent"}, "has no function 'absent'"),
        ({"num_generations": 1}, "num_generations must be a whole number, 2 or more"),
        ({"reward_weights": [1, 2]}, "a number for each of the 1 reward_funcs"),
        ({"rollout_temperature": 0}, "rollout_temperature must be a number above 0"),
        ({"max_completion_length": 996}, "row 5 of train_dataset has 29 tokens, which leaves no room.* 3 prompt"),
        ({"max_seq_length": 37}, "row 7 of train_dataset has 31 tokens"),
        ({"rows": [{"question": "Hi"}]}, "Row 0 of train_dataset: it has no `prompt`"),
        ({"rows": [{"prompt": "Hi"}, {"prompt": " "}]}, "Row 1 of train_dataset: its prompt is empty"),
        ({"rows": [{"prompt_ids": [5, 999]}]}, "Sample 0 of train_dataset: a token id .* is 999"),
        ({"rows": iter(PROMPTS), "max_steps": 1}, "is a stream"),
        ({"sample_packing": True}, "cannot go with sample_packing"),
        ({"objective": "sft", "rewards": None}, "num_generations would have no effect"),
        ({"trainer_options": {"processing_class": None}}, "Pass the model's tokenizer"),
        ({"metric_for_best_model": "loss"}, "Set it to reward"),
    ],
)
def test_bad_input_is_refused_before_a_step(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        online_trainer(tmp_path, **options).train()
    assert not (tmp_path / "completions.jsonl").exists()


def test_ten_steps_of_equal_rewards_give_one_warning(tmp_path, caplog):
    def mostly_flat(trainer_state, completions):
        return [at * (trainer_state.global_step == 1) + 0.1 for at in range(len(completions))]

    for steps, warnings in ((11, 0), (13, 1)):
        options = {"max_steps": steps, "per_device_train_batch_size": 1, "max_completion_length": 1}
        with caplog.at_level(logging.WARNING):
            online_trainer(tmp_path, rewards=mostly_flat, **options).train()
        assert caplog.text.count("completions have had equal rewards") == warnings


def test_a_reward_model_scores_each_text_with_its_own_template(tmp_path):
    torch.manual_seed(0)
    model, tokenizer = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1)), tiny_tokenizer()
    for folder, each in (("judge", model), ("judge", tokenizer), ("writer", policy())):
        each.save_pretrained(tmp_path / folder)
    turns = [{"role": "user", "content": "Hi"}], [{"role": "assistant", "content": "Yes"}]
    chat = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    texts = [chat.format("a", "b"), chat.format("Hi", "Yes")]
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]
    rewards = load_rewards([str(tmp_path / "judge"), model], CPU, [None, tokenizer])
    scores = rewards.score({"prompts": ["a", turns[0]], "completions": ["b", turns[1]]}, 2)
    assert scores.T.tolist() == [pytest.approx(expected)] * 2
    assert rewards.names[0].startswith("judge")
    with pytest.raises(ValueError, match="is not a reward model"):
        load_rewards(str(tmp_path / "writer"), CPU)


def test_the_built_in_rewards(monkeypatch):
    worked = "48 + 24 = <<48+24=72>>72\n#### 72"
    assert answers.exact_match([" 72\n", "It is 72", "So\n#### 72", "7", "x"], [worked] * 3 + [7, None]) == [
        1,
        0,
        1,
        1,
        None,
    ]
    assert answers.exact_match(["72", "0.50", "72 eggs"], [72.0, 0.5, 72]) == [1, 1, 0]
    pytest.importorskip("math_verify")
    cases = [
        ("She sold 48 + 24 = 72 clips.", worked, 1),
        ("She sold 72, or rather 73.", worked, 0),
        ("The total is $1080.", "#### 1,080", 1),
        ("\\boxed{0.5}", "\\frac{1}{2}", 1),
        ("It is 3", "Add them to get $\\boxed{3}$.", 1),
        ("", 4, 0),
        ("4", "", None),
    ]
    completions, expected, rewards = zip(*cases, strict=True)
    assert answers.math([[{"role": "assistant", "content": text}] for text in completions], expected) == list(rewards)
    with monkeypatch.context() as patch:
        patch.setattr(answers, "_SECONDS", 0.3)
        assert answers.math(["\\boxed{5^{5^{5^{5^5}}}}"], ["3"]) == [0]
    assert answers.math(["3"], ["3"]) == [1]


def test_under_another_objective_greedy_answers_are_scored_and_choose_the_best_model(tmp_path):
    tokenizer, seen = tiny_tokenizer(), []
    records = [{"question": "Say" + "!" * n, "answer": "ok"} for n in range(3)]
    data = prepare_dataset(records, tokenizer, keep_columns=["answer"])

    def early(prompts, completion_ids, answer, trainer_state):
        seen.append((prompts, completion_ids, answer))
        return [-abs(trainer_state.global_step - 2)] * len(prompts)

    parts = {"eval_dataset": data, "processing_class": tokenizer, "reward_funcs": early}
    ranking = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "eval_on_start": True}
    each_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "max_completion_length": LONGEST}
    trainer = make_trainer(tmp_path, policy(), data, trainer_options=parts, **ranking | each_step)
    trainer.train()

    assert [entry["eval_reward"] for entry in trainer.state.log_history if "eval_loss" in entry] == [-2, -1, 0, -1]
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    prompts, completions, answer = seen[0]
    assert (prompts[1], answer) == ("user\nSay!\nassistant\n", ["ok"] * 3)
    for record, found in zip(records, completions, strict=True):
        turns = [{"role": "user", "content": record["question"]}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        greedy = policy().generate(ids, max_new_tokens=LONGEST, do_sample=False, eos_token_id=STOPS)
        assert found == greedy[0, ids.shape[1] :].tolist()


def rendered(panel):
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(panel.render(80))
    return captured.get()


def test_the_panel_shows_the_reward_and_a_completion_as_text(tmp_path):
    callback = LivePanelCallback()
    trainer = online_trainer(tmp_path, rewards=varied, trainer_options={"callbacks": [callback]})
    trainer.train()
    assert f"reward {trainer.state.log_history[1]['reward']:.4g}" in rendered(callback._panel)
    assert "│ completion " in rendered(callback._panel)
    panel = PanelDisplay()
    panel.show(completion="[bold]a[/x]\x1b[2J\nb" + "c" * 500)
    assert "completion [bold]a[/x]\\x1b[2J\\nbccc" in rendered(panel)
    assert rendered(panel).count("ccc…") == 1


@pytest.mark.parametrize("row", [{"prompt_ids": [5, 6]}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])
def test_a_prompt_that_is_only_tokens_has_prompt_ids(tmp_path, row):
    """By them a reward model knows not to put the prompt's text in a template again."""
    seen = []

    def reward(prompt_ids, **_):
        seen.extend(prompt_ids)
        return [0.0] * len(prompt_ids)

    online_trainer(tmp_path, rows=[row], rewards=reward, num_generations=2).train()
    assert seen == [[5, 6]] * 2
