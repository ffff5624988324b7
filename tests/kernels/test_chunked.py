"""Half precision, and how much work and memory the chunked head spends."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from axo_kernels import api, linear_cross_entropy, matmul
from axo_kernels.api import project
from axo_kernels.chunked import Forecast
from axo_kernels.head_pass import Plan
from axo_kernels.rows import torch_rows
from tests.kernels.cases import error, make_case, oracle, rms_error, run

both_forms = pytest.mark.parametrize("reduce", [True, False])


@pytest.fixture
def half_products(monkeypatch):
    """Compute in float16 or bfloat16 as an accelerator does; the CPU would choose float32."""

    def use(dtype):
        monkeypatch.setattr(api, "plan_for", lambda *call: Plan(torch_rows, dtype, *call[-2:]))
        monkeypatch.setattr(matmul, "_SLICE_ELEMENTS", 4000)

    return use


@both_forms
@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_no_worse_than_plain_torch(small_chunks, half_products, reduce, accelerator, autocast):
    """Over 20 chunks, so that a head's gradient accumulated in bf16 would fail."""
    if accelerator:
        half_products(torch.bfloat16)
    case = make_case((380,), spread=1.0).to(torch.float32 if autocast else torch.bfloat16)
    logprobs, _, gradients = oracle(case.for_form(reduce))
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
    expected = oracle(case.for_form(reduce))[2]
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


def group_loss(values, ends):
    """Each group's weights depend on its own values."""
    return sum(group.mean().sin() * (number + 1) for number, group in enumerate(values.tensor_split(ends[:-1])))


@pytest.mark.parametrize(
    ("ends", "told", "rows"),
    [
        ([3, 7, 8, 15, 21, 23, 30], "right", 3 * 30),
        ([2, 19, 24, 30], "right", 3 * 30 + 17 - 7),  # a chunk holds seven rows of the long group
        ([3, 7, 8, 15, 21, 23, 30], "slightly wrong", 6 * 30),
        ([3, 7, 8, 15, 21, 23, 30], "other groups", 6 * 30),
        ([3, 7, 8, 15, 21, 23, 30], "zero", 6 * 30),
    ],
)
def test_a_forecast_saves_a_product_and_a_wrong_one_costs_only_time(small_chunks, ends, told, rows):
    case = replace(make_case((30,), width=4), targets=torch.arange(30))
    forecast = {
        "right": Forecast(ends, lambda values: group_loss(values, ends)),
        "slightly wrong": Forecast(ends, lambda values: group_loss(values, ends) + 1e-4 * values[9]),
        "other groups": Forecast(range(5, 31, 5), lambda values: group_loss(values, ends)),
        "zero": Forecast(ends, lambda values: values.sum() * 0),
    }[told]
    hidden, weight, _ = case.leaves()
    with Meter() as meter:
        values = project(hidden, weight, case.targets, reduce=False, forecast=forecast)[0]
        (group_loss(values, ends) * 0.37).backward()
    assert meter.work == rows * 4 * 701
    assert meter.largest < 8 * 701
    plain = [t.detach().double().requires_grad_() for t in (hidden, weight)]
    (group_loss((plain[0] @ plain[1].T).log_softmax(1).diagonal(), ends) * 0.37).backward()
    assert error(hidden.grad, plain[0].grad) < 1e-5
    assert error(weight.grad, plain[1].grad) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_forecast_in_half_precision(small_chunks, half_products, dtype):
    half_products(dtype)
    case = replace(make_case((60,)), targets=torch.arange(60))
    case.token_weights *= torch.logspace(-3, 3, 60)
    forecast = Forecast(range(5, 61, 5), lambda values: (values * case.token_weights).sum())
    with_it, without = (run(case, False, forecast=given)[2] for given in (forecast, None))
    for found, plain, expected in zip(with_it, without, oracle(case)[2], strict=True):
        assert rms_error(found, expected) < 1.5 * rms_error(plain, expected)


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
