"""The definition, in plain torch. It holds all the logits."""

import torch
from torch import Tensor


def reference_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The log-probability of each of `targets` [positions], and how many of them are the argmax."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    logits = torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    logits = logits.to(torch.promote_types(dtype, torch.float32)) * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return logits.log_softmax(1).gather(1, targets[:, None])[:, 0], (logits.argmax(1) == targets).sum()
