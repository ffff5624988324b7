"""Runs a causal model on a batch and scores its targets, through the fused head wherever that is right."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from axo_core.attention.condense import condense
from axo_core.labels import IGNORE
from axo_core.losses.tokens import target_logprobs
from axo_core.model.head import FusedHead, FusionError, Request, output_layer
from axo_core.model.head_probe import check_fused_head, has_plain_loss
from axo_core.model.packing import install_segment_attention, model_name
from axo_core.model.registry import PackingError
from axo_core.model.step import auxiliary_loss, balances_experts, base_model, without_unread_columns
from axo_core.model.targets import targets_of
from axo_kernels.chunked import Forecast

# Keys of a batch that serve the loss, or a model without segment attention.
_NOT_FOR_MODEL = {
    "labels",
    "shift_labels",
    "sample_ids",
    "pair_roles",
    "num_items_in_batch",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
}
_LAYOUT = {"input_ids", "position_ids", "attention_mask", "segments", "use_cache", "return_dict"}
# From log-probabilities, shaped as the targets, to a sum with one term for each sample or pair.
SampleLoss = Callable[[Tensor], Tensor]


class Scores(NamedTuple):
    """`values` are the log-probabilities of `targets`, or their negated sum; `correct` counts the argmax hits."""

    targets: Tensor
    values: Tensor
    correct: Tensor
    auxiliary: Tensor | None
    outputs: Any


def is_causal(model: Any) -> bool:
    """Whether a model predicts the next token from unshifted labels."""
    base = base_model(model)
    if getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        return False
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    named = any(cls.__name__ in known or cls.__name__.endswith("ForCausalLM") for cls in type(base).__mro__)
    return named or getattr(base, "loss_type", None) in ("ForCausalLM", "ForConditionalGeneration")


class Scorer:
    """What the probes found out about one model. Each runs once, when its answer is first needed."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.checked = False  # by the trainer, against its arguments
        self._refusals: dict[bool, PackingError | None] = {}
        self._fusable: dict[nn.Module | None, bool] = {}
        self._plain_loss: bool | None = None

    def refusal(self, branches: bool) -> PackingError | None:
        """Install segment attention, or return why the model cannot have it."""
        if branches not in self._refusals:
            try:
                install_segment_attention(self.model, branches)
                self._refusals[branches] = None
            except PackingError as error:
                self._refusals[branches] = error
        return self._refusals[branches]

    def has_plain_loss(self) -> bool:
        if self._plain_loss is None:
            self._plain_loss = has_plain_loss(self.model)
            if not self._plain_loss:
                warnings.warn(
                    f"{model_name(self.model)}'s own loss is not the plain next-token cross-entropy, so it is used as "
                    "it is, with full logits. It may depend on how samples are split into batches.",
                    stacklevel=2,
                )
        return self._plain_loss

    def may_read_columns(self, batch: Mapping[str, Any]) -> bool:
        """Whether the batch has a column that a `forward` of the user's names. Its loss may depend on that."""
        forward = type(base_model(self.model)).forward
        if forward.__module__.startswith("transformers."):
            return False
        return bool(inspect.signature(forward).parameters.keys() & batch.keys() - _NOT_FOR_MODEL - _LAYOUT)

    def can_fuse(self) -> bool:
        layer = None
        try:
            layer = output_layer(self.model)
            if layer not in self._fusable:
                check_fused_head(self.model)
                self._fusable[layer] = True
        except FusionError as error:
            if layer not in self._fusable:
                message = f"{model_name(self.model)} trains on full logits, without the fused loss: {error}."
                warnings.warn(message, stacklevel=2)
            self._fusable[layer] = False
        return self._fusable[layer]

    def score(
        self, wrapped: nn.Module, batch: Mapping[str, Any], *, reduce: bool, fuse: bool, loss: SampleLoss | None = None
    ) -> Scores:
        """Call `wrapped`, which is this model inside whatever distributes or compiles it.

        Knowing the `loss` that the values will go into, up to a factor, saves the fused head a product.
        """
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

    def _fused(
        self,
        wrapped: nn.Module,
        inputs: dict[str, Any],
        targets: Tensor,
        reduce: bool,
        loss: SampleLoss | None,
        sample_ids: Any,
    ) -> Scores:
        # This waits for the device, which costs least now, before the forward pass is queued.
        on_host = targets.flatten().cpu()
        needed = on_host != IGNORE
        index = needed.nonzero()[:, 0].to(targets.device)
        forecast = None if loss is None else _forecast(loss, targets, index, sample_ids)
        request = Request(targets.flatten()[index], index, targets.numel(), reduce, on_host, forecast)
        if self._may_condense(inputs):
            ids, positions = (inputs[name].flatten() for name in ("input_ids", "position_ids"))
            if short := condense(inputs["segments"], ids.cpu().numpy(), positions.cpu().numpy(), needed.numpy()):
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

    def _may_condense(self, inputs: dict[str, Any]) -> bool:
        """Whether a token's hidden state depends on nothing but the ids and positions up to it."""
        if "segments" not in inputs or inputs["segments"].exchange is not None or self.refusal(branches=True):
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
