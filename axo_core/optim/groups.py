"""Gives each trainable parameter its rate, and splits an optimizer's parameter groups to match."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from axo_core.names import plain_name
from axo_core.optim.rates import DEFAULT, EMBEDDINGS, LORA_B, LORA_EMBEDDINGS, RateGroup, Rates

ParamGroup = dict[str, Any]  # as torch's optimizers take it: `params`, and any settings of the optimizer's


@dataclass(frozen=True)
class Rate:
    """A named learning rate. `decays` is False where weight decay is switched off."""

    name: str
    lr: float
    decays: bool = True

    def settings(self) -> ParamGroup:
        """What it sets in a parameter group."""
        return {"name": self.name, "lr": self.lr} | ({} if self.decays else {"weight_decay": 0.0})


def assign_rates(model: nn.Module, rates: Rates, base_lr: float) -> dict[Tensor, Rate]:
    """Each trainable parameter's rate. Raises if an option, a group or a module name would have no effect.

    The embeddings' rate comes first, then the first group that matches, then `base_lr`. LoRA+ multiplies
    whichever applies for B matrices, and replaces it for LoRA embeddings.
    """
    names = _dotted_names(model)
    embedding_lr = rates.embedding_lr if rates.embedding_lr_scale is None else base_lr * rates.embedding_lr_scale
    embeddings = set() if embedding_lr is None else embedding_parameters(model)
    assigned, used = {}, set()
    for parameter, aliases in names.items():
        if rates.loraplus_lr_ratio is not None and _matches(aliases, ["lora_embedding_A", "lora_embedding_B"]):
            assigned[parameter] = Rate(LORA_EMBEDDINGS, rates.loraplus_lr_embedding)
            continue
        if embedding_lr is not None and parameter in embeddings:
            rate = Rate(EMBEDDINGS, embedding_lr, decays=False)
        else:
            matching = (Rate(group.name, group.lr) for group in rates.lr_groups if _matches(aliases, group.modules))
            rate = next(matching, Rate(DEFAULT, base_lr))
        used.add(rate.name)
        if rates.loraplus_lr_ratio is not None and _matches(aliases, [LORA_B]):
            name = LORA_B if rate.name == DEFAULT else f"{rate.name}/{LORA_B}"
            rate = Rate(name, rate.lr * rates.loraplus_lr_ratio, rate.decays)
            used.add(LORA_B)
        assigned[parameter] = rate

    if embedding_lr is not None and EMBEDDINGS not in used:
        raise ValueError(
            f"{rates.in_use()[0]} has no effect: the model has no trainable input or output embeddings for it. "
            "With LoRA, add them to modules_to_save (LoRA+ gives LoRA embeddings loraplus_lr_embedding)."
        )
    if rates.loraplus_lr_ratio is not None and LORA_B not in used:
        raise ValueError(
            "loraplus_lr_ratio has no effect: the model has no trainable LoRA B matrix. Add a LoRA adapter "
            "(use_peft), or remove the option."
        )
    for group in rates.lr_groups:
        _check_group(group, names.values(), group.name in used)
    return assigned


def decay_groups(model: nn.Module, decayed_names: Iterable[str], weight_decay: float) -> list[ParamGroup]:
    """The trainable parameters, with and without weight decay."""
    decayed = set(decayed_names)
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return [
        {"params": [p for name, p in trainable if name in decayed], "weight_decay": weight_decay},
        {"params": [p for name, p in trainable if name not in decayed], "weight_decay": 0.0},
    ]


def split_groups(groups: Iterable[ParamGroup], assigned: dict[Tensor, Rate]) -> list[ParamGroup]:
    """Split `groups` by rate, keeping their other settings and dropping frozen parameters.

    No group is empty, as DeepSpeed requires. The default rate is first, since the Trainer logs the first group's.
    """
    result = []
    for group in groups:
        parts = defaultdict(list)
        for parameter in group["params"]:
            if parameter in assigned:
                # One fused optimizer call cannot span device meshes.
                parts[assigned[parameter], getattr(parameter, "device_mesh", None)].append(parameter)
        result += [group | rate.settings() | {"params": params} for (rate, _), params in parts.items()]
    return sorted(result, key=lambda group: group["name"] != DEFAULT)


def _dotted_names(model: nn.Module) -> dict[Tensor, list[str]]:
    """Every name of each trainable parameter (a tied one has several), with a dot at both ends."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            names[parameter].append(f".{plain_name(name)}.")
    return names


def _matches(aliases: list[str], modules: Iterable[str]) -> bool:
    return any(f".{module.strip('.')}." in alias for module in modules for alias in aliases)


def embedding_parameters(model: nn.Module) -> set[Tensor]:
    """Those of the input and the output embeddings, as far as the model names them."""
    found: set[Tensor] = set()
    for role in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            found.update(getattr(model, role)().parameters())
    return found


def _check_group(group: RateGroup, names: Collection[list[str]], used: bool) -> None:
    for module in group.modules:
        if not any(_matches(aliases, [module]) for aliases in names):
            parts = dict.fromkeys(p for aliases in names for p in aliases[0].split(".") if p and not p.isdigit())
            raise ValueError(
                f"{module!r} in the lr_groups entry {group.name!r} matches no trainable parameter. Give whole parts "
                f"of a dotted name, such as 'layers.1' or 'mlp.up_proj'. The parts here: {', '.join(list(parts)[:40])}."
            )
    if not used:
        raise ValueError(
            f"The lr_groups entry {group.name!r} has no effect: all that it matches already has the rate of the "
            "embeddings or of an earlier entry. Move it up, or remove it."
        )
