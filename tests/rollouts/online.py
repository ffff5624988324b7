"""Tiny runs of online RL, and what they should compute from each completion alone in float64."""

import copy
from collections import defaultdict

import pytest
import torch
from transformers import TrainerCallback

from tests import reference
from tests.checkpoint.runs import _whole
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import Gradients, make_trainer

STOPS = list(range(40))  # so many that a random model ends most completions, each at its own length
PROMPTS = [{"prompt": [{"role": "user", "content": "Count" + "!" * n}], "number": n} for n in range(8)]
GROUP, LONGEST, RATE = 3, 7, 0.3
SETTINGS = {
    "objective": "grpo",
    "num_generations": GROUP,
    "max_completion_length": LONGEST,
    "per_device_train_batch_size": 4,
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
}


def policy(family="llama", seed=0, **overrides):
    model = tiny_model(family, seed, **overrides)
    model.generation_config.eos_token_id = STOPS
    return model


def varied(completion_ids, number, **_):
    """Every fourth prompt gets one reward for all its completions, and a completion now and then gets none."""
    return [
        0.1 if n % 4 == 1 else None if sum(ids) % 11 == 0 else sum(ids) % 17 / 4
        for ids, n in zip(completion_ids, number, strict=True)
    ]


class Recorder(TrainerCallback):
    """As a reward function it keeps what it has scored, and as a callback the weights after each step."""

    __name__ = "varied"

    def __init__(self):
        self.sets, self.weights = defaultdict(lambda: defaultdict(list)), []

    def __call__(self, completion_ids, number, trainer_state, **_):
        rewards = varied(completion_ids, number)
        for n, ids, reward in zip(number, completion_ids, rewards, strict=True):
            self.sets[trainer_state.global_step][n].append((ids, reward))
        return rewards

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights.append({name: _whole(p).detach().clone() for name, p in model.named_parameters()})


def online_trainer(folder, model=None, rows=PROMPTS, rewards=varied, trainer_options=None, **options):
    parts = {"processing_class": tiny_tokenizer(), "reward_funcs": rewards, **(trainer_options or {})}
    return make_trainer(folder, model or policy(), rows, trainer_options=parts, **SETTINGS | options)


def recorded_run(folder, model=None, trainer_options=None, **options):
    recorder = Recorder()
    trainer = online_trainer(folder, model, PROMPTS, recorder, trainer_options, **options)
    trainer.add_callback(recorder)
    trainer.train()
    return trainer, recorder


def prompt_ids(number):
    return tiny_tokenizer().apply_chat_template(PROMPTS[number]["prompt"], add_generation_prompt=True)["input_ids"]


def distributions(model, prompt, ids, temperature):
    logits = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def advantages(groups, scale):
    def known(pairs):
        return torch.tensor([reward for _, reward in pairs if reward is not None], dtype=torch.float64)

    everyone = known(pair for group in groups.values() for pair in group)
    for number, group in groups.items():
        own = known(group)
        divisor = {"group": own.std() + 1e-4, "batch": everyone.std() + 1e-4, "none": 1}[scale] if len(own) > 1 else 1
        for ids, reward in group:
            yield number, ids, 0.0 if reward is None else float((reward - own.mean()) / divisor)


def grpo_loss(model, sampled_by, start, groups, options, per_token=None):
    """A step's loss. `per_token` stands in for GRPO's, and gets the log-probabilities of the whole vocabulary too."""
    kind, temperature = options.get("grpo_loss_type", "dapo"), options.get("rollout_temperature", 1.0)
    low = options.get("grpo_epsilon", 0.2)
    high, losses, completions = options.get("grpo_epsilon_high", low), [], 0
    for number, ids, advantage in advantages(groups, options.get("grpo_scale_rewards", "group")):
        completions += 1
        if options.get("mask_truncated_completions") and ids[-1] not in STOPS:
            continue
        whole = [distributions(each, prompt_ids(number), ids, temperature) for each in (model, sampled_by, start)]
        logp, old, ref = (each[range(len(ids)), ids] for each in whole)
        old, ref = old.detach(), ref.detach()
        ratio = (logp - old).exp()
        kl = ((ref - logp).exp() - (ref - logp) - 1) * ratio
        if options.get("grpo_importance_sampling_level") == "sequence":
            ratio = (logp - old).mean().exp().expand(len(ids))
        if per_token:
            loss = per_token(logp, ref, advantage, whole[0])
        elif kind == "cispo":
            loss = -ratio.detach().clamp(max=high) * advantage * logp
        else:
            loss = -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        losses.append(loss + options.get("grpo_beta", 0) * kl)
    if kind == "grpo":
        return sum(each.mean() for each in losses) / completions
    return torch.cat(losses).sum() / (completions * LONGEST if kind == "dr_grpo" else sum(map(len, losses)))


def expected_gradients(start, recorder, options, per_token=None):
    """For each step, its gradient and its loss at the weights that the run had then."""
    models = [start]
    for weights in recorder.weights[:-1]:
        models.append(copy.deepcopy(start))
        models[-1].load_state_dict(weights, strict=False)
    for step, model in enumerate(models):
        first = step - step % options.get("grpo_iterations", 1)
        loss = grpo_loss(model, models[first], start, recorder.sets[first], options, per_token)
        yield reference.gradients(model, loss), loss.item()


def assert_exact(folder, model, options, tolerance=1e-5, place=lambda model: model, **more):
    start, gradients = reference.reference_copy(model), Gradients()
    parts = {"callbacks": [gradients]}
    trainer, recorder = recorded_run(folder, place(model), parts, **options | more)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    expected = expected_gradients(start, recorder, options)
    for found, log, (gradient, loss) in zip(gradients.steps, logs, expected, strict=True):
        assert reference.relative_error(found, gradient) < tolerance
        assert log["loss"] == pytest.approx(loss, abs=10 * tolerance)
    return logs, recorder
