"""The defaults that have changed between releases. A run keeps those that it started with.

To change another default, name it in both functions. A run that has not recorded it began before the change.
"""

from pathlib import Path

from axo_core.cli.datasets import DataOptions
from axo_core.cli.run_config import read_run_config
from axo_core.objectives import OBJECTIVES
from axo_core.options import OptionValues
from axo_kernels.cpu_matmul import has_native_bfloat16


def for_new_run(given: OptionValues, args_cls: type, has_own_objective: bool = False) -> OptionValues:
    objective, orpo_alpha = (given.get(key, getattr(args_cls, key, None)) for key in ("objective", "orpo_alpha"))
    is_sft = objective in (None, "sft") and orpo_alpha is None and not has_own_objective
    rate = 2e-4 if is_sft and _has_adapter(given) else _usual_rate(objective, given)
    data = {"train_on": DataOptions.train_on, "max_seq_length": None}
    return {"learning_rate": rate, **data, "bf16_on_cpu": has_native_bfloat16(), "padding_free": None}


def of_saved_run(folder: Path, given: OptionValues, keeps_layout: bool) -> OptionValues:
    """Those in the record of a run or a checkpoint, and otherwise those of 0.1 and 0.2.

    `keeps_layout` is for training on padded batches, where another layout would draw other dropout masks.
    """
    rate = _usual_rate(given.get("objective"), given)
    earlier = {"learning_rate": rate, "train_on": "assistant", "max_seq_length": 2048, "bf16_on_cpu": False}
    earlier["padding_free"] = False
    recorded: OptionValues = (read_run_config(folder) or {}).get("defaults", {})
    return earlier | recorded | ({} if keeps_layout else {"padding_free": None})


def _usual_rate(objective: str | None, given: OptionValues) -> float:
    whole, with_lora = OBJECTIVES.get(str(objective), OBJECTIVES["sft"]).learning_rates
    return float(with_lora if _has_adapter(given) else whole)


def _has_adapter(given: OptionValues) -> bool:
    return bool(given.get("use_peft") or given.get("adapter_path"))
