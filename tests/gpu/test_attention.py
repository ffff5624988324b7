"""Each kernel of attention on a GPU, against dense attention in float64. A rehearsal has stand-ins for the kernels."""

from contextlib import nullcontext

import pytest
import torch

from axo_core.attention.blocks import Blocks, Rule
from axo_core.attention.cuda import EFFICIENT, FLASH, is_before_ampere
from axo_core.attention.dispatch import attend
from axo_core.attention.flex import FLEX
from axo_core.attention.segments import Segments
from tests.attention import dense, kernels
from tests.attention.test_attention import assert_same, flat, tensors
from tests.gpu.device import DEVICE, REHEARSES, host_syncs

pytestmark = pytest.mark.cuda
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}
LENGTHS = [-(-n // 10) if REHEARSES else n for n in (700, 1, 130, 61, 600, 1, 257)]
TREES = Segments(LENGTHS, [-1, -1, -1, 2, 3, 3, 2]).blocks
LAYOUTS = {
    "samples": Segments(LENGTHS).blocks,
    "trees": TREES,
    "long prefix": Segments([LENGTHS[0], *[3] * 20], [-1, *[0] * 20]).blocks,
    "not causal": [block._replace(causal=number % 2 == 0) for number, block in enumerate(TREES)],
}
WINDOW, CHUNK = ({"window": 10}, {"chunk": 16}) if REHEARSES else ({"window": 100}, {"chunk": 64})
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(autouse=True)
def _kernels():
    with kernels.only(FLASH, EFFICIENT, "flex") if REHEARSES else nullcontext():
        yield


def assert_exact(kernel, layout, dtype, reach=(), softcap=None, has_sinks=False, size=64, value_size=None):
    """Also that `kernel` ran, and caused no host sync after its first check."""
    if kernel is FLASH and is_before_ampere(torch.device(DEVICE)):
        pytest.skip("flash attention needs a later GPU")
    blocks, rule = Blocks(LAYOUTS[layout]), Rule(softcap=softcap, **dict(reach))
    inputs = tensors(blocks.queries, size=size, value_size=value_size, device=DEVICE, dtype=dtype)
    sinks = torch.linspace(0, 4, 4, device=DEVICE).requires_grad_() if has_sinks else None
    attend(*inputs, LAYOUTS[layout], rule, sinks)
    with host_syncs("error"):
        found = attend(*inputs, blocks, rule, sinks)
        torch.autograd.grad(found[0].sum(), inputs, retain_graph=True)
    assert blocks.backends == {kernels.KERNELS["flex"].name if REHEARSES and kernel is FLEX else kernel.name}
    seen = dense.visible_in_blocks(blocks, blocks.queries, **dict(reach)).to(DEVICE)
    expected = dense.attend_with_log_sum_exp(*inputs, seen, None, softcap, sinks)
    assert_same(found[0], expected[0], inputs + [sinks] * has_sinks, TOLERANCES[dtype])
    assert_same(flat(found), flat(expected), inputs, TOLERANCES[dtype])


@each_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reach", [{}, WINDOW, CHUNK])
def test_flash(layout, dtype, reach):
    assert_exact(FLASH, layout, dtype, reach)


@each_layout
def test_flash_with_sinks(layout):
    assert_exact(FLASH, layout, torch.bfloat16, WINDOW, has_sinks=True)


@each_layout
def test_flash_with_narrow_values(layout):
    assert_exact(FLASH, layout, torch.bfloat16, size=192, value_size=128)


@pytest.mark.skipif(REHEARSES, reason="the stand-in has no dropout")
@each_layout
def test_flash_with_dropout(layout):
    """The first check compares the weights that its two passes drop."""
    blocks = Blocks(LAYOUTS[layout])
    query, key, _ = tensors(blocks.queries, size=64, device=DEVICE, dtype=torch.bfloat16)
    output, _ = attend(query, key, torch.ones_like(key), blocks, Rule(dropout=0.2))
    assert blocks.backends == {FLASH.name}
    assert output.float().mean().item() == pytest.approx(1, abs=0.02)
    assert output.float().std() > 0.02


@pytest.mark.parametrize(
    ("layout", "reach"), [*((name, {}) for name in LAYOUTS), ("samples", WINDOW), ("trees", CHUNK)]
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_efficient(layout, reach, has_sinks):
    assert_exact(EFFICIENT, layout, torch.float32, reach, has_sinks=has_sinks)


@each_layout
def test_efficient_with_wide_heads(layout):
    assert_exact(EFFICIENT, layout, torch.float16, size=512)


@each_layout
@pytest.mark.parametrize("reach", [{}, WINDOW])
def test_flex_with_a_soft_cap(layout, reach):
    assert_exact(FLEX, layout, torch.bfloat16, reach, softcap=2.0, size=256)


def test_flex_with_a_window_over_trees():
    assert_exact(FLEX, "trees", torch.float32, WINDOW, has_sinks=True)
