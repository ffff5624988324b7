"""What a bitsandbytes model needs before it is run in eval mode."""

from typing import Any


def keep_trainable(model: Any) -> None:
    """On a CPU with AVX-512 BF16, a 4-bit layer repacks itself when first evaluated, and then has no backward pass."""
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
