"""Runs a causal model on a batch and scores its targets, through the fused head wherever that is right."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from axo_core.attention.segments import VARLEN_KEYS
from axo_core.batch.groups import sequence_places
from axo_core.batch.host import on_host
from axo_core.batch.prefix_sharing import share_prefixes
from axo_core.batch.targets import target_logprobs, targets_of
from axo_core.data.layouts import TEACHER_COLUMNS
from axo_core.devices import to_device
from axo_core.labels import IGNORE
from axo_core.model.capabilities import NOT_ASKED, probe, with_fused_layers
from axo_core.model.moe import auxiliary_loss, balances_experts
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.patches.direct_calls import refuse_media, without_unread_columns
from axo_core.model.patches.fused_head import FusedHead, FusionError, Request, logprobs, output_layer
from axo_core.model.probes.isolation import refusal
from axo_core.model.structure import base_model, is_sharded
from axo_core.model.watch import ProbedState, settings_of
from axo_core.objectives.base import SampleLoss, Scores
from axo_kernels.api import check_targets
from axo_kernels.chunked import Forecast
from axo_kernels.soft import Head, Terms, soft_project, soft_reference

# Keys of a batch that serve the loss, or a model without segment attention.
_NOT_FOR_MODEL = {"labels", "shift_labels", "sample_ids", "pair_roles", "num_items_in_batch", *VARLEN_KEYS}
_NOT_FOR_MODEL |= {f"shift_{name}" for name in TEACHER_COLUMNS}
_LAYOUT = {"input_ids", "position_ids", "attention_mask", "segments", "use_cache", "return_dict"}


class Ask(NamedTuple):
    """What a forward pass is to give. By default, each target's log-probability.

    Attributes:
        reduce: their negated sum.
        loss: what they will go into, up to a factor. Knowing it saves the fused head a matmul.
        terms: the values of `axo_kernels.soft` in their place, followed with `hidden_states` by what the head reads.
        head_only: only what the head reads, for a teacher.
        logits: the model's outputs must be laid out as the batch, so no prefix is shared.
    """

    fuse: bool
    reduce: bool = False
    loss: SampleLoss | None = None
    terms: Terms | None = None
    hidden_states: bool = False
    head_only: bool = False
    logits: bool = False


class _Plan(NamedTuple):
    """For each target: its flat place in the batch, and among the tokens that the model is given. The rest is numpy."""

    flat: Tensor
    places: Tensor
    tokens: int
    is_shared: bool
    labels: Any
    owners: Any


class Scorer:
    """A model with its capabilities, which hold until `probed` sees a change.

    Making one runs the probes: for packed batches and the fused head if asked, and for fused layers unless there is an
    obstacle to them.
    """

    def __init__(
        self, model: nn.Module, packed: bool = True, fused: bool = True, obstacle_to_layers: str | None = NOT_ASKED
    ) -> None:
        before = settings_of(list(model.modules()))
        self.model, self.packed, self.is_sharded = model, packed, is_sharded(model)
        self.capabilities = probe(model, packed, fused)
        if obstacle_to_layers != NOT_ASKED:
            self.capabilities = with_fused_layers(model, self.capabilities, obstacle_to_layers)
        self.probed = ProbedState(model, before)

    def refusal(self, branches: bool, split: bool = False) -> PackingError | None:
        """Why it cannot take packed batches: with `branches` those that hold groups, and with `split` shards."""
        able = self.capabilities
        verdict = able.splits_between_ranks if split else able.shares_prefixes if branches else able.isolates_samples
        return None if verdict else refusal(self.model, str(verdict.reason), split=bool(able.shares_prefixes))

    def can_fuse(self) -> bool:
        """Within a step too, an adapter may be merged or switched, a hook added, or a soft-cap set."""
        if not self.capabilities.fused_head or self.probed.head_has_changed():
            return False
        try:
            return output_layer(self.model) is not None
        except FusionError:
            return False

    def why_no_trees(self) -> str | None:
        balances = (
            "its load-balancing loss counts every token of every sample" if balances_experts(self.model) else None
        )
        return self.capabilities.shares_prefixes.reason or balances

    def may_read_columns(self, batch: Mapping[str, Any]) -> bool:
        """Whether the batch has a column that a `forward` of the user's names. Its loss may depend on that."""
        forward = type(base_model(self.model)).forward
        if forward.__module__.startswith("transformers."):
            return False
        return bool(inspect.signature(forward).parameters.keys() & batch.keys() - _NOT_FOR_MODEL - _LAYOUT)

    def score(self, wrapped: nn.Module, batch: Mapping[str, Any], *, padded: bool = False, **wishes: Any) -> Scores:
        """Call `wrapped`, which is this model inside whatever distributes or compiles it. `wishes` make an `Ask`.

        With `padded`, or if the model cannot take a packed batch of groups, each sequence gets a padded row.
        """
        ask = Ask(**wishes)
        if "segments" in batch:
            refuse_media(self.model, batch)
            groups, split = "pair_roles" in batch, batch["segments"].exchange is not None
            if (error := self.refusal(groups, split)) and (split or not (groups or ask.head_only)):
                raise error
            if error or padded:
                return self._padded(wrapped, batch, ask)
        targets = targets_of(batch)
        inputs = {name: value for name, value in batch.items() if name not in _NOT_FOR_MODEL}
        inputs = {"use_cache": False, **inputs, "return_dict": True}
        fuses = ask.fuse and self.can_fuse()
        plan = self._plan(batch, inputs, fuses or (getattr(batch.get("segments"), "is_tree", False) and not ask.logits))
        scores = (self._fused if fuses else self._on_logits)(wrapped, inputs, targets, ask, plan)
        return scores._replace(auxiliary=auxiliary_loss(self.model, scores.outputs) if not ask.head_only else None)

    def head_for(self, batch: Mapping[str, Any], fuse: bool) -> Head:
        """This model as a teacher: what its output layer reads, laid out as the batch, and that layer."""
        scores = self.score(self.model, batch, fuse=fuse, head_only=True)
        head: Head = scores.outputs
        return head._replace(hidden=scores.values)

    def _padded(self, wrapped: nn.Module, batch: Mapping[str, Any], ask: Ask) -> Scores:
        """The groups' first responses take the first rows."""
        groups, targets = sequence_places(batch), targets_of(batch)
        places = pad_sequence([group[0] for group in groups] + [p for group in groups for p in group[1:]], True, -1)
        real, own = places >= 0, torch.arange(len(places), device=places.device)[:, None] < len(groups)
        own = real & (own | (batch["pair_roles"].flatten()[places] > 1) if "pair_roles" in batch else own)
        rows = {"input_ids": batch["input_ids"].flatten()[places], "attention_mask": real.long()}
        rows["shift_labels"] = torch.where(own, targets.flatten()[places], IGNORE)  # a prompt's targets count once
        wishes = ask._replace(reduce=False, loss=None, terms=_at(ask.terms, places))
        scores = self.score(wrapped, rows, **wishes._asdict())
        return scores._replace(targets=targets, values=_laid_out(scores.values[own], places[own], targets))

    def _plan(self, batch: Mapping[str, Any], inputs: dict[str, Any], may_share: bool) -> _Plan:
        """Where prefixes are shared, `inputs` becomes the shorter row."""
        is_packed, device = "segments" in batch, targets_of(batch).device
        host = on_host(batch if is_packed else {"shift_labels": targets_of(batch)})
        labels = targets_of(host).numpy().ravel()
        segments: Any = batch.get("segments")
        places = index = np.flatnonzero(needed := labels != IGNORE)
        short: dict[str, Any] = {}
        if may_share and segments is not None and segments.shared is not None:
            short = {name: to_device(value, device) for name, value in segments.shared[0].items()}
            short["segments"], places = (
                segments.relaid(segments.blocks, segments.tokens, shared=None),
                segments.shared[1][index],
            )
        elif may_share and self._may_share_prefixes(inputs):
            ids, positions = (host[name].numpy().ravel() for name in ("input_ids", "position_ids"))
            if row := share_prefixes(segments, ids, positions, needed):
                short = {
                    name: to_device(x[None, row.tokens], device)
                    for name, x in (("input_ids", ids), ("position_ids", positions))
                }
                short["segments"], places = row.segments, row.places
        inputs |= short
        tokens = short["segments"].tokens if short else len(labels)
        owners = host["sample_ids"].numpy().ravel()[index] if segments is not None and "sample_ids" in host else None
        return _Plan(to_device(index, device), to_device(places, device), tokens, bool(short), labels[index], owners)

    def _may_share_prefixes(self, inputs: dict[str, Any]) -> bool:
        """Whether a token's hidden state depends on nothing but the ids and positions up to it."""
        if "segments" not in inputs or inputs["segments"].exchange is not None or self.why_no_trees():
            return False
        model: Any = self.model
        noisy = model.training and hasattr(model.get_input_embeddings(), "neftune_noise_alpha")
        further = without_unread_columns(model, inputs).keys() ^ (_LAYOUT - {"attention_mask"})
        if further and inputs["segments"].is_tree:
            raise ValueError(
                f"tree_packing computes a prefix from its token ids alone, but the model's inputs differ by "
                f"{', '.join(sorted(further))}. Remove that from the batch, or turn tree_packing off."
            )
        return not (noisy or further)

    def _on_logits(self, wrapped: nn.Module, inputs: dict[str, Any], targets: Tensor, ask: Ask, plan: _Plan) -> Scores:
        read: list[Tensor] = []
        model: Any = self.model
        with ExitStack() as hook:
            if ask.hidden_states:
                hook.enter_context(model.get_output_embeddings().register_forward_pre_hook(lambda _, x: read.extend(x)))
            outputs = wrapped(**inputs)
        width = plan.tokens if plan.is_shared else targets.shape[1]  # virtual prompt tokens come first
        logits, *hidden = (
            x[:, -width:].to(targets.device).flatten(0, 1)[plan.places] for x in (outputs["logits"], *read[:1])
        )
        index, labels = plan.flat, targets.flatten()[plan.flat]
        if ask.head_only:
            return Scores(targets, _laid_out(logits, index, targets), targets.new_zeros(()), outputs=Head(logits))
        if ask.terms is None:
            values, correct = target_logprobs(logits, labels), (logits.argmax(-1) == labels).sum()
            return Scores(
                targets, -values.sum() if ask.reduce else _laid_out(values, index, targets), correct, outputs=outputs
            )
        results = soft_reference(logits, labels, _at(ask.terms, index))
        return _soft_scores(_one_tensor(results, ask, next(iter(hidden), None)), results, index, targets, outputs)

    def _fused(self, wrapped: nn.Module, inputs: dict[str, Any], targets: Tensor, ask: Ask, plan: _Plan) -> Scores:
        index, labels = plan.flat, targets.flatten()[plan.flat]
        results: list[Any] = []
        forecast = None if ask.loss is None else _forecast(ask.loss, targets, plan)

        def operation(head: Head, hidden: Tensor) -> Tensor:
            assert head.weight is not None
            if ((plan.labels < 0) | (plan.labels >= len(head.weight))).any():
                check_targets(targets.flatten(), len(head.weight))
            if ask.head_only:
                results.append(head)
                return head.hidden
            if ask.terms is None:
                results.extend(logprobs(head, labels, ask.reduce, forecast))
                return cast(Tensor, results[0])
            results.extend(soft_project(head, labels.to(head.hidden.device), _at(ask.terms, index)))
            return _one_tensor(results, ask, hidden)

        with FusedHead.of(self.model).serving(
            Request(plan.places, plan.tokens, self.capabilities.logit_transform, operation)
        ):
            outputs = wrapped(**inputs)
        values = outputs["logits"].to(targets.device)  # this copy has passed through the hooks of DDP, FSDP and ZeRO
        if ask.head_only:
            return Scores(targets, _laid_out(values, index, targets), targets.new_zeros(()), outputs=results[0])
        if ask.terms is not None:
            return _soft_scores(values, results, index, targets, outputs)
        return Scores(targets, values if ask.reduce else _laid_out(values, index, targets), results[1], outputs=outputs)


