"""The next-token loss, from logits."""

import torch
from torch import Tensor
from torch.nn import functional


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """Each target's log-probability in at least float32, and 0 at -100. `logits` is [*targets.shape, words]."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    flat = targets.flatten().to(logits.device)
    return -functional.cross_entropy(wide.flatten(0, -2), flat, reduction="none").view(targets.shape)
