"""What a checkpoint records of its run's settings, so that a change on a resume takes effect or is refused."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import xxhash
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from axo_core.checkpoint.adapters import adapter_configs, saved_configs, under_own_names
from axo_core.checkpoint.records import read_record, write_record
from axo_core.checkpoint.tensors import trained_parameters
from axo_core.checkpoint.weights import mismatch

_RECORD = "settings.json"
# An adapter's weights mean something else if one of these changes. Each has peft's name, and the one to show.
_SCALE = {"r": "lora_r"} | {
    key: key
    for key in [
        "peft_type",
        "lora_alpha",
        "alpha",
        "scaling",
        "use_rslora",
        "use_dora",
        "rank_pattern",
        "alpha_pattern",
        "alora_invocation_tokens",
    ]
}
_PLACES = {key: f"lora_{key}" for key in ("target_modules", "target_parameters", "modules_to_save")}
_ARGUMENT_OF = {"lr": "learning_rate", "betas": "adam_beta1 and adam_beta2", "eps": "adam_epsilon"}
_NOT_HYPERPARAMETERS = ("params", "initial_lr", "name", "foreach", "fused", "capturable", "differentiable")


@dataclass
class RunSettings:
    """A run as it was set up, before any checkpoint was loaded. docs/checkpoints.md describes each field."""

    trained: list[str] = field(default_factory=list)
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    base: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_model(cls, model: nn.Module) -> Self:
        configs = {name: vars(config) for name, config in adapter_configs(model).items()}
        adapters = {
            name: {key: config[key] for key in _SCALE | _PLACES if key in config} for name, config in configs.items()
        }
        return cls(list(trained_parameters(model)), _as_json(adapters))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Of a checkpoint without the record, only the adapters' settings are known."""
        if not (folder / _RECORD).exists():
            return cls(adapters=saved_configs(folder))
        kinds = {"trained": list, "adapters": dict, "fixed": dict, "groups": list}
        record = read_record(folder / _RECORD, **kinds)
        return cls(**{name: record[name] for name in kinds}, base=record.get("base", {}))

    def save(self, folder: Path) -> None:
        write_record(folder / _RECORD, asdict(self))


def check_model(model: nn.Module, saved: RunSettings, folder: Path, same_trained: bool) -> None:
    """Refuse a model in which the checkpoint's weights, or with `same_trained` its optimizer state, would not fit."""
    now, adapters = RunSettings.of_model(model), under_own_names(model, saved.adapters)
    trained = saved.trained
    for old, new in zip(saved.adapters, adapters, strict=True):
        trained = [f"{name}.".replace(f".{old}.", f".{new}.")[:-1] for name in trained]
    # The same modules can be named in several ways, so their names are compared only to explain a difference.
    keys = _SCALE if trained == now.trained else _SCALE | _PLACES
    for name in now.adapters.keys() & adapters.keys():
        for key in (key for key in keys if key in adapters[name] and key in now.adapters[name]):
            values = now.adapters[name][key], adapters[name][key]
            ours, theirs = (sorted(value) if key in _PLACES and isinstance(value, list) else value for value in values)
            if ours != theirs and (ours or theirs):
                raise _cannot_change(keys[key], ours, theirs, folder)
    if same_trained and trained and set(trained) != set(now.trained):
        raise mismatch(folder, sorted(set(now.trained) - set(trained)), sorted(set(trained) - set(now.trained)))


def fixed_settings(args: Any, optimizer: Any, scheduler: Any) -> dict[str, Any]:
    """The settings whose saved state would silently replace a new value, or means nothing under one."""
    fixed = {
        "optim": getattr(args.optim, "value", args.optim),
        "optim_args": args.optim_args,
        "the optimizer": type(innermost(optimizer)).__name__,
        "the scheduler (lr_scheduler_type)": type(innermost(scheduler, "scheduler")).__name__,
        "lr_scheduler_kwargs": None if isinstance(scheduler, LambdaLR) else args.lr_scheduler_kwargs or None,
    }
    if args.metric_for_best_model is not None:
        fixed["metric_for_best_model"] = args.metric_for_best_model.removeprefix("eval_")
        fixed["greater_is_better"] = args.greater_is_better
    plain: dict[str, Any] = _as_json(fixed)
    return plain


