"""Finds a model's RMSNorms, gated MLPs and projections by their structure, and patches those that compute as expected.

A copy of a norm or an MLP runs its own `forward` on small stand-in weights. That works on a sharded or quantised model
too, and the values can be large enough to show a clamp, or small enough to show an epsilon.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, permutations
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from axo_core.model.hooks import own_forward_name
from axo_core.model.patches.compile import decoder_layers
from axo_core.model.patches.fused_layers import (
    Patch,
    ProjectionPatch,
    Unfusable,
    fused_mlp,
    fused_norm,
    install_patches,
    is_projection,
    projection_of,
    require_plain,
)
from axo_core.model.probes.tools import random_tokens, relative_error, tolerance, untouched
from axo_core.model.structure import device_of
from axo_kernels.elementwise import ACTIVATIONS
from axo_kernels.layers import gated_mlp, project
from axo_kernels.norm import rms_norm
from axo_kernels.projection import Projection

Inputs = dict[nn.Module, list[Tensor]]  # for each module, the first argument of each of its calls
Verdicts = dict[tuple[type, type], bool]  # by a projection's class and its base layer's: whether it is a plain matmul
_HIDDEN = 8  # the hidden size of a stand-in MLP
_MAGNITUDES = torch.tensor([1e-4, 1e-2, 1.0, 5.0, 100.0], device="cpu")[None, :, None]


@torch.inference_mode(False)  # it compares gradients
def install_fused_layers(model: nn.Module) -> tuple[int, list[str]]:
    """Patch a model that has no such patches. Returns their count, and why modules that look the part have none."""
    if any(hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened") for weight in model.parameters()):
        return 0, ["ZeRO 3 and FSDP 1 hold a module's weights only for its own forward and backward pass"]
    layers = decoder_layers(model)
    if not layers:
        return 0, ["it has no decoder layers of transformers' kind"]
    if any(len({weight.device for weight in layer.parameters()} - {torch.device("meta")}) > 1 for layer in layers):
        return 0, ["its device_map puts the parts of one layer on several devices"]
    inputs = _inputs_of_modules(model, layers)
    verdicts: Verdicts = {}
    with untouched(model), torch.autocast("cpu", enabled=False):
        found = {layer: list(_patches_in(layer, inputs, verdicts)) for layer in layers}
    for layer, results in found.items():
        install_patches(layer, [each for each in results if isinstance(each, Patch)])
    results = list(chain.from_iterable(found.values()))
    reasons = [each for each in results if isinstance(each, str)]
    return len(results) - len(reasons), list(dict.fromkeys(reasons))


def _inputs_of_modules(model: nn.Module, layers: list[nn.Module]) -> Inputs:
    """In the order of their first calls. A module that text does not reach, as in a vision tower, is left out."""
    inputs: Inputs = {}
    with untouched(model), ExitStack() as hooks:
        for module in (module for layer in layers for module in layer.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda m, x: inputs.setdefault(m, []).extend(x[:1])))
        model(input_ids=torch.tensor([random_tokens(model, 6)], device=device_of(model)), use_cache=False)
    return inputs


def _patches_in(parent: nn.Module, inputs: Inputs, verdicts: Verdicts) -> Iterator[Patch | str]:
    """A patch for each module below `parent` that can have one, and the reason for each that looks as if it could."""
    leaders: dict[int, ProjectionPatch] = {}  # by the identity of the input that their followers share
    children = set(parent.children())
    in_call_order = [module for module in inputs if module in children]
    for child in in_call_order + [child for child in parent.children() if child not in inputs]:
        patch = None
        try:
            patch = _patch_for(child, inputs, verdicts) if child in inputs else None
        except Unfusable as reason:
            yield str(reason)
        if isinstance(patch, ProjectionPatch) and len(inputs[child]) == 1:
            leader = leaders.setdefault(id(inputs[child][0]), patch)
            if leader is not patch:
                leader.followers.append(patch)
        if patch is not None:
            yield patch
        elif not is_projection(child):
            yield from _patches_in(child, inputs, verdicts)


def _patch_for(module: nn.Module, inputs: Inputs, verdicts: Verdicts) -> Patch | None:
    if is_projection(module):
        _check_projection(module, inputs, verdicts)
        return ProjectionPatch(module)
    return _norm_patch(module) or _mlp_patch(module, inputs, verdicts)


def _check_projection(layer: nn.Module, inputs: Inputs, verdicts: Verdicts) -> None:
    """One of each kind runs on its own weights, in case its library has changed."""
    is_sharded = any(map(_has_sharded_weight, layer.modules()))
    projection = projection_of(_stand_in(layer) if is_sharded else layer)
    kind = type(layer), type(getattr(layer, "base_layer", None))
    if kind not in verdicts and inputs.get(layer) and not is_sharded:
        x = inputs[layer][0].detach().to(getattr(projection.weight, "dtype", None))
        x.requires_grad_()  # or a 4-bit layer on a CPU would repack its weights for inference
        expected, found = layer(x).flatten(0, -2), project(x, [projection])[0].flatten(0, -2)
        verdicts[kind] = relative_error(found, expected) <= tolerance(layer, expected)
    if not verdicts.get(kind, True):
        raise Unfusable(f"its {type(layer).__name__} is more than a matmul with LoRA")


def _norm_patch(module: nn.Module) -> Patch | None:
    eps_name = "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
    eps, parameters = getattr(module, eps_name, None), dict(module.named_parameters())
    has_one_vector = list(parameters) == ["weight"] and parameters["weight"].ndim == 1
    if not has_one_vector or not isinstance(eps, float) or isinstance(module, nn.LayerNorm):
        return None
    require_plain(module)
    weight = _random(len(parameters["weight"])).requires_grad_()
    own = _stand_in(module, weight=weight).forward
    for offset in (0.0, 1.0):
        if _agree(own, partial(rms_norm, weight=weight, eps=eps, offset=offset), len(weight), [weight]):
            promotes = own(weight.bfloat16()[None, None]).dtype == weight.dtype
            return Patch(module, partial(fused_norm, eps_name=eps_name, offset=offset, promotes=promotes))
    raise Unfusable(f"its {type(module).__name__} is not a plain RMSNorm")


def _mlp_patch(module: nn.Module, inputs: Inputs, verdicts: Verdicts) -> Patch | None:
    projections = {name: child for name, child in module.named_children() if is_projection(child)}
    linears = {name: cast(nn.Linear, getattr(child, "base_layer", child)) for name, child in projections.items()}
    sizes = {name: (linear.in_features, linear.out_features) for name, linear in linears.items()}
    orders = [names for names in permutations(sizes if len(sizes) < 4 else ()) if _is_gated([sizes[n] for n in names])]
    has_more = any(name.partition(".")[0] not in linears for name, _ in module.named_parameters())
    if not orders or has_more or len(inspect.signature(module.forward).parameters) > 1:
        return None
    others = {name: child for name, child in module.named_children() if name not in projections}
    for each in (module, *module.children()):
        require_plain(each)
    for child in projections.values():
        _check_projection(child, inputs, verdicts)
    for names in orders:
        shapes = [(sizes[name][1], _HIDDEN) for name in names[:-1]] + [(_HIDDEN, sizes[names[-1]][0])]
        weights = [_random(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
        matmuls = {name: partial(nn.functional.linear, weight=w) for name, w in zip(names, weights, strict=True)}
        own = _stand_in(module, **matmuls).forward
        *inner, down = map(Projection, weights)
        for activation in ACTIVATIONS:
            if _agree(own, partial(gated_mlp, inner=inner, down=down, activation=activation), _HIDDEN, weights):
                return Patch(module, partial(fused_mlp, names=names, activation=activation, others=others))
    raise Unfusable(f"its {type(module).__name__} is not a plain gated MLP with SiLU or GELU")


def _is_gated(sizes: list[tuple[int, int]]) -> bool:
    """Whether projections of these input and output sizes can be gate, up and down, or one for both and down."""
    if len(sizes) < 2:
        return False
    *inner, (width, hidden) = sizes
    return inner in ([(hidden, width)] * 2, [(hidden, 2 * width)])


def _has_sharded_weight(module: nn.Module) -> bool:
    return isinstance(module._parameters.get("weight"), DTensor)


def _stand_in(module: nn.Module, **parts: object) -> nn.Module:
    """A copy with these parts in place of its own. It shares its tensors, and is in training mode so dropout shows."""
    copy = object.__new__(type(module))  # `copy.copy` would run the constructor of a module under FSDP2
    children = {name: child if child is None else _stand_in(child) for name, child in module._modules.items()}
    if _has_sharded_weight(module):  # FSDP2 hands it a plain one when it runs
        parts.setdefault("weight", nn.Parameter(torch.empty(0)))
    vars(copy).update(vars(module), _modules=children, training=True, **parts)
    if own_forward_name(module) != "forward":  # accelerate's would run the original
        del vars(copy)["forward"]
    return copy


def _agree(own: Callable[..., Tensor], ours: Callable[..., Tensor], size: int, weights: list[Tensor]) -> bool:
    """In values and gradients, for inputs of each magnitude."""
    x = (_random(1, _MAGNITUDES.numel(), size, seed=9) * _MAGNITUDES).requires_grad_()

    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        output = function(x)
        grad_output = _random(*output.shape) / output.detach().norm(dim=-1, keepdim=True)
        grad_input, *grad_weights = torch.autograd.grad(output, [x, *weights], grad_output)
        return [*output[0], grad_input * _MAGNITUDES, *grad_weights]

    with torch.enable_grad():
        try:
            pairs = list(zip(results(own), results(ours), strict=True))
        except Exception:  # its `forward` may need more arguments, or a device of its own
            return False
    return all(a.shape == b.shape and (a - b).norm() <= 1e-5 * a.norm() for a, b in pairs)


def _random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
