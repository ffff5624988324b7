"""The mixed precision that `axo train` takes unless it is told otherwise, and how a run states it."""

import os

import torch
from transformers import TrainingArguments

from axo_core.options import OptionValues, as_mapping

_NAMES = {"bf16": "bfloat16", "fp16": "float16"}
COMPUTE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # by the arguments' `mixed_precision`


def default_precision(given: OptionValues, bf16_on_cpu: bool = False) -> dict[str, bool]:
    """`{"bf16": True}`, `{"fp16": True}`, or nothing for float32."""
    if given.get("bf16") or given.get("fp16"):
        return {}
    engine = _deepspeed_switches(given.get("deepspeed") or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"))
    # `accelerate launch` says "no" also where nobody has chosen.
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    for name in _NAMES:
        if engine.get(name) is True or launcher == name:
            return {name: True}
    if launcher != "no" or given.get("dtype") in ("float32", "float16"):
        return {}
    if given.get("bf16") is False or engine.get("bf16") is False:
        return {}
    if given.get("use_cpu") or not torch.cuda.is_available():
        is_on_cpu = given.get("use_cpu", not torch.accelerator.is_available())
        return {"bf16": True} if is_on_cpu and bf16_on_cpu else {}
    if has_bfloat16():
        return {"bf16": True}
    declined = given.get("fp16") is False or engine.get("fp16") is False
    return {} if declined or given.get("dtype") == "bfloat16" else {"fp16": True}


def has_bfloat16() -> bool:
    """A T4 or a V100 only emulates it, more slowly than it computes in float32."""
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False)  # without emulation


def describe_precision(args: TrainingArguments, model: torch.nn.Module) -> str:
    """The line that starts a run."""
    found = {
        kind: sorted({_type_of(weight) for weight in model.parameters() if weight.requires_grad == is_trained})
        for kind, is_trained in (("trained", True), ("frozen", False))
    }
    types = [f"{' and '.join(names)} {kind} weights" for kind, names in found.items() if names]
    mixed = "fp8" if getattr(args, "fp8", False) else args.mixed_precision
    compute = "no mixed precision" if mixed == "no" else f"computing in {_NAMES.get(mixed, mixed)}"
    emulated = args.device.type == "cuda" and not has_bfloat16() and "bfloat16" in compute + "".join(types)
    advice = " This GPU only emulates bfloat16, which is slow: prefer fp16: true." if emulated else ""
    return f"Precision: {', '.join([*types, compute])}.{advice}"


def _type_of(weight: torch.Tensor) -> str:
    quantised = {"Params4bit": "4-bit", "Int8Params": "8-bit"}
    return quantised.get(type(weight).__name__, str(weight.dtype).removeprefix("torch."))


def _deepspeed_switches(config: OptionValues | str | None) -> dict[str, object]:
    """Each precision's `enabled`: True, False, "auto" or None. An unreadable config is transformers' to report."""
    try:
        sections = as_mapping(config)
        return {name: sections.get(name, {}).get("enabled") for name in _NAMES}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}
