"""Runs a causal model on a batch and scores its targets, through the fused head wherever that is right."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from axo_core.attention.segments import VARLEN_KEYS
from axo_core.batch.groups import sequence_places
from axo_core.batch.prefix_sharing import share_prefixes
from axo_core.batch.targets import target_logprobs, targets_of
from axo_core.labels import IGNORE
from axo_core.model.capabilities import probe
from axo_core.model.moe import auxiliary_loss, balances_experts
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.patches.direct_calls import without_unread_columns
from axo_core.model.patches.fused_head import FusedHead, FusionError, Request, output_layer
from axo_core.model.probes.isolation import refusal
from axo_core.model.structure import base_model
from axo_core.objectives.base import SampleLoss, Scores
from axo_kernels.chunked import Forecast

# Keys of a batch that serve the loss, or a model without segment attention.
_NOT_FOR_MODEL = {"labels", "shift_labels", "sample_ids", "pair_roles", "num_items_in_batch", *VARLEN_KEYS}
_LAYOUT = {"input_ids", "position_ids", "attention_mask", "segments", "use_cache", "return_dict"}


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

    def score(
        self, wrapped: nn.Module, batch: Mapping[str, Any], *, reduce: bool, fuse: bool, loss: SampleLoss | None = None
    ) -> Scores:
        """Call `wrapped`, which is this model inside whatever distributes or compiles it.

        Knowing the `loss` that the values will go into, up to a factor, saves the fused head a matmul.
        """
        if "segments" in batch:
            groups, split = "pair_roles" in batch, batch["segments"].exchange is not None
            if error := self.refusal(groups, split):
                if split or not groups:
                    raise error
                return self.score_padded(wrapped, batch, fuse)
        targets = targets_of(batch)
        inputs = {name: value for name, value in batch.items() if name not in _NOT_FOR_MODEL}
        inputs = {"use_cache": False, **inputs, "return_dict": True}
        if fuse and self.can_fuse():
            return self._fused(wrapped, inputs, targets, reduce, loss, batch.get("sample_ids"))
        outputs = wrapped(**inputs)
        logits = outputs["logits"][:, -targets.shape[1] :]  # prompt learning puts virtual tokens in front
        values = target_logprobs(logits, targets).to(targets.device)
        correct = (logits.argmax(-1).to(targets.device) == targets).sum()
        values = -values.sum() if reduce else values
        return Scores(targets, values, correct, auxiliary_loss(self.model, outputs), outputs)

    def score_padded(self, wrapped: nn.Module, batch: Mapping[str, Any], fuse: bool) -> Scores:
        """Scores of a packed batch of groups, from one padded row for each response. First responses come first."""
        groups, targets = sequence_places(batch), targets_of(batch)
        places = pad_sequence([group[0] for group in groups] + [p for group in groups for p in group[1:]], True, -1)
        real, first = places >= 0, torch.arange(len(places), device=places.device)[:, None] < len(groups)
        own = real & (first | (batch["pair_roles"].flatten()[places] > 1))  # a prompt's targets count once
        rows = {"input_ids": batch["input_ids"].flatten()[places], "attention_mask": real.long()}
        rows["shift_labels"] = torch.where(own, targets.flatten()[places], IGNORE)
        scores = self.score(wrapped, rows, reduce=False, fuse=fuse)
        return scores._replace(targets=targets, values=_laid_out(scores.values[own], places[own], targets))

    def _fused(
        self,
        wrapped: nn.Module,
        inputs: dict[str, Any],
        targets: Tensor,
        reduce: bool,
        loss: SampleLoss | None,
        sample_ids: Any,
    ) -> Scores:
        # This is a host sync, which costs least now, before the forward pass is queued.
        on_host = targets.flatten().cpu()
        needed = on_host != IGNORE
        index = needed.nonzero()[:, 0].to(targets.device)
        forecast = None if loss is None else _forecast(loss, targets, index, sample_ids)
        request = Request(
            targets.flatten()[index],
            index,
            targets.numel(),
            reduce,
            self.capabilities.logit_transform,
            on_host,
            forecast,
        )
        if self._may_share_prefixes(inputs):
            ids, positions = (inputs[name].flatten() for name in ("input_ids", "position_ids"))
            if short := share_prefixes(inputs["segments"], ids.cpu().numpy(), positions.cpu().numpy(), needed.numpy()):
                kept = torch.from_numpy(short.tokens).to(ids.device)
                inputs |= {
                    "input_ids": ids[None, kept],
                    "position_ids": positions[None, kept],
                    "segments": short.segments,
                }
                request.places, request.tokens = torch.from_numpy(short.places).to(ids.device), len(kept)
        with FusedHead.of(self.model).serving(request):
            outputs = wrapped(**inputs)
        values = outputs["logits"].to(targets.device)  # this copy has passed through the hooks of DDP, FSDP and ZeRO
        values = values if reduce else _laid_out(values, index, targets)
        assert request.correct is not None
        return Scores(targets, values, request.correct, auxiliary_loss(self.model, outputs), outputs)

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


def _laid_out(values: Tensor, index: Tensor, targets: Tensor) -> Tensor:
    """`values` at the flat positions `index` of zeros shaped as `targets`."""
    values = values.to(targets.device)
    return values.new_zeros(targets.numel()).index_copy(0, index, values).view(targets.shape)
