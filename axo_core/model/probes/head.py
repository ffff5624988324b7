"""Checks a model's own loss and logits against the plain cross-entropy that the fused head computes."""

import inspect
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from axo_core.batch.batch import target_logprobs
from axo_core.heads import output_module
from axo_core.labels import IGNORE, shift
from axo_core.model.hooks import Keywords
from axo_core.model.patches.fused_head import FusedHead, FusionError, LogitTransform, Request, logprobs
from axo_core.model.probes.tools import random_tokens, relative_error, tolerance, untouched
from axo_core.model.structure import auxiliary_loss, base_model, device_of, text_config

_OTHER_LOSS = "its own loss is not the plain next-token cross-entropy"


def why_loss_is_not_plain(model: nn.Module) -> str | None:
    ids = _input(model)
    outputs = _with_loss(model, ids)
    if outputs.get("loss") is None:
        return None
    expected = -target_logprobs(outputs["logits"], shift(ids))[:, :-1].mean()
    auxiliary = auxiliary_loss(model, outputs)
    if auxiliary is not None:
        expected = expected + auxiliary.to(expected.device)
    own = outputs["loss"].float()
    in_half = any(own.to(half).float() == own for half in (torch.bfloat16, torch.float16))
    close = (own - expected).abs() <= (1e-2 if in_half else 1e-5) * expected.abs() + 1e-6
    return None if close and not (in_half and why_labels_are_not_shifted(model)) else _OTHER_LOSS


def why_labels_are_not_shifted(model: nn.Module) -> str | None:
    """No position predicts the first token, so its label can matter only to a loss that does not shift."""
    ids = _input(model)
    is_first = torch.arange(ids.shape[1], device=ids.device)[None] == 0
    losses = [_with_loss(model, torch.where(is_first, token, IGNORE))["loss"] for token in ids[0, :3]]
    differ = any(loss.isfinite() and loss != losses[0] for loss in losses)
    return "its own loss takes each position's label as its target, without the shift" if differ else None


def why_not_causal(model: nn.Module) -> str | None:
    ids = _input(model)
    with untouched(model):
        whole, cut = (model(input_ids=x, use_cache=False, return_dict=True)["logits"][0, :3] for x in (ids, ids[:, :3]))
    sees_ahead = relative_error(whole, cut) > tolerance(model, whole)
    return "it is not causal: a position's logits depend on the tokens after it" if sees_ahead else None


def why_not_last_token(model: nn.Module) -> str | None:
    """Whether a classifier returns its score layer's result at the last token that is not padding."""
    config = text_config(model)
    pad = getattr(config, "pad_token_id", None)
    text = [token for token in random_tokens(model, 6) if token != pad]
    ids = torch.tensor([text + ([pad] if pad in range(config.vocab_size) else [])], device=device_of(model))

    def numbered(_: nn.Module, args: object, scores: Tensor) -> Tensor:
        return torch.arange(scores.shape[-2]).to(scores)[:, None].expand_as(scores)

    with untouched(model), output_module(model).register_forward_hook(numbered):
        outputs = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True)
    is_last = outputs["logits"].ndim == 2 and (outputs["logits"] == len(text) - 1).all()
    return None if is_last else "its result is not that of its score layer at the last token"


def _with_loss(model: nn.Module, labels: Tensor) -> Any:
    # Liger's forward returns no logits in training, unless it is asked to.
    skips = "skip_logits" in inspect.signature(base_model(model).forward).parameters
    with untouched(model):
        base_model(model).training = True  # it alone: some terms are added only in training
        keep = {"skip_logits": False} if skips else {}
        return model(input_ids=_input(model), labels=labels, use_cache=False, return_dict=True, **keep)


def probe_head(model: nn.Module) -> LogitTransform:
    """The head's scale and soft-cap, from the config. Raises FusionError unless it then agrees with the model."""
    head = FusedHead.of(model)
    ids = _input(model)
    inputs = {"input_ids": ids, "use_cache": False, "return_dict": True}
    with untouched(model):
        transform = _transform(model, head.layer, inputs)
        logits = model(**inputs)["logits"]
        request = Request(
            torch.arange(ids.numel() - 1), ids.numel(), transform, lambda layer, _: logprobs(layer, ids[0, 1:])[0]
        )
        with head.serving(request):
            try:
                model(**inputs)
            except (RuntimeError, IndexError) as error:
                raise FusionError(f"it does more with its logits than scale and cap them ({error})") from error
    assert request.values is not None
    gap = (request.values.to(logits.device) - target_logprobs(logits[0, :-1], ids[0, 1:])).abs().max()
    if not gap <= tolerance(model, logits) * logits.float().std().clamp(min=1e-3):
        raise FusionError("the fused log-probabilities differ from those of its own logits")
    return transform


def _transform(model: nn.Module, layer: nn.Module, inputs: Keywords) -> LogitTransform:
    """What the model does to its output layer's result. Large made-up logits show a cap that real ones would not."""
    sent: list[Tensor] = []

    def replace(_: nn.Module, args: object, logits: Tensor) -> Tensor:
        sent.append(torch.linspace(-200, 200, logits.shape[-1], device=logits.device).to(logits.dtype))
        return sent[-1].expand_as(logits).clone()

    with layer.register_forward_hook(replace):
        returned = model(**inputs)["logits"].float()
    if len(sent) != 1 or returned.shape[-1] != len(sent[0]):
        raise FusionError("its logits are not those of one call of its output layer")
    config = text_config(model)
    divisor = getattr(config, "logits_scaling", None)
    scales = [divisor and 1 / divisor, *(getattr(config, key, None) for key in ("logit_scale", "output_multiplier"))]
    caps = [getattr(config, key, None) for key in ("final_logit_softcapping", "logits_soft_cap")]
    slack = 4 * max(torch.finfo(sent[0].dtype).eps, 1e-6)
    # None comes last: it is right where the model applies its scale before the output layer.
    for scale, cap in product([*filter(None, scales), None], [*filter(None, caps), None]):
        expected = sent[0].float().to(returned.device) * (scale or 1)
        if torch.allclose(returned, torch.tanh(expected / cap) * cap if cap else expected, slack, slack):
            return LogitTransform(scale, cap)
    raise FusionError("it changes its logits in a way that its config does not describe")


def _input(model: nn.Module) -> Tensor:
    return torch.tensor([random_tokens(model, 6)], device=device_of(model))
