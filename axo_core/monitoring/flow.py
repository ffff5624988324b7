"""Decides how a run ends."""

import math
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from axo_core.monitoring.callback import MonitorCallback


class FlowCallback(MonitorCallback):
    """Has the last step logged, evaluated and saved once, unless that strategy is `no`, and stops at `max_epochs`.

    A stop that a signal or another callback asks for only gets the log: there may be no time to evaluate.
    """

    def __init__(self, max_epochs: int | None = None) -> None:
        check_max_epochs(max_epochs)
        self.max_epochs = max_epochs
        self._step = self._epoch_began_at = self._evaluated = self._saved = 0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        limit = self.max_epochs
        if limit is not None and limit <= (state.epoch or 0) < state.num_train_epochs:
            # The loop asks whether to stop only after it has trained another step.
            raise ValueError(
                f"The checkpoint is at epoch {state.epoch:g}, so max_epochs={limit} leaves nothing to train. "
                "Raise max_epochs, or resume from an earlier checkpoint."
            )
        super().on_train_begin(args, state, control, **kwargs)
        self._step = self._evaluated = self._saved = state.global_step
        loader: Any = kwargs.get("train_dataloader")
        if limit is not None and self.meter is not None and has_length(loader):
            steps_an_epoch = math.ceil(len(loader) / args.gradient_accumulation_steps)
            steps_left = max(round((limit - (state.epoch or 0)) * steps_an_epoch), 0)
            self.meter.last_step = min(state.max_steps, state.global_step + steps_left)

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._epoch_began_at = state.global_step

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._step = state.global_step
        is_last = self._is_last(state, state.epoch or 0)
        control.should_log |= is_last and args.logging_strategy != "no"  # now, so that the last checkpoint holds it
        # Under `best` an evaluation overrules the wish to save. Evaluating now leaves the epoch's end free to save.
        if args.save_strategy == "best" and args.eval_strategy != "no" and is_last:
            control.should_evaluate = True
        super().on_step_end(args, state, control, **kwargs)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_evaluate(args, state, control, **kwargs)
        self._evaluated = self._step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        super().on_save(args, state, control, **kwargs)
        self._saved = self._step

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_epoch_end(args, state, control, **kwargs)
        step, epoch = state.global_step, state.epoch or 0
        ran_dry = control.should_training_stop and step == self._epoch_began_at
        cut_short = control.should_training_stop and not ran_dry
        # A stream's epoch ends at a fraction, since its length is unknown.
        if ran_dry or self._is_last(state, epoch if cut_short else math.ceil(epoch)):
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy != "no"
            control.should_save |= args.save_strategy != "no"
        if control.should_training_stop:
            control.should_log |= args.logging_strategy != "no"  # the Trainer logs no step twice
            control.should_evaluate &= self._evaluated != step
            control.should_save &= self._saved != step

    def _is_last(self, state: TrainerState, epochs_done: float) -> bool:
        epochs = min(state.num_train_epochs, self.max_epochs or math.inf)
        return state.global_step >= state.max_steps or epochs_done >= epochs


def check_max_epochs(max_epochs: object) -> None:
    is_whole = isinstance(max_epochs, int | float) and max_epochs >= 1 and max_epochs % 1 == 0
    if max_epochs is not None and (isinstance(max_epochs, bool) or not is_whole):
        raise ValueError(
            f"max_epochs={max_epochs!r} is not a whole number of at least 1. "
            "For part of an epoch, set num_train_epochs or max_steps."
        )
