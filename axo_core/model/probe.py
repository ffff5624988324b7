"""Tiny forward passes that check, on the user's own model and device, that packing changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from axo_core.data.collator import PackedCollator
from axo_core.model.registry import PackingError
from axo_core.model.step import computing_loss_of

_MODEL_KEYS = ("input_ids", "position_ids", "use_cache", "segments")


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Run `model` without dropout or gradients, and leave its modes and the random state as they were."""
    modes = [(module, module.training) for module in model.modules()]
    device = device_of(model)
    with (
        torch.no_grad(),
        computing_loss_of(None),
        torch.compiler.set_stance("force_eager"),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        model.eval()
        try:
            yield
        finally:
            torch.clear_autocast_cache()  # its casts of the weights have no gradient
            for module, training in modes:
                module.training = training


def device_of(model: nn.Module) -> torch.device:
    """Where the model takes its input. Offloaded weights rest on the CPU, so buffers have a say too."""
    devices = [x.device for x in (*model.parameters(), *model.buffers()) if not x.is_meta]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def random_tokens(model: Any, count: int) -> list[int]:
    words = min(model.config.get_text_config().vocab_size, 4096)
    return torch.randint(words // 4, words, (count,), generator=torch.Generator().manual_seed(count)).tolist()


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


def outputs_alone(model: nn.Module, ids: list[int]) -> Tensor:
    input_ids = torch.tensor([ids], device=device_of(model))
    return _per_token(model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False))


def isolation_errors(model: nn.Module) -> tuple[float, float]:
    """How far a packed sample is from itself alone, and how far a prompt's second child is, in tolerances."""
    first, prompt, chosen, rejected = (random_tokens(model, count) for count in (9, 3, 4, 5))
    pairs = [
        {"input_ids": first, "rejected_input_ids": first, "prompt_attention_mask": [1] * 8},
        {"input_ids": prompt + chosen, "rejected_input_ids": prompt + rejected, "prompt_attention_mask": [1] * 3},
    ]
    batch = PackedCollator()([pairs])
    device = device_of(model)
    expected = outputs_alone(model, prompt + chosen), outputs_alone(model, prompt + rejected)[-6:]
    try:
        packed = _per_token(model(**send_to_device({key: batch[key] for key in _MODEL_KEYS}, device)))
    except (TypeError, AttributeError) as error:
        raise PackingError(f"its attention does not go through transformers' registry alone ({error})") from error
    allowed = tolerance(model, packed)
    return relative_error(packed[-13:-6], expected[0]) / allowed, relative_error(packed[-6:], expected[1]) / allowed


def _per_token(output: Any) -> Tensor:
    values: Tensor = output["logits"] if hasattr(output, "keys") and "logits" in output else output[0]
    if values.ndim != 3:
        raise PackingError("it gives one output a row, not one a token")
    return values[0]
