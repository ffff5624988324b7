"""The training arguments that say how completions are sampled and scored."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Real

import numpy as np

from axo_core.extras import require_extra
from axo_core.objectives.base import Objective
from axo_core.options import check_choice, check_numbers, number, option

_SCALES = ["group", "batch", "none"]
_FOR_ANY_OBJECTIVE = ("reward_funcs", "reward_weights", "max_completion_length")
_VLLM_MODES = ["colocate", "server"]


@dataclass
class RolloutOptions:
    reward_funcs: list[str] | None = option(
        None,
        "What scores a completion: exact_match, math, file.py:function, or a reward model's name. "
        "Under an objective that samples nothing, they score generated answers at each evaluation.",
    )
    reward_weights: list[float] | None = option(None, "The weight of each of reward_funcs in the reward. Unset: all 1.")
    num_generations: int = option(8, "The completions of each prompt: 2 or more, except in distillation.")
    max_completion_length: int = option(512, "The most tokens in a sampled completion.")
    rollout_temperature: float = option(1.0, "The temperature of sampling, and of the loss.")
    rollout_top_p: float = option(1.0, "Sample from the likeliest tokens that together have this probability.")
    rollout_top_k: int = option(0, "Sample from this many of the likeliest tokens. 0: from all.")
    grpo_scale_rewards: str = option(
        "group", "Divide advantages by the rewards' deviation in the group, or in the step.", choices=_SCALES
    )
    grpo_iterations: int = option(1, "The optimizer steps that are taken on each set of rollouts.")
    mask_truncated_completions: bool = option(
        False, "Leave completions that reach max_completion_length out of the loss."
    )
    max_tool_calling_iterations: int = option(10, "The most turns of an episode whose tool calls are answered.")
    tool_timeout: float | None = option(
        60.0, "The seconds that a turn's tool calls may take. None: no limit, and they run in the main thread."
    )
    use_vllm: bool = option(False, "Sample with vLLM.")
    vllm_mode: str = option("colocate", "vLLM runs in each training process, or as a server.", choices=_VLLM_MODES)
    vllm_server_base_url: str | None = option(None, "The address of the vLLM server.")
    vllm_gpu_memory_utilization: float = option(0.3, "The share of each GPU's memory that a colocated vLLM takes.")
    max_sampler_gap: float | None = option(
        None,
        "How far vLLM's or rollout_func's log-probabilities may be from the model's. "
        "Unset: as far as rounding explains.",
    )


def reads_rewards(objective: Objective) -> bool:
    return objective.is_online and "advantage" in objective.columns


def check_rollout_options(options: RolloutOptions, objective: Objective, rewards: int, others: int = 0) -> None:
    """Raise for a value that a run cannot work with. It has `rewards` functions, and `others` from environments."""
    if reads_rewards(objective) and not rewards + others:
        raise ValueError(
            "Reinforcement learning needs reward_funcs, to score the completions: exact_match, math, "
            "file.py:function, a reward model, or from Python a function."
        )
    if rewards or objective.is_online:
        _check_whole(options, "max_completion_length", 1)
        _check_weights(options.reward_weights, rewards)
    if not objective.is_online:
        return
    if reads_rewards(objective):
        _check_whole(options, "num_generations", 2, " A completion is judged against the others of its prompt.")
    else:
        refuse_changed(options, ("grpo_scale_rewards", "grpo_iterations"), "objective='grpo'")
    for name, least in {"num_generations": 1, "grpo_iterations": 1, "rollout_top_k": 0}.items():
        _check_whole(options, name, least)
    _check_whole(options, "max_tool_calling_iterations", 0)
    check_numbers(options, "rollout_temperature", positive=True)
    check_numbers(options, "rollout_top_p", positive=True, at_most=1)
    check_choice(options, "grpo_scale_rewards", _SCALES)
    options.tool_timeout = number("tool_timeout", options.tool_timeout, positive=True)
    options.max_sampler_gap = number("max_sampler_gap", options.max_sampler_gap, positive=True)
    _check_vllm(options)


def refuse_changed(options: RolloutOptions, names: Iterable[str], needs: str) -> None:
    """A subclass's own default does not count as set."""
    for name in names:
        if getattr(options, name) not in (None, getattr(type(options), name)):
            raise ValueError(f"{name} would have no effect without {needs}.")


def _check_vllm(options: RolloutOptions) -> None:
    if not options.use_vllm:
        refuse_changed(options, ("vllm_mode", "vllm_server_base_url", "vllm_gpu_memory_utilization"), "use_vllm")
        return
    check_choice(options, "vllm_mode", _VLLM_MODES)
    check_numbers(options, "vllm_gpu_memory_utilization", positive=True, at_most=1)
    if options.vllm_mode == "colocate":
        refuse_changed(options, ["vllm_server_base_url"], "vllm_mode='server'")
    else:
        refuse_changed(options, ["vllm_gpu_memory_utilization"], "vllm_mode='colocate'")
        if not str(options.vllm_server_base_url).startswith(("http://", "https://")):
            raise ValueError("vllm_mode='server' needs vllm_server_base_url, such as http://localhost:8000.")
    if options.rollout_top_p < 1 or options.rollout_top_k:
        raise ValueError(
            "use_vllm cannot go with rollout_top_p or rollout_top_k: vLLM reports log-probabilities after them, which "
            "would bias the importance weights. Leave them out."
        )
    require_extra("vllm", "vllm", "use_vllm")


def refuse_idle_options(options: RolloutOptions, is_online: bool, rewards: int) -> None:
    if is_online:
        return
    others = (each.name for each in fields(RolloutOptions) if each.name not in _FOR_ANY_OBJECTIVE)
    refuse_changed(options, others, "objective='grpo', a token_objective or distill_on_policy")
    if not rewards:
        refuse_changed(options, _FOR_ANY_OBJECTIVE, "reward_funcs")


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
