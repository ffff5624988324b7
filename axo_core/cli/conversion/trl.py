"""What a config for one of TRL's scripts means here."""

import os
import re
from collections.abc import Collection

from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.grpo import convert_grpo
from axo_core.cli.conversion.ledger import Ledger, as_dataset
from axo_core.cli.conversion.trl_images import convert_images
from axo_core.extras import require_extra

_OWN_KEYS = {
    "grpo": {"reward_funcs", "reward_model_name_or_path", "num_generations"},
    "simpo": {"simpo_gamma"},
    "kto": {"desirable_weight", "undesirable_weight"},
    "reward": {"center_rewards_coefficient"},
}
_IN_NAMES = {"orpo": "orpo", "dpo": "dpo", "kto": "(?<![a-z])kto", "reward": "reward"}
_DPO_KEYS = {"precompute_ref_log_probs", "f_divergence_type", "sync_ref_model", "rpo_alpha", "loss_weights"}
_PREFERENCE_KEYS = {"beta", "label_smoothing"}
_SFT_TOKEN_KEYS = ("dataset_text_field", "completion_only_loss", "assistant_only_loss")
_MODEL_KEYS = {
    "revision": "model_revision",
    "dtype": "dtype",
    "torch_dtype": "dtype",
    "attn_implementation": "attn_implementation",
    "trust_remote_code": "trust_remote_code",
}
_NO_LIMIT = 2**20


def guess_objective(ledger: Ledger, name: str) -> str:
    """In TRL the script chooses it, so the config only hints at it."""
    given, loss = ledger.left, str(ledger.left.get("loss_type"))
    names = f"{os.path.basename(name)} {os.path.basename(str(given.get('output_dir')))}".lower()
    by_keys = [kind for kind, keys in _OWN_KEYS.items() if given.keys() & keys or kind in loss]
    by_name = [kind for kind, word in _IN_NAMES.items() if re.search(word, names)]
    if given.get("lora_task_type") == "SEQ_CLS":
        by_keys.append("reward")
    if by_keys or by_name or given.keys() & _DPO_KEYS:
        objective = next(iter(by_keys + by_name), "dpo")
    elif given.keys() & _PREFERENCE_KEYS or loss not in ("None", "nll", "chunked_nll", "dft"):
        ledger.lose("objective", "taken to be dpo, but other scripts have these keys too; pass --objective")
        return "dpo"
    else:
        objective = "sft"
    ledger.note("objective", f"taken to be {objective}; if the config is for another script, pass --objective")
    return objective


def convert(ledger: Ledger, options: Collection[str], objective: str) -> None:
    out = ledger.result
    _data(ledger)
    _objective(ledger, objective)
    base = _model(ledger, objective)
    has_no_limit = "max_length" in ledger.unset
    if has_no_limit:
        ledger.unset.remove("max_length")
        out["max_seq_length"] = _NO_LIMIT
    out["warmup_steps"] = ledger.take("warmup_steps", "warmup_ratio")
    if ledger.take("group_by_length") and not out.get("sample_packing"):
        out["train_sampling_strategy"] = "group_by_length"
    variables = ledger.take("env")
    if variables:
        ledger.lose_environment("env", list(variables))
        ledger.ignore("report_to", "push_to_hub", because="env may say where the run is sent")
    ledger.require("truncation_mode", "keep_start")
    ledger.gradient_checkpointing(default=True)
    defaults: dict[str, object] = {"learning_rate": {"sft": 2e-5, "reward": 1e-4}.get(objective, 1e-6)}
    if objective != "grpo":
        defaults |= {"max_seq_length": 1024, "excess_length_strategy": "drop" if objective == "reward" else "truncate"}
    ledger.finish(options, defaults)
    if not ledger.result.get("use_peft"):
        ledger.drop_idle("lora_", "use_dora", "use_rslora", because="use_peft is off")
    convert_images(ledger, base, has_no_limit)


