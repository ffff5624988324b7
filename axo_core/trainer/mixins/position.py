"""Takes the epoch and the place in it from the checkpoint, where the Trainer would derive them from the step."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from axo_core.batch.dataset import PackedDataset
from axo_core.batch.stream import PackedStream
from axo_core.checkpoint.cursors import Cursor, Rest, cursor_for
from axo_core.checkpoint.fingerprint import difference, fingerprint, matches_before_corrections, resume_advice
from axo_core.checkpoint.manifest import TRAINER_STATE
from axo_core.checkpoint.position import Position
from axo_core.checkpoint.settings import follow_schedule
from axo_core.packing import MultipackBatchSampler

logger = logging.getLogger(__name__)


@dataclass
class _Epoch:
    """The epoch in hand. At step `first_step`, `rest.done` of its batches and `share` of its samples were done."""

    number: int
    rest: Rest
    first_step: int
    share: float = 0.0


class DataPositionMixin(Trainer):
    """Saves which samples of the epoch are done, and continues with the others, also under other settings."""

    _cursor: Cursor | None = None
    _resuming: str | None = None
    _resumed_epoch: _Epoch | None = None
    _data_fingerprint: dict[str, Any] | None = None
    _is_starting = False

    def _inner_training_loop(
        self, batch_size: Any = None, args: Any = None, resume_from_checkpoint: Any = None, *more: Any, **kwargs: Any
    ) -> Any:
        self._resuming, self._is_starting = resume_from_checkpoint, True
        self._data_fingerprint = None  # the trainer may have been given other data since its last run
        try:
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, *more, **kwargs)
        finally:
            self._is_starting = False
            self.pop_callback(_CountFromShare)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not self._is_starting:  # Anyone may call this to learn the counts.
            return values
        epochs, steps_an_epoch, *middle, max_steps = values
        self._planned_steps = max_steps
        self._cursor = cursor_for(dataloader, f"batches of {self._train_batch_size} on {args.world_size} rank(s)")
        self._resumed_epoch, self._data_fingerprint = None, None
        # DeepSpeed's own sequence parallelism multiplies the batches later, so there the Trainer's count stands.
        if self.get_sp_size() > 1 or getattr(dataloader, "keeps_own_place", False):
            self._cursor = None
        if self._resuming is None or self._cursor is None:
            return values
        saved = TrainerState.load_from_json(str(Path(self._resuming, TRAINER_STATE)))
        if (position := Position.load(Path(self._resuming))) is None:
            if self._cursor.length() and abs((saved.epoch or 0) * steps_an_epoch - saved.global_step) >= 1:
                logger.warning(
                    "%s does not record which samples are done, and its epochs had another length. Some samples will "
                    "be repeated or left out in this epoch.",
                    self._resuming,
                )
            return values
        self._resumed_epoch = epoch = self._seek(self._cursor, position, saved)
        if epoch.rest.length is not None:
            steps_left = math.ceil((epoch.rest.length - epoch.rest.done) / args.gradient_accumulation_steps)
            step_at_its_end = saved.global_step + steps_left
            if args.max_steps > 0:
                epochs = epoch.number + 1 + max(0, math.ceil((max_steps - step_at_its_end) / steps_an_epoch))
                epochs = min(epochs, getattr(args, "max_epochs", None) or epochs)
            else:
                max_steps = max(saved.global_step, step_at_its_end + max_steps - (epoch.number + 1) * steps_an_epoch)
                if position.planned_steps == self._planned_steps and not epoch.rest.planned_anew:
                    max_steps = max(max_steps, saved.max_steps)  # An epoch that a callback cut left the total alone.
        return epochs, steps_an_epoch, *middle, max_steps

    def _seek(self, cursor: Cursor, position: Position, saved: TrainerState) -> _Epoch:
        step, whole = saved.global_step, Rest(0, cursor.length())
        if self.args.ignore_data_skip:
            return _Epoch(position.epoch, whole, step)
        change = difference(position.data, self._fingerprint(cursor))
        if change and matches_before_corrections(position.data, _dataset_of(cursor)):
            if self.is_world_process_zero():
                logger.warning(
                    "%s was trained on the labels of an earlier release, which differ under this chat template or "
                    "where the data marks what to train. The samples are the same, and the run goes on with the "
                    "corrected labels.",
                    self._resuming,
                )
        elif change:
            raise ValueError(
                f"The training data has changed since {self._resuming} was saved: {change}. Put back the data, the "
                "tokenizer and max_seq_length as they were, or set ignore_data_skip=True to keep the weights and the "
                "optimizer and start this epoch again on the new data."
                + resume_advice(position.data, _dataset_of(cursor))
            )
        if not position.batches and not position.samples:
            return _Epoch(position.epoch, whole, step)
        cursor.begin(position.epoch)
        rest = cursor.seek(position, self.args.gradient_accumulation_steps)
        if rest.length is not None and rest.length <= rest.done:  # `dataloader_drop_last` leaves out what was left
            return _Epoch(position.epoch + 1, whole, step)
        if not rest.planned_anew:
            return _Epoch(position.epoch, rest, step, position.share)
        if self.is_world_process_zero():
            logger.warning(
                "The batches are not those of %s, so the epoch goes on with its unseen samples in %d new ones.",
                self._resuming,
                rest.length,
            )
        return _Epoch(position.epoch, rest, step, share=(saved.epoch or 0) % 1)

    def _fingerprint(self, cursor: Cursor) -> dict[str, Any]:
        if self._data_fingerprint is None:
            # A sampler's lengths of pairs are capped at a row, so they change with the batch size.
            pairs = getattr(self.args, "trains_on_groups", False) or getattr(self, "_axo_objective", None)
            pairs = pairs or getattr(self, "_counts_groups", False)
            sampler = getattr(cursor.loader, "batch_sampler", None)
            lengths = sampler.lengths if isinstance(sampler, MultipackBatchSampler) and not pairs else None
            self._data_fingerprint = fingerprint(_dataset_of(cursor), lengths)
        return self._data_fingerprint

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        number, done = super()._init_training_state(*args, **kwargs)
        self._is_starting = False
        length = self._cursor.length() if self._cursor else None
        self._epoch_in_hand = epoch = self._resumed_epoch or _Epoch(number, Rest(done, length), self.state.global_step)
        if epoch.share:
            self.callback_handler.callbacks.insert(0, _CountFromShare(epoch))
        return epoch.number, epoch.rest.done

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            follow_schedule(getattr(self.lr_scheduler, "scheduler", self.lr_scheduler))  # the total may have changed

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._cursor is not None:
            number, accumulation = kwargs["epoch"], self.args.gradient_accumulation_steps
            self._cursor.begin(number)
            if number != self._epoch_in_hand.number:
                self._epoch_in_hand = _Epoch(number, Rest(0, self._cursor.length()), self.state.global_step)
            elif self._resumed_epoch is not None and (length := self._resumed_epoch.rest.length) is not None:
                kwargs |= {"steps_in_epoch": length, "num_update_steps_per_epoch": math.ceil(length / accumulation)}
        cast(Any, super())._run_epoch(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._cursor is not None and self._cursor.skip(num_batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if not batches:  # The Trainer would go on asking a stream that has run out, up to `max_steps` times.
            self.control.should_epoch_stop = True
        return batches, items

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._cursor is None or not self.args.should_save:
            return
        epoch = self._epoch_in_hand
        batches = epoch.rest.done + (self.state.global_step - epoch.first_step) * self.args.gradient_accumulation_steps
        position = Position(epoch.number + 1, 0, self._fingerprint(self._cursor), self._planned_steps)
        if not (self.control.should_epoch_stop or batches >= (epoch.rest.length or math.inf)):
            position.epoch, position.batches, position.share = epoch.number, batches, epoch.share
            if batches or epoch.share:
                self._cursor.mark(position)
        position.save(Path(output_dir))


def _dataset_of(cursor: Cursor) -> Any:
    dataset = getattr(cursor.loader, "dataset", None)
    if isinstance(dataset, PackedStream):
        return dataset.source
    return dataset.dataset if isinstance(dataset, PackedDataset) else dataset


class _CountFromShare(TrainerCallback):
    """The Trainer takes the new batches of a partly done epoch for all of it, so `state.epoch` would fall back."""

    def __init__(self, epoch: _Epoch) -> None:
        self.epoch = epoch

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        end = self.epoch.number + 1
        if state.epoch < end:
            state.epoch = end - (end - state.epoch) * (1 - self.epoch.share)
