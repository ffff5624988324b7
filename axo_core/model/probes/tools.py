"""What the probes share: they run the user's own model, on its own device, and leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from axo_core.batch.batch import in_micro_batch
from axo_core.devices import forked_rng
from axo_core.model.structure import device_of, text_config
from axo_core.quantised import keep_trainable


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Run `model` without dropout or gradients, and leave its modes and the random state as they were."""
    modes = [(module, module.training) for module in model.modules()]
    keep_trainable(model)
    with (
        torch.no_grad(),
        in_micro_batch(None),
        torch.compiler.set_stance("force_eager"),
        forked_rng(device_of(model)),
    ):
        model.eval()
        try:
            yield
        finally:
            torch.clear_autocast_cache()  # its casts of the weights have no gradient
            for module, training in modes:
                module.training = training


def random_tokens(model: nn.Module, count: int) -> list[int]:
    limit = min(text_config(model).vocab_size, 4096)
    return torch.randint(limit // 4, limit, (count,), generator=torch.Generator().manual_seed(count)).tolist()


def tolerance(model: nn.Module, outputs: Tensor) -> float:
    """The relative error that two ways of computing these `outputs` may show in this model's arithmetic."""
    if any(type(module).__name__ in ("Float8Linear", "Linear8bitLt") for module in model.modules()):
        return 0.35  # their scales come from the whole row
    # Mixed precision may hand back float32 outputs, but their values give it away.
    rounded = any(torch.equal(outputs.to(half).to(outputs.dtype), outputs) for half in (torch.bfloat16, torch.float16))
    if rounded or any(p.dtype not in (torch.float32, torch.float64) for p in model.parameters()):
        return 0.15
    return 1e-3 if outputs.is_cpu else 1e-2  # TF32


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The typical token's error, as a share of the spread of its outputs. Tensors are [tokens, features].

    A median, because rounding can send one token to another expert.
    """
    found, expected = found.float(), expected.float()
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1).clamp(min=1e-12)
    return float(((found - expected).norm(dim=-1) / spread).nan_to_num(torch.inf).median())
