"""The Triton backend, end to end. It needs CUDA; without, gpu/check.py rehearses it in the interpreter."""

from dataclasses import replace

import pytest
import torch

from axo_kernels import backends
from axo_kernels.api import project
from axo_kernels.chunked import Forecast
from axo_kernels.rows import torch_rows
from tests.gpu.device import DEVICE, REHEARSES
from tests.kernels.cases import OPTIONS, assert_exact, make_case, oracle, rms_error, run

rows_triton = pytest.importorskip("axo_kernels.rows_triton")

pytestmark = pytest.mark.cuda
both_forms = pytest.mark.parametrize("reduce", [True, False])
real_device = pytest.mark.skipif(REHEARSES, reason="the interpreter cannot show this")


def case_on_device(shape=(2, 9), **kwargs):
    return make_case(shape, **kwargs).to(device=DEVICE)


@both_forms
@pytest.mark.parametrize("options", [*OPTIONS, {"softcap": 1e4}])
def test_float32_matches_float64(small_chunks, reduce, options):
    assert_exact(case_on_device(), reduce, backend="triton", **options)


@both_forms
def test_a_frozen_head(small_chunks, reduce):
    assert_exact(case_on_device(), reduce, (True, False, False), backend="triton", softcap=3.0)


def test_a_forecast_loss(small_chunks):
    case = replace(case_on_device((18,)), targets=torch.arange(18, device=DEVICE))
    forecast = Forecast([4, 6, 15, 18], lambda values: (values * case.token_weights).sum())
    gradients = run(case, False, backend="triton", forecast=forecast)[2]
    assert max(rms_error(*pair) for pair in zip(gradients, oracle(case)[2], strict=True)) < 1e-5


@pytest.mark.parametrize("words", [2, 8192, 50_257])
def test_one_block_or_many(words):
    assert_exact(case_on_device((8,), words=words, width=8, spread=4.0), True, backend="triton")


def test_a_first_block_of_banned_words():
    case = case_on_device((6,), words=9000, width=8)
    case.bias[:8500] = -torch.inf
    assert_exact(replace(case, targets=torch.arange(8500, 8506, device=DEVICE)), True, backend="triton")


def test_only_the_first_of_tied_words_is_the_argmax():
    logits = torch.zeros(3, 9000, device=DEVICE)
    tied = torch.tensor([300, 301, 8999], device=DEVICE)
    logits[:, tied] = 1
    assert rows_triton.triton_rows(logits, tied, None, 1.0, None)[1].tolist() == [True, False, False]


def test_an_unchecked_target_outside_the_vocabulary_gives_nan():
    logits, targets = torch.zeros(3, 9, device=DEVICE), torch.tensor([9, -100, 8], device=DEVICE)
    logprobs, _ = rows_triton.triton_rows(logits, targets, torch.ones(3, device=DEVICE), 1.0, None)
    assert logprobs.isnan().tolist() == logits.isnan().all(1).tolist() == [True, True, False]


@both_forms
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=real_device)])
def test_autocast_and_loss_scaling_are_as_good_as_plain_torch(small_chunks, reduce, dtype):
    case = case_on_device((16,), words=9000, width=16)
    case.token_weights *= 1e-5
    errors = {}
    for backend in ("triton", "reference"):
        with torch.autocast(DEVICE, dtype):
            gradients = run(case, reduce, loss_scale=2.0**24, backend=backend)[2]
        errors[backend] = [rms_error(*pair) for pair in zip(gradients, oracle(case.for_form(reduce))[2], strict=True)]
    assert all(ours <= plain * 1.05 for ours, plain in zip(*errors.values(), strict=True)), errors


@pytest.mark.parametrize("fault", ["wrong gradient", "wrong value", "no compiler"])
def test_a_faulty_kernel_falls_back_with_one_warning(monkeypatch, request, fault):
    def faulty(logits, targets, weights, scale, softcap):
        if fault == "no compiler":
            raise OSError("ptxas not found")
        logprobs, hits = torch_rows(logits, targets, weights, scale, softcap)
        if fault == "wrong gradient" and weights is not None:
            logits[:, 512:] *= 1.01
        return logprobs + 0.01 * (fault == "wrong value"), hits

    monkeypatch.setattr(rows_triton, "triton_rows", faulty)
    backends._checked_triton.cache_clear()
    request.addfinalizer(backends._checked_triton.cache_clear)
    random_state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="failed its check.*torch backend is used"):
        assert_exact(case_on_device(), True, backend="triton")
    assert_exact(case_on_device(), True, backend="triton")
    assert torch.equal(torch.get_rng_state(), random_state)


@real_device
@both_forms
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_no_host_synchronisation_once_warm(small_chunks, reduce, backend):
    case = case_on_device().to(torch.bfloat16)
    index = (case.targets.flatten() != -100).nonzero()[:, 0]
    for mode in ("default", "error"):
        hidden, weight, _ = case.leaves()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            project(hidden, weight, case.targets, reduce=reduce, index=index, backend=backend)[0].sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert weight.grad.any()


@real_device
def test_offsets_past_32_bits():
    words = 2**17
    logits = torch.zeros(2**31 // words + 2, words, device=DEVICE, dtype=torch.bfloat16)
    logits[-1, 5] = 100
    logprobs, hits = rows_triton.triton_rows(logits, torch.full((len(logits),), 5, device=DEVICE), None, 1.0, None)
    assert hits.nonzero().tolist() == [[len(logits) - 1]]
    assert logprobs[-1] == 0
