"""Runs norms, gated MLPs and projections through `axo_kernels.layers` while they train.

Each patch replaces one module's `forward`, and looks at every call whether it may act. A module that has since been
given a hook, another adapter or another class runs its own code.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from axo_core.model.hooks import HOOK_TABLES, users_global_hooks
from axo_kernels.layers import Projection, gated_mlp, project, rms_norm

_PATCH = "_axo_fused"
_LORA = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}


class Unfusable(Exception):
    """Why a module keeps its own code."""


class Patch:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def install(self) -> None:
        vars(self.module).update({_PATCH: self, "forward": partial(self._forward, self.module.forward)})

    def remove(self) -> None:
        if getattr(self.module.forward, "func", None) == self._forward:
            del self.module.forward
        del vars(self.module)[_PATCH]

    def _forward(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.module.training or kwargs or len(args) != 1:
            return own(*args, **kwargs)
        if (
            type(args[0]) is not Tensor
            or not args[0].numel()
            or not is_patched(self.module)
            or any(users_global_hooks())
        ):
            return own(*args)
        try:
            return self.fused(args[0])
        except Unfusable:
            return own(*args)

    def fused(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class NormPatch(Patch):
    """`eps_name`: the attribute that holds its epsilon. `promotes`: whether its result has the wider of the
    input's and the weight's dtype, or the input's."""

    def __init__(self, module: nn.Module, eps_name: str, offset: float, promotes: bool) -> None:
        super().__init__(module)
        self.eps_name, self.offset, self.promotes = eps_name, offset, promotes

    def fused(self, x: Tensor) -> Tensor:
        weight: Any = self.module.weight
        require_plain(self.module)
        if type(weight) is not nn.Parameter or weight.shape != x.shape[-1:]:
            raise Unfusable("its weight is not a plain vector")
        dtype = torch.promote_types(x.dtype, weight.dtype) if self.promotes else x.dtype
        return rms_norm(x, weight, getattr(self.module, self.eps_name), self.offset, dtype)


class MlpPatch(Patch):
    """`names`: of the gate and the up projection, or of the one for both, and last of the down projection."""

    def __init__(self, module: nn.Module, names: Sequence[str], activation: str) -> None:
        super().__init__(module)
        self.names, self.activation = names, activation
        self.others = {name: child for name, child in module.named_children() if name not in names}

    def fused(self, x: Tensor) -> Tensor:
        for name, child in self.others.items():
            require_plain(child)
            if getattr(self.module, name) is not child or (isinstance(child, nn.Dropout) and child.p):
                raise Unfusable(f"its {name} has changed")
        *inner, down = (projection_of(getattr(self.module, name)) for name in self.names)
        return gated_mlp(x, inner, down, self.activation)


class ProjectionPatch(Patch):
    """The first of the projections that share an input computes them all, and each of the others takes its result."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.followers: list[ProjectionPatch] = []
        self.waiting: tuple[Tensor, int, Tensor] | None = None

    def fused(self, x: Tensor) -> Tensor:
        waiting, self.waiting = self.waiting, None
        own = projection_of(self.module)
        if waiting is not None and waiting[0] is x and waiting[1] == x._version:
            return waiting[2]
        first, *others = project(x, [own, *(projection_of(each.module) for each in self.followers)])
        for follower, result in zip(self.followers, others, strict=True):
            follower.waiting = x, x._version, result
        return first

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "waiting": None}


class _Keeper:
    """A layer's pre-hook. transformers resets a `forward` that has a Hub kernel at each change of mode."""

    def __init__(self, patches: list[Patch]) -> None:
        self.patches = patches

    def __call__(self, *_: Any) -> None:
        for patch in () if torch.compiler.is_compiling() else self.patches:
            if "forward" not in vars(patch.module):
                patch.install()


def is_patched(module: nn.Module) -> bool:
    return _PATCH in vars(module)


def install_patches(layer: nn.Module, patches: list[Patch]) -> None:
    if patches:
        layer.register_forward_pre_hook(keeper := _Keeper(patches))
        keeper()


def remove_patches(model: nn.Module) -> None:
    for module in model.modules():
        if is_patched(module):
            vars(module)[_PATCH].remove()
        for key in [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _Keeper)]:
            del module._forward_pre_hooks[key]


def require_plain(module: nn.Module) -> None:
    if any(getattr(module, hooks) for hooks in HOOK_TABLES):
        raise Unfusable(f"its {type(module).__name__} has a hook")
    if "forward" in vars(module) and getattr(module.forward, "func", None) != getattr(
        vars(module).get(_PATCH), "_forward", 0
    ):
        raise Unfusable(f"the forward of its {type(module).__name__} has been replaced")


def is_projection(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Linear)


def projection_of(layer: Any) -> Projection:
    """A Linear or a 4-bit one, with at most one plain LoRA adapter."""
    require_plain(layer)
    if _kind(layer) not in _LORA:
        return Projection(_weight_of(layer), layer.bias)
    require_plain(base := layer.base_layer)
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
    if _kind(linear) == ("bitsandbytes.nn.modules", "Linear4bit"):
        state = linear.weight.quant_state
        if state is None or getattr(state, "packing_format_for_cpu", False):
            raise Unfusable("its 4-bit weights are not in the layout for training")
        return partial(_dequantised, linear)
    if type(linear) is not nn.Linear:
        raise Unfusable(f"its {type(linear).__name__} is not a plain Linear")
    if type(linear.weight) is not nn.Parameter or not linear.weight.is_floating_point():
        raise Unfusable(f"its weights are a {type(linear.weight).__name__}")
    return linear.weight


def _dequantised(linear: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    weight: Tensor = dequantize_4bit(linear.weight.data, linear.weight.quant_state)
    return weight.to(linear.compute_dtype or weight.dtype)


def _kind(module: nn.Module) -> tuple[str, str]:
    return type(module).__module__, type(module).__name__