def _objective(ledger: Ledger, objective: str) -> None:
    ledger.result["trl_tokenization"] = {"trainer": "cpo" if objective == "simpo" else objective}
    if objective == "grpo":
        sizes = (ledger.take(f"per_device_{kind}_batch_size", default=8) for kind in ("train", "eval"))
        convert_grpo(ledger, *sizes)
        return
    if not ledger.left.get("chat_template_path", ".jinja").endswith((".jinja", ".j2")):
        source = ledger.take("chat_template_path")
        ledger.lose("chat_template_path", f"TRL copies the template and the special tokens of {source}; name a file")
    if objective == "sft":
        _labels(ledger)
    elif objective == "reward":
        _reward_model(ledger)
    else:
        _preferences(ledger, objective)


def _reward_model(ledger: Ledger) -> None:
    ledger.result["objective"] = "reward"
    ledger.ignore("remove_unused_columns", because="it does not change the result")
    modules = ledger.take("lora_modules_to_save", default=[])
    modules = [modules] if isinstance(modules, str) else modules
    ledger.result["lora_modules_to_save"] = [name for name in modules if name != "score"] or None
    trains_head = ledger.take("lora_task_type") == "SEQ_CLS" or "score" in modules
    if ledger.left.get("use_peft") and not trains_head:
        ledger.lose("lora_task_type", "the head is trained here, and in TRL only if this is SEQ_CLS")


def _data(ledger: Ledger) -> None:
    strategy = ledger.left.get("eval_strategy", ledger.left.get("evaluation_strategy"))
    evaluates = strategy not in (None, False, "no")
    if ledger.left.get("datasets"):
        _mixture(ledger)
    else:
        _named_dataset(ledger, evaluates)
    if not evaluates:
        ledger.ignore("eval_strategy", "evaluation_strategy", "eval_steps", "do_eval", because="nothing is evaluated")
        if ledger.result.get("eval_fraction"):
            ledger.result["eval_strategy"] = "no"  # TRL holds those rows out all the same


def _named_dataset(ledger: Ledger, evaluates: bool) -> None:
    named = {"path": ledger.take("dataset_name"), "name": ledger.take("dataset_config")}
    train_split, test_split = ledger.take("dataset_train_split"), ledger.take("dataset_test_split", default="test")
    if named["path"]:
        ledger.result["dataset"] = ledger.sources("dataset_name", dict(named), train_split)[0]
        if evaluates:
            ledger.result["eval_dataset"] = ledger.sources("dataset_name", dict(named), test_split)[0]
    ledger.result["streaming"] = ledger.take("dataset_streaming") or None
    ledger.ignore("streaming", "test_split_size", because="TRL reads it only with datasets")


def _mixture(ledger: Ledger) -> None:
    sources = []
    for index, given in enumerate(ledger.take("datasets")):
        entry = {key: value for key, value in given.items() if value is not None}
        sources += [{"path": path} for path in ledger.sources(f"datasets[{index}]", entry, entry.pop("split", None))]
        if entry.pop("fraction", None) is not None:
            ledger.lose(
                f"datasets[{index}].fraction", "a share of the mixture has no equivalent; see repeat and max_rows"
            )
        for key in entry:
            ledger.lose(f"datasets[{index}].{key}")
    ledger.result["dataset"] = as_dataset(sources)
    ledger.result["streaming"] = ledger.take("streaming") or None
    ledger.result["eval_fraction"] = ledger.held_out_share("test_split_size")
    ledger.ignore("dataset_name", "dataset_config", "dataset_streaming", because="TRL reads datasets in its place")
    ledger.require("dataset_train_split", "train")
    ledger.require("dataset_test_split", "test")


def _labels(ledger: Ledger) -> None:
    out = ledger.result
    out["trl_tokenization"] |= {key: ledger.take(key) for key in _SFT_TOKEN_KEYS if key in ledger.left}
    out["sample_packing"] = ledger.take("packing") or None
    strategy = ledger.take("packing_strategy", default="bfd")
    if out["sample_packing"] and strategy != "bfd":
        out["excess_length_strategy"] = "split"
        if strategy not in ("bfd_split", "bfd-requeue"):
            ledger.lose("packing_strategy", f"under {strategy}, samples are cut anywhere and see each other")
    ledger.require("loss_type", "nll", "chunked_nll")


