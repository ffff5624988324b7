"""A sampler of the user's: what it is given, what is trained of its result, and the check of its weights."""

import copy

import pytest
import torch

from axo_core import generate
from tests import reference
from tests.checkpoint.runs import train
from tests.rollouts.agents import Seen, by_tokens, logprobs
from tests.rollouts.online import GROUP, LONGEST, PROMPTS, online_trainer, policy
from tests.training import one_step


def sampling_from(model_of, longest=LONGEST):
    def rollout(prompts, trainer):
        ids = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        groups = generate(model_of(trainer), ids, trainer.num_generations, longest, seed=int(torch.randint(999, ())))
        return {
            "prompt_ids": [prompt for prompt in ids for _ in range(trainer.num_generations)],
            "completion_ids": [each.token_ids for group in groups for each in group],
            "logprobs": [each.logprobs for group in groups for each in group],
        }

    return rollout


def with_function(folder, function, rewards=by_tokens, **options):
    return online_trainer(folder, rewards=rewards, trainer_options={"rollout_func": function}, **options)


def test_only_what_its_env_mask_marks_is_trained(tmp_path):
    exact, seen, returned = reference.reference_copy(policy()), Seen(), {}

    def rollout(prompts, trainer):
        returned.update(sampling_from(lambda trainer: trainer.model)(prompts, trainer), asked=prompts)
        masks = [[(at + n) % 3 > 0 for at in range(len(ids))] for n, ids in enumerate(returned["completion_ids"])]
        masks[0] = [False] * len(masks[0])
        returned["env_mask"] = masks
        returned["logprobs"] = [
            [x * kept for x, kept in zip(*pair, strict=True)] for pair in zip(returned["logprobs"], masks, strict=True)
        ]
        return {**returned, "notes": list(range(len(masks)))}

    found, log = one_step(with_function(tmp_path, rollout, seen, rows=PROMPTS[:4], curriculum_sampling=True))
    assert returned["asked"] == [row["prompt"] for row in PROMPTS[:4]]
    assert (seen.calls[0]["notes"], seen.calls[0]["completion_ids"]) == (list(range(12)), returned["completion_ids"])
    rewards = torch.tensor(by_tokens(returned["completion_ids"]), dtype=torch.float64).view(4, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    entries = zip(
        advantages.flatten(), returned["prompt_ids"], returned["completion_ids"], returned["env_mask"], strict=True
    )
    loss = torch.cat([-a * logprobs(exact, prompt, ids)[torch.tensor(mask)] for a, prompt, ids, mask in entries]).mean()
    assert reference.relative_error(found, reference.gradients(exact, loss)) < 1e-5
    assert log["sampling/gap"] < 1e-5


ADAM = {"optim": "adamw_torch", "max_steps": 6, "save_strategy": "steps", "save_steps": 100}


@pytest.mark.slow_except("dtype0-*", "dtype1-*")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"learning_rate": 1e-4}),
        (torch.bfloat16, {"learning_rate": 3e-3}),
        (torch.bfloat16, {"learning_rate": 1e-2, "bf16": True}),
    ],
)
def test_old_weights_stop_the_run_at_its_second_step_and_rounding_does_not(tmp_path, dtype, options):
    old = policy().to(dtype)

    def refreshed(trainer):
        fresh = copy.deepcopy(old)
        fresh.load_state_dict(trainer.model.state_dict())
        return fresh

    with pytest.raises(ValueError, match=r"The sampler has other weights than the model.* Step 1 is saved"):
        with_function(tmp_path, sampling_from(lambda _: old), **ADAM | options).train()
    with pytest.raises(ValueError, match=r"The sampler has other weights.* At the start it was"):
        with_function(tmp_path, sampling_from(lambda _: old), **ADAM | options).train(True)
    mended = with_function(tmp_path, sampling_from(refreshed), **ADAM | options)
    assert train(mended, True).steps == 6
    gaps = [entry["sampling/gap"] for entry in mended.state.log_history if "sampling/gap" in entry]
    assert (min(gaps) > 1e-4) == (dtype == torch.bfloat16)


def test_another_model_is_refused_at_once_unless_that_is_allowed(tmp_path):
    other = sampling_from(lambda _: policy(seed=1))
    with pytest.raises(ValueError, match=r"other weights than the model.*max_sampler_gap\.$"):
        with_function(tmp_path, other).train()
    assert train(with_function(tmp_path, other, max_sampler_gap=5)).steps == 2
    assert train(with_function(tmp_path, lambda *given: other(*given) | {"logprobs": None})).steps == 2


GOOD = {"prompt_ids": [[5]] * GROUP, "completion_ids": [[6, 7]] * GROUP, "logprobs": None}


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "rollout_func returned None"),
        ({"prompt_ids": []}, r"returned the keys \['prompt_ids'\]"),
        (GOOD | {"prompt_ids": [[5]]}, "returned 1 entries as prompt_ids, for 3 completions"),
        (GOOD | {"prompt_ids": [[]] * GROUP}, "Completion 0 of rollout_func: its prompt_ids are empty"),
        (GOOD | {"completion_ids": ["Hi"] * GROUP}, "Completion 0 of rollout_func: 'str' object"),
        (GOOD | {"completion_ids": [[999]] * GROUP}, "of the rollouts: a token id .* is 999"),
        (GOOD | {"completion_ids": [[6] * 8] * GROUP}, "8 sampled tokens, more than max_completion_length=7"),
        (GOOD | {"prompt_ids": [[5] * 1023] * GROUP}, "it has 1,025 tokens, more than the 1,024"),
        (GOOD | {"logprobs": [[0.0]] * GROUP}, "2 tokens but 1 values in logprobs"),
        (GOOD | {"env_mask": [[1, 2]] * GROUP}, "its env_mask must be 1"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, output, message):
    with pytest.raises(ValueError, match=message):
        with_function(tmp_path, lambda *_: output, per_device_train_batch_size=1).train()
