"""The bytes that a layer keeps and the operations that it launches. The meta device takes a GPU's path."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import bfloat16, float16, float32

from axo_core import PackedCollator, enable_packing
from axo_core.attention import cuda, dispatch
from axo_core.attention.blocks import Blocks, Rule
from axo_core.attention.cuda import EFFICIENT, FLASH
from axo_core.attention.dispatch import attend, segment_attention
from axo_core.attention.pieces import plan_calls
from axo_core.attention.segments import Segments
from axo_core.parallel import schemes
from tests.attention import dense, kernels
from tests.attention.counting import Count
from tests.attention.test_attention import assert_same, tensors
from tests.sweep.families import family_model
from tests.tiny import token_rows

FLEX = kernels.KERNELS["flex"]


def branches(prefix, count, length):
    return [prefix, *[length] * count], [-1, *[0] * count]


def samples(count):
    return [20 + 37 * number % 45 for number in range(count)], [-1] * count


class Case(NamedTuple):
    kernel: object
    layout: tuple
    dtype: torch.dtype = bfloat16
    rule: Rule = Rule()
    has_sinks: bool = False
    heads: tuple = (32, 8, 8)
    size: int = 128
    value_size: int | None = None
    is_t4: bool = False


PREFIX, LONG = branches(2000, 52, 40), ([8192], [-1])
GPT_OSS = {"has_sinks": True, "heads": (64, 8, 8), "size": 64}
GEMMA_2 = {"rule": Rule(softcap=50.0, window=4096), "heads": (16, 8, 8), "size": 256}
CASES = {
    "a prefix with 52 branches": Case(FLASH, PREFIX),
    "that in float32": Case(EFFICIENT, PREFIX, float32),
    "that on a T4": Case(EFFICIENT, PREFIX, float16, is_t4=True),
    "that with sinks and a window": Case(FLASH, PREFIX, rule=Rule(window=128), **GPT_OSS),
    "that with a soft-cap": Case(FLEX, PREFIX, **GEMMA_2),
    "400 branches": Case(FLASH, branches(500, 400, 10)),
    "a long sample with sinks": Case(FLASH, LONG, **GPT_OSS),
    "a long sample with a soft-cap": Case(FLEX, LONG, **GEMMA_2),
    "200 samples in float32": Case(EFFICIENT, samples(200), float32),
    "200 samples with sinks": Case(FLASH, samples(200), rule=Rule(window=32), **GPT_OSS),
    "200 samples with sinks in float32": Case(EFFICIENT, samples(200), float32, Rule(window=32), **GPT_OSS),
    "200 samples with a soft-cap": Case(FLEX, samples(200), **GEMMA_2),
    "latent attention": Case(FLASH, samples(200), heads=(16, 16, 16), size=192, value_size=128),
    "512-wide heads": Case(EFFICIENT, samples(200), heads=(8, 2, 2), size=512),
}


def inputs_of(case, tokens, **options):
    sinks = torch.linspace(-1, 3, case.heads[0]).to(options.get("device", "cpu")).requires_grad_()
    if options.get("device") == "meta":
        shapes = zip(case.heads, (case.size, case.size, case.value_size or case.size), strict=True)
        found = [torch.empty(tokens, *shape, requires_grad=True, **options) for shape in shapes]
    else:
        found = tensors(tokens, 0, case.heads, case.size, case.value_size, **options)
    return found + [sinks] * case.has_sinks


def costs(case):
    """The kept bytes over those of q, k, v and the output, and both passes' operations once the calls are planned."""
    segments = Segments(*case.layout)
    inputs = inputs_of(case, segments.tokens, device="meta", dtype=case.dtype)
    with kernels.only(FLASH, EFFICIENT, FLEX, device="meta"):
        with Count(*inputs) as first_layer:
            output = segment_attention(*inputs[:3], segments, case.rule, *inputs[3:])
        kept = first_layer.live_bytes / sum(x.nbytes for x in (*inputs[:3], output))
        with Count() as next_layer:
            torch.autograd.grad(segment_attention(*inputs[:3], segments, case.rule, *inputs[3:]), inputs, output)
    assert segments.shared_blocks.backends == {case.kernel.name}
    # CUDA makes these sums with atomic additions, in any order.
    assert not [name for name in map(str, next_layer.operations) if "index_add" in name or "scatter_add" in name]
    return kept, len(next_layer.operations)


@pytest.mark.parametrize("name", CASES)
def test_a_layer_keeps_each_key_once_in_few_operations(name, monkeypatch):
    monkeypatch.setattr(cuda, "is_before_ampere", lambda device: CASES[name].is_t4)
    kept, operations = costs(CASES[name])
    assert 1 <= kept <= 1.25
    assert operations <= 80


