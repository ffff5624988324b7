"""What an Axolotl config means here."""

from collections.abc import Collection
from typing import Any

from axo_core.cli.conversion.ledger import Ledger, as_dataset

_DEFAULTS = {
    "output_dir": "model-out",
    "max_seq_length": 512,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 1,
}
_FIELDS = {
    "field_messages": "messages",
    "field_instruction": "prompt",
    "field_prompt": "prompt",
    "field_input": "input",
    "field_output": "completion",
    "field_system": "system",
    "field_tools": "tools",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field": "text",
    "text_column": "text",
}
_AS_THEY_ARE = ("chat_template", "completion", "pretrain", "sharegpt")
_OWN_PROMPT = ("alpaca", "gpteacher", "oasst", "context_qa", "chatml", "llama3", "zephyr", "user_defined")
# Each key, with the values that mean what is done here anyway.
_USUAL: dict[str, Any] = {
    "train_on_eos": ["turn"],
    "train_on_eot": ["turn"],
    "roles_to_train": [["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"], ["model"]],
    "message_field_role": ["role", "from"],
    "message_field_content": ["content", "value"],
    "message_property_mappings": [{"role": "role", "content": "content"}, {"role": "from", "content": "value"}],
    "message_field_training": ["train", "weight"],
    "format": ["{instruction}", "{instruction} {input}", "{instruction}\n\n{input}"],
    "no_input_format": ["{instruction}"],
    "prompt_format": ["{prompt}"],
    "chosen_format": ["{chosen}"],
    "rejected_format": ["{rejected}"],
}


def convert(ledger: Ledger, options: Collection[str]) -> None:
    _data(ledger)
    _model(ledger)
    _objective(ledger)
    _schedule(ledger)
    _engines(ledger)
    ledger.finish(options, _DEFAULTS)
    if not ledger.result.get("use_peft"):
        ledger.drop_idle("lora_", "use_dora", "use_rslora", "loraplus_", because="there is no adapter")
    if not ledger.result.get("sample_packing"):
        ledger.drop_idle("sample_packing_", "multipack_", because="samples are not packed")


def _data(ledger: Ledger) -> None:
    out = ledger.result
    if (pretraining := ledger.take("pretraining_dataset")) is not None:
        ledger.left["datasets"] = pretraining
        out |= {"streaming": True, "sample_packing": True}
    for theirs, ours in (("datasets", "dataset"), ("test_datasets", "eval_dataset")):
        entries = ledger.take(theirs, default=[])
        entries = enumerate(entries if isinstance(entries, list) else [entries])
        out[ours] = as_dataset([each for at, entry in entries for each in _sources(ledger, f"{theirs}[{at}]", entry)])
    if (held_out := ledger.take("val_set_size", default=0)) >= 1:
        ledger.lose("val_set_size", "a count of rows has no equivalent; set eval_fraction to their share")
    out["eval_fraction"] = held_out if 0 < held_out < 1 and not out["eval_dataset"] else None
    out["train_on"] = "all" if ledger.take("train_on_inputs") and not ledger.left.get("rl") else None
    template, text = ledger.take("chat_template", default="tokenizer_default"), ledger.take("chat_template_jinja")
    out["chat_template"] = text or ("chatml" if str(template).lower() == "chatml" else None)
    if not out["chat_template"] and not str(template).startswith("tokenizer_default"):
        ledger.note("chat_template", f"the tokenizer's own is used. If that is not {template}, name a Jinja file")
    if ledger.take("group_by_length") and not ledger.left.get("sample_packing"):
        out["train_sampling_strategy"] = "group_by_length"
    ledger.require("shuffle_merged_datasets", True)
    ledger.require("pretrain_multipack_attn", True)


