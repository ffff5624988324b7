"""Gives each trainable parameter the rate that the options ask for, and splits the optimizer's groups to match."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml
from torch import Tensor, nn

from axo_core.names import plain_name
from axo_core.options import number

ParamGroup = dict[str, Any]  # as torch's optimizers take it: `params`, and any settings of the optimizer's
DEFAULT, EMBEDDINGS, LORA_B, LORA_EMBEDDINGS = "default", "embeddings", "lora_B", "lora_embeddings"
LORAPLUS_LR_EMBEDDING = 1e-6
_EXAMPLE = 'For example: [{"name": "attention", "modules": ["q_proj", "v_proj"], "lr": 1e-5}]'


@dataclass(frozen=True)
class RateGroup:
    """One entry of `lr_groups`."""

    name: str
    modules: tuple[str, ...]
    lr: float


class Rates:
    """The fields of `OptimizerOptions`, read from any arguments object and checked. Those that it lacks are off."""

    def __init__(self, args: object) -> None:
        def read(name: str, positive: bool = False) -> float | None:
            return number(name, getattr(args, name, None), positive=positive)

        lora_embedding = read("loraplus_lr_embedding")
        self.embedding_lr, self.embedding_lr_scale = read("embedding_lr"), read("embedding_lr_scale")
        self.lr_groups = _read_groups(getattr(args, "lr_groups", None))
        self.loraplus_lr_ratio = read("loraplus_lr_ratio", positive=True)
        self.loraplus_lr_embedding = LORAPLUS_LR_EMBEDDING if lora_embedding is None else lora_embedding
        if self.embedding_lr is not None and self.embedding_lr_scale is not None:
            raise ValueError("embedding_lr and embedding_lr_scale both set the embeddings' rate. Keep one of them.")
        if self.loraplus_lr_ratio is None and self.loraplus_lr_embedding != LORAPLUS_LR_EMBEDDING:
            raise ValueError("loraplus_lr_embedding has no effect without loraplus_lr_ratio. Set both, or neither.")

    def in_use(self) -> list[str]:
        """The names of the options that are on."""
        names = ("embedding_lr", "embedding_lr_scale", "lr_groups", "loraplus_lr_ratio")
        return [name for name in names if getattr(self, name) not in (None, ())]


def _read_groups(value: object) -> tuple[RateGroup, ...]:
    if isinstance(value, str):  # from a command line
        try:
            value = yaml.safe_load(value)
        except yaml.YAMLError:
            raise ValueError(f"lr_groups is neither JSON nor YAML: {value!r}. {_EXAMPLE}") from None
    if value is None:
        return ()
    entries = value if isinstance(value, list | tuple) else [value]
    groups = tuple(_read_group(f"lr_groups[{i}]", entry) for i, entry in enumerate(entries))
    taken = {DEFAULT, EMBEDDINGS, LORA_EMBEDDINGS}
    for group in groups:
        if group.name in taken or group.name.split("/")[-1] == LORA_B:
            raise ValueError(
                f"The name {group.name!r} in lr_groups is taken. Rates are logged by name, so give each group "
                f"its own, other than {DEFAULT}, {EMBEDDINGS}, {LORA_B} and {LORA_EMBEDDINGS}."
            )
        taken.add(group.name)
    return groups


def _read_group(where: str, entry: object) -> RateGroup:
    if not isinstance(entry, Mapping) or set(entry) != {"name", "modules", "lr"}:
        raise ValueError(f"{where} must have exactly the keys name, modules and lr, but is {entry!r}. {_EXAMPLE}")
    name, modules, lr = entry["name"], entry["modules"], number(f"The lr of {where}", entry["lr"])
    if not isinstance(name, str | int) or not str(name).strip() or not str(name).isprintable():
        raise ValueError(f"The name of {where} must be printable text, not {name!r}.")
    if isinstance(modules, str):
        modules = [module.strip() for module in modules.split(",")]
    if not (isinstance(modules, list | tuple) and modules and all(isinstance(m, str) and m for m in modules)):
        raise ValueError(f"The modules of {where} must be a list of module names, not {modules!r}. {_EXAMPLE}")
    if lr is None:
        raise ValueError(f"The lr of {where} is empty. {_EXAMPLE}")
    return RateGroup(str(name), tuple(modules), lr)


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
