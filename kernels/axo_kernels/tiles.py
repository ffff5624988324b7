"""Which rows are long enough to go through the MLP and the norms a tile of tokens at a time.

A tiled MLP keeps neither `gate` nor `up`, which are over half of what a layer keeps. That costs their two matmuls again
in the backward pass, or nothing under gradient checkpointing, which would have repeated them anyway.
"""

from torch import Tensor

# The longest row that is computed whole, and the tokens in a tile of a longer one. An accelerator's limit is the
# default packed row, of 8 × 2,048 tokens. A CPU's tiles fit its cache.
_ON_CPU = 8192, 1024
LONGEST_WHOLE_ROW = 16384
_ON_ACCELERATOR = LONGEST_WHOLE_ROW, 4096


def tiles_of(x: Tensor) -> list[slice]:
    """Equal runs that cover the tokens of `x` [..., features]. A short row is one run."""
    tokens = x.shape[:-1].numel()
    longest, most = _ON_CPU if x.is_cpu else _ON_ACCELERATOR
    if tokens <= longest:
        return [slice(0, tokens)]
    count = -(-tokens // most)
    return [slice(tokens * number // count, tokens * (number + 1) // count) for number in range(count)]
