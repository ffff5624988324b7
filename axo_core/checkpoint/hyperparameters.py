"""An optimizer's hyperparameters across a resume: loading its state brings back the old ones, which may be outdated."""

from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers.trainer import SCHEDULER_NAME

from axo_core.checkpoint.records import Record
from axo_core.checkpoint.tensors import trained_parameters

_ARGUMENT_OF = {"lr": "learning_rate", "betas": "adam_beta1 and adam_beta2", "eps": "adam_epsilon"}
_NOT_HYPERPARAMETERS = ("params", "initial_lr", "name", "foreach", "fused", "capturable", "differentiable")


def group_settings(model: nn.Module, optimizer: Optimizer) -> list[Record]:
    """Each parameter group's hyperparameters, with `lr` before the schedule, and a digest of its parameters' order."""
    index_of = {id(parameter): index for index, parameter in enumerate(trained_parameters(model).values())}
    groups = []
    for group in optimizer.param_groups:
        indices = [index_of.get(id(parameter)) for parameter in group["params"]]
        groups.append(_hyperparameters(group) | {"params": xxhash.xxh3_64_hexdigest(str(indices).encode())})
    return groups


def apply_changes(
    now: list[Record], saved: list[Record], optimizer: Optimizer, scheduler: Any, folder: Path
) -> list[str]:
    """Give the loaded optimizer the hyperparameters that differ from the saved run's, and describe each change.

    Those that are the same stay as they were loaded, because a scheduler or a callback may have moved them.
    """
    changes: dict[str, str] = {}
    for index, (group, wanted) in enumerate(zip(optimizer.param_groups, now, strict=True)):
        before = saved[index] if saved else _as_first_set(group, wanted, folder)
        for key in (key for key in wanted if key in before and wanted[key] != before[key]):
            old, new = before[key], wanted[key]
            changes.setdefault(key, f"{_ARGUMENT_OF.get(key, key)} is now {new} (was {old})")
            if key == "lr":
                _rescale_rate(group, old, new)
            else:
                group[key] = tuple(new) if isinstance(new, list) else new
    if "lr" in changes:
        for schedule in (scheduler, *getattr(scheduler, "_schedulers", ())):
            if hasattr(schedule, "base_lrs"):
                schedule.base_lrs = [group["lr"] for group in now]
            schedule._last_lr = [group["lr"] for group in optimizer.param_groups]
    follow_schedule(scheduler)
    return list(changes.values())


def follow_schedule(scheduler: Any) -> None:
    """The optimizer came back with the next rate of the saved schedule. If this run's differs, take that."""
    if isinstance(scheduler, LambdaLR):
        schedules = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        rates = [base_rate * factor(scheduler.last_epoch) for base_rate, factor in schedules]
        if rates != scheduler._last_lr:
            scheduler._last_lr = rates
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
    elif getattr(scheduler, "last_batch_iteration", -1) >= 0:  # DeepSpeed's own
        scheduler.step(scheduler.last_batch_iteration)


def is_stateless(optimizer: object) -> bool:
    return type(optimizer) is SGD and not any(group["momentum"] for group in optimizer.param_groups)


def load_schedule(optimizer: Any, scheduler: Any, folder: Path) -> None:
    """Load the scheduler alone, and give the optimizer the rates that it had set last."""
    state = torch.load(folder / SCHEDULER_NAME, weights_only=True)
    scheduler.load_state_dict(state)
    for group, rate in zip(optimizer.param_groups, state.get("_last_lr", ()), strict=False):
        group["lr"] = rate


def _rescale_rate(group: Record, old: float, new: float) -> None:
    """The group keeps its place in the schedule, under a new peak."""
    group["lr"] = group["lr"] * (new / old) if old else new
    if "initial_lr" in group:
        group["initial_lr"] = new


def _as_first_set(group: Record, wanted: Record, folder: Path) -> Record:
    """What a loaded group tells of its first settings, where the checkpoint has no record of them."""
    loaded = _hyperparameters(group)
    absent = wanted.keys() - loaded.keys() - {"params"}
    if absent:
        raise ValueError(f"optim is not the optimizer of {folder}, whose state has no {min(absent)}. Put it back.")
    known = ("weight_decay", "lr") if "initial_lr" in group else ("weight_decay",)
    return {key: loaded[key] for key in known if key in loaded}


def _hyperparameters(group: Record) -> Record:
    """The group's settings that are scalars or lists of scalars."""
    settings = {key: list(value) if isinstance(value, tuple) else value for key, value in group.items()}
    if group.get("lr") is not None:
        settings["lr"] = float(group["initial_lr" if "initial_lr" in group else "lr"])
    return {key: value for key, value in settings.items() if key not in _NOT_HYPERPARAMETERS and _is_plain(value)}


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, bool | int | float | str) for item in items)
