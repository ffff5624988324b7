"""What an Axolotl config means here."""

from collections.abc import Collection

from axo_core.cli.conversion import axolotl_images
from axo_core.cli.conversion.axolotl_data import convert_data
from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.grpo import convert_grpo
from axo_core.cli.conversion.ledger import Ledger

_DEFAULTS = {
    "output_dir": "model-out",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 1,
}
_LANGUAGE_MODELS = ("ForCausalLM", "ForConditionalGeneration", "ForImageTextToText", "ForMultimodalLM")
# Each tracker, with the keys that switch it on.
_TRACKERS = {
    "wandb": ("use_wandb", "wandb_project"),
    "mlflow": ("use_mlflow", "mlflow_experiment_name"),
    "tensorboard": ("use_tensorboard",),
}


def convert(ledger: Ledger, options: Collection[str]) -> None:
    base = BaseModel(ledger.left.get("base_model"), ledger.left.get("revision_of_model"))
    method = _method(ledger)
    _model(ledger, method)
    _special_tokens(ledger, base)
    has_images = method == "sft" and bool(ledger.take("processor_type"))
    freezes_towers = bool(ledger.take("freeze_mm_modules"))  # text leaves them frozen anyway
    if has_images:
        axolotl_images.convert_labels(ledger)
    convert_data(ledger, base, method, has_images)
    has_limit = not ledger.take("skip_prepare_dataset") and method != "grpo"
    if not has_limit:
        ledger.ignore("sequence_len", because="Axolotl drops no sample for its length in such a run")
    _schedule(ledger)
    _objective(ledger, method)
    _outputs(ledger)
    _trackers(ledger)
    _engines(ledger)
    ledger.finish(options, _DEFAULTS | {"max_seq_length": 512 if has_limit else None})
    if has_images:
        axolotl_images.convert_weights(ledger, base, freezes_towers)
    if not ledger.result.get("use_peft"):
        ledger.drop_idle("lora_", "use_dora", "use_rslora", "loraplus_", because="there is no adapter")
    if not ledger.result.get("sample_packing"):
        ledger.drop_idle("sample_packing_", "multipack_", because="samples are not packed")


def _method(ledger: Ledger) -> str:
    kind = ledger.take("rl")
    if ledger.take("reward_model"):
        return "reward"
    return "dpo" if kind is True else str(kind or "sft")


def _model(ledger: Ledger, method: str) -> None:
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
    classes = ("ForSequenceClassification",) if method == "reward" else _LANGUAGE_MODELS
    if not ledger.left.get("model_type", classes[0]).endswith(classes):
        ledger.lose("model_type", f"{ledger.take('model_type')} is not the kind of model that {method} trains here")
    for key, attention in (("sdp_attention", "sdpa"), ("eager_attention", "eager")):
        out |= {"attn_implementation": attention} if ledger.take(key) else {}
    ledger.ignore("flash_attention", "flex_attention", because="packing needs no special attention")
    if ledger.left.get("attn_implementation") not in ("sdpa", "eager"):
        ledger.ignore("attn_implementation", because="packing needs no special attention")
    if ledger.take("liger_use_token_scaling"):
        ledger.lose("liger_use_token_scaling", "it scales each token's loss, which has no equivalent")
    for key in ("bf16", "tf32", "torch_compile"):
        if ledger.left.get(key) == "auto":
            ledger.ignore(key, because="the device decides")
    plugins = ledger.take("plugins", default=[])
    for plugin in plugins:
        if any(word in plugin.lower() for word in ("liger", "cut_cross_entropy", "kernels")):
            ledger.note("plugins", f"{plugin} is left out: the loss and the layers are fused here")
        else:
            ledger.lose("plugins", f"{plugin} has no equivalent")


def _special_tokens(ledger: Ledger, base: BaseModel) -> None:
    special = ledger.take("special_tokens", default={})
    ledger.result |= {name: special.pop(name, None) for name in ("eos_token", "pad_token")}
    added = [*ledger.take("tokens", default=[]), *(special.pop("additional_special_tokens", None) or ())]
    ledger.result["added_tokens"] = added or None
    for name, token in special.items():
        if token is None or getattr(base.tokenizer, name, None) == token:
            ledger.note(f"special_tokens.{name}", "left out: it is the tokenizer's own")
        else:
            ledger.lose(f"special_tokens.{name}", f"the tokenizer's own is used, and {token} was not found to be that")


