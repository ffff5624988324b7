"""Makes right-padded rows safe for sparse attention, whose mask is a running count of each row's tokens.

An indexer may read the total of that count as the sign of left padding, and then picks the wrong keys. No real token of
a causal model sees what follows it, so the decoder is told that the padding at a row's end is text.
"""

import inspect

from torch import Tensor, nn
from transformers import PreTrainedModel

from axo_core.model.hooks import Args, Keywords


def allow_right_padding(model: nn.Module) -> None:
    """Hook each decoder that builds such a mask. The model around it keeps the true mask, for its losses."""
    for module in model.modules():
        if _counts_tokens(module) and _unmask_trailing_padding not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_unmask_trailing_padding, with_kwargs=True)


def _counts_tokens(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return isinstance(module, PreTrainedModel) and code is not None and "create_compression_mask" in code.co_names


def _unmask_trailing_padding(decoder: nn.Module, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or "segments" in kwargs:
        return args, kwargs
    is_trailing = mask.flip(1).cumsum(1).flip(1) == 0
    return args, {**kwargs, "attention_mask": mask.masked_fill(is_trailing, 1)}