def group_settings(model: nn.Module, optimizer: Any) -> list[dict[str, Any]]:
    """Each parameter group's hyperparameters, with `lr` before the schedule, and a digest of its parameters' order."""
    places = {id(parameter): place for place, parameter in enumerate(trained_parameters(model).values())}
    return [
        _hyperparameters(group)
        | {"params": xxhash.xxh3_64_hexdigest(str([places.get(id(p)) for p in group["params"]]).encode())}
        for group in optimizer.param_groups
    ]


def check_optimizer(now: RunSettings, saved: RunSettings, folder: Path) -> None:
    for key in (key for key in now.fixed if key in saved.fixed and now.fixed[key] != saved.fixed[key]):
        raise _cannot_change(key, now.fixed[key], saved.fixed[key], folder)
    if saved.groups and [group["params"] for group in now.groups] != [group["params"] for group in saved.groups]:
        raise ValueError(
            f"The optimizer's parameter groups are not those of {folder}. A resume can change the rates in lr_groups, "
            "embedding_lr and loraplus_lr_ratio, but not which parameters they cover."
        )


def apply_changes(now: RunSettings, saved: RunSettings, optimizer: Any, scheduler: Any, folder: Path) -> list[str]:
    """Give the loaded optimizer the hyperparameters that differ from the saved run's, and describe each change.

    Those that are the same stay as they were loaded, because a scheduler or a callback may have moved them.
    """
    changes: dict[str, str] = {}
    for index, (group, wanted) in enumerate(zip(optimizer.param_groups, now.groups, strict=True)):
        before = saved.groups[index] if saved.groups else _as_first_set(group, wanted, folder)
        for key in (key for key in wanted if key in before and wanted[key] != before[key]):
            old, new = before[key], wanted[key]
            changes.setdefault(key, f"{_ARGUMENT_OF.get(key, key)} is now {new} (was {old})")
            if key != "lr":
                group[key] = tuple(new) if isinstance(new, list) else new
                continue
            group["lr"] = group["lr"] * (new / old) if old else new
            if "initial_lr" in group:
                group["initial_lr"] = new
    if "lr" in changes:
        for each in (scheduler, *getattr(scheduler, "_schedulers", ())):
            if hasattr(each, "base_lrs"):
                each.base_lrs = [group["lr"] for group in now.groups]
            each._last_lr = [group["lr"] for group in optimizer.param_groups]
    follow_schedule(scheduler)
    return list(changes.values())


def follow_schedule(scheduler: Any) -> None:
    """The optimizer came back with the next rate of the saved schedule. If this run's differs, take that."""
    if getattr(scheduler, "last_batch_iteration", -1) >= 0:  # DeepSpeed's own
        scheduler.step(scheduler.last_batch_iteration)
    if not isinstance(scheduler, LambdaLR):
        return
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    rates = [rate * factor(scheduler.last_epoch) for rate, factor in pairs]
    if rates != scheduler._last_lr:
        scheduler._last_lr = rates
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def innermost(wrapped: Any, attribute: str = "optimizer") -> Any:
    """The optimizer or scheduler inside accelerate's and DeepSpeed's wrappers."""
    while (inner := getattr(wrapped, "__dict__", {}).get(attribute)) is not None:
        wrapped = inner
    return wrapped


def _as_first_set(group: Mapping[str, Any], wanted: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """What a loaded group tells of its first settings, where the checkpoint has no record of them."""
    loaded = _hyperparameters(group)
    if absent := sorted(wanted.keys() - loaded.keys() - {"params"}):
        raise ValueError(f"optim is not the optimizer of {folder}, whose state has no {absent[0]}. Put it back.")
    return {key: loaded[key] for key in ("weight_decay", "lr" if "initial_lr" in group else "") if key in loaded}


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in group.items() if key not in _NOT_HYPERPARAMETERS}
    if group.get("lr") is not None:
        settings["lr"] = float(group.get("initial_lr", group["lr"]))
    scalar = bool | int | float | str
    return {
        key: list(value) if isinstance(value, tuple | list) else value
        for key, value in settings.items()
        if all(isinstance(item, scalar) for item in (value if isinstance(value, tuple | list) else [value]))
    }


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda x: sorted(x) if isinstance(x, set) else type(x).__name__))


def _cannot_change(key: str, ours: Any, theirs: Any, folder: Path) -> ValueError:
    return ValueError(
        f"{key} is {ours}, but {folder} was trained with {theirs}. Resume with that value, or start a new run in "
        "another output_dir."
    )
