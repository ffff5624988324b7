"""Variable-length attention on a GPU, against dense attention in float64."""

import pytest
import torch

from axo_core.attention.dispatch import segment_attention
from axo_core.attention.segments import Rule, Segments
from axo_core.attention.varlen import TORCH_KERNEL
from tests.attention import dense
from tests.attention.test_attention import assert_same, tensors
from tests.gpu.device import DEVICE, REHEARSES, host_syncs

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3), (torch.float32, 1e-4)])
@pytest.mark.parametrize("reach", [{}, {"window": 100}, {"chunk": 64}])
@pytest.mark.parametrize("parents", [[-1] * 7, [-1, -1, -1, 2, 3, 3, 2]], ids=["samples", "trees"])
def test_it_is_exact_without_a_host_sync(dtype, tolerance, reach, parents):
    lengths = [-(-n // 5) if REHEARSES else n for n in (700, 1, 130, 61, 600, 1, 257)]
    inputs = tensors(sum(lengths), size=64, device=DEVICE, dtype=dtype)
    assert TORCH_KERNEL.handles(inputs[0], inputs[2], Rule(**reach)) == (dtype != torch.float32 and not REHEARSES)
    segment_attention(*inputs, Segments(lengths, parents), Rule(**reach))
    with host_syncs("default" if dtype == torch.float32 else "error"):
        found = segment_attention(*inputs, Segments(lengths, parents), Rule(**reach))
    assert_same(found, dense.attend(*inputs, dense.visible(lengths, parents, **reach).to(DEVICE)), inputs, tolerance)
