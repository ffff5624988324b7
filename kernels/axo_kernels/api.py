"""The public functions: check the arguments, pick out the labelled positions and call a backend."""

import math

import torch
from torch import Tensor

from axo_kernels.backends import plan_for
from axo_kernels.chunked import Forecast, chunked_logprobs
from axo_kernels.reference import reference_logprobs

IGNORE_INDEX = -100
BACKENDS = ("auto", "torch", "triton", "reference")


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Each target's log-probability under `softmax(hidden @ weight.T + bias)`, without holding the logits.

    Args:
        hidden: [..., hidden_size].
        weight: [vocab_size, hidden_size].
        targets: [...], already shifted; -100 marks a position that is not projected.
        bias: [vocab_size].
        softcap: if given, the scaled logits z become `softcap * tanh(z / softcap)`.
        logit_scale: multiplies the logits, bias included.
        backend: `torch`, `triton` or `reference`; `auto` is Triton on CUDA and torch elsewhere.

    Returns:
        A differentiable float32 tensor (float64 for float64 input) shaped as `targets`, 0 at -100.
    """
    values: Tensor = project(
        hidden, weight, targets, bias=bias, softcap=softcap, logit_scale=logit_scale, backend=backend, reduce=False
    )[0]
    return values


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`-linear_logprobs(...).sum()`, with the gradients formed in the same pass, so nothing is projected twice."""
    values: Tensor = project(
        hidden, weight, targets, bias=bias, softcap=softcap, logit_scale=logit_scale, backend=backend, reduce=True
    )[0]
    return values


# The number of labelled positions changes with every batch, so tracing would only cause recompilations.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def project(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float | None = None,
    backend: str = "auto",
    reduce: bool,
    forecast: Forecast | None = None,
    index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the values and, as a device scalar, the number of targets that are the argmax.

    The values are those of `linear_cross_entropy` with `reduce`, and else those of `linear_logprobs`. `index` holds the
    flat positions whose target is not -100. A caller that knows them saves the host synchronisation, and calls
    `check_targets` itself.
    """
    _check_options(backend, softcap, logit_scale)
    _check_tensors(hidden, weight, targets, bias)
    scale = 1.0 if logit_scale is None else float(logit_scale)
    flat = targets.reshape(-1).to(hidden.device, torch.int64)
    if index is None:
        check_targets(flat, len(weight))
    index = (flat != IGNORE_INDEX).nonzero()[:, 0] if index is None else index.to(hidden.device, torch.int64)
    labels = flat.index_select(0, index)
    states = hidden.reshape(-1, hidden.shape[-1]).index_select(0, index)

    if backend == "reference":
        values, correct = reference_logprobs(states, weight, bias, labels, scale, softcap)
        values = (-values).sum() if reduce else values
    else:
        plan = plan_for(backend, hidden, weight, scale, softcap)
        values, correct = chunked_logprobs(states, weight, bias, labels, plan, reduce, forecast)
    if not reduce:
        values = values.new_zeros(len(flat)).index_copy(0, index, values).reshape(targets.shape)
    return values, correct


def _check_options(backend: str, softcap: float | None, logit_scale: float | None) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} is unknown. Use one of {', '.join(BACKENDS)}.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, not {softcap}. Pass None for no cap.")
    if logit_scale is not None and not math.isfinite(logit_scale):
        raise ValueError(f"logit_scale must be finite, not {logit_scale}. Pass None for no scaling.")


def _check_tensors(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or 0 in weight.shape or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"hidden is {tuple(hidden.shape)} and weight is {tuple(weight.shape)}. "
            "They must be [..., hidden_size] and [vocab_size, hidden_size], as for torch.nn.Linear."
        )
    if targets.shape != hidden.shape[:-1]:
        raise ValueError(
            f"targets is {tuple(targets.shape)}, but hidden has {tuple(hidden.shape[:-1])} positions. "
            "Give one target a position, already shifted, with -100 where there is none."
        )
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise ValueError(f"targets is {targets.dtype}. It must hold integer token ids.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias is {tuple(bias.shape)}, but weight has {len(weight):,} rows. Give one value a row.")
    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        if tensor is not None and not (tensor.is_floating_point() and tensor.dtype.itemsize >= 2):
            raise ValueError(f"{name} is {tensor.dtype}. Dequantise it to float16, bfloat16 or float32.")
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device} and hidden on {hidden.device}. Move them to one device.")


def check_targets(flat: Tensor, vocab_size: int) -> None:
    """Refuse a target that is neither a token id nor -100. On a device, this is a host sync."""
    outside = ((flat < 0) | (flat >= vocab_size)) & (flat != IGNORE_INDEX)
    if outside.any():
        position = int(outside.nonzero()[0])
        raise ValueError(
            f"the target at flat position {position:,} is {int(flat[position])}, but the head has {vocab_size:,} "
            "tokens. Mark ignored positions with -100; after adding tokens, resize the model's embeddings."
        )
