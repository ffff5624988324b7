"""A run of online RL is the same on any ranks, with any accumulation or passes, and after a resume."""

import json
import os
import random
import signal

import pytest
from accelerate.utils import gather_object
from transformers import TrainerCallback

from axo_core.loss import passes
from tests import reference
from tests.checkpoint.jobs import attempt, fork
from tests.checkpoint.runs import assert_continues, train
from tests.parallel.engines import engine, in_use
from tests.rollouts.online import PROMPTS, online_trainer, policy, recorded_run, varied

TWICE = {"grpo_iterations": 2, "grpo_importance_sampling_level": "sequence", "grpo_scale_rewards": "batch"}
SAVING = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "learning_rate": 0.01}
KEYS = ("loss", "reward", "reward_std", "entropy", "clip_ratio/region_mean", "clip_ratio/high_max", "num_tokens")


def outcome(folder, size=4, **options):
    """The rollouts with their rewards, the weights, and the logs. Each epoch ends in a short step."""
    rows = {"eval_dataset": PROMPTS[:1]}  # so that a second rank has none
    options = {"per_device_train_batch_size": size, "max_steps": 4, "eval_strategy": "epoch", **TWICE, **options}
    trainer, recorder = recorded_run(folder, trainer_options=rows, **options)
    if trainer.is_deepspeed_enabled:
        trainer.model_wrapped.empty_partition_cache()  # ZeRO 3 keeps what the last evaluation has gathered
    own = [((step, n), group) for step, groups in recorder.sets.items() for n, group in groups.items()]
    weights = {name: weight.double() for name, weight in recorder.weights[-1].items()}
    logs = [
        entry[prefix + key]
        for entry in trainer.state.log_history
        for prefix in ("", "eval_")
        for key in KEYS
        if prefix + key in entry
    ]
    return dict(gather_object(own)), weights, logs, in_use(trainer)


def assert_same(found, expected):
    assert found[0] == expected[0]
    start = dict(policy().named_parameters())
    changes = ({name: each[1][name] - start[name] for name in start} for each in (found, expected))
    assert reference.relative_error(*changes) < 2e-5
    assert found[2] == pytest.approx(expected[2], abs=2e-4)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return {beta: outcome(tmp_path_factory.mktemp("alone"), 6, grpo_beta=beta) for beta in (0.0, 0.2)}


@pytest.mark.parametrize(
    "options",
    [
        {"size": 2, "gradient_accumulation_steps": 3},
        {"size": 6, "max_tokens_per_pass": 35},
        {"size": 6, "padding_free": False},
    ],
)
def test_accumulation_passes_and_padding_change_nothing(tmp_path, alone, options):
    assert_same(outcome(tmp_path, **options), alone[0.0])


def test_a_step_runs_in_passes_with_no_option_set(tmp_path, alone, monkeypatch):
    monkeypatch.setattr(passes, "_ROLLOUT_TOKENS_ON_CPU", 1)
    monkeypatch.setattr(passes, "_ROLLOUTS_IN_A_PASS", 2)
    sizes, plan_passes = [], passes.plan_passes

    def recording(*args):
        plan = plan_passes(*args)
        sizes.append(len(plan))
        return plan

    monkeypatch.setattr(passes, "plan_passes", recording)
    assert_same(outcome(tmp_path, size=6), alone[0.0])
    assert max(sizes) > 1


def failure_on_the_last_rank(folder):
    def picky(number, **_):
        return [1 / (3 - n) for n in number]

    with pytest.raises(ValueError, match="picky raised ZeroDivisionError"):
        online_trainer(folder, rewards=picky, per_device_train_batch_size=2, curriculum_sampling=True).train()


def resumes_between_iterations(folder, name):
    def run(output, resume=None):
        with engine(name) as options:
            settings = {"max_steps": 3, "per_device_train_batch_size": 2, "grpo_beta": 0.2, **TWICE, **SAVING}
            return train(online_trainer(output, **settings | options), resume)

    unbroken = run(folder)
    assert_continues(run(folder / "again", folder / "checkpoint-1"), unbroken, 1)


