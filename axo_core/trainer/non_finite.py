"""A step whose loss or gradient is not finite changes nothing, and several in a row end the run.

torch's fused Adam, the default optimizer, skips a step on the device, and the host learns of it a step later. So a
healthy step has no host sync. Any other optimizer, and an fp16 loss scale, must be told by the host.
"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from axo_core.checkpoint.folders import whole_checkpoints
from axo_core.checkpoint.records import read_record, write_record
from axo_core.checkpoint.settings import innermost
from axo_core.checkpoint.tensors import listed, non_finite_weights
from axo_core.options import option
from axo_core.overrides import shadowed

logger = logging.getLogger(__name__)
_RECORD = "non_finite.json"


@dataclass
class NonFiniteOptions:
    max_non_finite_steps: int | None = option(
        3, "Skip steps whose loss or gradient is not finite, and stop after this many in a row."
    )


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


class _Guard(TrainerCallback):
    """One `train()`'s count of skipped steps."""

    def __init__(self, limit: int, in_a_row: int) -> None:
        self.limit, self.in_a_row = limit, in_a_row
        self.skipped = self.unlogged = 0
        self.pending: _Verdict | None = None
        self.finite_loss: Tensor | float = 0.0  # the Trainer's running loss after the last step
        self.undo: Any = None

    def settle(self, warn: bool) -> None:
        verdict, self.pending = self.pending, None
        if verdict is None:
            return
        if not verdict.read():
            self.in_a_row = 0
            return
        self.in_a_row, self.skipped, self.unlogged = self.in_a_row + 1, self.skipped + 1, self.unlogged + 1
        if warn and self.in_a_row < self.limit:
            logger.warning("Step %d was skipped: its loss or gradient is not finite.", verdict.step)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        undo, self.undo = self.undo, None
        if undo is not None:
            undo()