def _sources(ledger: Ledger, key: str, given: Any) -> list[dict[str, Any]]:
    entry = {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else {"path": given}
    if isinstance(kind := entry.pop("type", None), dict):
        entry, kind = {name: x for name, x in kind.items() if x not in (None, "")} | entry, "user_defined"
    family = str(kind or "completion").partition(".")[0]
    if family.startswith(_OWN_PROMPT):
        ledger.note(f"{key}.type", f"prompts go through the chat template, and not through the wording of {kind}")
    elif family not in _AS_THEY_ARE:
        ledger.lose(f"{key}.type", f"{kind} has no equivalent; the data's shape is detected, and may be read otherwise")
    paths = ledger.sources(key, entry, entry.pop("split", None) or entry.pop("train_on_split", None))
    options: dict[str, Any] = {}
    if columns := {ours: entry.pop(theirs) for theirs, ours in _FIELDS.items() if theirs in entry}:
        options["columns"] = columns
    if shards := entry.pop("shards", None):
        options["repeat"] = 1 / shards
    if template := entry.pop("chat_template", None) or entry.pop("conversation", None):
        ledger.left.setdefault("chat_template", template)
        if ledger.left["chat_template"] != template:
            ledger.lose(f"{key}.chat_template", "one template serves all sources")
    for name, value in entry.items():
        if name in ("ds_type", "roles", "trust_remote_code") or not value or value in _USUAL.get(name, ()):
            ledger.note(f"{key}.{name}", "left out: the data is read so anyway")
        else:
            ledger.lose(f"{key}.{name}")
    return [{"path": path, **options} for path in paths]


def _model(ledger: Ledger) -> None:
    out, adapter = ledger.result, ledger.take("adapter")
    for key in ("tokenizer_config", "base_model_config"):
        if ledger.left.get(key) == ledger.left.get("base_model"):
            ledger.ignore(key, because="it names the model itself")
    if adapter in ("lora", "qlora"):
        out |= {"use_peft": True, "lora_dropout": ledger.take("lora_dropout", default=0.0)}
        if adapter == "qlora" or ledger.left.get("load_in_4bit"):
            out |= {"load_in_4bit": ledger.take("load_in_4bit", default=True), "use_bnb_nested_quant": True}
    elif adapter:
        ledger.lose("adapter", f"{adapter} has no equivalent")
    if ledger.take("lora_target_linear"):
        named = [name for name in ledger.left.get("lora_target_modules") or () if name in ("lm_head", "embed_tokens")]
        if named:
            ledger.lose("lora_target_modules", f"beside all linear layers, {named[0]} needs every module listed")
        ledger.note("lora_target_linear", "left out: all linear layers are the default")
        ledger.ignore("lora_target_modules", because="all linear layers are adapted")
    special = ledger.take("special_tokens", default={})
    out |= {name: special.pop(name, None) for name in ("eos_token", "pad_token")}
    out["added_tokens"] = [
        *ledger.take("tokens", default=[]),
        *(special.pop("additional_special_tokens", None) or ()),
    ] or None
    for name in special:
        ledger.note(f"special_tokens.{name}", "left out: the tokenizer's own is used")
    for key, attention in (("sdp_attention", "sdpa"), ("eager_attention", "eager")):
        out |= {"attn_implementation": attention} if ledger.take(key) else {}
    ledger.ignore("flash_attention", "flex_attention", because="packing needs no special attention")
    for key in ("bf16", "tf32", "torch_compile"):
        if ledger.left.get(key) == "auto":
            ledger.ignore(key, because="the device decides")
    plugins = ledger.take("plugins", default=[])
    for plugin in plugins:
        if any(word in plugin.lower() for word in ("liger", "cut_cross_entropy", "kernels")):
            ledger.note("plugins", f"{plugin} is left out: the loss and the layers are fused here")
        else:
            ledger.lose("plugins", f"{plugin} has no equivalent")


def _objective(ledger: Ledger) -> None:
    out, kind = ledger.result, ledger.take("rl")
    if not kind:
        return
    beta = ledger.take("orpo_alpha" if kind == "orpo" else "dpo_beta", "rl_beta", default=0.1)
    if kind == "orpo":
        out |= {"orpo_alpha": beta, "disable_dropout": True}
    elif kind == "simpo":
        out |= {"objective": "simpo", "simpo_beta": beta}
        if ledger.take("cpo_alpha", default=1.0):
            ledger.lose("cpo_alpha", "SimPO has no NLL term here, and Axolotl's default gives it one unless this is 0")
    elif kind in ("dpo", "ipo", True):
        out |= {"objective": "dpo", "dpo_beta": beta, "dpo_loss_type": "ipo" if kind == "ipo" else None}
        out["dpo_nll_weight"] = ledger.take("rpo_alpha")
        if isinstance(types := ledger.take("dpo_loss_type", default=out["dpo_loss_type"]), list) and len(types) == 1:
            types = types[0]
        out["dpo_loss_type"] = types
    else:
        ledger.lose("rl", f"{kind} has no equivalent")
    ledger.ignore("sample_packing", "eval_sample_packing", because="Axolotl does not pack preference pairs")
    ledger.ignore("remove_unused_columns", "precompute_ref_log_probs", because="it does not change the result")


def _schedule(ledger: Ledger) -> None:
    out, epochs = ledger.result, ledger.left.get("num_epochs", 1)
    scheduler = ledger.take("lr_scheduler", default="cosine")
    out["alternate_lr_scheduler_type" if scheduler in ("rex", "one_cycle") else "lr_scheduler_type"] = scheduler
    if not ledger.left.keys() & {"warmup_steps", "warmup_ratio"}:
        ledger.note("warmup_steps", "Axolotl's default is 3% of the run, but at most 100 steps")
    out["warmup_steps"] = ledger.take("warmup_steps", "warmup_ratio", default=0.03)
    if (batch := ledger.take("batch_size")) is not None:
        ledger.left.setdefault("gradient_accumulation_steps", batch // ledger.left.get("micro_batch_size", 1))
    out["per_device_eval_batch_size"] = ledger.take("eval_batch_size", default=ledger.left.get("micro_batch_size", 1))
    if not (out["eval_fraction"] or out["eval_dataset"]):
        ledger.ignore(
            "evals_per_epoch", "eval_steps", "eval_strategy", "do_eval", because="there is no evaluation data"
        )
    for theirs, ours in (("evals_per_epoch", "eval"), ("saves_per_epoch", "save")):
        times = ledger.take(theirs, default=0)
        if times > 1 and times * epochs > 1:
            out[f"{ours}_steps"] = 1 / (times * epochs)
        elif (times or ours == "save") and not ledger.left.keys() & {f"{ours}_steps", f"{ours}_strategy"}:
            out[f"{ours}_strategy"] = "epoch"
    if ledger.take("auto_resume_from_checkpoints"):
        out["resume_from_checkpoint"] = "auto"
    trackers = {
        "wandb_project": "wandb",
        "use_wandb": "wandb",
        "use_mlflow": "mlflow",
        "use_tensorboard": "tensorboard",
    }
    out["report_to"] = list({name: 0 for key, name in trackers.items() if ledger.left.get(key)}) or None
    out["push_to_hub"] = True if ledger.left.get("hub_model_id") else None
    ledger.gradient_checkpointing(default=False)


def _engines(ledger: Ledger) -> None:
    modes, config, version = ledger.take("fsdp"), ledger.take("fsdp_config"), ledger.take("fsdp_version")
    if not (modes or config):
        return
    config = {key.removeprefix("fsdp_"): value for key, value in (config or {}).items() if value is not None}
    strategy = str(config.pop("sharding_strategy", modes)).lower()
    if str(config.pop("version", version)) != "2":
        ledger.note("fsdp_version", "version 2 is used, which gives the same result and can fuse the loss")
    for key in ("limit_all_gathers", "sync_module_states", "use_orig_params", "backward_prefetch", "forward_prefetch"):
        if config.pop(key, None) is not None:
            ledger.note(f"fsdp_config.{key}", "left out: version 2 has no such setting")
    if config.pop("offload_params", False) or "offload" in str(modes):
        config["cpu_offload"] = True
    ledger.result |= {
        "fsdp": True,
        "fsdp_config": {"version": 2, "reshard_after_forward": "grad_op" not in strategy} | config,
    }
