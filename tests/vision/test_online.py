"""Completions are sampled with their prompt's images, and trained with them."""

import pytest
import torch

from axo_core import prepare_dataset
from axo_core.rollouts.decoding.decoders import UncachedDecoder
from tests import reference
from tests.sweep.image_families import image_family
from tests.training import make_trainer, one_step
from tests.vision import alone
from tests.vision.alone import OTHER, TALL, WIDE, expected_gradients, inputs_of, user

PROMPTS = [[user(WIDE, "What?")], [user(OTHER, "What?")], [user("Say it.")], [user(TALL, "and", WIDE)]]
ROWS = [{"prompt": prompt, "number": number} for number, prompt in enumerate(PROMPTS)]
GRPO = {"objective": "grpo", "num_generations": 2, "max_completion_length": 5, "per_device_train_batch_size": 4}


def policy(family):
    model, processor = image_family(family)
    model.generation_config.eos_token_id = list(range(200, 264))  # so that completions end at different lengths
    return model, processor


def continued(inputs, ids):
    """A prompt's inputs with further tokens of text."""
    added = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
    added |= {name: torch.zeros(1, len(ids), dtype=torch.long) for name in inputs if name.endswith("token_type_ids")}
    return inputs | {name: torch.cat([inputs[name], more], 1) for name, more in added.items()}


def trainer_of(folder, model, processor, rewards, rows=ROWS, parts=None, **options):
    parts = {"processing_class": processor, "reward_funcs": rewards, **(parts or {})}
    return make_trainer(folder, model, None, trainer_options={"train_dataset": rows, **parts}, **GRPO | options)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "qwen2_5_vl uncached"])
def test_the_samplers_log_probabilities_are_those_of_a_full_pass(tmp_path, monkeypatch, family):
    model, processor = policy(family.split()[0])
    if family.endswith("uncached"):
        monkeypatch.setattr("axo_core.rollouts.decoding.probe._FASTEST_FIRST", (UncachedDecoder,))
    trainer = trainer_of(tmp_path, model, processor, lambda completions, **_: [0.0] * len(completions))
    groups = trainer._sampler_of(ROWS, "prompts").sample(range(len(ROWS)), seed=0).groups
    assert len({len(episode.logprobs) for group in groups for episode in group.episodes}) > 1
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for episode in group.episodes:
            ids = episode.sampled_ids
            logits = model(**continued(inputs_of(processor, prompt, asks=True), ids)).logits[0, -len(ids) - 1 : -1]
            logits[:, model.config.image_token_id] = -torch.inf
            assert episode.logprobs == pytest.approx(logits.log_softmax(-1)[range(len(ids)), ids].tolist(), abs=1e-4)


@pytest.mark.parametrize(("family", "options"), [("qwen3_vl", {}), ("gemma3", {"max_tokens_per_pass": 60})])
def test_grpo(tmp_path, family, options):
    (model, processor), start, sampled = policy(family), policy(family)[0], []
    with torch.no_grad():  # which would otherwise be drawn at every step, and then have no image behind it
        for each in (model, start):
            each.lm_head.bias = torch.nn.Parameter(
                torch.zeros(264).index_fill(0, torch.tensor(model.config.image_token_id), 9)
            )

    def reward(completion_ids, number, **_):
        sampled.extend(zip(number, completion_ids, strict=True))
        return [float(at % 2) for at in range(len(number))]

    found, _ = one_step(trainer_of(tmp_path, model, processor, reward, grpo_scale_rewards="none", **options))
    inputs = [continued(inputs_of(processor, PROMPTS[number], asks=True), ids) for number, ids in sampled]

    def loss(model):
        sums = [alone.logprobs(model, x)[-len(ids) :].sum() for x, (_, ids) in zip(inputs, sampled, strict=True)]
        return -sum((at % 2 - 0.5) * each for at, each in enumerate(sums)) / sum(len(ids) for _, ids in sampled)

    assert reference.relative_error(found, expected_gradients(start, loss)) < 1e-5


def test_a_resume_between_two_iterations_has_the_images(tmp_path):
    def weights(resumed):
        model, processor = policy("llava")
        rows = prepare_dataset(ROWS, processor, prompts_only=True)
        saving = {
            "grpo_iterations": 2,
            "max_steps": 2,
            "save_strategy": "steps",
            "save_steps": 1,
            "learning_rate": 0.01,
        }
        rewards = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]  # noqa: E731
        trainer_of(tmp_path, model, processor, rewards, rows, **saving).train(resumed)
        return model.state_dict()

    unbroken = weights(None)
    torch.testing.assert_close(weights(str(tmp_path / "checkpoint-1")), unbroken, rtol=0, atol=0)
    assert not any("image_spans" in path.read_text() for path in (tmp_path / "checkpoint-1").glob("*.json"))


def test_columns_for_a_reward_function_do_not_reach_the_prompt(tmp_path):
    def prompt_ids(**columns):
        trainer = trainer_of(tmp_path, *policy("llava"), lambda **_: [])
        return [list(ids) for ids in trainer._sampler_of([row | columns for row in ROWS], "prompts").prompts.ids]

    assert prompt_ids(problem="Other words.") == prompt_ids()
    with pytest.raises(ValueError, match="the column 'context', which may or may not be part of the prompt"):
        prompt_ids(context="Other words.")


def test_what_would_sample_without_the_images_is_refused(tmp_path):
    model, processor = policy("llava")
    with pytest.raises(ValueError, match="pass the model's processor"):
        trainer_of(tmp_path, model, processor.tokenizer, lambda **_: []).train()
    with pytest.raises(ValueError, match="has images, which only the model's own sampler takes"):
        trainer_of(tmp_path, model, processor, lambda **_: [], parts={"rollout_func": lambda *_: {}}).train()