def on_two_ranks(folder, name):
    variants = [{"size": 1, "gradient_accumulation_steps": 3, "max_tokens_per_pass": 35, "grpo_beta": 0.2}]
    if name == "ddp":
        variants.append({"size": 6, "sequence_parallel_degree": 2})
        failure_on_the_last_rank(folder)
    outcomes = []
    for variant in variants:
        with engine(name) as options:
            outcomes.append((variant.get("grpo_beta", 0.0), outcome(folder, **variant | options)))
    resumes_between_iterations(folder / "saved", name)
    return outcomes


@pytest.mark.slow_except("ddp")
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "zero3"])
def test_two_ranks_run_as_one(tmp_path, alone, name):
    if name == "zero3":
        pytest.importorskip("deepspeed")
    for beta, found in fork(on_two_ranks, tmp_path, name, ranks=2)[0]:
        assert found[3] == name
        assert_same(found, alone[beta])


def noisy(**keywords):
    return [None if reward is None else reward + random.random() for reward in varied(**keywords)]


class Killer(TrainerCallback):
    """Ends the process at the event with this number."""

    def __init__(self, events):
        self.events = events

    def tick(self, *args, **kwargs):
        self.events -= 1
        if self.events == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    on_step_begin = on_substep_end = on_optimizer_step = on_log = on_save = tick


def run_until(folder, events):
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    trainer = online_trainer(folder, rewards=noisy, grpo_beta=0.2, **TWICE | SAVING | options)
    trainer.add_callback(Killer(events))
    return train(trainer, any(folder.glob("checkpoint-*")))


def completions(folder):
    return [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_bit_for_bit(tmp_path):
    (unbroken,) = fork(run_until, tmp_path / "unbroken", -1)
    moments = random.Random(0)
    for _ in range(3):
        assert attempt(run_until, tmp_path / "killed", moments.randrange(6, 14))[0][0] == -signal.SIGKILL
    (resumed,) = fork(run_until, tmp_path / "killed", -1)
    assert_continues(resumed, unbroken, min(resumed.batches) - 1)
    assert completions(tmp_path / "killed") == completions(tmp_path / "unbroken")
    assert [line["step"] for line in completions(tmp_path / "killed")[::3]] == [1, 3, 5, 7]


def test_a_failing_reward_saves_the_run_which_then_resumes_exactly(tmp_path):
    def breaking(trainer_state, **keywords):
        return [] if trainer_state.global_step == 3 else varied(**keywords)

    options = {**SAVING, "save_steps": 100, "num_train_epochs": 2}
    unbroken = train(online_trainer(tmp_path / "unbroken", **options))
    with pytest.raises(ValueError, match=r"returned 0 rewards for 12 completions.* Step 3 is saved"):
        online_trainer(tmp_path, rewards=breaking, **options).train()
    assert_continues(train(online_trainer(tmp_path, **options), True), unbroken, 3)
    changed = [*PROMPTS[:-1], {**PROMPTS[-1], "prompt": PROMPTS[0]["prompt"]}]
    with pytest.raises(ValueError, match="training data has changed"):
        online_trainer(tmp_path, rows=changed, **options).train(str(tmp_path / "checkpoint-3"))


def test_the_stored_state_of_format_1_is_read(tmp_path):
    branches = [{"token_ids": [5, 6, 7], "is_sampled": [False, False, True]}]
    rollout = {"branches": branches, "advantage": 0.5, "is_masked": False, "old_logp": [-1.0], "sampler_logp": None}
    stored = {"format": 1, "pending": [[rollout]], "tokens": 3, "idle_sets": 0, "first_gap": 0.01}
    source = online_trainer(tmp_path).get_train_dataloader().source
    source.load_state_dict(stored)
    assert source.state_dict() == stored
    with pytest.raises(ValueError, match="from a later axo-core"):
        source.load_state_dict({**stored, "format": 2})