def _forecast(loss: SampleLoss, targets: Tensor, plan: _Plan) -> Forecast:
    ends = np.flatnonzero(np.diff(plan.owners, append=-2)) + 1
    return Forecast(ends.tolist(), lambda values: loss(_laid_out(values, plan.flat, targets)))


def _at(terms: Any, places: Tensor) -> Any:
    """`terms`, whose tensors are laid out as a batch, at these flat places."""
    if terms is None:
        return None
    token_ids, weights, hidden = (
        None if x is None else x.flatten(0, 1)[places]
        for x in (terms.token_ids, terms.weights, terms.teacher and terms.teacher.hidden)
    )
    return replace(
        terms, token_ids=token_ids, weights=weights, teacher=terms.teacher and terms.teacher._replace(hidden=hidden)
    )


def _one_tensor(results: Sequence[Tensor], ask: Ask, hidden: Tensor | None) -> Tensor:
    """All that is differentiable, as it passes through the model's output."""
    values, total, _ = results
    if ask.terms is not None and ask.terms.weights is not None:
        return total
    return torch.cat([values, hidden.to(values)], 1) if ask.hidden_states and hidden is not None else values


def _soft_scores(found: Tensor, results: Sequence[Tensor], index: Tensor, targets: Tensor, outputs: Any) -> Scores:
    if found.ndim:
        return Scores(targets, _laid_out(found, index, targets), results[2], outputs=outputs)
    return Scores(targets, found, results[2], outputs=outputs, columns=_laid_out(results[0].detach(), index, targets))


def _laid_out(values: Tensor, index: Tensor, targets: Tensor) -> Tensor:
    """`values` [targets, ...] at the flat positions `index` of zeros shaped [rows, tokens, ...]."""
    values = values.to(targets.device)
    zeros = values.new_zeros(targets.numel(), *values.shape[1:])
    return zeros.index_copy(0, index, values).view(*targets.shape, *values.shape[1:])