def _preferences(ledger: Ledger, objective: str) -> None:
    out, beta = ledger.result, ledger.take("beta", default=0.1)
    loss = ledger.loss_type("loss_type", default="kto" if objective == "kto" else "sigmoid")
    if objective == "orpo":
        out |= {"orpo_alpha": beta, "disable_dropout": ledger.take("disable_dropout", default=True)}
        if loss != "sigmoid":
            ledger.lose("loss_type", f"ORPO has no loss called {loss}")
    elif objective == "kto":
        ledger.kto(beta, ledger.take("desirable_weight"), ledger.take("undesirable_weight"))
        if loss != "kto":
            ledger.lose("loss_type", f"of KTO's losses only kto has an equivalent, and this is {loss}")
    elif objective == "simpo":
        ledger.require("label_smoothing", 0)
        if loss != "simpo":
            ledger.lose("loss_type", f"of CPO's losses only simpo has an equivalent, and this is {loss}")
        ledger.simpo(beta, "TRL")
    else:
        ledger.dpo(beta, loss)
        ledger.ignore("label_smoothing", because=f"TRL does not read it under loss_type {loss}")
        ledger.require("f_divergence_type", "reverse_kl")
        ledger.require("loss_weights", [1])
    same = ("precompute_ref_log_probs", "precompute_ref_batch_size", "remove_unused_columns")
    ledger.ignore(*same, because="it does not change the result")


def _model(ledger: Ledger, objective: str) -> BaseModel:
    for key, value in ledger.take("model_init_kwargs", default={}).items():
        if key in _MODEL_KEYS:
            ledger.left[_MODEL_KEYS[key]] = value  # in TRL it wins over the key of that name
        else:
            ledger.lose(f"model_init_kwargs.{key}")
    base = BaseModel(ledger.left.get("model_name_or_path"), ledger.left.get("model_revision"))
    if objective in ("sft", "dpo", "kto", "grpo"):
        _check_router_loss(ledger, base)
    if ledger.left.get("use_peft") and not ledger.left.keys() & {"lora_target_modules", "lora_target_parameters"}:
        ledger.result["lora_target_modules"] = _default_lora_targets(ledger, base)
    return base


def _check_router_loss(ledger: Ledger, base: BaseModel) -> None:
    """TRL adds a MoE's load-balancing loss by default. Here it is added only if the model's config asks for it."""
    chosen = ledger.take("router_aux_loss_coef")
    if base.config is None:
        ledger.lose("router_aux_loss_coef", base.unchecked("TRL adds a load-balancing loss"))
        return
    config = base.config.get_text_config()
    configured = getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "output_router_logits") else 0
    theirs = configured if chosen is None else chosen
    ours = configured if getattr(config, "output_router_logits", False) else 0
    if theirs != ours:
        ledger.lose(
            "router_aux_loss_coef",
            f"TRL weighs the load-balancing loss by {theirs}, and the model's config by {ours}. "
            "Set output_router_logits and router_aux_loss_coef in that config",
        )
    elif chosen is not None:
        ledger.note("router_aux_loss_coef", "left out: the model's config says the same")


def _default_lora_targets(ledger: Ledger, base: BaseModel) -> object:
    """TRL leaves them to peft, which has a list for each family."""
    if base.config is None:
        ledger.lose("lora_target_modules", base.unchecked("peft picks q_proj and v_proj"))
        return ["q_proj", "v_proj"]
    require_extra("peft", "peft", "LoRA")
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS

    if base.config.model_type not in DEFAULT_TARGETS:
        ledger.lose(
            "lora_target_modules", f"peft has no default for {base.config.model_type}; all linear layers get it"
        )
    return DEFAULT_TARGETS.get(base.config.model_type)
