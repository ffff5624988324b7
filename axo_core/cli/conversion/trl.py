"""What a config for TRL's SFT, DPO, ORPO or CPO script means here."""

import os
from collections.abc import Collection
from typing import Any

from axo_core.cli.conversion.ledger import Ledger, as_dataset
from axo_core.data.columns import Columns
from axo_core.data.readers.sources import find_sources
from axo_core.data.summary import Summary

_DPO_KEYS = {"beta", "label_smoothing", "precompute_ref_log_probs", "f_divergence_type", "sync_ref_model", "rpo_alpha"}
_NO_LIMIT = 2**20


def guess_objective(given: dict[str, Any], name: str) -> str:
    """In TRL the script chooses it, so the config only hints at it."""
    loss, names = (
        str(given.get("loss_type")),
        f"{os.path.basename(name)} {os.path.basename(str(given.get('output_dir')))}",
    )
    if "simpo" in loss or "simpo_gamma" in given:
        return "simpo"
    hinted = next((kind for kind in ("orpo", "dpo") if kind in names.lower()), None)
    return hinted or ("dpo" if given.keys() & _DPO_KEYS or loss not in ("None", "nll", "chunked_nll", "dft") else "sft")


def convert(ledger: Ledger, options: Collection[str], objective: str) -> None:
    out = ledger.result
    _data(ledger)
    (_labels if objective == "sft" else _preferences)(ledger, objective)
    if "max_length" in ledger.unset:
        ledger.unset.remove("max_length")
        out["max_seq_length"] = _NO_LIMIT
    for key, value in ledger.take("model_init_kwargs", default={}).items():
        ledger.left.setdefault("model_revision" if key == "revision" else key, value)
    if ledger.left.get("use_peft") and not ledger.left.keys() & {"lora_target_modules", "lora_target_parameters"}:
        out["lora_target_modules"] = ["q_proj", "v_proj"]
        ledger.note("lora_target_modules", "TRL leaves these to peft, which picks q_proj and v_proj for most models")
    out["warmup_steps"] = ledger.take("warmup_steps", "warmup_ratio")
    if ledger.take("group_by_length") and not out.get("sample_packing"):
        out["train_sampling_strategy"] = "group_by_length"
    ledger.require("truncation_mode", "keep_start")
    ledger.gradient_checkpointing(default=True)
    rate = 2e-5 if objective == "sft" else 1e-6
    ledger.finish(options, {"max_seq_length": 1024, "excess_length_strategy": "truncate", "learning_rate": rate})
    if not ledger.result.get("use_peft"):
        ledger.drop_idle("lora_", "use_dora", "use_rslora", because="use_peft is off")


def _data(ledger: Ledger) -> None:
    out, evaluates = ledger.result, ledger.left.get("eval_strategy", ledger.left.get("evaluation_strategy"))
    evaluates = evaluates not in (None, False, "no")
    named = {"path": ledger.take("dataset_name"), "name": ledger.take("dataset_config")}
    splits = ledger.take("dataset_train_split"), ledger.take("dataset_test_split", default="test")
    sources = []
    for at, entry in enumerate(
        ledger.take("datasets", default=[{**named, "split": splits[0]}] if named["path"] else [])
    ):
        paths = ledger.sources(f"datasets[{at}]", entry, entry.pop("split", None))
        share = {"repeat": entry.pop("fraction")} if "fraction" in entry else {}
        sources += [{"path": path, **share} for path in paths]
        for key in (key for key, value in entry.items() if value is not None):
            (ledger.note if key == "columns" else ledger.lose)(f"datasets[{at}].{key}", "left out")
    out["dataset"], held_out = as_dataset(sources), ledger.take("test_split_size")
    out["streaming"] = ledger.take("streaming", "dataset_streaming") or None
    if evaluates and held_out:
        out["eval_fraction"] = held_out
    elif evaluates and named["path"]:
        out["eval_dataset"] = ledger.sources("dataset_name", named, splits[1])[0]
    elif not evaluates:
        ledger.ignore("eval_strategy", "evaluation_strategy", "eval_steps", "do_eval", because="nothing is evaluated")
    if (field := ledger.take("dataset_text_field", default="text")) != "text":
        out["columns"] = {"text": field}


def _labels(ledger: Ledger, objective: str) -> None:
    out, record = ledger.result, _first_record(ledger.result["dataset"])
    only_answers = ledger.take("assistant_only_loss")
    only_completion = ledger.take("completion_only_loss", default=None if record is None else "prompt" in record)
    if only_completion is None and not only_answers:
        ledger.note("train_on", "TRL trains every token, unless the data has prompts and completions: then remove this")
    out["train_on"] = "assistant" if only_answers or only_completion else "all"
    if record and isinstance(record.get("prompt"), str):
        out["chat_template"] = "none"
        ledger.ignore("chat_template_path", because="TRL joins a prompt and a completion that are text as they are")
    out["sample_packing"] = ledger.take("packing") or None
    ledger.ignore("padding_free", because="it does not change the result")
    if ledger.take("packing_strategy", default="bfd") != "bfd" and out["sample_packing"]:
        out["excess_length_strategy"] = "split"
    ledger.require("loss_type", "nll", "chunked_nll")


def _preferences(ledger: Ledger, objective: str) -> None:
    out, beta = ledger.result, ledger.take("beta", default=0.1)
    loss = ledger.take("loss_type", default="sigmoid")
    loss = loss[0] if isinstance(loss, list) and len(loss) == 1 else loss
    if objective == "orpo":
        out |= {"orpo_alpha": beta, "disable_dropout": ledger.take("disable_dropout", default=True)}
    elif objective == "simpo":
        out |= {"objective": "simpo", "simpo_beta": beta}
        ledger.require("label_smoothing", 0)
        if ledger.take("cpo_alpha", default=1.0):
            ledger.lose("cpo_alpha", "SimPO has no NLL term here, and TRL's default gives it one unless this is 0")
    else:
        out |= {"objective": "dpo", "dpo_beta": beta, "dpo_loss_type": loss, "dpo_nll_weight": ledger.take("rpo_alpha")}
        ledger.ignore("label_smoothing", because=f"TRL does not read it under loss_type {loss}")
        ledger.require("f_divergence_type", "reverse_kl")
        ledger.require("loss_weights", [1])
    same = ("precompute_ref_log_probs", "precompute_ref_batch_size", "padding_free", "remove_unused_columns")
    ledger.ignore(*same, because="it does not change the result")


def _first_record(dataset: Any) -> Any:
    """Which tokens TRL trains depends on the data's shape. None unless the data is on this disk."""
    first = dataset[0] if isinstance(dataset, list) else dataset
    if not first or not os.path.exists(path := first["path"] if isinstance(first, dict) else first):
        return None
    return next((record for _, record in find_sources(path)[0].records(Columns(), Summary(), None)), None)
