"""Refuses options when something other than the trainer builds the optimizer or the scheduler."""

from typing import Literal

from transformers import Trainer


def require_own(trainer: Trainer, part: Literal["optimizer", "scheduler"], options: list[str]) -> None:
    """Raise unless `trainer`, just initialised, will build `part` itself."""
    if (trainer.optimizer if part == "optimizer" else trainer.lr_scheduler) is not None:
        raise ValueError(
            f"{', '.join(options)} would have no effect on the {part} passed in `optimizers`. Leave the {part} to "
            "the trainer (optimizer_cls_and_kwargs chooses an optimizer class), or remove the options."
        )
    require_no_deepspeed_section(trainer, part, options)


def require_no_deepspeed_section(trainer: Trainer, section: str, options: list[str]) -> None:
    if trainer.is_deepspeed_enabled and section in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
        raise ValueError(
            f'{", ".join(options)} would have no effect: the "{section}" section of the DeepSpeed config takes '
            f"over the learning rates. Remove that section, and the trainer builds the {section}."
        )
