"""Learning-rate schedules, each a factor on every parameter group's own rate."""

import math
from collections.abc import Callable
from functools import partial

from axo_core.options import number

ALTERNATES = ("rex", "one_cycle")
# Where torch's OneCycleLR starts and ends by default, relative to its peak.
_CYCLE_START, _CYCLE_END = 1 / 25, 1 / 25 / 1e4


class Schedule:
    """The fields of `SchedulerOptions`, read from any arguments object and checked. Those that it lacks are off."""

    def __init__(self, args: object) -> None:
        floor, constant = "cosine_min_lr_ratio", "cosine_constant_lr_ratio"
        self.lr_quadratic_warmup = bool(getattr(args, "lr_quadratic_warmup", False))
        self.cosine_min_lr_ratio = number(floor, getattr(args, floor, None), at_most=1)
        self.cosine_constant_lr_ratio = number(constant, getattr(args, constant, None), positive=True, at_most=1)
        self.alternate_lr_scheduler_type = alternate = getattr(args, "alternate_lr_scheduler_type", None)
        if alternate is not None and alternate not in ALTERNATES:
            raise ValueError(
                f"alternate_lr_scheduler_type={alternate!r} is unknown. Use {' or '.join(ALTERNATES)}; "
                "the other schedules are chosen with lr_scheduler_type."
            )
        stock = getattr(args, "lr_scheduler_type", "cosine")
        kind = alternate or getattr(stock, "value", stock)
        for name in self.in_use():
            serves = ("cosine", "rex") if name == "cosine_min_lr_ratio" else ("cosine",)
            if name != "alternate_lr_scheduler_type" and kind not in serves:
                chosen = "alternate_lr_scheduler_type" if alternate else "lr_scheduler_type"
                raise ValueError(
                    f"{name} has no effect with {chosen}={kind!r}. Choose {' or '.join(serves)}, or remove {name}."
                )
        if self.lr_quadratic_warmup and not getattr(args, "warmup_steps", 1):
            raise ValueError("lr_quadratic_warmup has no effect without a warm-up. Set warmup_steps, or remove it.")
        if self.in_use() and getattr(args, "lr_scheduler_kwargs", None):
            raise ValueError(f"lr_scheduler_kwargs has no effect with {self.in_use()[0]}. Remove one of them.")

    def in_use(self) -> list[str]:
        """The names of the options that are on."""
        return [name for name, value in vars(self).items() if value is not None and value is not False]

    def factor(self, warmup: int, total: int) -> Callable[[int], float]:
        """The factor as a function of the update, counted from 0, in a run of `total` updates."""
        floor = self.cosine_min_lr_ratio or 0.0
        if self.alternate_lr_scheduler_type == "one_cycle":
            return partial(_one_cycle, warmup, total)
        if self.alternate_lr_scheduler_type == "rex":
            return partial(_warm_up_and_decay, _rex, warmup, total, floor, 1)
        end = total
        if self.cosine_constant_lr_ratio is not None:
            end = math.floor(self.cosine_constant_lr_ratio * total + 1e-9)  # 0.29 * 100 falls just short of 29
            if end <= warmup:
                raise ValueError(
                    f"cosine_constant_lr_ratio={self.cosine_constant_lr_ratio} ends the decay at step {end} of "
                    f"{total}, but the warm-up lasts until step {warmup}. Raise it, or lower warmup_steps."
                )
        return partial(_warm_up_and_decay, _half_cosine, warmup, end, floor, 2 if self.lr_quadratic_warmup else 1)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _rex(progress: float) -> float:
    left = 1 - progress
    return left / (0.1 + 0.9 * left)


def _warm_up_and_decay(
    shape: Callable[[float], float], warmup: int, end: int, floor: float, power: int, step: int
) -> float:
    if step < warmup:
        return math.pow(step / warmup, power)
    return floor + (1 - floor) * shape(min(1.0, (step - warmup) / max(1, end - warmup)))


def _one_cycle(warmup: int, total: int, step: int) -> float:
    """The rates of torch's OneCycleLR.

    The class itself would overwrite the optimizer's momentum and each group's initial rate, so that a second
    `train()` peaks 25 times too low, and it divides by zero for a warm-up of one step.
    """
    peak = warmup - 1
    if step < peak:
        return 1 - (1 - _CYCLE_START) * _half_cosine(step / peak)
    return _CYCLE_END + (1 - _CYCLE_END) * _half_cosine(min(1.0, (step - peak) / max(1, total - warmup)))
