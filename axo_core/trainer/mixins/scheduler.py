"""More learning-rate schedules."""

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import Trainer
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from axo_core.optim.ownership import require_own
from axo_core.optim.schedules import Schedule
from axo_core.options import option


@dataclass
class SchedulerOptions:
    """The options of `SchedulerMixin`. Combine them with a `TrainingArguments` class by inheriting from both."""

    lr_quadratic_warmup: bool = option(False, "Warm up along a parabola instead of a line. Needs the cosine schedule.")
    cosine_min_lr_ratio: float | None = option(
        None, "The share of each group's rate at which the cosine or rex schedule ends."
    )
    cosine_constant_lr_ratio: float | None = option(
        None, "The share of the run after which the cosine has reached its minimum, and stays there."
    )
    alternate_lr_scheduler_type: str | None = option(None, "rex or one_cycle. Overrides lr_scheduler_type.")

    def __post_init__(self) -> None:
        getattr(super(), "__post_init__", lambda: None)()
        Schedule(self)


class SchedulerMixin(Trainer):
    """Builds the schedule of `SchedulerOptions`, or leaves it to the Trainer if none of them is set."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options = Schedule(self.args).in_use()
        if options:
            require_own(self, "scheduler", options)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        schedule = Schedule(self.args)
        if self.lr_scheduler is None and schedule.in_use():
            target: Any = self.optimizer if optimizer is None else optimizer
            if isinstance(getattr(target, "optimizer", target), LayerWiseDummyOptimizer):
                raise ValueError(
                    f"{', '.join(schedule.in_use())} would have no effect on a layer-wise optimizer. Use the same "
                    "optim without _layerwise, or a plain lr_scheduler_type."
                )
            factor = schedule.factor(self.args.get_warmup_steps(num_training_steps), num_training_steps)
            self.lr_scheduler = LambdaLR(target, factor)
            self._created_lr_scheduler = True  # so that the next train() starts a new one
        return super().create_scheduler(num_training_steps, optimizer)
