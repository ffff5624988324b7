"""How labels and targets relate. Every layer needs this, so it loads neither torch nor another part of the package."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

IGNORE = -100  # the label of a token that is not trained


def shift(labels: "Tensor") -> "Tensor":
    """Each position's target, from unshifted labels: [rows, tokens]."""
    targets = labels.roll(-1, -1)
    targets[..., -1:] = IGNORE
    return targets
