"""What to write in place of the keys of Axolotl, TRL and earlier versions of transformers.

`axo train`'s hints, `axo convert` and the migration page all read this table.
Spelling is a poor guide to these: the nearest key to `base_model` is `save_only_model`.
"""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

RENAMED = {
    # Axolotl
    "base_model": "model_name_or_path",
    "revision_of_model": "model_revision",
    "sequence_len": "max_seq_length",
    "micro_batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "num_epochs": "num_train_epochs",
    "val_set_size": "eval_fraction",
    "test_datasets": "eval_dataset",
    "lora_model_dir": "adapter_path",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
    "optimizer": "optim",
    "tokens": "added_tokens",
    "chat_template_jinja": "chat_template",
    "context_parallel_size": "sequence_parallel_degree",
    "sample_packing_eff_est": "sample_packing_efficiency",
    "streaming_multipack_buffer_size": "sample_packing_group_size",
    "pretrain_multipack_buffer_size": "sample_packing_group_size",
    "bfloat16": "bf16",
    "float16": "fp16",
    "wandb_name": "run_name",
    # TRL and transformers
    "dataset_name": "dataset",
    "max_length": "max_seq_length",
    "packing": "sample_packing",
    "eval_packing": "eval_sample_packing",
    "chat_template_path": "chat_template",
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    # Everyday short forms
    "model": "model_name_or_path",
    "model_name": "model_name_or_path",
    "data": "dataset",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "output": "output_dir",
    "resume": "resume_from_checkpoint",
}
_REWRITTEN = {
    "datasets": "use dataset: a path or a Hub name, or a list of them; `axo convert` checks each `type`",
    "pretraining_dataset": "use dataset with streaming: true and sample_packing: true",
    "adapter": "use use_peft: true for lora; for qlora, also load_in_4bit: true",
    "lora_target_linear": "remove it: LoRA covers all linear layers unless lora_target_modules lists some",
    "lr_scheduler": "use lr_scheduler_type; for rex or one_cycle, alternate_lr_scheduler_type",
    "rl": "use objective: dpo, simpo, kto or grpo; for orpo, set orpo_alpha (such as 0.1)",
    "rl_beta": "use dpo_beta, simpo_beta, kto_beta or grpo_beta",
    "reward_model": "use objective: reward",
    "trl": "move its keys to the top level; `axo convert` renames them",
    "processor_type": "remove it: the processor is loaded if the data has images; see train_vision",
    "skip_prepare_dataset": "remove it: all data is checked and prepared ahead",
    "eot_tokens": "remove it: the token that ends a turn is always trained",
    "image_size": "use processor_kwargs",
    "rpo_alpha": "use dpo_nll_weight",
    "loss_type": "use dpo_loss_type or grpo_loss_type; remove it otherwise",
    "dataset_streaming": "use streaming",
    "beta": "use dpo_beta, simpo_beta, kto_beta or grpo_beta; for ORPO, use orpo_alpha",
    "special_tokens": "use eos_token and pad_token at the top level, and added_tokens for others",
    **dict.fromkeys(
        ("tokenizer", "tokenizer_config", "base_model_config"),
        "the tokenizer and the config are read from model_name_or_path; to use others, save them with the model",
    ),
    "flash_attention": "remove it, or use attn_implementation: flash_attention_2; packing does not need it",
    "sdp_attention": "use attn_implementation: sdpa",
    "eager_attention": "use attn_implementation: eager",
    "train_on_inputs": "use train_on: all for true; remove it for false",
    "assistant_only_loss": "remove it for true (only answers are trained by default); use train_on: all for false",
    "completion_only_loss": "remove it for true (only answers are trained by default); use train_on: all for false",
    "dataset_config": "use dataset: name:config",
    "dataset_train_split": "use dataset: name@split",
    "dataset_test_split": "use eval_dataset: name@split",
    "dataset_text_field": "use columns: {text: NAME}",
    "batch_size": "use per_device_train_batch_size and gradient_accumulation_steps",
    "warmup_ratio": "use warmup_steps, which takes a fraction below 1",
    "evals_per_epoch": "use eval_strategy: epoch, or eval_steps (a count, or a fraction of the run)",
    "saves_per_epoch": "use save_strategy: epoch, or save_steps (a count, or a fraction of the run)",
    "auto_resume_from_checkpoints": "use resume_from_checkpoint: auto",
    "group_by_length": "use sample_packing: true, or train_sampling_strategy: group_by_length",
    "packing_strategy": "remove it, or see sample_packing_effort and excess_length_strategy",
    "use_tensorboard": "use report_to: tensorboard",
    "early_stopping_patience": "pass an EarlyStoppingCallback to axo_core.main(callbacks=...)",
    "plugins": "remove it: the fused loss is built in, and axo_core.main takes a subclass and callbacks",
    "overwrite_output_dir": "remove it: an earlier run is never overwritten",
    "fsdp_version": "use fsdp: true, and move this key inside fsdp_config",
    "offload_params": "use fsdp: true, and move this key inside fsdp_config",
    "env": "set the variables in the shell",
    "max_prompt_length": "no prompt is shortened on its own; see max_seq_length and excess_length_strategy",
    "save_first_step": "pass a callback that asks for the save to axo_core.main(callbacks=...)",
}
_UNNEEDED = {
    "the model's config decides this": (
        "model_type tokenizer_type is_llama_derived_model is_mistral_derived_model is_qwen_derived_model "
        "is_falcon_derived_model lora_fan_in_fan_out"
    ),
    "prepared data is cached without it": (
        "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory"
    ),
    "packed rows need no padding": "pad_to_sequence_len pad_to_multiple_of batch_flattening",
    "the fused loss is built in": (
        "cut_cross_entropy liger_fused_linear_cross_entropy chunked_cross_entropy chunked_cross_entropy_num_chunks "
        "cut_cross_entropy_accum_c_fp32 cut_cross_entropy_c_grad_chunk_size dpo_use_liger_kernel"
    ),
    "long rows run in tiles by themselves": "tiled_mlp tiled_mlp_num_shards tiled_mlp_use_original_mlp",
    "the kernels are chosen when the run starts": (
        "use_kernels use_scattermoe use_sonicmoe experts_implementation expert_backend moe_grouped_backend "
        "fused_attn_kernel flash_optimum flash_attn_d512 large_head_attention gemma4_hybrid_attn_impl sdpa_varlen "
        "flex_attn_compile_kwargs fa_varlen_kwargs_in_collator heads_k_stride ring_attn_func torch_compile_regional "
        "torch_compile_options deepcompile"
    ),
    "it only trades memory for time; see activation_offloading": (
        "layer_offloading selective_checkpointing ple_cpu_offload low_cpu_mem_usage experimental_skip_move_to_device "
        "qlora_sharded_model_loading"
    ),
    "it only places the weights; see fsdp": "device_map dp_shard_size dp_replicate_size",
    "the layers are fused, and DPO's reference is scored once": (
        "lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel flash_attn_rms_norm "
        "flash_attn_cross_entropy "
        "flash_attn_fuse_mlp flash_attn_fuse_qkv precompute_ref_log_probs"
    ),
    "it has no counterpart": (
        "strict xformers_attention eval_table_size eval_max_new_tokens loss_watchdog_threshold "
        "loss_watchdog_patience save_safetensors logging_dir "
        "gpu_memory_limit lora_on_cpu gc_steps gc_collect_steps hf_use_auth_token include_tkps max_prompt_len"
    ),
}
_PREFIXED = {
    "wandb_": "export it as a WANDB_* environment variable, and then set report_to: wandb",
    "mlflow_": "export it as an MLFLOW_* environment variable, and then set report_to: mlflow",
    "unsloth_": "remove it: the layers and the loss are fused",
    "liger_": "use use_liger_kernel and liger_kernel_config",
}
_NAME = re.compile(r"\w+_[\w.*]*[\w*]")