class NonFiniteGuard(Trainer):
    model: Any
    _guard: _Guard | None = None
    _tr_loss: Tensor

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        prepared = cast(Any, super())._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self.pop_callback(_Guard)
        self._guard, limit = None, cast(NonFiniteOptions, self.args).max_non_finite_steps
        if limit is not None:
            path = resume_from_checkpoint and Path(resume_from_checkpoint, _RECORD)
            in_a_row = read_record(path, in_a_row=int)["in_a_row"] if path and path.exists() else 0
            self._guard = _Guard(1 if self._updates_in_backward() else limit, in_a_row)
            self.callback_handler.callbacks.insert(0, self._guard)
        return prepared

    def _updates_in_backward(self) -> bool:
        by_layer = isinstance(innermost(self.optimizer), LayerWiseDummyOptimizer)
        return bool(self.is_deepspeed_enabled or by_layer or self.accelerator.has_lomo_optimizer)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # The filter would log a running mean in place of a NaN, at two host syncs a micro-batch.
        with shadowed(self.args, **({} if self._guard is None else {"logging_nan_inf_filter": False})):
            cast(Any, super())._run_epoch(*args, **kwargs)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        grad_norm = cast(Any, super())._get_grad_norm(model, grad_norm)
        if (guard := self._guard) is None:
            return grad_norm
        bad = self._is_bad(grad_norm)
        self._tr_loss.copy_(torch.where(bad, guard.finite_loss, self._tr_loss))
        guard.settle(self.is_world_process_zero())
        guard.pending = _Verdict(self.state.global_step + 1, bad)
        optimizer = innermost(self.optimizer)
        if self._skips_on_device(optimizer, bad.device):
            optimizer.found_inf, guard.undo = bad.float(), lambda: delattr(optimizer, "found_inf")
        elif not self._updates_in_backward() and bool(bad):
            self._hold_back(guard)
        return grad_norm

    def _is_bad(self, grad_norm: Any) -> Tensor:
        bad = ~self._tr_loss.isfinite()
        if grad_norm is not None and not self._scales_loss():
            bad |= (
                ~grad_norm.isfinite().all().to(bad.device)
                if torch.is_tensor(grad_norm)
                else not math.isfinite(grad_norm)
            )
        return self.accelerator.reduce(bad.float(), "sum") > 0 if self.args.world_size > 1 else bad

    def _scales_loss(self) -> bool:
        """Under an fp16 loss scale an overflowing gradient is routine, until the scale has nothing left to give."""
        if self.is_deepspeed_enabled:
            return bool(cast(Any, self.model_wrapped).fp16_enabled())  # it raises by itself at its least scale
        return self.accelerator.scaler is not None and self.accelerator.scaler.get_scale() >= 1

    def _skips_on_device(self, optimizer: Any, device: torch.device) -> bool:
        if self.accelerator.scaler is not None or self.is_deepspeed_enabled:
            return False
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return False
        # Weights that are offloaded to the CPU would read the flag before it has arrived.
        return all(
            group["fused"] and all(p.device.type == device.type for p in group["params"][:1])
            for group in optimizer.param_groups
        )

    def _hold_back(self, guard: _Guard) -> None:
        """accelerate's optimizer takes no step in the middle of an accumulation, which this pretends to be."""
        gradient_state, optimizer = self.accelerator.gradient_state, cast(Any, self.optimizer)
        gradient_state._set_sync_gradients(False)
        guard.undo = lambda: gradient_state._set_sync_gradients(True)
        if (scaler := self.accelerator.scaler) is not None:
            scaler.update(scaler.get_scale())
            optimizer._is_overflow = False  # so that the schedule advances

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *args: Any, **kwargs: Any) -> None:
        guard, control = self._guard, self.control
        if guard is None:
            return super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)
        if control.should_log or control.should_save or control.should_evaluate or guard.in_a_row + 1 >= guard.limit:
            guard.settle(self.is_world_process_zero())
        gives_up = guard.skipped > 0 and guard.in_a_row >= guard.limit
        if gives_up:
            control.should_log, control.should_save, control.should_evaluate = True, False, False
            Trainer._maybe_log_save_evaluate(self, tr_loss, *args, **kwargs)  # the log alone, whatever else is due
            step, count = self.state.global_step - guard.in_a_row + 1, guard.in_a_row
            cause = f"The loss or the gradient is not finite at step {step}"
            raise self._stop(cause + (f", and for {count} steps in a row" if count > 1 else ""), args[2])
        super()._maybe_log_save_evaluate(tr_loss, *args, **kwargs)
        guard.finite_loss = tr_loss.clone()
        return None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._guard is not None and self._guard.unlogged and "loss" in logs:
            logs["loss"], self._guard.unlogged = math.nan, 0
        super().log(logs, start_time)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if (guard := self._guard) is not None:
            guard.settle(self.is_world_process_zero())
            if guard.in_a_row and self.args.should_save:
                write_record(Path(output_dir, _RECORD), {"in_a_row": guard.in_a_row})

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        if (guard := self._guard) is not None:
            guard.settle(self.is_world_process_zero())
            if names := gather_object(non_finite_weights(self.model)):
                self._refuse_non_finite(listed(dict.fromkeys(names)), trial)
            steps = self.state.global_step - self._initial_global_step
            if guard.skipped:  # `train_loss` is the mean over the steps that were taken
                factor = steps / (steps - guard.skipped) if steps > guard.skipped else math.nan
                self._total_loss_scalar *= factor
                self._tr_loss *= factor
        return cast(Any, super())._finalize_training(trial, *args, **kwargs)

    def _refuse_non_finite(self, names: str, trial: Any) -> None:
        """A finite gradient can still give an update that overflows."""
        if self._guard is not None:
            raise self._stop(f"After step {self.state.global_step} these weights are not finite: {names}", trial)
        cast(Any, super())._refuse_non_finite(names, trial)

    def _stop(self, cause: str, trial: Any) -> FloatingPointError:
        newest = next(whole_checkpoints(Path(self._get_output_dir(trial)), warn=False), None)
        way_out = f"The newest checkpoint is {newest[1]}" if newest else "There is no checkpoint yet"
        return FloatingPointError(
            f"{cause}. {way_out}. Try a lower learning_rate, bf16 in place of fp16, or look at that step's data."
        )
