"""The next-token loss, from logits."""

import torch
from torch import Tensor
from torch.nn import functional

IGNORE = -100


def shift(labels: Tensor) -> Tensor:
    """Each position's target, from unshifted labels: [rows, tokens]."""
    return functional.pad(labels[..., 1:], (0, 1), value=IGNORE)


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """Each target's log-probability in at least float32, and 0 at -100. `logits` is [*targets.shape, words]."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    flat = targets.flatten().to(logits.device)
    return -functional.cross_entropy(wide.flatten(0, -2), flat, reduction="none").view(targets.shape)
