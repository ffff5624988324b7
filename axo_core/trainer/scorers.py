"""Probes each model, again whenever it has changed, and holds what it can do against what the arguments ask."""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from axo_core.batch.micro_batch import current_micro_batch
from axo_core.model.capabilities import NOT_ASKED
from axo_core.model.forward import Scorer
from axo_core.model.structure import may_not_shift_labels, model_name, unwrapped
from axo_core.objectives.sft import Sft
from axo_core.options import option
from axo_core.parallel.groups import on_any_rank
from axo_core.trainer.metrics import Metrics

logger = logging.getLogger(__name__)
_OFTEN = 3  # changes of one thing, after which their cost is pointed out


@dataclass
class LossOptions:
    fused_loss: bool | None = option(None, "Compute the loss without logits. Unset: wherever batches are packed.")
    fused_layers: bool | None = option(
        None, "Run norms, gated MLPs and LoRA with a backward pass that keeps less. Unset: wherever the loss is fused."
    )
    keep_half_precision_weights: bool = option(
        False, "Train half-precision weights as they are, though small updates are then rounded away."
    )


class Scorers(Metrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._scorers: dict[nn.Module, Scorer] = {}
        self._changes: Counter[str] = Counter()
        super().__init__(*args, **kwargs)

    @property
    def _fuses(self) -> bool:
        by_default = self._uses_segments or not isinstance(self._get_objective(), Sft)
        return bool(by_default if self.args.fused_loss is None else self.args.fused_loss)

    def _check_model(self, model: nn.Module, batch: Any = None) -> None:
        """Before a micro-batch: probe what is new or has changed, so that all ranks make those passes together."""
        is_packed = self._uses_segments or (isinstance(batch, Mapping) and "segments" in batch)
        for known in [each for each in self._scorers if each is not unwrapped(model)]:
            self._scorer(known)
        if self.args.fused_layers or is_packed or unwrapped(model) in self._scorers:
            self._scorer(model, batch if isinstance(batch, Mapping) else None)

    def _scorer(self, model: nn.Module, batch: Mapping[str, Any] | None = None) -> Scorer:
        model = unwrapped(model)
        is_own, known = model is unwrapped(self.model), self._scorers.get(model)
        packed = "segments" in (batch or ()) or (is_own and self._uses_segments) or bool(known and known.packed)
        if known is not None and known.packed == packed and not self._is_stale(known):
            return known
        if self.model_init is not None and is_own:
            self._scorers.clear()  # each run has a new model, and the old one should be freed
        asked = packed or self._fuses or not may_not_shift_labels(model)  # or that is all that we want to know
        obstacle = self._obstacle_to_fused_layers() if is_own else NOT_ASKED
        scorer = Scorer(model, packed, asked and self.args.fused_loss is not False, obstacle)
        if asked and (known is None or known.capabilities != scorer.capabilities):
            self._check_capabilities(scorer)
        if is_own and (known is None or known.capabilities.fused_layers != scorer.capabilities.fused_layers):
            self._check_fused_layers(scorer)
        self._scorers[model] = scorer
        return scorer

    def _is_stale(self, scorer: Scorer) -> bool:
        """Never inside `compute_loss`, whose own hooks would see the probes. There the patches check for themselves."""
        if current_micro_batch() is not None:
            return False
        if change := scorer.probed.change():
            self._changes[change] += 1
            if self._changes[change] == _OFTEN:
                logger.warning("%s keeps changing, and each time the model is probed again, which is slow.", change)
        return on_any_rank(bool(change)) if scorer.is_sharded else bool(change)

    def _obstacle_to_fused_layers(self) -> str | None:
        asked = self.args.fused_layers
        if not (asked or (asked is None and self._fuses and not self.label_smoother)):
            return "they were not asked for"
        return "torch_compile and fp8 replace the same operations" if self.args.torch_compile or self.args.fp8 else None

    def _check_fused_layers(self, scorer: Scorer) -> None:
        asked, able = self.args.fused_layers, scorer.capabilities
        if asked and not able.fused_layers:
            raise ValueError(
                f"fused_layers=True, but {model_name(scorer.model)} cannot run all of them: "
                f"{able.fused_layers.reason}. Leave fused_layers unset, and what can be fused will be."
            )
        if not able.fused_layers and asked is None and self._fuses and self.is_world_process_zero():
            some = "Some" if able.fused_modules else "All"
            logger.warning(
                "%s layers run the model's own code, and keep more memory: %s.", some, able.fused_layers.reason
            )

    def _check_capabilities(self, scorer: Scorer) -> None:
        """Raise if the model cannot do what the arguments ask, and warn where it takes a slower path."""
        able, name = scorer.capabilities, model_name(scorer.model)
        groups, split = self._get_objective().counts_groups, self.get_cp_size() > 1
        is_read_only = scorer.model in (self._axo_teacher, self._axo_ref_model)
        if scorer.packed and (refusal := scorer.refusal(groups, split and not is_read_only)):
            if (split or not groups or self.args.sample_packing) and not is_read_only:
                raise refusal
            warnings.warn(f"{name} runs its sequences as padded batches, because {refusal.__cause__}.", stacklevel=2)
        if self.args.tree_packing and scorer.model is unwrapped(self.model):
            own_loss = isinstance(self._get_objective(), Sft) and able.shifts_labels and able.plain_loss.reason
            reason = scorer.why_no_trees() or own_loss or (self.compute_loss_func and "compute_loss_func needs logits")
            if reason:
                raise ValueError(f"{name} cannot share prefixes, as tree_packing does: {reason}. Turn that off.")
        if self.label_smoother or self.compute_loss_func:
            return
        if isinstance(self._get_objective(), Sft) and not able.plain_loss and able.shifts_labels:
            if split:
                raise ValueError("sequence_parallel_degree needs a model whose loss is the plain cross-entropy.")
            message = "So that loss is used, with full logits, and may depend on how samples are split into batches."
            warnings.warn(f"{name}: {able.plain_loss.reason}. {message}", stacklevel=2)
        elif self.args.fused_loss is not False and not able.fused_head:
            message = f"{name} trains on full logits, without the fused loss: {able.fused_head.reason}."
            warnings.warn(message, stacklevel=2)