@pytest.mark.parametrize("name", CASES)
def test_the_same_cases_are_exact_at_a_small_size(name):
    case = CASES[name]
    lengths, parents = (each[:14] for each in case.layout)
    lengths = [-(-length // 16) for length in lengths]
    sizes = {"size": case.size // 16, "value_size": case.value_size and case.value_size // 16}
    case = case._replace(heads=(2 * case.heads[0] // case.heads[1], 2, 2), **sizes)
    rule = Rule(window=case.rule.window and case.rule.window // 16, softcap=case.rule.softcap and 2.0)
    inputs, segments = inputs_of(case, sum(lengths)), Segments(lengths, parents)
    kernel = kernels.KERNELS["flash"] if case.kernel is FLASH else case.kernel
    with kernels.only(kernel):
        found = segment_attention(*inputs[:3], segments, rule, *inputs[3:])
        seen = dense.visible(lengths, parents, rule.window)
        assert_same(found, dense.attend(*inputs[:3], seen, None, rule.softcap, *inputs[3:]), inputs)
    assert segments.shared_blocks.backends == {kernel.name}


@pytest.mark.parametrize("case", [Case(EFFICIENT, (), float32), Case(FLASH, (), **GPT_OSS), Case(FLEX, (), **GEMMA_2)])
def test_operations_do_not_grow_with_the_samples(case):
    for few, many in ((samples(20), samples(800)), (branches(2000, 50, 40), branches(2000, 800, 40))):
        assert costs(case._replace(layout=many))[1] <= costs(case._replace(layout=few))[1]


def test_a_long_prefix_is_not_copied_for_each_branch_even_during_the_call():
    inputs = inputs_of(Case(FLASH, PREFIX), 4080, device="meta", dtype=bfloat16)
    with Count() as count:
        output, _ = attend(*inputs, Segments(*PREFIX).blocks)
        torch.autograd.grad(output, inputs, output)
    a_copy_for_each_branch = 52 * (inputs[1].nbytes + inputs[2].nbytes) * 2000 / 4080
    assert count.peak_bytes < 1.25 * a_copy_for_each_branch  # which, with its gradient, would be twice that
    assert sum(piece.key_count for call in plan_calls(Segments(*PREFIX).blocks, None, False) for piece in call) < 6200


@pytest.mark.parametrize("name", ["cpu", "flash"])
@pytest.mark.parametrize("prefix", [4, 100], ids=["copied keys", "copied queries"])
def test_the_gradients_of_400_branches_are_summed_in_float32(name, prefix):
    """Summed in bfloat16, the prefix's would be 2% off."""
    lengths, parents = branches(prefix, 400, 1)
    inputs = tensors(sum(lengths), heads=(1, 1, 1), dtype=bfloat16)
    upstream = torch.randn(inputs[0].shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wide = [x.detach().double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(dense.attend(*wide, dense.visible(lengths, parents)), wide[1:], upstream.double())
    with kernels.only(name):
        output, _ = attend(*inputs, Segments(lengths, parents).blocks)
        found = torch.autograd.grad(output, inputs[1:], upstream)
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs)[:prefix].norm() < 5e-3 * theirs[:prefix].norm()


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_on_a_cpu_four_times_the_tokens_keep_four_times_the_bytes(family):
    model = enable_packing(family_model(family))

    def kept(tokens):
        batch = PackedCollator()(token_rows([tokens]))
        with Count() as count:
            loss = model(**batch).loss
        assert loss.requires_grad
        return count.live_bytes

    assert kept(1024) <= 4.4 * kept(256)


def test_on_a_cpu_only_the_results_are_as_large_as_a_row():
    """No heads are repeated, nothing is transposed into a copy, and no slice has a whole row for its gradient."""
    segments = Segments(*branches(25, 8, 200))
    inputs = tensors(segments.tokens, heads=(9, 3, 3), size=16)
    segment_attention(*inputs, segments, Rule())
    with Count(*inputs) as count:
        output = segment_attention(*inputs, segments, Rule())
        gradients = torch.autograd.grad(output, inputs, output)
    assert count.peak_bytes < 1.15 * sum(x.nbytes for x in (*inputs, output, *gradients))


def test_under_all_gather_a_rank_keeps_only_its_shard(monkeypatch):
    gathers = []
    monkeypatch.setattr(schemes, "all_gather", lambda x, group: gathers.append(x.shape) or x.repeat(8, 1, 1))
    whole = Segments([32768])
    exchange = schemes.AllGather(whole, SimpleNamespace(size=lambda: 8, rank=lambda: 3))
    segments = whole.relaid(exchange.blocks, 4096, exchange=exchange)
    inputs = inputs_of(Case(FLASH, ()), 4096, device="meta", dtype=bfloat16)
    with Count(*inputs) as count:
        output = segment_attention(*inputs, segments, Rule())
    assert count.live_bytes <= 1.05 * sum(x.nbytes for x in (*inputs, output))
    assert [x.shape for x in torch.autograd.grad(output, inputs, output)] == [x.shape for x in inputs]
    assert len(gathers) == 2


def test_where_no_kernel_fits_the_reasons_are_given_once(monkeypatch):
    monkeypatch.setattr(dispatch, "_QUIET_DEVICES", ())
    monkeypatch.setattr(dispatch, "_told", set())
    blocks, reasons = Blocks(Segments([5, 7]).blocks), "needs half precision; .* has no dropout.*; .* has no dropout"
    with pytest.warns(UserWarning, match=f"falls back to plain operations.*{reasons}") as caught:
        [attend(*tensors(12, device="meta"), blocks, Rule(dropout=0.1)) for _ in range(2)]
    assert len(caught) == 1
    (description,) = blocks.backends
    assert all(kernel.name in description for kernel in dispatch.KERNELS["cuda"])
