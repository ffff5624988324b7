import pytest
import torch

from axo_kernels import matmul
from tests.gpu.device import DEVICE


def test_a_device_without_the_mixed_product_is_recognised():
    assert not matmul.has_mixed_matmul(torch.device("cpu"), torch.bfloat16)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this call has no meta kernel yet")
def test_torch_accepts_the_form_of_the_mixed_product(monkeypatch):
    """Only CUDA runs it; meta tensors check the call."""
    monkeypatch.setattr(matmul, "has_mixed_matmul", lambda *_: True)
    out = torch.empty(5, 3, device="meta")
    left, right = (torch.empty(7, n, device="meta", dtype=torch.bfloat16) for n in (5, 3))
    matmul.matmul_into(out, left.T, right, add=True)
    assert (out.shape, out.dtype, out._version) == ((5, 3), torch.float32, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(3, 5000), (5000, 3)])
def test_integer_products_are_exact_past_half_precision(device, dtype, shape):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randint(-90, 90, size, generator=generator) for size in (shape, (shape[1], 4)))
    out = torch.full((shape[0], 4), torch.nan, device=device)
    for add in (False, True):
        matmul.matmul_into(out, left.to(device, dtype), right.to(device, dtype), add=add)
    assert torch.equal(out.cpu().long(), 2 * left @ right)
