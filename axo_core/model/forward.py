"""Runs a causal model on a batch and scores its targets, through the fused head wherever that is right."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from axo_core.attention.segments import VARLEN_KEYS
from axo_core.batch.batch import IMAGE_KEYS, Batch, MicroBatch, in_micro_batch, target_logprobs
from axo_core.batch.padded import sequence_indices
from axo_core.labels import IGNORE
from axo_core.model.capabilities import NOT_ASKED, probe, with_fused_layers
from axo_core.model.forward_plan import ForwardPlan, plan_forward, plan_unpadded
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.patches.direct_calls import refuse_media, without_unread_columns
from axo_core.model.patches.fused_head import FusedHead, FusionError, Request, logprobs, output_layer
from axo_core.model.patches.scalar_head import ScalarHead
from axo_core.model.probes.isolation import refusal
from axo_core.model.structure import auxiliary_loss, balances_experts, base_model, is_sharded
from axo_core.model.unpadding import PaddedRows, why_batch_stays_padded, why_rows_stay_padded
from axo_core.model.watch import ProbedState, settings_of
from axo_core.objectives.base import SampleLoss, Scores
from axo_kernels.api import check_targets
from axo_kernels.chunked import Forecast
from axo_kernels.soft import Head, Terms, soft_project, soft_reference

# Keys of a batch that serve the loss, or a model without segment attention.
_NOT_FOR_MODEL = {"labels", "shift_labels", "sample_ids", "pair_roles", "num_items_in_batch", *VARLEN_KEYS}
_LAYOUT = {"input_ids", "position_ids", "segments", "use_cache", "return_dict"}


class ScoreRequest(NamedTuple):
    """What a forward pass is to give. By default, each target's log-probability, or a scalar head's result there.

    Attributes:
        fuse: whether the fused head may be used.
        reduce: their negated sum.
        loss: what they will go into, up to a factor. Knowing it saves the fused head a matmul.
        terms: the values of `axo_kernels.soft` in their place, followed with `hidden_states` by what the head reads.
        head_only: only what the head reads, for a teacher.
        logits: the model's outputs must be laid out as the batch, so no prefix is shared.
        padded: each sequence of a packed batch gets a padded row.
        unpadded: a padded batch goes to the model as one row, if that gives the same result.
    """

    fuse: bool
    reduce: bool = False
    loss: SampleLoss | None = None
    terms: Terms | None = None
    hidden_states: bool = False
    head_only: bool = False
    logits: bool = False
    padded: bool = False
    unpadded: bool = False


class Scorer:
    """A model with its capabilities, which hold until `probed` sees a change.

    Making one runs the probes: for packed batches and the fused head if asked, and for fused layers unless there is an
    obstacle to them.
    """

    def __init__(
        self, model: nn.Module, packed: bool = True, fused: bool = True, obstacle_to_layers: str | None = NOT_ASKED
    ) -> None:
        before = settings_of(list(model.modules()))
        self.model: Any = model
        self.packed, self.is_sharded = packed, is_sharded(model)
        self.capabilities = probe(model, packed, fused)
        if obstacle_to_layers != NOT_ASKED:
            self.capabilities = with_fused_layers(model, self.capabilities, obstacle_to_layers)
        self.probed = ProbedState(model, before)

    def refusal(self, branches: bool, split: bool = False) -> PackingError | None:
        """Why it cannot take packed batches: with `branches` those that hold groups, and with `split` shards."""
        capabilities = self.capabilities
        verdict = capabilities.shares_prefixes if branches else capabilities.isolates_samples
        if split:
            verdict = capabilities.splits_between_ranks
        return None if verdict else refusal(self.model, str(verdict.reason), split=bool(capabilities.shares_prefixes))

    def can_fuse(self) -> bool:
        """Within a step too, an adapter may be merged or switched, a hook added, or a soft-cap set."""
        if not self.capabilities.fused_head or self.probed.head_has_changed():
            return False
        try:
            return output_layer(self.model) is not None
        except FusionError:
            return False

    def why_no_trees(self) -> str | None:
        if self.capabilities.shares_prefixes and balances_experts(self.model):
            return "its load-balancing loss counts every token of every sample"
        return self.capabilities.shares_prefixes.reason

    def why_padded(self, batch: Batch) -> str | None:
        """Why a padded batch cannot go to the model as one row."""
        reason = self._why_padded_by_shape(batch)
        return reason or why_rows_stay_padded(PaddedRows.of(batch))

    def may_read_columns(self, batch: Batch) -> bool:
        """Whether the batch has a column that a `forward` of the user's names. Its loss may depend on that."""
        forward = type(base_model(self.model)).forward
        if forward.__module__.startswith("transformers."):
            return False
        further = batch.keys() - _NOT_FOR_MODEL - _LAYOUT - {"attention_mask"}
        return bool(inspect.signature(forward).parameters.keys() & further)

    def score(self, wrapped: nn.Module, batch: Batch, request: ScoreRequest) -> Scores:
        """Call `wrapped`, which is this model inside whatever distributes or compiles it.

        If the model cannot take a packed batch of groups, or is only read, each sequence gets a padded row.
        """
        if batch.is_packed:
            refuse_media(self.model, batch)
            error = self.refusal(batch.has_groups, batch.is_shard)
            if error and (batch.is_shard or not (batch.has_groups or request.head_only)):
                raise error
            pads_images = self.why_images_need_padding(batch) and (batch.has_groups or not request.logits)
            if error or request.padded or pads_images:
                return self._padded(wrapped, batch, request)
        inputs = {"use_cache": False, **batch.without(_NOT_FOR_MODEL), "return_dict": True}
        fuses = request.fuse and self.can_fuse()
        plan = self._unpadded_plan(batch, shares=fuses) if request.unpadded else None
        if plan is None:
            wants_sharing = fuses or bool(self.capabilities.scalar_head) or (batch.is_tree and not request.logits)
            plan = plan_forward(batch, wants_sharing and self._may_share_prefixes(batch, inputs))
        else:
            inputs = {"use_cache": False, "return_dict": True}
            inputs |= {"images": batch["images"]} if batch.has_images else {}
        if self.capabilities.scalar_head:
            return self._scalars(wrapped, inputs | plan.shorter_row, batch.targets, plan)
        run = self._fused if fuses else self._on_logits
        scores = run(wrapped, inputs | plan.shorter_row, batch.targets, request, plan)
        if scores.outputs is None:  # only the head's input was asked for
            return scores
        return scores._replace(auxiliary=auxiliary_loss(self.model, scores.outputs))

    def _why_padded_by_shape(self, batch: Batch) -> str | None:
        reason = why_batch_stays_padded(self.model, batch) or self.capabilities.isolates_samples.reason
        return reason or self.why_images_need_padding(batch)

    def why_images_need_padding(self, batch: Batch) -> str | None:
        verdict = self.capabilities.packs_images
        return verdict.reason if batch.has_images and verdict is not None else None

    def _unpadded_plan(self, batch: Batch, shares: bool) -> ForwardPlan | None:
        if self._why_padded_by_shape(batch):
            return None
        rows = PaddedRows.of(batch)
        if why_rows_stay_padded(rows):
            return None
        return plan_unpadded(rows, shares and not self.why_no_trees(), batch.input_ids.device)

    def _padded(self, wrapped: nn.Module, batch: Batch, request: ScoreRequest) -> Scores:
        """The groups' first responses take the first rows. A prompt's targets count only there."""
        groups, targets = sequence_indices(batch), batch.targets
        sequences = [group[0] for group in groups] + [other for group in groups for other in group[1:]]
        indices = pad_sequence(sequences, batch_first=True, padding_value=-1)
        is_real = indices >= 0
        counts = torch.arange(len(indices), device=indices.device)[:, None] < len(groups)
        if batch.has_groups:
            counts = counts | (batch["pair_roles"].flatten()[indices] > 1)
        counts = counts & is_real
        rows = Batch(input_ids=batch.input_ids.flatten()[indices], attention_mask=is_real.long())
        rows["shift_labels"] = torch.where(counts, targets.flatten()[indices], IGNORE)
        terms = request.terms and _at(request.terms, indices, indices.device)
        if batch.has_images:
            rows.update(images=batch["images"], image_ids=batch["image_ids"].flatten()[indices] * is_real)
        # A lone row is shaped as the packed batch, and would be taken for a subclass's call on that.
        with in_micro_batch(MicroBatch(rows)) if batch.has_images else nullcontext():
            scores = self.score(wrapped, rows, request._replace(reduce=False, loss=None, terms=terms))

        def as_packed(values: Tensor) -> Tensor:
            return _laid_out(values[counts], indices[counts], targets)

        if scores.columns is not None:  # `values` is their weighted sum
            return scores._replace(targets=targets, columns=as_packed(scores.columns))
        return scores._replace(targets=targets, values=as_packed(scores.values))

    def _may_share_prefixes(self, batch: Batch, inputs: dict[str, object]) -> bool:
        """Whether a token's hidden state depends on nothing but the ids and positions up to it."""
        if batch.is_shard:
            return batch.segments.shared is not None
        if not batch.is_packed or self.why_no_trees():
            return False
        further = without_unread_columns(self.model, inputs).keys() ^ _LAYOUT
        further -= {*IMAGE_KEYS} if batch.has_images else set()
        if further and batch.is_tree:
            raise ValueError(
                f"tree_packing computes a prefix from its token ids alone, but the model's inputs differ by "
                f"{', '.join(sorted(further))}. Remove that from the batch, or turn tree_packing off."
            )
        is_noisy = self.model.training and hasattr(self.model.get_input_embeddings(), "neftune_noise_alpha")
        return not (is_noisy or further)

    def _scalars(self, wrapped: nn.Module, inputs: Mapping[str, object], targets: Tensor, plan: ForwardPlan) -> Scores:
        """The values are [rows, tokens, labels]."""
        with ScalarHead.of(self.model).serving(self.model):
            everywhere = wrapped(**inputs)["logits"].to(targets.device)
        values = everywhere.flatten(0, 1).index_select(0, plan.in_model)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        return Scores(targets, _laid_out(values, plan.in_batch, targets), targets.new_zeros(()))

    def _on_logits(
        self,
        wrapped: nn.Module,
        inputs: Mapping[str, object],
        targets: Tensor,
        request: ScoreRequest,
        plan: ForwardPlan,
    ) -> Scores:
        head_inputs: list[Tensor] = []
        with ExitStack() as hook:
            if request.hidden_states:
                head = self.model.get_output_embeddings()
                hook.enter_context(head.register_forward_pre_hook(lambda _, args: head_inputs.extend(args)))
            outputs = wrapped(**inputs)
        width = plan.tokens if plan.shorter_row else targets.shape[1]  # virtual prompt tokens come first

        def at_targets(values: Tensor) -> Tensor:
            return values[:, -width:].to(targets.device).flatten(0, 1)[plan.in_model]

        logits, index = at_targets(outputs["logits"]), plan.in_batch
        labels = targets.flatten()[index]
        if request.head_only:
            return Scores(targets, _laid_out(logits, index, targets), targets.new_zeros(()), head=Head(logits))
        if request.terms is None:
            values, correct = target_logprobs(logits, labels), (logits.argmax(-1) == labels).sum()
            values = -values.sum() if request.reduce else _laid_out(values, index, targets)
            return Scores(targets, values, correct, outputs=outputs)
        results = soft_reference(logits, labels, _at(request.terms, index, logits.device))
        values = _one_tensor(results, request.terms, at_targets(head_inputs[0]) if head_inputs else None)
        return _soft_scores(values, results, index, targets)._replace(outputs=outputs)

    def _fused(
        self,
        wrapped: nn.Module,
        inputs: Mapping[str, object],
        targets: Tensor,
        request: ScoreRequest,
        plan: ForwardPlan,
    ) -> Scores:
        index, labels = plan.in_batch, targets.flatten()[plan.in_batch]
        heads: list[Head] = []
        results: list[Tensor] = []

        def operation(head: Head, hidden: Tensor) -> Tensor:
            assert head.weight is not None
            if ((plan.labels < 0) | (plan.labels >= len(head.weight))).any():
                check_targets(targets.flatten(), len(head.weight))
            if request.head_only:
                heads.append(head)
                return head.hidden
            if request.terms is None:
                forecast = None if request.loss is None else _forecast(request.loss, targets, plan)
                results.extend(logprobs(head, labels, request.reduce, forecast))
                return results[0]
            device = head.weight.device
            results.extend(soft_project(head, labels.to(device), _at(request.terms, index, device)))
            return _one_tensor(results, request.terms, hidden if request.hidden_states else None)

        served = Request(plan.in_model, plan.tokens, self.capabilities.logit_transform, operation)
        with FusedHead.of(self.model).serving(served):
            outputs = wrapped(**inputs)
        values = outputs["logits"].to(targets.device)  # this copy has passed through the hooks of DDP, FSDP and ZeRO
        if request.head_only:
            return Scores(targets, _laid_out(values, index, targets), targets.new_zeros(()), head=heads[0])
        if request.terms is not None:
            return _soft_scores(values, results, index, targets)._replace(outputs=outputs)
        values = values if request.reduce else _laid_out(values, index, targets)
        return Scores(targets, values, results[1].to(targets.device), outputs=outputs)


