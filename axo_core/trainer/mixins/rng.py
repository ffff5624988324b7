"""Restores every random generator at the point of the loop where the unbroken run had that state."""

import logging
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.data_loader import DataLoaderStateMixin
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from axo_core.checkpoint.generators import (
    Generator,
    ReadAhead,
    States,
    check_generator,
    load_generators,
    restore,
    save_generators,
)
from axo_core.checkpoint.records import DamagedCheckpointError, Record

logger = logging.getLogger(__name__)


class RngLoaderMixin(Trainer):
    """Saves and restores each rank's Python, numpy, torch and device generators, and those that are registered."""

    _rng_checkpoint: str | None = None  # the checkpoint being resumed, until its first step has its state
    _rng_is_current = False  # restored earlier than the Trainer asks for it
    _read_ahead: ReadAhead | None = None
    _rng_step = -1
    _save_at_epoch_end = False

    def register_generator(self, name: str, generator: Generator) -> None:
        """Have a torch, numpy or Python generator saved with each checkpoint, and restored on a resume."""
        check_generator(name, generator)
        self._generators[name] = generator
        if name in self._unclaimed_states:  # made on first use, after the run was restored
            restore(name, generator, self._unclaimed_states.pop(name))

    # Made on demand, so that a subclass may register before it calls `super().__init__`.
    @cached_property
    def _generators(self) -> dict[str, Generator]:
        return {}

    @cached_property
    def _unclaimed_states(self) -> Record:
        return {}

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        read_ahead = self._read_ahead.before_last_batch if self._read_ahead else None
        save_generators(Path(output_dir), self.args.process_index, self._generators, self.args.device, read_ahead)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader[object], resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, DataLoader[object]]:
        model, loader = cast(Any, super())._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._rng_checkpoint, self._rng_is_current = resume_from_checkpoint, False
        self._rng_step, self._save_at_epoch_end = self.state.global_step, False
        self._unclaimed_states.clear()
        self._read_ahead = ReadAhead.install(train_dataloader, self._generators)
        self.pop_callback(_RestoreBeforeEpoch)
        if resume_from_checkpoint is not None:
            self.callback_handler.callbacks.insert(0, _RestoreBeforeEpoch(self))
        return model, loader

    def get_resumed_dataloader(self, dataloader: DataLoader[object], num_batches: int) -> DataLoader[object]:
        resumed = super().get_resumed_dataloader(dataloader, num_batches)
        if self._read_ahead is not None and self._rng_checkpoint is not None:
            before = self._restore_generators(self._rng_checkpoint, warn=False)
            if before is not None and self._read_ahead.replay(resumed, before):
                self._rng_checkpoint, self._rng_is_current = None, True
        return resumed

    def get_batch_samples(
        self, epoch_iterator: Iterator[object], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        if self._rng_checkpoint is not None:
            # In mid-epoch the Trainer restores after this fetch, since starting an ordinary loader draws a seed that
            # the unbroken run drew long before. A loader with its own generator does not, nor does one that keeps its
            # own place, so what these draw for their batches can follow the restored state too.
            loader = self.callback_handler.train_dataloader
            has_own_generator = getattr(loader, "generator", None) is not None
            is_unwrapped = not isinstance(loader, DataLoaderStateMixin)
            self._rng_is_current = getattr(loader, "keeps_own_place", False) or (has_own_generator and is_unwrapped)
            if self._rng_is_current:
                self._restore_generators(self._rng_checkpoint, warn=False)
        if self._read_ahead is not None:
            self._read_ahead.note()
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not self._rng_is_current:
            self._restore_generators(checkpoint, warn=self._rng_checkpoint is None)
        self._rng_checkpoint, self._rng_is_current = None, False

    def _restore_generators(self, checkpoint: str, warn: bool) -> States | None:
        """Returns the states from before the batch that the loader had read ahead, if that batch drew."""
        rank, folder = self.args.process_index, Path(checkpoint)
        path = folder / (f"rng_state_{rank}.pth" if self.args.world_size > 1 else "rng_state.pth")
        try:
            super()._load_rng_state(checkpoint)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(
                f"{path} is corrupt, or holds something other than random states, and was not loaded. "
                "Resume from another checkpoint."
            ) from error
        states, read_ahead = load_generators(folder, rank, self.args.device)
        missing = [] if path.exists() else [f"rank {rank} ({path.name})"]
        for name, generator in self._generators.items():
            if name in states:
                restore(name, generator, states.pop(name))
            else:
                missing.append(f"generator {name!r}")
        self._unclaimed_states.update(states)
        if missing and warn:
            logger.warning(
                "%s has no random state for %s. Later draws, such as dropout, will differ from an unbroken run's.",
                checkpoint,
                " or ".join(missing),
            )
        return read_ahead

    def _maybe_log_save_evaluate(
        self,
        tr_loss: Tensor,
        grad_norm: Tensor | float | None,
        model: nn.Module,
        trial: Any,
        epoch: float,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # A resume from an epoch's last step starts the next epoch. So that step's save waits for the end of the epoch,
        # whose evaluation and callbacks may draw.
        follows_step = self.state.global_step != self._rng_step
        self._rng_step = self.state.global_step
        if not follows_step:
            self.control.should_save |= self._save_at_epoch_end
            self._save_at_epoch_end = False
        elif (self.state.epoch == epoch + 1 or self.control.should_epoch_stop) and self.args.save_strategy != "best":
            self._save_at_epoch_end, self.control.should_save = self.control.should_save, False
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)


@dataclass(eq=False, repr=False)
class _RestoreBeforeEpoch(TrainerCallback):
    """On an epoch's boundary the Trainer would restore only after the other callbacks have drawn."""

    trainer: RngLoaderMixin

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        if self.trainer._rng_checkpoint is not None:
            self.trainer._restore_generators(self.trainer._rng_checkpoint, warn=True)
            self.trainer._rng_is_current = True
