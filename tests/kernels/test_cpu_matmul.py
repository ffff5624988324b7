"""Each of a CPU's routes for a matmul, forced whatever this CPU is, against float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from axo_kernels import cpu_matmul, linear_cross_entropy, matmul, projection
from axo_kernels.layers import project
from axo_kernels.projection import Projection
from tests.kernels.test_layers import errors, lora_shapes, plain_projection


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen |= {operation.namespace, operation.overloadpacket.__name__}
        return operation(*args, **kwargs or {})


@pytest.fixture(params=["mkl", "onednn"])
def library(request, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "mkl_is_slow", lambda: request.param == "onednn")
    monkeypatch.setattr(projection, "has_mkl_on_amd", lambda: request.param == "onednn")
    with Operations() as operations:
        yield
    assert ("mkldnn" in operations.seen) == (request.param == "onednn")


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_lora_on_so_many_tokens_that_it_is_added_to_a_copy_of_the_weight(library, dropout):
    def fused(x, *tensors):
        return project(x, [Projection(*tensors, 2.0, dropout)])[0]

    plain = partial(plain_projection, dropout=dropout)
    assert errors(fused, plain, [(520, 72), *lora_shapes(72, 80)], "torch").max() < 1e-5


def test_the_head(library):
    targets = torch.arange(70) * 71

    def fused(hidden, weight, bias):
        return linear_cross_entropy(hidden, weight, targets, bias=bias)

    def plain(hidden, weight, bias):
        return functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="sum")

    assert errors(fused, plain, [(70, 64), (5000, 64), (5000,)], "torch").max() < 1e-5


@pytest.mark.parametrize(
    ("name", "capability", "is_slow"),
    [("AMD EPYC 9R14", "AVX512", True), ("AMD EPYC 7R13", "AVX2", False), ("Intel Xeon Platinum", "AVX512", False)],
)
def test_onednn_is_chosen_by_the_cpu(monkeypatch, name, capability, is_slow):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert cpu_matmul.mkl_is_slow.__wrapped__() == is_slow


def test_a_wrong_onednn_is_not_used(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "onednn_matmul", lambda left, right, bias: left @ right)
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert not cpu_matmul._onednn_agrees.__wrapped__()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_widened_half_precision_rounds_once(monkeypatch, dtype):
    monkeypatch.setattr(matmul, "compute_dtype", lambda _: dtype)
    left, right = torch.randint(-8, 8, (2, 40, 40), generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(matmul.matmul(left, right), (left.double() @ right.double()).bfloat16())


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bfloat16_is_widened_where_avx512_would_emulate_it(monkeypatch, is_native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": is_native})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert cpu_matmul.compute_dtype.__wrapped__(torch.bfloat16) == dtype
