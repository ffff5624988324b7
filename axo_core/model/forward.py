"""Runs a causal model on a batch and scores its targets, through the fused head wherever that is right."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from axo_core.attention.segments import VARLEN_KEYS
from axo_core.batch.groups import sequence_places
from axo_core.batch.prefix_sharing import share_prefixes
from axo_core.batch.targets import target_logprobs, targets_of
from axo_core.data.layouts import TEACHER_COLUMNS
from axo_core.labels import IGNORE
from axo_core.model.capabilities import probe
from axo_core.model.moe import auxiliary_loss, balances_experts
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.patches.direct_calls import without_unread_columns
from axo_core.model.patches.fused_head import FusedHead, FusionError, Request, logprobs, output_layer
from axo_core.model.probes.isolation import refusal
from axo_core.model.structure import base_model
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
    """

    fuse: bool
    reduce: bool = False
    loss: SampleLoss | None = None
    terms: Terms | None = None
    hidden_states: bool = False
    head_only: bool = False


class Scorer:
    """A model with its capabilities. Making one runs the probes, for packed batches and the fused head if asked."""

    def __init__(self, model: nn.Module, packed: bool = True, fused: bool = True) -> None:
        self.model, self.packed, self.capabilities = model, packed, probe(model, packed, fused)

    def refusal(self, branches: bool, split: bool = False) -> PackingError | None:
        """Why it cannot take packed batches: with `branches` those that hold groups, and with `split` shards."""
        able = self.capabilities
        verdict = able.splits_between_ranks if split else able.shares_prefixes if branches else able.isolates_samples
        return None if verdict else refusal(self.model, str(verdict.reason), split=bool(able.shares_prefixes))

    def can_fuse(self) -> bool:
        """Merging or switching an adapter can change the output layer after the probe."""
        try:
            return bool(self.capabilities.fused_head) and output_layer(self.model) is not None
        except FusionError:
            return False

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
            groups, split = "pair_roles" in batch, batch["segments"].exchange is not None
            if (error := self.refusal(groups, split)) and (split or not (groups or ask.head_only)):
                raise error
            if error or padded:
                return self._padded(wrapped, batch, ask)
        targets = targets_of(batch)
        inputs = {name: value for name, value in batch.items() if name not in _NOT_FOR_MODEL}
        inputs = {"use_cache": False, **inputs, "return_dict": True}
        run = self._fused if ask.fuse and self.can_fuse() else self._on_logits
        scores = run(wrapped, inputs, targets, ask, batch.get("sample_ids"))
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

    def _on_logits(self, wrapped: nn.Module, inputs: dict[str, Any], targets: Tensor, ask: Ask, _: Any) -> Scores:
        read: list[Tensor] = []
        model: Any = self.model
        with ExitStack() as hook:
            if ask.hidden_states:
                hook.enter_context(model.get_output_embeddings().register_forward_pre_hook(lambda _, x: read.extend(x)))
            outputs = wrapped(**inputs)
        logits = outputs["logits"][:, -targets.shape[1] :].to(targets.device)  # virtual prompt tokens come first
        if ask.head_only:
            return Scores(targets, logits, targets.new_zeros(()), outputs=Head(logits))
        if ask.terms is None:
            values, correct = target_logprobs(logits, targets), (logits.argmax(-1) == targets).sum()
            return Scores(targets, -values.sum() if ask.reduce else values, correct, outputs=outputs)
        index = (targets.flatten() != IGNORE).nonzero()[:, 0]
        results = soft_reference(logits.flatten(0, 1)[index], targets.flatten()[index], _at(ask.terms, index))
        hidden = read[0][:, -targets.shape[1] :].flatten(0, 1)[index] if read else None
        return _soft_scores(_one_tensor(results, ask, hidden), results, index, targets, outputs)

    def _fused(self, wrapped: nn.Module, inputs: dict[str, Any], targets: Tensor, ask: Ask, sample_ids: Any) -> Scores:
        # This is a host sync, which costs least now, before the forward pass is queued.
        on_host = targets.flatten().cpu()
        needed = on_host != IGNORE
        index = needed.nonzero()[:, 0].to(targets.device)
        labels = targets.flatten()[index]
        results: list[Any] = []
        forecast = None if ask.loss is None else _forecast(ask.loss, targets, index, sample_ids)

        def operation(head: Head, hidden: Tensor) -> Tensor:
            assert head.weight is not None
            check_targets(on_host, len(head.weight))
            if ask.head_only:
                results.append(head)
                return head.hidden
            if ask.terms is None:
                results.extend(logprobs(head, labels, ask.reduce, forecast))
                return cast(Tensor, results[0])
            results.extend(soft_project(head, labels.to(head.hidden.device), _at(ask.terms, index)))
            return _one_tensor(results, ask, hidden)

        request = Request(index, targets.numel(), self.capabilities.logit_transform, operation)
        if self._may_share_prefixes(inputs):
            ids, positions = (inputs[name].flatten() for name in ("input_ids", "position_ids"))
            if short := share_prefixes(inputs["segments"], ids.cpu().numpy(), positions.cpu().numpy(), needed.numpy()):
                kept = torch.from_numpy(short.tokens).to(ids.device)
                inputs |= {"input_ids": ids[None, kept], "position_ids": positions[None, kept]}
                inputs["segments"] = short.segments
                request.places, request.tokens = torch.from_numpy(short.places).to(ids.device), len(kept)
        with FusedHead.of(self.model).serving(request):
            outputs = wrapped(**inputs)
        values = outputs["logits"].to(targets.device)  # this copy has passed through the hooks of DDP, FSDP and ZeRO
        if ask.head_only:
            return Scores(targets, _laid_out(values, index, targets), targets.new_zeros(()), outputs=results[0])
        if ask.terms is not None:
            return _soft_scores(values, results, index, targets, outputs)
        return Scores(targets, values if ask.reduce else _laid_out(values, index, targets), results[1], outputs=outputs)

    def _may_share_prefixes(self, inputs: dict[str, Any]) -> bool:
        """Whether a token's hidden state depends on nothing but the ids and positions up to it."""
        if "segments" not in inputs or inputs["segments"].exchange is not None or not self.capabilities.shares_prefixes:
            return False
        model: Any = self.model
        noisy = model.training and hasattr(model.get_input_embeddings(), "neftune_noise_alpha")
        read = without_unread_columns(model, inputs).keys()
        return not (balances_experts(model) or noisy) and read == _LAYOUT - {"attention_mask"}


def _forecast(loss: SampleLoss, targets: Tensor, index: Tensor, sample_ids: Tensor) -> Forecast:
    counts = sample_ids.flatten()[index].cpu().unique_consecutive(return_counts=True)[1]
    return Forecast(counts.cumsum(0).tolist(), lambda values: loss(_laid_out(values, index, targets)))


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
