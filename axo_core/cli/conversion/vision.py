"""Which weights of a vision tower another tool would train, as `train_vision`."""

import re
from collections.abc import Sequence

import torch
from trl.trainer.model_config import ModelConfig

from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.ledger import Ledger
from axo_core.loading.towers import model_class, tower_modules


def convert_tower(ledger: Ledger, base: BaseModel, frozen: Sequence[str] = ()) -> None:
    """For a finished ledger. Both tools train all weights, or LoRA wherever a name matches, but for those `frozen`."""
    out = ledger.result
    if not (out.get("use_peft") or frozen):
        out["train_vision"] = "all"
        return
    key = "lora_target_modules" if out.get("use_peft") else "freeze_mm_modules"
    if base.config is None or model_class(base.config) is None:
        ledger.lose(key, base.unchecked("any of the vision tower is trained"))
        return
    with torch.device("meta"):
        model = model_class(base.config).from_config(base.config)
    towers = tuple(f"{name}." for name in tower_modules(model))
    layers = [name for name, each in model.named_modules() if name.startswith(towers) and list(each.parameters(False))]
    targets = ModelConfig(lora_target_modules=out.get("lora_target_modules")).lora_target_modules  # names, or a regex
    wanted = [targets or "all-linear", out.get("lora_modules_to_save") or []]
    trained = [name for name in layers if not _matches(name, frozen) and any(_matches(name, each) for each in wanted)]
    if trained:
        out["train_vision"] = "projector" if frozen else "all"
        ledger.lose(
            key,
            f"they train {trained[0]}, and train_vision: {out['train_vision']} trains the whole projector. To leave "
            "all of the vision tower frozen, remove train_vision",
        )


def _matches(name: str, targets: Sequence[str]) -> bool:
    """As peft reads them: one text is a regex, and a list has the ends of names."""
    if targets == "all-linear":
        return True
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(f".{part}." in f".{name}." for part in targets)