def _objective(ledger: Ledger, kind: str) -> None:
    if kind == "sft":
        return
    out, of_trl = ledger.result, ledger.take("trl", default={})
    beta = ledger.take(
        "orpo_alpha" if kind == "orpo" else "dpo_beta", "rl_beta", default=0.0 if kind == "grpo" else 0.1
    )
    beta = beta if of_trl.get("beta") is None else of_trl.pop("beta")
    if kind != "grpo":
        for key in of_trl:
            ledger.note(f"trl.{key}", "left out: Axolotl reads it only for GRPO")
    if kind == "grpo":
        ledger.left |= {key: value for key, value in of_trl.items() if value is not None} | {"beta": beta}
        convert_grpo(ledger, ledger.take("micro_batch_size", default=1), out["per_device_eval_batch_size"])
    elif kind == "reward":
        out["objective"] = "reward"
        ledger.require("num_labels", 1)
    elif kind == "kto":
        ledger.kto(beta, ledger.take("kto_desirable_weight") or None, ledger.take("kto_undesirable_weight") or None)
    elif kind == "orpo":
        out |= {"orpo_alpha": beta, "disable_dropout": True}
    elif kind == "simpo":
        ledger.simpo(beta, "Axolotl")
    elif kind in ("dpo", "ipo"):
        ledger.dpo(beta, ledger.loss_type("dpo_loss_type", default="ipo" if kind == "ipo" else None))
        ledger.ignore("dpo_label_smoothing", because="Axolotl hands it to TRL, which does not read it under this loss")
    else:
        ledger.lose("rl", f"{kind} has no equivalent")
    ledger.ignore("sample_packing", "eval_sample_packing", because="Axolotl does not pack preference pairs")
    ledger.ignore("precompute_ref_log_probs", because="it does not change the result")


def _schedule(ledger: Ledger) -> None:
    out, epochs = ledger.result, ledger.left.get("num_epochs", 1)
    scheduler = ledger.take("lr_scheduler", default="cosine")
    out["alternate_lr_scheduler_type" if scheduler in ("rex", "one_cycle") else "lr_scheduler_type"] = scheduler
    if not ledger.left.keys() & {"warmup_steps", "warmup_ratio"}:
        ledger.note("warmup_steps", "Axolotl's default is 3% of the run, but at most 100 steps")
    out["warmup_steps"] = ledger.take("warmup_steps", "warmup_ratio", default=0.03)
    ledger.ignore("eta_min", because="Axolotl does not read it")
    batch_size, micro_batch_size = ledger.take("batch_size"), ledger.left.get("micro_batch_size", 1)
    if batch_size is not None:
        ledger.left.setdefault("gradient_accumulation_steps", batch_size // micro_batch_size)
    out["per_device_eval_batch_size"] = ledger.take("eval_batch_size", default=micro_batch_size)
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
    ledger.ignore("remove_unused_columns", because="it does not change the result")
    ledger.gradient_checkpointing(default=False)


def _outputs(ledger: Ledger) -> None:
    ledger.result["save_total_limit"] = ledger.take("save_total_limit") or 4
    ledger.ignore("push_to_hub", "hub_private_repo", because="Axolotl pushes if hub_model_id is set, and in private")
    if ledger.left.get("hub_model_id"):
        ledger.result |= {"push_to_hub": True, "hub_private_repo": True}


def _trackers(ledger: Ledger) -> None:
    """A tracker stays off unless it would send the run where Axolotl does."""
    ledger.ignore("report_to", because="Axolotl does not read it")
    report_to = []
    for tracker, switches in _TRACKERS.items():
        is_on = any(map(ledger.left.get, switches)) and ledger.left.get(f"{tracker}_mode") != "disabled"
        ledger.take(switches[0])
        run_name = ledger.take(f"{tracker}_name", f"{tracker}_run_name")
        if run_name:
            ledger.result.setdefault("run_name", run_name)
        settings = [key for key in ledger.left if key.startswith(f"{tracker}_") and ledger.left[key] != ""]
        if not is_on:
            ledger.ignore(*settings, because=f"{tracker} is off")
        elif settings:
            ledger.take(*settings)
            ledger.lose_environment(", ".join(settings), [key.upper() for key in settings])
        else:
            report_to.append(tracker)
    ledger.result["report_to"] = report_to or None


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
