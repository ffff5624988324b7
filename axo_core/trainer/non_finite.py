"""A step whose loss or gradient is not finite changes nothing, and several in a row end the run.

torch's fused Adam, the default optimizer, skips a step on the device, and the host learns of it a step later. So a
healthy step has no host sync. Any other optimizer, and an fp16 loss scale, must be told by the host.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from axo_core.checkpoint.folders import whole_checkpoints
from axo_core.checkpoint.records import read_record, write_record
from axo_core.checkpoint.settings import innermost

logger = logging.getLogger(__name__)
_RECORD = "non_finite.json"


class _Verdict:
    """Whether a step was not finite. It is copied to the host without waiting for the device."""

    def __init__(self, step: int, bad: Tensor) -> None:
        self.step, self._copied = step, None
        self._bad = bad.to("cpu", non_blocking=bad.is_cuda)
        if bad.is_cuda:
            self._copied = torch.cuda.current_stream(bad.device).record_event()

    def read(self) -> bool:
        if self._copied is not None:
            self._copied.synchronize()  # it waits for this step alone, not for what was queued since
        return bool(self._bad.numpy())


class NonFiniteGuard(TrainerCallback):
    """One `train()`'s skipped steps. Call `judge` before each optimizer step, and `mark` and `check` at a log.

    Args:
        optimizer: accelerate's.
        running_loss: gives the Trainer's sum of the losses since the last log.
    """

    def __init__(
        self, limit: int, accelerator: Accelerator, optimizer: Any, running_loss: Callable[[], Tensor], run_dir: Path
    ) -> None:
        self.accelerator, self.optimizer = accelerator, optimizer
        self.running_loss, self.run_dir = running_loss, run_dir
        self._deepspeed = getattr(getattr(accelerator, "deepspeed_engine_wrapped", None), "engine", None)
        by_layer = isinstance(innermost(optimizer), LayerWiseDummyOptimizer)
        self._updates_in_backward = self._deepspeed is not None or by_layer or accelerator.has_lomo_optimizer
        self.limit = 1 if self._updates_in_backward else limit
        self.in_a_row = self.skipped = self._unlogged = 0
        self._pending: _Verdict | None = None
        self._finite_loss: Tensor | float = 0.0  # the running loss before this step
        self._undo: Callable[[], None] | None = None

    def on_step_begin(self, args: object, state: TrainerState, *more: object, **kwargs: object) -> None:
        self.check(state.global_step)  # if a callback has kept the last step from being logged
        self._finite_loss = self.running_loss().clone()

    def judge(self, step: int, grad_norm: Tensor | float | None) -> None:
        """Keep the coming optimizer step from changing anything, if its loss or its gradient is not finite."""
        loss, bad = self.running_loss(), self._is_bad(grad_norm)
        loss.copy_(torch.where(bad, self._finite_loss, loss))
        self._settle()
        self._pending = _Verdict(step, bad)
        optimizer = innermost(self.optimizer)
        if self._skips_on_device(optimizer, bad.device):
            optimizer.found_inf, self._undo = bad.float(), partial(delattr, optimizer, "found_inf")
        elif not self._updates_in_backward and bool(bad):
            self._hold_back()

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def on_step_end(self, args: object, state: object, control: TrainerControl, **kwargs: object) -> None:
        if self.in_a_row + 1 >= self.limit:
            self._settle()
        control.should_log |= self._gives_up  # the log comes before any evaluation or save, and ends the run

    def mark(self, logs: dict[str, float], steps: int) -> None:
        """A logged loss that covers a skipped step is NaN. `train_loss` becomes the mean over the others."""
        self._settle()
        if self._unlogged and "loss" in logs:
            logs["loss"], self._unlogged = math.nan, 0
        if self.skipped and "train_runtime" in logs:
            logs["train_loss"] *= steps / (steps - self.skipped) if steps > self.skipped else math.nan

    def check(self, step: int) -> None:
        if self._gives_up:
            further = f", and for {self.in_a_row} steps in a row" if self.in_a_row > 1 else ""
            raise self.error(f"The loss or the gradient is not finite at step {step - self.in_a_row + 1}{further}")

    def error(self, cause: str) -> FloatingPointError:
        newest = next(whole_checkpoints(self.run_dir, warn=False), None)
        way_out = f"The newest checkpoint is {newest[1]}" if newest else "There is no checkpoint yet"
        return FloatingPointError(
            f"{cause}. {way_out}. Try a lower learning_rate, bf16 in place of fp16, or look at that step's data."
        )

    def save(self, folder: Path) -> None:
        self._settle()
        if self.in_a_row:
            write_record(folder / _RECORD, {"in_a_row": self.in_a_row})

    def restore(self, folder: Path) -> None:
        if (folder / _RECORD).exists():
            self.in_a_row = read_record(folder / _RECORD, in_a_row=int)["in_a_row"]

    @property
    def _gives_up(self) -> bool:
        return self.skipped > 0 and self.in_a_row >= self.limit

    def _settle(self) -> None:
        verdict, self._pending = self._pending, None
        if verdict is None:
            return
        if not verdict.read():
            self.in_a_row = 0
            return
        self.in_a_row, self.skipped, self._unlogged = self.in_a_row + 1, self.skipped + 1, self._unlogged + 1
        if self.accelerator.is_main_process and self.in_a_row < self.limit:
            logger.warning("Step %d was skipped: its loss or gradient is not finite.", verdict.step)

    def _is_bad(self, grad_norm: Tensor | float | None) -> Tensor:
        bad = ~self.running_loss().isfinite()
        if grad_norm is not None and not self._scales_loss():
            if isinstance(grad_norm, Tensor):
                bad |= ~grad_norm.isfinite().all().to(bad.device)
            else:
                bad |= not math.isfinite(grad_norm)
        return self.accelerator.reduce(bad.float(), "sum") > 0 if self.accelerator.num_processes > 1 else bad

    def _scales_loss(self) -> bool:
        """Under an fp16 loss scale an overflowing gradient is routine, until the scale has nothing left to give."""
        if self._deepspeed is not None:
            return bool(self._deepspeed.fp16_enabled())  # it raises by itself at its least scale
        return self.accelerator.scaler is not None and self.accelerator.scaler.get_scale() >= 1

    def _skips_on_device(self, optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
        if self.accelerator.scaler is not None or self._deepspeed is not None:
            return False
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return False
        # Weights that are offloaded to the CPU would read the flag before it has arrived.
        return all(
            group["fused"] and all(weight.device.type == device.type for weight in group["params"][:1])
            for group in optimizer.param_groups
        )

    def _hold_back(self) -> None:
        """accelerate's optimizer takes no step in the middle of an accumulation, which this pretends to be."""
        gradient_state, scaler = self.accelerator.gradient_state, self.accelerator.scaler
        gradient_state._set_sync_gradients(False)
        self._undo = partial(gradient_state._set_sync_gradients, True)
        if scaler is not None:
            scaler.update(scaler.get_scale())
            self.optimizer._is_overflow = False  # so that the schedule advances
