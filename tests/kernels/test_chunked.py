"""Half precision, and how much work and memory the chunked head spends."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from axo_kernels import api, chunked, linear_cross_entropy, products
from axo_kernels.api import project
from axo_kernels.rows import torch_rows
from tests.kernels.cases import error, make_case, oracle, rms_error, run

both_forms = pytest.mark.parametrize("reduce", [True, False])


@pytest.fixture
def half_products(monkeypatch):
    """Compute in float16 or bfloat16 as an accelerator does; the CPU would choose float32."""

    def use(dtype):
        monkeypatch.setattr(api, "plan_for", lambda *call: chunked.Plan(torch_rows, dtype, *call[-2:]))
        monkeypatch.setattr(products, "_SLICE_ELEMENTS", 4000)

    return use


@both_forms
@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_no_worse_than_plain_torch(small_chunks, half_products, reduce, accelerator, autocast):
    """Over 20 chunks, so that a head's gradient accumulated in bf16 would fail."""
    if accelerator:
        half_products(torch.bfloat16)
    case = make_case((380,), spread=1.0).to(torch.float32 if autocast else torch.bfloat16)
    logprobs, _, gradients = oracle(case)
    errors = {}
    for backend in ("torch", "reference"):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            values, _, found = run(case, reduce, backend=backend)
        assert values.dtype == torch.float32
        errors[backend] = [rms_error(*pair) for pair in zip(found, gradients, strict=True)]
        errors[backend] += [] if reduce else [rms_error(values, logprobs)]
    assert all(ours <= plain * 1.001 for ours, plain in zip(*errors.values(), strict=True)), errors


@both_forms
@pytest.mark.parametrize("trained", [(True, True, True), (True, False, False)])
@pytest.mark.parametrize(("size", "loss_scale"), [(1e-6, 2.0**16), (1e4, 1.0)])
def test_float16_neither_underflows_nor_overflows(half_products, reduce, trained, size, loss_scale):
    """Most of these probabilities are below float16's smallest normal number, even before the weights."""
    half_products(torch.float16)
    case = make_case((12,), width=8, words=60_000, spread=1.0)
    case.token_weights *= size * 8
    expected = oracle(case)[2]
    found = run(case, reduce, trained, loss_scale)[2]
    assert error(found[0], expected[0]) < 2e-3
    if trained[1]:
        others = torch.ones(60_000, dtype=torch.bool).index_fill(0, case.targets.clamp(min=0), False)
        assert rms_error(found[1][others], expected[1][others]) < 2e-3
        assert ((found[1] - expected[1]).norm(dim=1) / expected[1].norm(dim=1)).median() < 2e-3


@both_forms
def test_float16_with_all_weights_zero_and_with_an_overflowed_loss_scale(half_products, reduce):
    half_products(torch.float16)
    case = make_case()
    assert not any(g.isfinite().all() for g in run(case, reduce, loss_scale=torch.inf)[2])
    case.token_weights.zero_()
    assert not any(g.any() for g in run(case, reduce)[2])


class Meter(TorchDispatchMode):
    """Counts the multiply-adds of matrix products, and finds the largest tensor that any operation makes."""

    work = largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.work += args[-2].numel() * args[-1].shape[1]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    ("reduce", "head", "grad", "rows"),
    [
        (True, True, True, 3 * 30),
        (True, False, True, 2 * 30),
        (False, True, True, 4 * 30 - 7),
        (False, False, True, 2 * 30),
        (True, True, False, 30),
        (False, True, False, 30),
    ],
)
def test_the_least_products_and_never_more_than_a_chunk_of_logits(small_chunks, reduce, head, grad, rows):
    hidden, weight, _ = make_case((50,), width=4).leaves((True, head, False))
    targets = torch.arange(50).masked_fill(torch.arange(50) >= 30, -100)
    with Meter() as meter, torch.set_grad_enabled(grad):
        values, correct = project(hidden, weight, targets, reduce=reduce)
        if grad:
            values.sum().backward()
    assert not correct.requires_grad
    assert meter.work == rows * 4 * 701
    assert meter.largest < 8 * 701


@pytest.mark.parametrize("wrap", ["compile", "checkpoint", "reentrant"])
def test_under_compilation_and_checkpointing(wrap):
    case = make_case().unweighted()
    hidden, weight, bias = leaves = case.leaves()

    def loss(hidden):
        return linear_cross_entropy(hidden * 1, weight, case.targets, bias=bias)

    if wrap == "compile":
        torch.compile(loss, backend="eager")(hidden).backward()
    else:
        checkpoint(loss, hidden, use_reentrant=wrap == "reentrant").backward()
    assert all(error(leaf.grad, expected) < 1e-5 for leaf, expected in zip(leaves, oracle(case)[2], strict=True))
