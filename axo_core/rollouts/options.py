"""The training arguments that say how completions are sampled and scored."""

from dataclasses import dataclass, fields
from numbers import Real

import numpy as np

from axo_core.options import check_choice, check_numbers, option

_SCALES = ["group", "batch", "none"]
_FOR_ANY_OBJECTIVE = ("reward_funcs", "reward_weights", "max_completion_length")


@dataclass
class RolloutOptions:
    reward_funcs: list[str] | None = option(
        None, "What scores a completion: exact_match, math, file.py:function, or a reward model's name."
    )
    reward_weights: list[float] | None = option(None, "The weight of each of reward_funcs in the reward. Unset: all 1.")
    num_generations: int = option(8, "The completions that are sampled for each prompt.")
    max_completion_length: int = option(512, "The most tokens in a sampled completion.")
    rollout_temperature: float = option(1.0, "The temperature of sampling, and of the loss.")
    rollout_top_p: float = option(1.0, "Sample from the likeliest tokens that together have this probability.")
    rollout_top_k: int = option(0, "Sample from this many of the likeliest tokens. 0: from all.")
    grpo_scale_rewards: str = option(
        "group", "Divide advantages by the rewards' deviation in the group, or in the step.", choices=_SCALES
    )
    grpo_iterations: int = option(1, "The optimizer steps that are taken on each set of rollouts.")
    mask_truncated_completions: bool = option(False, "Leave out of the loss what met max_completion_length.")


def check_rollout_options(options: RolloutOptions, is_online: bool, rewards: int) -> None:
    """Raise for a value that a run with this many reward functions cannot work with."""
    if is_online and not rewards:
        raise ValueError(
            "Reinforcement learning needs reward_funcs, to score the completions: exact_match, math, "
            "file.py:function, a reward model, or from Python a function."
        )
    if rewards:
        _check_whole(options, "max_completion_length", 1)
        _check_weights(options.reward_weights, rewards)
    if not is_online:
        return
    _check_whole(options, "num_generations", 2, " A completion is judged against the others of its prompt.")
    _check_whole(options, "grpo_iterations", 1)
    _check_whole(options, "rollout_top_k", 0)
    check_numbers(options, "rollout_temperature", positive=True)
    check_numbers(options, "rollout_top_p", positive=True, at_most=1)
    check_choice(options, "grpo_scale_rewards", _SCALES)


def refuse_idle_options(options: RolloutOptions, is_online: bool, rewards: int) -> None:
    """A subclass's own default does not count as set."""
    for name in () if is_online else (each.name for each in fields(RolloutOptions)):
        is_general = name in _FOR_ANY_OBJECTIVE
        if getattr(options, name) not in (None, getattr(type(options), name)) and not (is_general and rewards):
            needs = "reward_funcs" if is_general else "objective='grpo', or a token_objective"
            raise ValueError(f"{name} would have no effect without {needs}.")


def _check_whole(options: RolloutOptions, name: str, least: int, reason: str = "") -> None:
    value = getattr(options, name)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}.{reason}")


def _check_weights(weights: list[float] | None, rewards: int) -> None:
    if weights is None:
        return
    are_numbers = np.ndim(weights) == 1 and all(isinstance(each, Real) for each in weights)
    if not are_numbers or len(weights) != rewards or not np.isfinite(weights).all():
        raise ValueError(f"reward_weights must hold a number for each of the {rewards} reward_funcs; got {weights!r}.")
