"""The CPU's matmul for a few rows, against float64. It runs on any x86 Linux here, whatever its speed there."""

from itertools import product
from unittest import mock

import pytest
import torch

from axo_core.model.patches.fused_head import FusedHead
from axo_core.rollouts.decoding import thin_linear
from axo_core.rollouts.decoding.thin_linear import ThinLinear, suits_thin_linear
from tests.rollouts.full_pass import PROMPTS, decoder_of, sample, worst_error
from tests.sweep.families import family_model
from tests.training import with_lora


@pytest.fixture(autouse=True)
def _on_a_cpu_that_it_suits():
    if not thin_linear.suits_this_cpu():
        pytest.skip("needs AVX2 and Linux")


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_every_remainder_of_rows_columns_and_rank():
    for rows, width, rank in product([1, 8, 9, 17, 25, 32, 33, 75], [1, 47, 48, 101], [0, 1, 16, 50]):
        x, weight, bias, a, b = (
            random(37, rows).T,
            random(width, 37),
            random(width),
            random(rank, 37),
            random(width, rank),
        )
        expected = x.double() @ (weight.double() + 0.3 * b.double() @ a.double()).T + bias
        found = ThinLinear(weight, bias, *((a, b) if rank else (None, None)), 0.3)(x)
        assert (found - expected).abs().max() < 1e-4, (rows, width, rank)


def test_a_row_does_not_depend_on_the_threads_or_the_other_rows():
    layer, x = ThinLinear(random(4000, 300), None, random(8, 300), random(4000, 8), 2.0), random(40, 300)
    expected, threads = layer(x), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.equal(layer(x), expected)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(layer(x[35:]), expected[35:])


def test_what_it_cannot_read_is_left_to_torch():
    x, weight, a, b = random(4, 256), random(512, 256), random(8, 256), random(512, 8)
    assert suits_thin_linear(x, weight, a, b)
    assert not suits_thin_linear(x[:, :255], weight, None, None)
    assert not suits_thin_linear(x, random(256, 512).T, a, b)
    assert not suits_thin_linear(x, weight, a.bfloat16(), b)
    assert not suits_thin_linear(x, weight, a, b[:500])


def test_a_wrong_kernel_is_not_used(monkeypatch):
    monkeypatch.setattr(thin_linear, "on_all_threads", lambda work: lambda address: None)
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert not thin_linear._agrees_with_torch.__wrapped__()


def test_generate_uses_it_for_lora_and_under_the_fused_head(monkeypatch):
    monkeypatch.setattr(thin_linear, "_FEWEST_WEIGHTS", 1)
    model = with_lora(family_model("phi"), lora_alpha=6)  # it has biases
    FusedHead.of(model)
    assert decoder_of(model) == "SharedPrefixDecoder"
    with mock.patch.object(thin_linear, "plan_job", wraps=thin_linear.plan_job) as planned:
        groups = sample(model)
    assert worst_error(model, PROMPTS, groups) < 1e-4
    assert {len(call.args[2]) for call in planned.call_args_list} == {0, 4}  # the ranks of the head and of LoRA