def _forecast(loss: SampleLoss, targets: Tensor, plan: ForwardPlan) -> Forecast:
    ends = np.flatnonzero(np.diff(plan.owners, append=-2)) + 1
    return Forecast(ends.tolist(), lambda values: loss(_laid_out(values, plan.in_batch, targets)))


def _at(terms: Terms, indices: Tensor, device: torch.device) -> Terms:
    """`terms`, whose tensors are laid out as a batch, at these flat indices and on `device`."""

    def picked(values: Tensor) -> Tensor:
        return values.flatten(0, 1)[indices].to(device)

    teacher = terms.teacher and terms.teacher._replace(hidden=picked(terms.teacher.hidden))
    token_ids, weights = (None if x is None else picked(x) for x in (terms.token_ids, terms.weights))
    return replace(terms, token_ids=token_ids, weights=weights, teacher=teacher)


def _one_tensor(results: Sequence[Tensor], terms: Terms, hidden: Tensor | None) -> Tensor:
    """All that is differentiable, as it passes through the model's output."""
    values, total, _ = results
    if terms.weights is not None:
        return total
    return values if hidden is None else torch.cat([values, hidden.to(values)], 1)


def _soft_scores(found: Tensor, results: Sequence[Tensor], index: Tensor, targets: Tensor) -> Scores:
    values, correct = results[0], results[2].to(targets.device)
    if found.ndim:
        return Scores(targets, _laid_out(found, index, targets), correct)
    return Scores(targets, found, correct, columns=_laid_out(values.detach(), index, targets))


def _laid_out(values: Tensor, index: Tensor, targets: Tensor) -> Tensor:
    """`values` [targets, ...] at the flat positions `index` of zeros shaped [rows, tokens, ...]."""
    values = values.to(targets.device)
    zeros = values.new_zeros(targets.numel(), *values.shape[1:])
    return zeros.index_copy(0, index, values).view(*targets.shape, *values.shape[1:])
