"""Makes a model's output layer give its targets' log-probabilities, and not logits, for one call at a time.

The work happens inside the layer's own call, so autocast, DDP, FSDP and ZeRO's gathering of weights all apply.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from axo_core.model.hooks import users_global_hooks, users_hooks, wrap_forward
from axo_core.model.structure import class_path
from axo_kernels.api import project
from axo_kernels.chunked import Forecast
from axo_kernels.soft import Head


class FusionError(ValueError):
    """The fused head would not compute what this model's own head does."""


class LogitTransform(NamedTuple):
    """What a model does to its output layer's result."""

    scale: float | None = None
    softcap: float | None = None


@dataclass
class Request:
    """What one forward pass is to compute, and then its results.

    Attributes:
        indices: [targets], the flat position that predicts each, among the `tokens` that the model is given.
        operation: from the layer as one matmul, and the hidden states that it reads, to the one tensor `values`.
    """

    indices: Tensor
    tokens: int
    transform: LogitTransform
    operation: Callable[[Head, Tensor], Tensor]
    values: Tensor | None = None


class FusedHead:
    """The state of one output layer. Without a request the layer works as before."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.request: Request | None = None
        self._capture: int | None = None

    @staticmethod
    def of(model: nn.Module) -> "FusedHead":
        """The head of `model`, which is the outermost module below DDP or DeepSpeed."""
        layer = output_layer(model)
        head: FusedHead = vars(layer).setdefault("_axo_head", FusedHead(layer))
        wrap_forward(layer, head._forward)
        if head._publish not in model._forward_hooks.values():
            model.register_forward_hook(head._publish, prepend=True)
        return head

    @contextmanager
    def serving(self, request: Request) -> Iterator[None]:
        hooks = self.layer._forward_hooks
        if self._capture is None:
            self._capture = self.layer.register_forward_hook(self._take).id
        hooks.move_to_end(self._capture)  # type: ignore[attr-defined]  # ZeRO-3's hook must wrap what we take
        self.request = request
        try:
            yield
        finally:
            self.request = None
        if request.values is None:
            raise FusionError("the model does not call its output layer")

    def _forward(self, original: Callable[..., Tensor], *args: Tensor, **kwargs: object) -> object:
        return original(*args, **kwargs) if self.request is None else self._project(self.request, args[0])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _project(self, request: Request, hidden: Tensor) -> Tensor:
        if request.values is not None or hidden.shape[:-1].numel() != request.tokens:
            raise FusionError("the model does not call its output layer once, on every position")
        hidden = hidden.flatten(0, -2).index_select(0, request.indices.to(hidden.device))
        hidden = hidden.to(next(self.layer.parameters()).device)  # in a split model, the head may lie apart
        states, weight, bias = _as_one_matmul(self.layer, hidden)
        return request.operation(Head(states, weight, bias, *request.transform), hidden)

    def _take(self, layer: nn.Module, args: object, values: Tensor) -> Tensor | None:
        if self.request is None:
            return None
        self.request.values = values
        return values.new_zeros(1, 0, 1)  # for the model to scale and cap

    def _publish(self, model: nn.Module, args: object, output: dict[str, object]) -> None:
        """Put the result in the model's output, where DDP and FSDP look for the graph."""
        if self.request is not None and self.request.values is not None:
            output["logits"] = self.request.values


def output_layer(model: nn.Module) -> nn.Module:
    """The layer that projects onto the vocabulary, if it is one that the fused head can stand in for."""
    if type(model).__name__ == "FullyShardedDataParallel":
        raise FusionError("FSDP 1 hooks a model's output before the fused result is in it; use version 2")
    layer: Any = getattr(model, "get_output_embeddings", lambda: None)()
    if layer is not None and _has_users_hook(layer):
        raise FusionError("its output layer has a hook or a replaced forward, which needs the logits")
    if hasattr(layer, "modules_to_save"):  # PEFT trains a copy, and keeps the original for when adapters are off
        active = None if layer.disable_adapters else next(iter(layer.active_adapters), None)
        layer = dict(layer.modules_to_save).get(active, layer.original_module)
    layer = getattr(layer, "token_adapter", layer)  # PEFT trains some rows, such as those of added tokens
    base = layer.base_layer if _is_plain_lora(layer) or hasattr(layer, "trainable_tokens_delta") else layer
    if getattr(type(base), "forward", None) is not nn.Linear.forward or not base.weight.is_floating_point():
        raise FusionError(f"its output layer is a {class_path(layer)}, not a plain Linear")
    if base.weight.is_meta or (base is not layer and hasattr(base.weight, "ds_id")):
        raise FusionError("its output layer's weights are loaded only when that layer runs")
    assert isinstance(layer, nn.Module)
    return layer


def _has_users_hook(head: nn.Module) -> bool:
    """A pre-hook on the head itself does no harm: it runs before the fused call, on what that call then reads."""
    own = users_hooks(head, ("_forward_hooks", "_backward_pre_hooks", "_backward_hooks"))
    inner = (hook for part in head.modules() if part is not head for hook in users_hooks(part))
    return any(chain(own, inner, users_global_hooks()))


def _is_plain_lora(layer: Any) -> bool:
    is_lora = class_path(layer) == "peft.tuners.lora.layer.Linear"
    return is_lora and not layer.lora_variant and not any(layer.lora_bias.values()) and not layer.merged


def _as_one_matmul(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The layer as `hidden @ weight.T + bias`. LoRA's W h + B a is [W B] times [h a]."""
    if not hasattr(layer, "base_layer"):
        return hidden, layer.weight, layer.bias
    active = () if layer.disable_adapters else layer.active_adapters
    if hasattr(layer, "trainable_tokens_delta"):
        return hidden, layer.get_merged_weights(active), layer.base_layer.bias
    states, weights = [hidden], [layer.base_layer.weight]
    for name in active:
        if name in layer.lora_A:
            down = layer.lora_A[name]
            states.append(down(layer.lora_dropout[name](hidden.to(down.weight.dtype))) * layer.scaling[name])
            weights.append(layer.lora_B[name].weight)
    states, weights = ([part.to(parts[0].dtype) for part in parts] for parts in (states, weights))
    return torch.cat(states, -1), torch.cat(weights, -1), layer.base_layer.bias


def logprobs(
    head: Head, targets: Tensor, reduce: bool = False, forecast: Forecast | None = None
) -> tuple[Tensor, Tensor]:
    """The fused kernel on positions that all have a checked target."""
    every = torch.arange(len(targets), device=head.hidden.device)
    options = {"bias": head.bias, "softcap": head.softcap, "logit_scale": head.scale, "forecast": forecast}
    result: tuple[Tensor, Tensor] = project(head.hidden, head.weight, targets, reduce=reduce, index=every, **options)
    return result
