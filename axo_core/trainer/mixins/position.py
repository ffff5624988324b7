"""Takes the epoch and the place in it from the checkpoint, where the Trainer would derive them from the step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from axo_core.checkpoint.cursors import Rest, cursor_for
from axo_core.checkpoint.hyperparameters import follow_schedule
from axo_core.checkpoint.progress import DataProgress, Epoch


class DataPositionMixin(Trainer):
    """Saves which samples of the epoch are done, and continues with the others, also under other settings.

    A training loader with the attribute `keeps_own_place = True` is left alone.
    """

    _data_progress: DataProgress | None = None
    _resuming: str | None = None
    _is_starting = False

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: TrainingArguments | None = None,
        resume_from_checkpoint: str | None = None,
        *more: Any,
        **kwargs: Any,
    ) -> TrainOutput:
        self._resuming, self._is_starting, self._data_progress = resume_from_checkpoint, True, None
        try:
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, *more, **kwargs)
        finally:
            self._is_starting = False
            self.pop_callback(_CountFromShare)

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: DataLoader[object]
    ) -> tuple[int, int, int, int, int, int | None, int]:
        values = super().set_initial_training_values(args, dataloader)
        # Anyone may call this to learn the counts. DeepSpeed's own sequence parallelism multiplies the batches later,
        # so there the Trainer's count stands.
        if not self._is_starting or self.get_sp_size() > 1 or getattr(dataloader, "keeps_own_place", False):
            return values
        epochs, steps_per_epoch, max_steps = values[0], values[1], values[-1]
        cursor = cursor_for(dataloader, f"batches of {self._train_batch_size} on {args.world_size} rank(s)")
        counts_groups = getattr(self, "_counts_groups", False)
        self._data_progress = DataProgress(cursor, args, max_steps, counts_groups)
        if self._resuming is not None:
            epochs, max_steps = self._data_progress.resume(Path(self._resuming), epochs, steps_per_epoch)
        return epochs, *values[1:-1], max_steps

    def _init_training_state(self, *args: object, **kwargs: object) -> tuple[int, int]:
        number, done = super()._init_training_state(*args, **kwargs)
        self._is_starting, progress = False, self._data_progress
        if progress is None:
            return number, done
        by_step = Epoch(number, Rest(done, progress.cursor.length()), self.state.global_step)
        progress.epoch = epoch = progress.resumed or by_step
        if epoch.share:
            self.callback_handler.callbacks.insert(0, _CountFromShare(epoch))
        return epoch.number, epoch.rest.done

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            follow_schedule(getattr(self.lr_scheduler, "scheduler", self.lr_scheduler))  # the total may have changed

    def _run_epoch(self, *args: object, **kwargs: Any) -> None:
        batches = self._data_progress.begin(kwargs["epoch"], self.state.global_step) if self._data_progress else None
        if batches is not None:
            steps = math.ceil(batches / self.args.gradient_accumulation_steps)
            kwargs |= {"steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
        cast(Any, super())._run_epoch(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: DataLoader[object], num_batches: int) -> DataLoader[object]:
        if self._data_progress is not None and self._data_progress.cursor.skip(num_batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(
        self, epoch_iterator: Iterator[object], num_batches: int, device: torch.device
    ) -> tuple[list[Any], torch.Tensor | int | None]:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches:  # The Trainer would go on asking a stream that has run out, up to `max_steps` times.
            self.control.should_epoch_stop = True
        return batches, items

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._data_progress is not None and self.args.should_save:
            position = self._data_progress.position(self.state.global_step, self.control.should_epoch_stop)
            position.save(Path(output_dir))


@dataclass(eq=False)
class _CountFromShare(TrainerCallback):
    """The Trainer takes the new batches of a partly done epoch for all of it, so `state.epoch` would fall back."""

    epoch: Epoch

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        end = self.epoch.number + 1
        if state.epoch < end:
            state.epoch = end - (end - state.epoch) * (1 - self.epoch.share)
