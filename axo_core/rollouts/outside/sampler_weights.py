"""Runs the model with weights that an outside sampler may have: earlier ones, or ones rounded to half precision.

A checkpoint's weights are usually bfloat16 numbers, and an update is far below their spacing. So a sampler in bfloat16
that has just been sent the weights may still hold nearly the old ones, and all the more with an adapter merged in.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from axo_core.batch.batch import Batch, MicroBatch, in_micro_batch
from axo_core.checkpoint.tensors import local_part
from axo_core.loss.runner import Runner
from axo_core.model.starting_weights import release_gathered
from axo_core.model.structure import class_path, is_sharded

Weights = dict[nn.Parameter, Tensor]  # this rank's part of each, in the host's memory


def copy_weights(runner: Runner) -> Weights:
    """Those that are trained."""
    release_gathered(runner.model, runner.wrapped)
    trained = (weight for weight in runner.model.parameters() if weight.requires_grad)
    return {weight: local_part(weight).to("cpu", copy=True) for weight in trained}


def can_round(model: nn.Module) -> bool:
    """Whether we can tell what a sampler in half precision makes of its weights. That takes merging each adapter."""
    adapted = _adapted_layers(model)
    return not adapted or (not is_sharded(model) and all(map(_is_plain_lora, adapted)))


@contextmanager
def with_weights(runner: Runner, weights: Weights, current: Weights, rounded: torch.dtype | None) -> Iterator[None]:
    """Afterwards the model has its `current` weights again. All ranks of a sharded model must do this together."""
    with ExitStack() as stack:
        stack.callback(_load, runner, current)
        _load(runner, {weight: weights.get(weight, own) for weight, own in current.items()}, rounded)
        if rounded is not None:
            for layer in _adapted_layers(runner.model):
                stack.enter_context(layer.register_forward_hook(partial(_merged_output, rounded)))
        stack.enter_context(in_micro_batch(MicroBatch(Batch())))  # where our hooks do not have the model probed again
        yield


def _load(runner: Runner, weights: Weights, rounded: torch.dtype | None = None) -> None:
    release_gathered(runner.model, runner.wrapped)
    for weight, values in weights.items():
        local_part(weight).copy_(values.to(rounded or values.dtype))


def _adapted_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "base_layer" in module._modules]


def _is_plain_lora(layer: Any) -> bool:
    if class_path(layer) != "peft.tuners.lora.layer.Linear" or type(layer.base_layer) is not nn.Linear:
        return False
    return not (layer.lora_variant or layer.merged or any(layer.lora_bias.values()))


def _merged_output(rounded: torch.dtype, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    weight, names = layer.base_layer.weight, [name for name in layer.active_adapters if name in layer.lora_A]
    merged = sum(map(layer.get_delta_weight, names), weight.float()).to(rounded)
    return functional.linear(args[0].to(weight.dtype), merged.to(weight.dtype), layer.base_layer.bias).to(output.dtype)
