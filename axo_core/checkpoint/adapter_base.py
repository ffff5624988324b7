"""Notices that an adapter is resumed on other weights than it was trained on, which its own shapes cannot show."""

from pathlib import Path

import torch
import xxhash
from torch import nn
from torch.distributed.tensor import DTensor

from axo_core.checkpoint.adapters import adapter_configs
from axo_core.checkpoint.tensors import listed
from axo_core.names import plain_name

DIGESTED_ROWS = 8


def base_digests(model: nn.Module) -> dict[str, str]:
    """A digest of the first rows of each frozen matrix under an adapter, unless it is sharded or quantised.

    They are rounded to bfloat16, so a copy in float32 is the same base. One in float16 cannot be compared.
    """
    starts = [getattr(config, "init_lora_weights", True) for config in adapter_configs(model).values()]
    if not starts or any(isinstance(start, str) and start != "gaussian" for start in starts):
        return {}  # PiSSA and its like rewrite the base, with a rounding that depends on the device
    digests = {}
    for name, weight in model.named_parameters():
        is_whole = weight.ndim == 2 and weight.shape[1] > 1 and not weight.is_meta and not isinstance(weight, DTensor)
        is_base = name.endswith(".base_layer.weight") and not weight.requires_grad
        if is_base and is_whole and weight.dtype in (torch.float32, torch.bfloat16):
            digests[plain_name(name)] = xxhash.xxh3_64_hexdigest(bfloat16_bytes(weight.detach()[:DIGESTED_ROWS]))
    return digests


def bfloat16_bytes(rows: torch.Tensor) -> bytes:
    """The same on any device and under either byte order."""
    bits = rows.to("cpu", torch.bfloat16).contiguous().view(torch.int16)
    return bits.numpy().astype("<i2").tobytes()


def check_base(model: nn.Module, saved: dict[str, str], folder: Path) -> None:
    changed = [name for name, digest in base_digests(model).items() if saved.get(name, digest) != digest]
    if changed:
        raise ValueError(
            f"The adapter in {folder} was trained on another base model: these frozen weights differ: "
            f"{listed(changed)}. Load that model, or start a new run in another output_dir."
        )
