"""Follows a run through its data: the position that a checkpoint stores, and what a resume makes of it."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from transformers import TrainerState, TrainingArguments

from axo_core.batch.dataset import PackedDataset
from axo_core.batch.stream import PackedStream
from axo_core.checkpoint.cursors import Cursor, Rest
from axo_core.checkpoint.fingerprint import difference, fingerprint, matches_before_corrections, resume_advice
from axo_core.checkpoint.manifest import TRAINER_STATE
from axo_core.checkpoint.position import Position
from axo_core.checkpoint.records import Record
from axo_core.packing import MultipackBatchSampler

logger = logging.getLogger(__name__)


@dataclass
class Epoch:
    """An epoch in training. At step `first_step`, `rest.done` of its batches and `share` of its samples were done."""

    number: int
    rest: Rest
    first_step: int
    share: float = 0.0


@dataclass
class DataProgress:
    """One run's way through the loader of `cursor`."""

    cursor: Cursor
    args: TrainingArguments
    planned_steps: int  # the run's length under the present settings, had it never been resumed
    counts_groups: bool  # whether a sample is a pair or a group of responses
    epoch: Epoch | None = None  # the one in training
    resumed: Epoch | None = None  # the one that a checkpoint's position has led into

    def resume(self, folder: Path, epochs: int, steps_per_epoch: int) -> tuple[int, int]:
        """Go to the checkpoint's position. Returns the run's numbers of epochs and of steps, as they are from there."""
        saved = TrainerState.load_from_json(str(folder / TRAINER_STATE))
        position, max_steps = Position.load(folder), self.planned_steps
        if position is None:
            if self.cursor.length() and abs((saved.epoch or 0) * steps_per_epoch - saved.global_step) >= 1:
                logger.warning(
                    "%s does not record which samples are done, and its epochs had another length. Some samples will "
                    "be repeated or left out in this epoch.",
                    folder,
                )
            return epochs, max_steps
        self.epoch = self.resumed = epoch = self._seek(position, saved, folder)
        if epoch.rest.length is None:
            return epochs, max_steps
        steps_left = math.ceil((epoch.rest.length - epoch.rest.done) / self.args.gradient_accumulation_steps)
        step_at_epoch_end = saved.global_step + steps_left
        if self.args.max_steps > 0:
            later_epochs = max(0, math.ceil((max_steps - step_at_epoch_end) / steps_per_epoch))
            epochs = epoch.number + 1 + later_epochs
            return min(epochs, getattr(self.args, "max_epochs", None) or epochs), max_steps
        later_steps = self.planned_steps - (epoch.number + 1) * steps_per_epoch
        max_steps = max(saved.global_step, step_at_epoch_end + later_steps)
        if position.planned_steps == self.planned_steps and not epoch.rest.planned_anew:
            max_steps = max(max_steps, saved.max_steps)  # An epoch that a callback cut left the total alone.
        return epochs, max_steps

    def begin(self, number: int, step: int) -> int | None:
        """Start or take up an epoch. Returns its number of batches, if a resume has set that."""
        self.cursor.begin(number)
        if self.epoch is None or number != self.epoch.number:
            self.epoch = Epoch(number, Rest(0, self.cursor.length()), step)
        return self.epoch.rest.length if self.epoch is self.resumed else None

    def position(self, step: int, epoch_is_cut: bool) -> Position:
        """Where the run stands after `step`. An epoch that is over, or cut, stands for the start of the next."""
        epoch = self.epoch
        assert epoch is not None
        batches = epoch.rest.done + (step - epoch.first_step) * self.args.gradient_accumulation_steps
        if epoch_is_cut or batches >= (epoch.rest.length or math.inf):
            return Position(epoch.number + 1, 0, self._fingerprint, self.planned_steps)
        position = Position(epoch.number, batches, self._fingerprint, self.planned_steps, share=epoch.share)
        if batches or epoch.share:
            self.cursor.mark(position)
        return position

    def _seek(self, position: Position, saved: TrainerState, folder: Path) -> Epoch:
        step, whole = saved.global_step, Rest(0, self.cursor.length())
        if not self.args.ignore_data_skip:
            self._check_data(position.data, folder)
        if self.args.ignore_data_skip or not (position.batches or position.samples):
            return Epoch(position.epoch, whole, step)
        self.cursor.begin(position.epoch)
        rest = self.cursor.seek(position, self.args.gradient_accumulation_steps)
        if rest.length is not None and rest.length <= rest.done:  # `dataloader_drop_last` leaves out what was left
            return Epoch(position.epoch + 1, whole, step)
        if not rest.planned_anew:
            return Epoch(position.epoch, rest, step, position.share)
        if self.args.process_index == 0:
            logger.warning(
                "The batches are not those of %s, so the epoch goes on with its unseen samples in %d new ones.",
                folder,
                rest.length,
            )
        return Epoch(position.epoch, rest, step, share=(saved.epoch or 0) % 1)

    def _check_data(self, saved: Record, folder: Path) -> None:
        change = difference(saved, self._fingerprint)
        if change and not matches_before_corrections(saved, self._dataset()):
            raise ValueError(
                f"The training data has changed since {folder} was saved: {change}. Put back the data, the "
                "tokenizer and max_seq_length as they were, or set ignore_data_skip=True to keep the weights and the "
                "optimizer and start this epoch again on the new data." + resume_advice(saved, self._dataset())
            )
        if change and self.args.process_index == 0:
            logger.warning(
                "%s was trained on the labels of an earlier release, which differ under this chat template or "
                "where the data marks what to train. The samples are the same, and the run goes on with the "
                "corrected labels.",
                folder,
            )

    @cached_property
    def _fingerprint(self) -> Record:
        sampler = getattr(self.cursor.loader, "batch_sampler", None)
        # A sampler's lengths of groups are capped at a row, so they change with the batch size.
        lengths = sampler.lengths if isinstance(sampler, MultipackBatchSampler) and not self.counts_groups else None
        return fingerprint(self._dataset(), lengths)

    def _dataset(self) -> object:
        """The user's data, from under the loader's wrappers."""
        dataset = getattr(self.cursor.loader, "dataset", None)
        if isinstance(dataset, PackedStream):
            return dataset.source
        return dataset.dataset if isinstance(dataset, PackedDataset) else dataset
