"""Runs norms, gated MLPs and projections through `axo_kernels.layers` while they train, or score for training.

Each patch replaces one module's `forward`, and looks at every call whether it may act. A module that has since been
given a hook, another adapter or another class runs its own code.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from axo_core.model.hooks import (
    HOOK_TABLES,
    has_class_forward,
    is_wrapped,
    own_forward_name,
    users_global_hooks,
    wrap_forward,
)
from axo_core.model.structure import class_path
from axo_core.overrides import carrying
from axo_kernels.layers import gated_mlp, project
from axo_kernels.norm import rms_norm
from axo_kernels.projection import Projection

_PATCH = "_axo_fused"
_LORA = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}
_in_any_mode = ContextVar("fuses_in_any_mode", default=False)
fusing_in_any_mode = partial(carrying, _in_any_mode)  # otherwise a model in evaluation mode runs its own code


class Unfusable(Exception):
    """Why a module keeps its own code."""


class Patch:
    """Runs `fused(module, x)` in place of one module's `forward`, unless that raises Unfusable."""

    def __init__(self, module: nn.Module, fused: Callable[[nn.Module, Tensor], Tensor]) -> None:
        self.module, self.fused = module, fused

    def install(self) -> None:
        vars(self.module)[_PATCH] = self
        wrap_forward(self.module, self._forward, own_forward_name(self.module))

    def remove(self) -> None:
        name = own_forward_name(self.module)
        patched = getattr(self.module, name)
        if is_wrapped(patched, self._forward) and name == "forward":
            del self.module.forward
        elif is_wrapped(patched, self._forward):
            setattr(self.module, name, patched.args[0])
        del vars(self.module)[_PATCH]

    def _forward(self, own: Callable[..., object], /, *args: Tensor, **kwargs: object) -> object:
        is_on = not torch.compiler.is_compiling() and (self.module.training or _in_any_mode.get())
        # The kernels read tensors' version counters, and inference mode keeps none.
        is_plain_call = is_on and not torch.is_inference_mode_enabled() and not kwargs and len(args) == 1
        has_plain_input = is_plain_call and type(args[0]) is Tensor and args[0].numel()
        if has_plain_input and is_patched(self.module) and not any(users_global_hooks()):
            with suppress(Unfusable):
                return self.fused(self.module, args[0])
        return own(*args, **kwargs)


def fused_norm(module: nn.Module, x: Tensor, *, eps_name: str, offset: float, promotes: bool) -> Tensor:
    """An RMSNorm.

    Args:
        eps_name: the attribute that holds its epsilon.
        offset: what it adds to its weight, which is 1 in Gemma's.
        promotes: whether its result has the wider of the input's and the weight's dtype, or the input's.
    """
    require_plain(module)
    weight = module.weight
    if type(weight) is not nn.Parameter or weight.shape != x.shape[-1:]:
        raise Unfusable("its weight is not a plain vector")
    dtype = torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype
    return rms_norm(x, weight, getattr(module, eps_name), offset, dtype)


def fused_mlp(
    module: nn.Module, x: Tensor, *, names: Sequence[str], activation: str, others: Mapping[str, nn.Module]
) -> Tensor:
    """A gated MLP.

    Args:
        names: of its gate and up projections, or of the one for both, and then of its down projection.
        others: its other children when it was probed, such as the activation.
    """
    for name, child in others.items():
        require_plain(child)
        if getattr(module, name) is not child or (isinstance(child, nn.Dropout) and child.p):
            raise Unfusable(f"its {name} has changed")
    *inner, down = (projection_of(getattr(module, name)) for name in names)
    return gated_mlp(x, inner, down, activation)


