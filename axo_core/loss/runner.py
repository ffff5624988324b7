"""Runs a run's models. Each is probed before its first use and after any change, and held against the demands."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from axo_core.batch.batch import Batch, current_micro_batch
from axo_core.model.capabilities import NOT_ASKED
from axo_core.model.forward import Scorer, ScoreRequest
from axo_core.model.probes.tools import untouched
from axo_core.model.structure import may_not_shift_labels, model_name, unwrapped
from axo_core.objectives.base import Objective
from axo_core.parallel.ranks import Ranks
from axo_kernels.soft import LOGPROB, Terms

logger = logging.getLogger(__name__)
_OFTEN = 3  # changes of one thing, after which their cost is pointed out


@dataclass(frozen=True)
class Demands:
    """What a run asks of the model that it trains.

    Attributes:
        packed: whether training or evaluation batches are packed ones.
        sample_packing, tree_packing, fused_loss, fused_layers: as in the arguments.
        needs_logits: the setting, if any, whose loss takes the place of the objective's and reads full logits.
        compiled: whether `torch_compile` or `fp8` replaces the layers' operations.
    """

    packed: bool = False
    sample_packing: bool = False
    tree_packing: bool = False
    fused_loss: bool | None = None
    fused_layers: bool | None = None
    needs_logits: str | None = None
    compiled: bool = False


@dataclass
class Probed:
    """What outlives a `Runner`: each model's scorer, and how often each change has made one stale."""

    scorers: dict[nn.Module, Scorer] = field(default_factory=dict)
    changes: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Runner:
    """Gives the `Scorer` of any model of a run.

    Attributes:
        model: the one that is trained, without whatever distributes or compiles it. `wrapped` is that.
        read_only: the teacher and the reference model, which may take padded rows where they cannot be packed.
        is_half: whether `autocast` computes in half precision.
        has_engine: whether FSDP or DeepSpeed runs the model, which then takes all ranks.
    """

    model: nn.Module
    objective: Objective
    demands: Demands = field(default_factory=Demands)
    ranks: Ranks = field(default_factory=Ranks)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    wrapped: object = None
    read_only: tuple[nn.Module, ...] = ()
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    is_half: bool = False
    has_engine: bool = False
    probed: Probed = field(default_factory=Probed)

    @property
    def fuses(self) -> bool:
        by_default = self.demands.packed or not self.objective.is_cross_entropy
        return by_default if self.demands.fused_loss is None else self.demands.fused_loss

    def refresh(self, packed: bool = False) -> None:
        """Before a micro-batch: probe what is new or has changed, so that all ranks make those passes together."""
        for model in [known for known in self.probed.scorers if known is not self.model]:
            self.scorer(model)
        if packed or self.demands.packed or self.demands.fused_layers or self.model in self.probed.scorers:
            self.scorer(self.model, packed)

    def scorer(self, model: nn.Module, packed: bool = False) -> Scorer:
        model = unwrapped(model)
        is_trained, known = model is self.model, self.probed.scorers.get(model)
        packed = packed or (is_trained and self.demands.packed) or (known is not None and known.packed)
        if known is not None and known.packed == packed and not self._is_stale(known):
            return known
        is_asked = packed or self.fuses or not may_not_shift_labels(model)  # or that is all that we want to know
        fused = is_asked and self.demands.fused_loss is not False
        scorer = Scorer(model, packed, fused, self._obstacle_to_fused_layers() if is_trained else NOT_ASKED)
        if known is None or known.capabilities != scorer.capabilities:
            if is_asked:
                self._check_packing(scorer)
                self._check_loss(scorer)
            if is_trained:
                self._check_fused_layers(scorer)
        self.probed.scorers[model] = scorer
        return scorer

    def read(self, model: nn.Module, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Batch]:
        """Each target's log-probability without dropout or a gradient, and the batch on its device."""
        batch = send_to_device(batch, self.device)
        terms = None if temperature == 1 else Terms(temperature, tempers_all=True)
        with self.autocast():
            scorer = self.scorer(model, batch.is_packed)
            with untouched(model):
                values = scorer.score(model, batch, ScoreRequest(self.fuses, terms=terms)).values
        return values if terms is None else values[..., LOGPROB], batch

    def _is_stale(self, scorer: Scorer) -> bool:
        """Never inside `compute_loss`, whose own hooks would see the probes. There the patches check for themselves."""
        if current_micro_batch() is not None:
            return False
        change = scorer.probed.change()
        if change is not None:
            self.probed.changes[change] += 1
            if self.probed.changes[change] == _OFTEN:
                logger.warning("%s keeps changing, and each time the model is probed again, which is slow.", change)
        return self.ranks.any(change is not None) if scorer.is_sharded else change is not None

    def _obstacle_to_fused_layers(self) -> str | None:
        by_default = self.fuses and self.demands.needs_logits != "label_smoothing_factor"
        if not (by_default if self.demands.fused_layers is None else self.demands.fused_layers):
            return "they were not asked for"
        return "torch_compile and fp8 replace the same operations" if self.demands.compiled else None

    def _check_fused_layers(self, scorer: Scorer) -> None:
        verdict = scorer.capabilities.fused_layers
        if not verdict and self.demands.fused_layers:
            raise ValueError(
                f"fused_layers=True, but {model_name(scorer.model)} cannot run all of them: {verdict.reason}. "
                "Leave fused_layers unset, and what can be fused will be."
            )
        if not verdict and self.demands.fused_layers is None and self.fuses and self.ranks.is_first:
            some = "Some" if scorer.capabilities.fused_modules else "All"
            logger.warning("%s layers run the model's own code, and keep more memory: %s.", some, verdict.reason)

    def _check_packing(self, scorer: Scorer) -> None:
        """Raise if the model cannot take the run's batches, and warn where it takes padded rows in their place."""
        capabilities, name = scorer.capabilities, model_name(scorer.model)
        has_groups, is_read_only = self.objective.counts_groups, scorer.model in self.read_only
        is_split = self.ranks.sequence_degree > 1 and not is_read_only
        refusal = scorer.refusal(has_groups, is_split) if scorer.packed else None
        if refusal is not None:
            if not is_read_only and (is_split or not has_groups or self.demands.sample_packing):
                raise refusal
            warnings.warn(f"{name} runs its sequences as padded batches, because {refusal.__cause__}.", stacklevel=2)
        if self.demands.tree_packing and scorer.model is self.model:
            reason = scorer.why_no_trees()
            if self.objective.is_cross_entropy and capabilities.shifts_labels:
                reason = reason or capabilities.plain_loss.reason
            if self.demands.needs_logits:
                reason = reason or f"{self.demands.needs_logits} needs logits"
            if reason:
                raise ValueError(f"{name} cannot share prefixes, as tree_packing does: {reason}. Turn that off.")

    def _check_loss(self, scorer: Scorer) -> None:
        capabilities, name = scorer.capabilities, model_name(scorer.model)
        if self.demands.needs_logits:
            return
        if self.objective.is_cross_entropy and capabilities.shifts_labels and not capabilities.plain_loss:
            if self.ranks.sequence_degree > 1:
                raise ValueError("sequence_parallel_degree needs a model whose loss is the plain cross-entropy.")
            message = "So that loss is used, with full logits, and may depend on how samples are split into batches."
            warnings.warn(f"{name}: {capabilities.plain_loss.reason}. {message}", stacklevel=2)
        elif self.demands.fused_loss is not False and not capabilities.fused_head:
            message = f"{name} trains on full logits, without the fused loss: {capabilities.fused_head.reason}."
            warnings.warn(message, stacklevel=2)
