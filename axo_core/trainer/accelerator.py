"""Further settings for the Accelerator, and float8 and compilation through them."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import AORecipeKwargs, DynamoBackend, TorchDynamoPlugin
from torch import nn

from axo_core.extras import require_extra
from axo_core.model.patches.compile import decoder_layers
from axo_core.trainer.arguments import AxolotlTrainingArguments
from axo_core.trainer.padding import why_padding_is_needed

Keywords = dict[str, Any]  # for `Accelerator`


def float8_keywords(output_layer: Callable[[], nn.Module | None]) -> Keywords:
    require_extra("torchao", "fp8", "fp8")
    from torchao.float8 import Float8LinearConfig

    # A packed row has any number of tokens, and float8 matmuls need multiples of 16.
    recipe = AORecipeKwargs(Float8LinearConfig(pad_inner_dim=True), partial(_takes_float8, output_layer))
    return {"mixed_precision": "fp8", "kwargs_handlers": [recipe]}


def merged_keywords(stock: Keywords, further: Keywords, args: AxolotlTrainingArguments, by_layer: bool) -> Keywords:
    """A handler in `further` replaces only the Trainer's of its type. With `by_layer`, compiling is left to us."""
    handlers = {type(each): each for settings in (stock, further) for each in settings.get("kwargs_handlers") or ()}
    emulated = any(getattr(getattr(handler, "config", None), "emulate", False) for handler in handlers.values())
    if args.fp8 and not emulated and not _has_float8(args.device):
        raise ValueError(
            f"fp8 needs a GPU of compute capability 8.9 or higher (Ada, Hopper or later), but this run is on "
            f"{args.device}. Use bf16 instead."
        )
    if _zero_3_prevents_compiling(args):
        warnings.warn(
            "torch_compile is off for this run: ZeRO 3's hooks break the graph at every weight, and would be "
            "compiled again and again. Use FSDP2, ZeRO 2, or DeepSpeed's own `deepcompile`.",
            stacklevel=2,
        )
    if by_layer or _zero_3_prevents_compiling(args):
        stock = {**stock, "dynamo_plugin": TorchDynamoPlugin(backend="no")}
    return {**stock, **further, "kwargs_handlers": list(handlers.values())}


def compiles_by_layer(args: AxolotlTrainingArguments, model: nn.Module | None, packed: bool) -> bool:
    """As it must wherever the model may be called with segments: on `packed` batches, or on unpadded ones."""
    if model is None or not args.torch_compile or _zero_3_prevents_compiling(args):
        return False
    may_unpad = args.padding_free is not False and not why_padding_is_needed(args, model)
    return (packed or may_unpad) and bool(decoder_layers(model))


def compiles_whole(accelerator: Accelerator) -> bool:
    return bool(accelerator.state.dynamo_plugin.backend != DynamoBackend.NO)


def check_engine(accelerator: Accelerator, args: AxolotlTrainingArguments) -> None:
    """accelerate says nothing when it cannot start the engine that is asked for."""
    running = str(accelerator.distributed_type.value)
    for name in ("deepspeed", "fsdp"):
        if getattr(args, name) and running != name.upper():
            warnings.warn(
                f"`{name}` has no effect: accelerate runs this job as {running}, and shards nothing. It needs a "
                "launcher such as torchrun and, for FSDP, GPUs.",
                stacklevel=2,
            )


def _zero_3_prevents_compiling(args: AxolotlTrainingArguments) -> bool:
    plugin = getattr(args, "deepspeed_plugin", None)
    if not args.torch_compile or plugin is None or plugin.zero_stage != 3:
        return False
    return not plugin.deepspeed_config.get("compile", {}).get("deepcompile")


def _has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _takes_float8(output_layer: Callable[[], nn.Module | None], layer: nn.Module, name: str) -> bool:
    """Plain linear layers of a size that the kernels take, but for adapters, routers and the output layer."""
    head = output_layer()
    precise = "lora_" in name or name.endswith((".gate", ".router")) or (head is not None and layer in head.modules())
    return type(layer) is nn.Linear and layer.in_features % 16 == 0 and layer.out_features % 16 == 0 and not precise
