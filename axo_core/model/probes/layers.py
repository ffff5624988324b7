"""Finds a model's RMSNorms, gated MLPs and projections by their structure, and patches those that compute as expected.

A norm and an MLP run their own `forward` on small stand-in weights. That works on a sharded or quantised model too, and
the values can be large enough to show a clamp, or small enough to show an epsilon.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from axo_core.model.patches.compile import decoder_layers
from axo_core.model.patches.fused_layers import (
    MlpPatch,
    NormPatch,
    Patch,
    ProjectionPatch,
    Unfusable,
    install_patches,
    is_projection,
    projection_of,
    remove_patches,
    require_plain,
)
from axo_core.model.probes.tools import random_tokens, relative_error, tolerance, untouched
from axo_core.model.structure import device_of
from axo_core.overrides import shadowed
from axo_kernels.elementwise import ACTIVATIONS
from axo_kernels.layers import Projection, gated_mlp, project, rms_norm

_SIZES = torch.tensor([1e-4, 1e-2, 1.0, 5.0, 100.0], device="cpu")[None, :, None]


def install_fused_layers(model: nn.Module) -> tuple[int, list[str]]:
    """How many modules are patched, and why others that look the part are not."""
    remove_patches(model)
    if any(hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened") for weight in model.parameters()):
        return 0, ["ZeRO 3 and FSDP 1 hold a module's weights only for its own forward and backward pass"]
    if not (layers := decoder_layers(model)):
        return 0, ["it has no decoder layers of transformers' kind"]
    inputs = _inputs_of_modules(model, layers)
    seen: dict[Any, Any] = {}  # the kinds that have been tried
    with untouched(model), torch.autocast("cpu", enabled=False):
        found = {layer: list(_patches_in(layer, inputs, seen)) for layer in layers}
    for layer, results in found.items():
        install_patches(layer, [each for each in results if isinstance(each, Patch)])
    results = [each for results in found.values() for each in results]
    reasons = [each for each in results if isinstance(each, str)]
    return len(results) - len(reasons), list(dict.fromkeys(reasons))


def _inputs_of_modules(model: nn.Module, layers: list[nn.Module]) -> dict[nn.Module, list[Tensor]]:
    """In the order of their first calls. A module that text does not reach, as in a vision tower, is left out."""
    inputs: dict[nn.Module, list[Tensor]] = {}
    with untouched(model), ExitStack() as hooks:
        for module in (module for layer in layers for module in layer.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda m, x: inputs.setdefault(m, []).extend(x[:1])))
        model(input_ids=torch.tensor([random_tokens(model, 6)], device=device_of(model)), use_cache=False)
    return inputs


def _patches_in(parent: nn.Module, inputs: dict[nn.Module, list[Tensor]], seen: dict[Any, Any]) -> Iterator[Any]:
    leaders: dict[int, ProjectionPatch] = {}
    children = set(parent.children())
    for child in [each for each in inputs if each in children] + [c for c in parent.children() if c not in inputs]:
        try:
            if child in inputs and is_projection(child):
                _check_projection(child, inputs[child], seen)
                patch = ProjectionPatch(child)
                if len(inputs[child]) == 1 and (leader := leaders.setdefault(id(inputs[child][0]), patch)) is not patch:
                    leader.followers.append(patch)
                yield patch
                continue
            if child in inputs and (whole := _norm_patch(child) or _mlp_patch(child, inputs, seen)):
                yield whole
                continue
        except Unfusable as reason:
            yield str(reason)
        if not is_projection(child):
            yield from _patches_in(child, inputs, seen)


def _check_projection(layer: nn.Module, given: list[Tensor], seen: dict[Any, Any]) -> None:
    """One of each kind runs on its own weights, in case its library has changed."""
    with ExitStack() as stack:
        sharded = [each for each in layer.modules() if isinstance(each._parameters.get("weight"), DTensor)]
        for linear in sharded:  # FSDP2 hands it plain ones when it runs
            stack.enter_context(shadowed(linear, weight=nn.Parameter(torch.empty(0))))
        projection = projection_of(layer)
    if not sharded and given and (kind := (type(layer), type(getattr(layer, "base_layer", None)))) not in seen:
        x = given[0].detach().to(getattr(projection.weight, "dtype", None))
        x.requires_grad_()  # or a 4-bit layer on a CPU would repack its weights for inference
        expected, (found,) = layer(x).flatten(0, -2), project(x, [projection])
        seen[kind] = relative_error(found.flatten(0, -2), expected) <= tolerance(layer, expected)
    if not seen.get((type(layer), type(getattr(layer, "base_layer", None))), True):
        raise Unfusable(f"its {type(layer).__name__} is more than a matmul with LoRA")


def _norm_patch(module: Any) -> Patch | None:
    eps_name = "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
    eps = getattr(module, eps_name, None)
    if [name for name, _ in module.named_parameters()] != ["weight"] or module.weight.ndim != 1:
        return None
    if not isinstance(eps, float) or isinstance(module, nn.LayerNorm):
        return None
    require_plain(module)
    weight = _random(len(module.weight)).requires_grad_()
    with _standing_in(module, weight=weight):
        for offset in (0.0, 1.0):
            if _agree(module.forward, partial(rms_norm, weight=weight, eps=eps, offset=offset), len(weight), [weight]):
                promotes = module.forward(weight.bfloat16()[None, None]).dtype == weight.dtype
                return NormPatch(module, eps_name, offset, promotes)
    raise Unfusable(f"its {type(module).__name__} is not a plain RMSNorm")


def _mlp_patch(module: Any, inputs: dict[nn.Module, list[Tensor]], seen: dict[Any, Any]) -> Patch | None:
    linears = {
        name: getattr(child, "base_layer", child) for name, child in module.named_children() if is_projection(child)
    }
    sizes = {name: (linear.in_features, linear.out_features) for name, linear in linears.items()}
    orders = [names for names in permutations(sizes if len(sizes) < 4 else ()) if _is_gated([sizes[n] for n in names])]
    has_more = any(name.partition(".")[0] not in linears for name, _ in module.named_parameters())
    if not orders or has_more or len(inspect.signature(module.forward).parameters) > 1:
        return None
    for each in (module, *module.children()):
        require_plain(each)
    for name in linears:
        _check_projection(child := getattr(module, name), inputs.get(child, []), seen)
    for names in orders:
        shapes = [(sizes[name][1], 8) for name in names[:-1]] + [(8, sizes[names[-1]][0])]
        weights = [_random(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
        stand_ins = {name: partial(nn.functional.linear, weight=w) for name, w in zip(names, weights, strict=True)}
        *inner, down = map(Projection, weights)
        with _standing_in(module, **stand_ins):
            for activation in ACTIVATIONS:
                if _agree(
                    module.forward, partial(gated_mlp, inner=inner, down=down, activation=activation), 8, weights
                ):
                    return MlpPatch(module, names, activation)
    raise Unfusable(f"its {type(module).__name__} is not a plain gated MLP with SiLU or GELU")


def _is_gated(sizes: list[tuple[int, int]]) -> bool:
    if len(sizes) < 2:
        return False
    *inner, (width, hidden) = sizes
    return inner in ([(hidden, width)] * 2, [(hidden, 2 * width)])


@contextmanager
def _standing_in(module: nn.Module, **parts: Any) -> Iterator[None]:
    """In training mode, so that dropout shows."""
    with ExitStack() as stack:
        stack.enter_context(shadowed(module, **parts))
        for each in module.modules():
            stack.enter_context(shadowed(each, training=True))
        yield


def _agree(own: Callable[..., Any], ours: Callable[..., Any], size: int, weights: list[Tensor]) -> bool:
    """In values and gradients, for inputs of each magnitude."""
    x = (_random(1, _SIZES.numel(), size, seed=9) * _SIZES).requires_grad_()

    def results(function: Callable[..., Any]) -> list[Tensor]:
        output = function(x)
        upstream = _random(*output.shape) / output.detach().norm(dim=-1, keepdim=True)
        of_x, *others = torch.autograd.grad(output, [x, *weights], upstream)
        return [*output[0], of_x * _SIZES, *others]

    with torch.enable_grad():
        try:
            pairs = list(zip(results(own), results(ours), strict=True))
        except Exception:  # its `forward` may need more arguments, or a device of its own
            return False
    return all(a.shape == b.shape and (a - b).norm() <= 1e-5 * a.norm() for a, b in pairs)


def _random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
