"""What each method must do on an accelerator, real or emulated. `options` put the trainer there."""

from functools import partial

import pytest
import torch

from axo_core import AxolotlTrainer
from axo_core.loading.towers import choose_trained_towers
from tests import reference
from tests.heads import cases as heads
from tests.rollouts import agents, online
from tests.rollouts.test_rollout_func import sampling_from
from tests.sweep.image_families import image_family
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import make_trainer, one_step, with_lora
from tests.vision import alone, test_exact, test_online


def head_is_exact(folder, objective, tolerance, **options):
    rows, loss_of, own, parts = heads.task(objective)
    model = with_lora(heads.model_for(objective), task_type="CAUSAL_LM" if objective == "kto" else "SEQ_CLS")
    exact = reference.reference_copy(model)
    expected = reference.gradients(exact, loss_of(exact))
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, **own}
    found, _ = one_step(make_trainer(folder, model, rows, trainer_options=parts, **options))
    assert reference.relative_error(found, expected) < tolerance


def rollout_func_is_exact(folder, tolerance, cls=AxolotlTrainer, **options):
    cls = partial(cls, rollout_func=sampling_from(lambda trainer: trainer.model))
    logs, _ = online.assert_exact(folder, online.policy(), {"max_steps": 2}, tolerance, cls=cls, **options)
    assert max(log["sampling/gap"] for log in logs) < tolerance


def reward_model_is_exact(folder, tolerance, **options):
    judge, tokenizer, seen = heads.classifier(), tiny_tokenizer(), agents.Seen()
    exact, parts = reference.reference_copy(judge), {"reward_processing_classes": [tokenizer, None]}
    options |= {"rows": online.PROMPTS[:4], "rewards": [judge, seen], "reward_weights": [1, 0]}
    trainer = online.online_trainer(folder, trainer_options=parts, **options)
    _, log = one_step(trainer)
    assert judge.device == trainer.model.device
    (given,) = seen.calls
    chats = [prompt + answer for prompt, answer in zip(given["prompts"], given["completions"], strict=True)]
    scores = torch.cat([heads.logits(exact, ids) for ids in tokenizer.apply_chat_template(chats)["input_ids"]])
    assert log["reward"] == pytest.approx(scores.mean().item(), abs=tolerance)


def add(n: int) -> int:
    """Add one.

    Args:
        n: To what.
    """
    return n + 1


def agent_is_exact(folder, template, tolerance, **options):
    model, tokenizer = agents.talker(template=template)
    exact, parts = reference.reference_copy(model), {"tools": [add], "environment_factory": None}
    with agents.recorded_turns() as groups:
        found, log = one_step(agents.agent_trainer(folder, (model, tokenizer), agents.ROWS[:2], parts, **options))
    terms = []
    for episodes in (group.values() for group in groups.values()):
        sampled = [[token for _, turn in turns for token in turn.token_ids] for turns in episodes]
        rewards = torch.tensor(agents.by_tokens(sampled), dtype=torch.float64)
        for advantage, turns in zip((rewards - rewards.mean()) / (rewards.std() + 1e-4), episodes, strict=True):
            terms += [-advantage * agents.logprobs(exact, context, turn.token_ids) for context, turn in turns]
    assert reference.relative_error(found, reference.gradients(exact, torch.cat(terms).mean())) < tolerance
    assert log["tools/call_frequency"] > 0.5


def distilled_episodes_are_exact(folder, template, tolerance, **options):
    """Tools, the student's own turns and the fused divergence."""
    model, tokenizer = agents.talker(template=template)
    teacher = tiny_model("mistral", seed=1, vocab_size=len(tokenizer))
    exact = [reference.reference_copy(one) for one in (model, teacher)]
    parts = {"teacher_model": teacher, "reward_funcs": None}
    options |= {"objective": "distill", "distill_on_policy": True}
    with agents.recorded_turns() as groups:
        found, log = one_step(agents.agent_trainer(folder, (model, tokenizer), agents.ROWS[:2], parts, **options))
    divergences = []
    for context, turn in (turn for group in groups.values() for episode in group.values() for turn in episode):
        q, p = (online.distributions(one, context, turn.token_ids, 1.0) for one in exact)
        divergences.append((q.exp() * (q - p.detach())).sum(1))
    assert reference.relative_error(found, reference.gradients(exact[0], torch.cat(divergences).mean())) < tolerance
    assert log["tools/call_frequency"] > 1


def images_are_exact(folder, family, tower, tolerance, **options):
    model, processor = image_family(family)
    choose_trained_towers(model, tower)
    assert test_exact.step_error(folder, model, processor, per_device_train_batch_size=8, **options) < tolerance


def grpo_on_images_is_exact(folder, family, tolerance, **options):
    (model, processor), start, sampled = test_online.policy(family), test_online.policy(family)[0], []

    def reward(completion_ids, number, **_):
        sampled.extend(zip(number, completion_ids, strict=True))
        return [float(at % 2) for at in range(len(number))]

    found, _ = one_step(test_online.trainer_of(folder, model, processor, reward, grpo_scale_rewards="none", **options))
    prompts = [alone.inputs_of(processor, prompt, asks=True) for prompt in test_online.PROMPTS]

    def loss(model):
        answers = [alone.logprobs(model, test_online.continued(prompts[n], ids))[-len(ids) :] for n, ids in sampled]
        return -torch.cat([(at % 2 - 0.5) * each for at, each in enumerate(answers)]).mean()

    assert reference.relative_error(found, alone.expected_gradients(start, loss)) < tolerance
