"""The Triton kernels without a GPU: compiled for two generations of card."""

import re

import pytest
import torch

from axo_kernels import linear_logprobs
from axo_kernels.rows import new_logits

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from axo_kernels import elementwise_triton  # noqa: E402
from axo_kernels.rows_triton import launch_shape, row_kernel  # noqa: E402
from axo_kernels.soft_rows_triton import soft_row_kernel  # noqa: E402


@pytest.mark.slow_cases("*-80")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "words", "capped", "gradient"),
    [("bf16", 128_256, False, True), ("fp16", 50_257, True, True), ("fp32", 264, True, False)],
)
def test_it_compiles(monkeypatch, tmp_path, capability, dtype, words, capped, gradient):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    stride = new_logits(2, words, torch.bfloat16, torch.device("meta")).stride(0)
    constants = launch_shape(words) | {"STRIDE": stride, "CAPPED": capped, "GRADIENT": gradient}
    options = {"num_warps": constants.pop("num_warps")}
    types = [f"*{dtype}", "*i64", "*fp32", "*fp32", "*i32", "fp32", "fp32", *["constexpr"] * 5]
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(5)}
    source = ASTSource(row_kernel, dict(zip(row_kernel.arg_names, types, strict=True)), constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).asm
    assert built["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in built["ptx"]
    assert ".f64" not in built["ptx"]
    assert re.search(r"arith\.muli .* : i64", built["ttir"]), "a row's offset must be computed in 64 bits"
    if words % 8 == 0:
        assert "ld.global.v4" in built["ptx"], "aligned rows must be read 16 bytes at a time"


@pytest.mark.slow_cases("*-80")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("dtype", "kind", "capped"), [("bf16", 1, False), ("fp16", 3, True), ("fp32", 0, False)])
def test_the_soft_kernel_compiles(monkeypatch, tmp_path, capability, dtype, kind, capped):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"STRIDE": 128_256, "CAPPED": capped, "TEACHER_CAPPED": capped, "KIND": kind, "GRADIENT": True}
    constants |= launch_shape(128_256)
    options = {"num_warps": constants.pop("num_warps")}
    types = [f"*{dtype}", f"*{dtype}", "*i64", "*fp32", "*fp32", "*i32", *["fp32"] * 5, *["constexpr"] * 7]
    source = ASTSource(soft_row_kernel, dict(zip(soft_row_kernel.arg_names, types, strict=True)), constants)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).asm
    assert built["cubin"].startswith(b"\x7fELF")
    assert ".f64" not in built["ptx"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("name", "types", "constants"),
    [
        ("norm_kernel", "*bf16 *fp32 *bf16 *fp32 fp32 fp32", {"SIZE": 576, "BLOCK": 1024}),
        ("norm_backward_kernel", "*fp16 *fp16 *fp32 *fp32 *fp16 *fp32 i32 fp32", {"TRAINS": 1, "SIZE": 8, "BLOCK": 8}),
        *(
            ("gate_kernel", "*bf16 " * 4 + "i32 i32", {"SIZE": 1536, "KIND": kind, "BACKWARD": kind, "BLOCK": 1024})
            for kind in range(3)
        ),
    ],
)
def test_the_layers_kernels_compile(monkeypatch, tmp_path, capability, name, types, constants):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(elementwise_triton, name)
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    built = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32)).asm
    assert built["cubin"].startswith(b"\x7fELF")
    assert ".f64" not in built["ptx"]


@pytest.mark.parametrize(("dtype", "message"), [(torch.float32, "needs CUDA tensors"), (torch.float64, "float64")])
def test_asking_for_triton_where_it_cannot_run_is_an_error(dtype, message):
    ones = torch.ones(2, 2, dtype=dtype)
    with pytest.raises(ValueError, match=message):
        linear_logprobs(ones, ones, torch.tensor([0, 1]), backend="triton")