ADVICE = (
    {key: f"use {ours}" for key, ours in RENAMED.items()}
    | _REWRITTEN
    | {key: f"remove it: {reason}" for reason, keys in _UNNEEDED.items() for key in keys.split()}
)


def table() -> str:
    """The migration page's table. `python -m axo_core.cli.foreign_keys` prints it."""
    keys: dict[str, list[str]] = {}
    for key, text in sorted((ADVICE | {f"{prefix}*": text for prefix, text in _PREFIXED.items()}).items()):
        keys.setdefault(_NAME.sub(r"`\g<0>`", text), []).append(f"`{key}`")
    rows = (f"| {', '.join(names)} | {text} |\n" for text, names in keys.items())
    return "| there | here |\n|---|---|\n" + "".join(rows)


def is_harmless(key: str) -> bool:
    """Whether leaving `key` out changes nothing about what is learned, what is kept, or who sees it."""
    unneeded = " ".join(_UNNEEDED.values()).split()
    return key in (*unneeded, "overwrite_output_dir", "shuffle_dataset") or key.startswith(("unsloth_", "liger_"))


def tool_of(keys: Collection[str]) -> str | None:
    if {*keys} & {"base_model", "sequence_len", "micro_batch_size", "pretraining_dataset"}:
        return "Axolotl"
    return "TRL" if {*keys} & {"dataset_name", "datasets", "max_length", "packing"} else None


def advice(key: str, known: Iterable[str]) -> str:
    """What to do about `key`, which is not an option here."""
    if key in ADVICE:
        return ADVICE[key]
    for prefix, text in _PREFIXED.items():
        if key.startswith(prefix):
            return text
    guess = next(iter(get_close_matches(key[:100], [*known, *ADVICE], n=1, cutoff=0.75)), None)
    if guess:
        return f"did you mean {guess}?" if guess not in ADVICE else f"if you meant {guess}, {ADVICE[guess]}"
    return "no option is like it; `axo train --help WORD` searches them"


if __name__ == "__main__":
    print(table())