class ProjectionPatch(Patch):
    """The first of the projections that share an input computes them all, and each of the others takes its result."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, self._project)
        self.followers: list[ProjectionPatch] = []
        self.waiting: tuple[Tensor, int, Tensor] | None = None  # the input, its version and the result

    def _project(self, module: nn.Module, x: Tensor) -> Tensor:
        waiting, self.waiting = self.waiting, None
        own = projection_of(module)
        if waiting is not None and waiting[0] is x and waiting[1] == x._version:
            return waiting[2]
        first, *others = project(x, [own, *(projection_of(each.module) for each in self.followers)])
        for follower, result in zip(self.followers, others, strict=True):
            follower.waiting = x, x._version, result
        return first

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "waiting": None}


def is_patched(module: nn.Module) -> bool:
    return _PATCH in vars(module)


def install_patches(layer: nn.Module, patches: list[Patch]) -> None:
    if patches:
        layer.register_forward_pre_hook(partial(_install_missing, patches))
        _install_missing(patches)


def _install_missing(patches: list[Patch], *_: object) -> None:
    """Before each call of the layer too: transformers resets a `forward` that has a Hub kernel at a change of mode."""
    for patch in () if torch.compiler.is_compiling() else patches:
        if has_class_forward(patch.module):
            patch.install()


def remove_patches(model: nn.Module) -> None:
    for module in model.modules():
        if is_patched(module):
            vars(module)[_PATCH].remove()
        for key in [key for key, hook in module._forward_pre_hooks.items() if is_wrapped(hook, _install_missing)]:
            del module._forward_pre_hooks[key]


def require_plain(module: nn.Module) -> None:
    """Raise unless calling the module runs its class's `forward`, or our patch, and nothing else."""
    if any(getattr(module, hooks) for hooks in HOOK_TABLES):
        raise Unfusable(f"its {type(module).__name__} has a hook")
    ours = getattr(vars(module).get(_PATCH), "_forward", None)
    if not (has_class_forward(module) or is_wrapped(getattr(module, own_forward_name(module)), ours)):
        raise Unfusable(f"the forward of its {type(module).__name__} has been replaced")


def is_projection(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Linear)


def projection_of(layer: Any) -> Projection:
    """A Linear or a 4-bit one, with at most one plain LoRA adapter."""
    require_plain(layer)
    if class_path(layer) not in _LORA:
        return Projection(_weight_of(layer), layer.bias)
    base = layer.base_layer
    require_plain(base)
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.lora_variant:
        raise Unfusable(f"its adapter is a {type(next(iter(layer.lora_variant.values()))).__name__}, not plain LoRA")
    if layer.merged or len(names) > 1 or any(layer.lora_bias.values()):
        raise Unfusable("it has a merged adapter, several active ones, or LoRA with a bias")
    if layer.disable_adapters or not names:
        return Projection(_weight_of(base), base.bias)
    a, b, dropout = (part[names[0]] for part in (layer.lora_A, layer.lora_B, layer.lora_dropout))
    for part in (a, b, dropout):
        require_plain(part)
    if type(dropout) not in (nn.Dropout, nn.Identity) or getattr(dropout, "p", 0) >= 1:
        raise Unfusable(f"its LoRA dropout is {dropout}")
    rate = getattr(dropout, "p", 0.0) * dropout.training
    return Projection(_weight_of(base), base.bias, _weight_of(a), _weight_of(b), layer.scaling[names[0]], rate)


def _weight_of(linear: Any) -> Any:
    if class_path(linear) == "bitsandbytes.nn.modules.Linear4bit":
        state = _quant_state(linear)
        if state is None or getattr(state, "packing_format_for_cpu", False):
            raise Unfusable("its 4-bit weights are not in the layout for training")
        return partial(_dequantised, linear)
    if type(linear) is not nn.Linear:
        raise Unfusable(f"its {type(linear).__name__} is not a plain Linear")
    if type(linear.weight) is not nn.Parameter or not linear.weight.is_floating_point():
        raise Unfusable(f"its weights are a {type(linear.weight).__name__}")
    return linear.weight


def _quant_state(linear: Any) -> Any:
    """FSDP2 hands the layer a plain parameter, and then only the layer itself has the state."""
    return getattr(linear.weight, "quant_state", None) or linear.quant_state


def _dequantised(linear: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    weight: Tensor = dequantize_4bit(linear.weight.data, _quant_state(linear))
    return weight.to(linear.compute_dtype or weight.dtype)
