"""What the keys of TRL's `GRPOConfig` mean here. Axolotl has the same ones, under `trl`."""

import os
import re

from axo_core.cli.conversion.ledger import Ledger
from axo_core.names import plural

_RENAMED = {
    "temperature": "rollout_temperature",
    "top_p": "rollout_top_p",
    "top_k": "rollout_top_k",
    "beta": "grpo_beta",
    "epsilon": "grpo_epsilon",
    "epsilon_high": "grpo_epsilon_high",
    "num_iterations": "grpo_iterations",
    "importance_sampling_level": "grpo_importance_sampling_level",
    "loss_type": "grpo_loss_type",
}
# Each key, with the values that mean what is done here anyway.
_USUAL: dict[str, tuple[object, ...]] = {
    "repetition_penalty": (1,),
    "min_p": (0,),
    "top_entropy_quantile": (1,),
    "entropy_coef": (0,),
    "use_adaptive_entropy": (False,),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "use_bias_correction_kl": (True,),
    "shuffle_dataset": (True,),
    "async_prefetch": (False,),
    "replay_buffer_size": (0,),
}
_USUAL_WITH_VLLM: dict[str, tuple[object, ...]] = {
    "vllm_importance_sampling_correction": (True,),
    "vllm_importance_sampling_mode": ("sequence_mask",),
    "vllm_importance_sampling_clip_max": (3,),
}
_ONLY_SPEED = """
    use_liger_loss cache_implementation ds3_gather_for_generation use_transformers_paged remove_unused_columns
    use_transformers_continuous_batching transformers_continuous_batching_config reward_num_workers
    skip_zero_advantage_batches vllm_enable_sleep_mode vllm_tensor_parallel_size
    vllm_model_impl vllm_server_timeout vllm_group_port vllm_max_model_length vllm_lora_sync
""".split()  # noqa: SIM905
_TRLS_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def convert_grpo(ledger: Ledger, batch_size: int, eval_batch_size: int) -> None:
    """The batch sizes count completions, as they do there."""
    out = ledger.result
    out |= {"objective": "grpo", "reward_funcs": _rewards(ledger)}
    out["disable_dropout"] = ledger.take("disable_dropout", default=False)
    out |= {ours: ledger.take(theirs) for theirs, ours in _RENAMED.items()}
    if out["rollout_top_k"] == -1:  # vLLM's way to say "all"
        out["rollout_top_k"] = 0
    if out["grpo_loss_type"] == "cispo" and out["grpo_epsilon_high"] is None:
        out["grpo_epsilon_high"] = 5.0
    scale = ledger.take("scale_rewards")
    out["grpo_scale_rewards"] = {True: "group", False: "none"}.get(scale, scale)
    _batches(ledger, batch_size, eval_batch_size)
    _vllm(ledger)
    for key, usual in _USUAL.items():
        ledger.require(key, *usual)
    ledger.ignore(*_ONLY_SPEED, because="it does not change the result")
    logged = ("log_completions", "num_completions_to_print", "log_unique_prompts", "log_multimodal")
    ledger.ignore(*logged, because="a sample of the completions goes to completions.jsonl")
    if not ledger.left.get("sync_ref_model"):
        ledger.ignore("ref_model_mixup_alpha", "ref_model_sync_steps", because="sync_ref_model is off")


def _rewards(ledger: Ledger) -> list[str]:
    model, names = ledger.take("reward_model_name_or_path"), ledger.take("reward_funcs", default=[])
    rewards = [model] if model else []
    for name in [names] if isinstance(names, str) else names:
        if name in _TRLS_REWARDS:
            rewards.append(f"trl.rewards:{name}")
        elif re.fullmatch(r"\w+(\.\w+)+", name) and not os.path.isdir(name):
            module, _, function = name.rpartition(".")
            rewards.append(f"{module}:{function}")
        elif "/" in name or os.path.isdir(name):
            rewards.append(name)
        else:
            ledger.lose("reward_funcs", f"{name} has no equivalent; name a function as file.py:function")
    if not rewards:
        ledger.lose("reward_funcs", "GRPO needs one; name a function as file.py:function")
    return rewards


def _batches(ledger: Ledger, batch_size: int, eval_batch_size: int) -> None:
    generations = ledger.left.get("num_generations", 8)
    accumulation = ledger.take("gradient_accumulation_steps", default=1)
    prompts, rest = divmod(batch_size * accumulation, generations)
    if rest:
        ledger.lose(
            "num_generations",
            f"a rank's step has {plural(batch_size * accumulation, 'completion')}, and here it has whole groups of "
            f"{generations}. Set the batch size, which counts prompts, to suit your ranks",
        )
    micro_batch = 1 if batch_size % generations else batch_size // generations
    ledger.result |= {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": max(prompts // micro_batch, 1),
        "per_device_eval_batch_size": max(eval_batch_size // generations, 1),
    }
    ledger.note("per_device_train_batch_size", "it counts prompts here, and completions there")
    ledger.require("steps_per_generation", accumulation)
    ledger.require("num_generations_eval", generations)


def _vllm(ledger: Ledger) -> None:
    if not ledger.left.get("use_vllm"):
        ledger.ignore("use_vllm", *(key for key in list(ledger.left) if key.startswith("vllm")), because="vLLM is off")
        return
    if ledger.left.get("vllm_mode") == "server":
        host, port = ledger.take("vllm_server_host", default="localhost"), ledger.take("vllm_server_port", default=8000)
        ledger.left.setdefault("vllm_server_base_url", f"http://{host}:{port}")
        ledger.ignore("vllm_gpu_memory_utilization", because="it is a setting of the server")
    else:
        address = ("vllm_server_base_url", "vllm_server_host", "vllm_server_port")
        ledger.ignore(*address, because="vLLM runs in the trainer's process")
    if ledger.result["rollout_top_k"] or ledger.result["rollout_top_p"] not in (None, 1):
        ledger.take("use_vllm", *(key for key in list(ledger.left) if key.startswith("vllm")))
        ledger.lose("use_vllm", "it cannot go with top_p or top_k here, so the trainer samples by itself")
    ledger.ignore("vllm", because="it sets up the server, which you start yourself")
    for key, usual in _USUAL_WITH_VLLM.items():
        ledger.require(key, *usual)
