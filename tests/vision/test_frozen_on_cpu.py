"""A frozen tower's faster operations give what torch's own do."""

import pytest
import torch
from torch.nn import functional

from axo_core.model.patches.frozen_on_cpu import FrozenOnCpu
from axo_kernels import cpu_matmul
from tests.kernels.test_cpu_matmul import Operations


def test_gelu_is_as_close_to_float64_as_torchs():
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(3, 100_001, generator=generator) * torch.tensor([[1e-3], [2.0], [1e20]])).T
    with FrozenOnCpu(), Operations() as operations:
        found = functional.gelu(x, approximate="tanh")
    assert "gelu" not in operations.seen
    wide = x.double()
    expected = wide * torch.sigmoid(2 * (2 / torch.pi) ** 0.5 * (wide + 0.044715 * wide**3))
    torch.testing.assert_close(found.double(), expected, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(found, functional.gelu(x, approximate="tanh"))


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, "none"), (torch.float64, "tanh"), (torch.bfloat16, "tanh")]
)
def test_any_other_gelu_is_torchs(dtype, kind):
    x = torch.linspace(-4, 4, 101, dtype=dtype)
    with FrozenOnCpu():
        found = functional.gelu(x, approximate=kind)
    assert torch.equal(found, functional.gelu(x, approximate=kind))


def test_the_residual_stream_does_not_stay_transposed():
    patches, positions = torch.arange(24.0).view(1, 4, 6).mT, torch.ones(1, 6, 4)
    with FrozenOnCpu():
        found = patches + positions
    assert found.is_contiguous()
    assert not (patches + positions).is_contiguous()
    assert torch.equal(found, patches + positions)


def test_a_projection_goes_to_onednn_where_mkl_is_slow(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "mkl_is_slow", lambda: True)
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 128, 128, generator=generator), torch.randn(96, 128, generator=generator)
    assert cpu_matmul.suits_onednn(x.flatten(0, 1), weight.T)
    with FrozenOnCpu(), Operations() as operations:
        found = functional.linear(x, weight, weight[:, 0])
    assert "mkldnn" in operations.seen
    torch.testing.assert_close(found.double(), x.double() @ weight.double().T + weight[:, 0], rtol=1e-5, atol=1e-4)
