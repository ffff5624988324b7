"""RMSNorm, LoRA projections and the gated MLP against float64. The Triton forms need CUDA, or Triton's interpreter."""

import pytest
import torch
from torch.nn import functional

from axo_kernels import tiles
from axo_kernels.layers import gated_mlp, project
from axo_kernels.norm import rms_norm
from axo_kernels.projection import Projection
from tests.gpu.device import DEVICE, REHEARSES

TRITON = pytest.param("triton", marks=pytest.mark.cuda)
pytestmark = [
    pytest.mark.parametrize("backend", ["torch", TRITON]),
]
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def lora_shapes(inputs, outputs):
    return [(outputs, inputs), (outputs,), (4, inputs), (outputs, 4)]


def plain_projection(x, weight, bias, a, b, dropout=0.0):
    kept = torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - dropout) if dropout else 1
    return functional.linear(x, weight, bias) + functional.linear(functional.linear(x * kept / (1 - dropout), a), b) * 2


def plain_norm(x, weight, offset):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (weight + offset) * (wide * (wide.square().mean(-1, keepdim=True) + 1e-2).rsqrt()).to(x.dtype)


def errors(function, exact, shapes, backend, dtype=torch.float32, autocast=None, frozen=()):
    """Of the values and of each gradient."""
    device, generator = DEVICE if backend == "triton" else "cpu", torch.Generator().manual_seed(0)
    given = [(0.4 * torch.randn(shape, generator=generator)).to(device, dtype) for shape in shapes]

    def results(run, kind):
        leaves = [x.to(kind, copy=True).requires_grad_(at not in frozen) for at, x in enumerate(given)]
        torch.manual_seed(1)
        with torch.autocast(device, autocast, enabled=autocast is not None):
            output = run(*leaves)
        upstream = torch.randn(output.shape, generator=generator.manual_seed(2)).bfloat16().to(output)
        return output, *torch.autograd.grad(output, [leaf for leaf in leaves if leaf.requires_grad], upstream)

    pairs = zip(results(function, dtype), results(exact, torch.float64), strict=True)
    return torch.stack([(found.double() - wanted).norm() / wanted.norm() for found, wanted in pairs]).detach()


def block(backend, activation="silu", dropout=0.0, joined=False):
    """A norm and an MLP with LoRA, fused and plain, and their tensors' shapes."""
    inner = lora_shapes(24, 2200) if joined else lora_shapes(24, 1100) * 2

    def fused(x, weight, *tensors):
        *first, down = (Projection(*tensors[at : at + 4], 2.0, dropout) for at in range(0, len(tensors), 4))
        return gated_mlp(rms_norm(x, weight, 1e-2, 1.0, backend=backend), first, down, activation, backend)

    def plain(x, weight, *tensors):
        x = plain_norm(x, weight, 1.0)
        parts = [plain_projection(x, *tensors[at : at + 4], dropout) for at in range(0, len(inner), 4)]
        gate, up = torch.cat(parts, -1).chunk(2, -1)
        return plain_projection(ACTIVATIONS[activation](gate) * up, *tensors[-4:], dropout)

    return fused, plain, [(2, 5, 24), (24,), *inner, *lora_shapes(1100, 24)]


@pytest.mark.parametrize(
    ("shape", "offset", "frozen"), [((2, 3, 100), 0.0, ()), ((600, 8), 1.0, ()), ((3, 64), 0.0, [1])]
)
def test_norm(backend, shape, offset, frozen):
    def fused(x, weight):
        return rms_norm(x.transpose(0, -2), weight, 1e-2, offset, backend=backend)

    def plain(x, weight):
        return plain_norm(x.transpose(0, -2), weight, offset)

    assert errors(fused, plain, [shape, shape[-1:]], backend, frozen=frozen).max() < 1e-5


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dropout", "joined", "frozen"), [(0.0, False, ()), (0.3, True, (0, 1, 2, 3))])
def test_mlp_with_lora(backend, activation, dropout, joined, frozen):
    assert errors(*block(backend, activation, dropout, joined), backend, frozen=frozen).max() < 1e-5


@pytest.mark.parametrize("edited", [False, True])
def test_projections_that_share_a_norms_output_of_which_one_is_unused(backend, edited):
    def fused(x, weight, *tensors):
        x = rms_norm(x, weight, 1e-2, backend=backend)
        layers = [Projection(*tensors[:4], 2.0), Projection(tensors[0]), Projection(tensors[4])]
        first, _, last = project(x.mul_(2) if edited else x, layers)
        return first.mul_(3) + last

    def plain(x, weight, *tensors):
        x = plain_norm(x, weight, 0.0) * (1 + edited)
        return 3 * plain_projection(x, *tensors[:4]) + x @ tensors[4].T

    assert errors(fused, plain, [(7, 24), (24,), *lora_shapes(24, 16), (16, 24)], backend).max() < 1e-5


@pytest.mark.parametrize("mixed", [False, True])
def test_half_precision_is_no_worse_than_plain_torch(backend, mixed):
    half = torch.float16 if REHEARSES else torch.bfloat16
    fused, plain, shapes = block(backend)
    shapes[0] = (2, 60, 24)
    precision = {"autocast": half} if mixed else {"dtype": half}
    ours, theirs = (errors(each, plain, shapes, backend, **precision) for each in (fused, plain))
    assert ours.mean() <= theirs.mean() * 1.02
    assert (ours <= 1.3 * theirs + 1e-6).all()


@pytest.fixture
def tiled(monkeypatch):
    for limits in ("_ON_CPU", "_ON_ACCELERATOR"):
        monkeypatch.setattr(tiles, limits, (8, 4))


@pytest.mark.parametrize(("dropout", "joined", "frozen"), [(0.0, False, ()), (0.3, True, (0, 1, 2, 3))])
def test_a_long_row_goes_through_the_mlp_and_its_norm_in_tiles(backend, tiled, dropout, joined, frozen):
    assert errors(*block(backend, "silu", dropout, joined), backend, frozen=frozen).max() < 1e-5


def test_a_tiled_mlp_keeps_nothing_as_wide_as_its_gate(backend, tiled):
    fused, _, shapes = block(backend)
    device = DEVICE if backend == "triton" else "cpu"
    x, *weights = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        fused(x, *weights)
    given = {each.data_ptr() for each in (x, *weights)}
    assert [tuple(each.shape) for each in kept if each.data_ptr() not in given] == [(10, 1)]  # 1 / rms(x)


@pytest.mark.parametrize("mixed", [False, True])
def test_tiles_in_half_precision_are_no_worse_than_plain_torch(backend, tiled, mixed):
    test_half_precision_is_no_worse_than_plain_torch(backend, mixed)
