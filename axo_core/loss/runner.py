"""Runs a run's models. Each is probed before its first use and after any change, and held against the demands."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from axo_core.batch.batch import Batch, current_micro_batch
from axo_core.batch.images import NO_PROCESSOR
from axo_core.data.media.images import Images
from axo_core.data.media.processor import ImageReader
from axo_core.model.capabilities import NOT_ASKED, with_images
from axo_core.model.forward import Scorer, ScoreRequest
from axo_core.model.patches.fused_layers import fusing_in_any_mode, remove_patches
from axo_core.model.probes.tools import untouched
from axo_core.model.structure import is_sharded, may_not_shift_labels, model_name, unwrapped
from axo_core.model.users_code import KnownUsersCode, find_users_code
from axo_core.objectives.base import Objective, Scores
from axo_core.parallel.ranks import Ranks
from axo_kernels.soft import LOGPROB, Terms

logger = logging.getLogger(__name__)
_OFTEN = 3  # changes of one thing, after which their cost is pointed out


def refuse_padding(reason: str | None) -> None:
    """Under `padding_free=True`, raise if there is a `reason` to pad."""
    if reason is not None:
        raise ValueError(f"padding_free=True, but {reason}. Leave padding_free unset, and such batches stay padded.")


@dataclass(frozen=True)
class Demands:
    """What a run asks of the model that it trains.

    Attributes:
        packed: whether training or evaluation batches are packed ones.
        sample_packing, tree_packing, padding_free, fused_loss, fused_layers, max_tokens_per_pass: as in the arguments.
        needs_padding: why padded batches must reach the model as they are, whatever its probes would show.
        has_own_loss: whether a subclass's `compute_loss` stands between the step and the loss engine.
        needs_logits: the setting, if any, whose loss takes the place of the objective's and reads full logits.
        compiled: whether `torch_compile` or `fp8` replaces the layers' operations.
        images: the processor, if the run has one.
    """

    packed: bool = False
    sample_packing: bool = False
    tree_packing: bool = False
    padding_free: bool | None = None
    needs_padding: str | None = None
    has_own_loss: bool = False
    fused_loss: bool | None = None
    fused_layers: bool | None = None
    needs_logits: str | None = None
    compiled: bool = False
    max_tokens_per_pass: int | None = None
    images: ImageReader | None = None


@dataclass
class Probed:
    """What outlives a `Runner`: each model's scorer, how often each change has made one stale, and the user's code."""

    scorers: dict[nn.Module, Scorer] = field(default_factory=dict)
    changes: Counter[str] = field(default_factory=Counter)
    users_code: KnownUsersCode = field(default_factory=KnownUsersCode)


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
    def asks_for_fusion(self) -> bool:
        """Whether the user has chosen something that implies the fused loss, and so is warned if there is none."""
        demands = self.demands
        is_implied = demands.packed or bool(demands.padding_free) or not self.objective.is_cross_entropy
        return is_implied if demands.fused_loss is None else demands.fused_loss

    @property
    def fuses(self) -> bool:
        return self.asks_for_fusion or (self.demands.fused_loss is None and self.why_plain(self.model) is None)

    def why_plain(self, model: nn.Module) -> str | None:
        """Why this model gets padded batches as they are. It is then neither probed nor fused unless that is asked."""
        demands = self.demands
        if demands.padding_free is False:
            return "padding_free is false"
        if demands.needs_padding or demands.padding_free:
            return demands.needs_padding
        code = self._users_code(unwrapped(model))
        return code and f"{code} would see the difference"

    def refresh(self, inputs: object = None) -> None:
        """Before a micro-batch: probe what is new or has changed, so that all ranks make those passes together."""
        batch, demands = Batch.of(inputs if isinstance(inputs, Mapping) else {}), self.demands
        is_default = batch.has_targets and not batch.is_packed and demands.padding_free is None
        is_fast = is_default and not demands.needs_padding and not self._meets_users_code()
        for model in [known for known in self.probed.scorers if known is not self.model]:
            self.scorer(model)
        is_asked = demands.packed or demands.padding_free or demands.fused_layers
        if batch.is_packed or is_fast or is_asked or self.model in self.probed.scorers:
            self.scorer(self.model, batch.is_packed, is_fast and "position_ids" not in batch)
        for model in (self.model, *self.read_only) if batch.has_images else ():
            self._meet_images(self.scorer(model, batch.is_packed, self.unpads(model, batch)), batch)

    def packs_images(self) -> bool:
        """Whether the trained model takes images in one row. From now on it takes a batch's `images` in any case."""
        scorer = self.scorer(self.model, tries_packing=True)
        return bool(self._meet_images(scorer, Batch(images=Images({}))).capabilities.packs_images)

    def unpads(self, model: nn.Module, batch: Batch) -> bool:
        """Whether to try this batch as one row. With segment attention on, `position_ids` would be read as a layout."""
        return not batch.is_packed and "position_ids" not in batch and self.why_plain(model) is None

    def why_padded(self, batch: Batch) -> str | None:
        """Why the trained model gets this padded batch as it is. `refresh` has seen the batch."""
        reason, scorer = self.why_plain(self.model), self.probed.scorers.get(self.model)
        if reason or scorer is None:
            return reason or "the batch has no labels"
        has_own_loss = self.objective.is_cross_entropy and scorer.capabilities.shifts_labels
        return scorer.why_padded(batch) or (scorer.capabilities.plain_loss.reason if has_own_loss else None)

    def score(self, model: nn.Module, batch: Batch, request: ScoreRequest) -> Scores:
        """Call the model in the layout that `padding_free` chooses."""
        scorer, request = self._laid_out(model, batch, request)
        return scorer.score(model, batch, request)

    def scorer(self, model: nn.Module, packed: bool = False, tries_packing: bool = False) -> Scorer:
        """With `packed` the model has to take packed batches. With `tries_packing` it is only probed for them."""
        model = unwrapped(model)
        is_trained, known = model is self.model, self.probed.scorers.get(model)
        needs_packing = packed or (is_trained and self.demands.packed)
        is_padding_free = is_trained and bool(self.demands.padding_free)
        packed = needs_packing or is_padding_free or tries_packing or (known is not None and known.packed)
        if known is not None and known.packed == packed and not self._is_stale(known):
            return known
        is_asked = packed or self.fuses or not may_not_shift_labels(model)  # or that is all that we want to know
        fused = is_asked and self.demands.fused_loss is not False
        scorer = Scorer(model, packed, fused, self._obstacle_to_fused_layers() if is_trained else NOT_ASKED)
        if known is None or known.capabilities != scorer.capabilities:
            if is_trained and self.objective.has_scalar_head and not scorer.capabilities.scalar_head:
                reason = scorer.capabilities.scalar_head.reason
                raise ValueError(f"{self.objective.setting} cannot train {model_name(model)}: {reason}.")
            if is_padding_free:
                self._check_padding_free(scorer)
            if needs_packing:
                self._check_packing(scorer)
            if needs_packing or self.asks_for_fusion:
                self._check_loss(scorer)
            if is_trained:
                self._check_fused_layers(scorer)
        self.probed.scorers[model] = scorer
        return scorer

    def read(self, model: nn.Module, batch: Batch, temperature: float = 1.0, fused_layers: bool = True) -> Tensor:
        """Each target's log-probability, from one pass without dropout or a gradient.

        With `fused_layers`, the layers that are fused in training are so here too.
        """
        batch = send_to_device(batch, self.device)
        terms = None if temperature == 1 else Terms(temperature, tempers_all=True)
        with self.autocast():
            scorer, request = self._laid_out(model, batch, ScoreRequest(self.fuses, terms=terms))
            with untouched(model), fusing_in_any_mode(fused_layers):
                values = scorer.score(model, batch, request).values
        return values if terms is None else values[..., LOGPROB]

    def _laid_out(self, model: nn.Module, batch: Batch, request: ScoreRequest) -> tuple[Scorer, ScoreRequest]:
        if request.logits:
            return self._meet_images(self.scorer(model, batch.is_packed), batch), request
        unpadded = self.unpads(model, batch)
        scorer = self._meet_images(self.scorer(model, batch.is_packed, unpadded), batch)
        if self.demands.padding_free and scorer.model is self.model and not batch.is_packed:
            refuse_padding(self.why_plain(model) or scorer.why_padded(batch))
        pads_groups = self.demands.padding_free is False and not self.demands.sample_packing and batch.has_groups
        return scorer, request._replace(padded=request.padded or pads_groups, unpadded=unpadded)

    def _meet_images(self, scorer: Scorer, batch: Batch) -> Scorer:
        """A model is probed with images when it first meets data that has them."""
        known = scorer.capabilities
        if not batch.has_images or known.packs_images is not None:
            return scorer
        if self.demands.images is None:
            raise ValueError(NO_PROCESSOR)
        with self.autocast():
            scorer.capabilities = with_images(scorer.model, known, self.demands.images)
        if known.isolates_samples and not scorer.capabilities.packs_images:
            name, reason = model_name(scorer.model), scorer.why_images_need_padding(batch)
            warnings.warn(f"{name} runs its samples as padded batches, because {reason}.", stacklevel=2)
        return scorer

    def _users_code(self, model: nn.Module) -> str | None:
        known, is_in_loss = self.probed.users_code, current_micro_batch() is not None
        if model is not self.model:
            return find_users_code(model)
        if not is_in_loss:
            known.update(model)
        found = known.found or ("a hook on another rank" if known.is_on_any_rank else None)
        # A subclass's loss may add a hook for one call.
        return found or (find_users_code(model) if is_in_loss and self.demands.has_own_loss else None)

    def _meets_users_code(self) -> bool:
        """When some comes or goes, what the default has put on the model is taken off."""
        known = self.probed.users_code
        known.update(self.model)
        is_found = known.found is not None
        if self.has_engine and is_sharded(self.model):  # all ranks probe, or none
            is_found = self.ranks.any(is_found)
        if is_found != known.is_on_any_rank and not self.asks_for_fusion:
            self.probed.scorers.pop(self.model, None)
            remove_patches(self.model)
        known.is_on_any_rank = is_found
        return is_found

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
        if not verdict and self.demands.fused_layers is None and self.asks_for_fusion and self.ranks.is_first:
            some = "Some" if scorer.capabilities.fused_modules else "All"
            logger.warning("%s layers run the model's own code, and keep more memory: %s.", some, verdict.reason)

    def _check_padding_free(self, scorer: Scorer) -> None:
        capabilities = scorer.capabilities
        verdict = capabilities.shares_prefixes if self.objective.counts_groups else capabilities.isolates_samples
        if not verdict:
            refuse_padding(f"{model_name(scorer.model)} cannot be packed: {verdict.reason}")

    def _check_packing(self, scorer: Scorer) -> None:
        """Raise if the model cannot take the run's batches, and warn where it takes padded rows in their place."""
        capabilities, name = scorer.capabilities, model_name(scorer.model)
        has_groups, is_read_only = self.objective.counts_groups, scorer.model in self.read_only
        is_split = self.ranks.sequence_degree > 1 and not is_read_only
        refusal = scorer.refusal(has_groups, is_split)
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
        if self.demands.needs_logits or capabilities.scalar_head:
            return
        if self.objective.is_cross_entropy and capabilities.shifts_labels and not capabilities.plain_loss:
            if self.ranks.sequence_degree > 1:
                raise ValueError("sequence_parallel_degree needs a model whose loss is the plain cross-entropy.")
            message = "So that loss is used, with full logits, and may depend on how samples are split into batches."
            warnings.warn(f"{name}: {capabilities.plain_loss.reason}. {message}", stacklevel=2)
        elif self.demands.fused_loss is not False and not capabilities.fused_head:
            message = f"{name} trains on full logits, without the fused loss: {capabilities.fused_head.reason}."
            warnings.warn(message, stacklevel=2)
