import random
from dataclasses import replace
from itertools import count

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from axo_core.attention import per_segment
from axo_core.attention.dispatch import segment_attention
from axo_core.attention.segments import Rule, Segments
from axo_core.attention.varlen import TORCH_KERNEL, Kernel, flash_kernel, varlen_attention
from axo_core.parallel.schemes import deal_queries
from tests.attention import dense

_names = count()


def random_layout(rng):
    lengths, parents = [], []
    for _ in range(rng.randint(1, 5)):
        children = rng.choice([0, 0, 2, 3])
        parents += [-1] + [len(lengths)] * children
        lengths += [rng.choice([1, 2, rng.randint(3, 25)]) for _ in range(1 + children)]
    return lengths, parents


def tensors(tokens, seed=0, heads=(4, 2, 2), size=8, **options):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(tokens, h, size, generator=generator).to(**options).requires_grad_() for h in heads]


def assert_same(found, expected, inputs, tolerance=1e-5):
    upstream = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(found.device)
    mine = [found, *torch.autograd.grad((found * upstream).sum(), inputs)]
    theirs = [expected, *torch.autograd.grad((expected * upstream).sum(), inputs)]
    for a, b in zip(mine, theirs, strict=True):
        assert (a.double() - b.double()).norm() <= tolerance * max(b.double().norm(), 1)  # a lone key's gradient is 0


@pytest.mark.parametrize("kernel", [TORCH_KERNEL, dense.PLAIN_KERNEL], ids=["per segment", "varlen"])
def test_a_segment_sees_all_its_ancestors(kernel):
    for seed in range(60):
        rng = random.Random(seed)
        parents = [rng.choice([index - 1, rng.randint(-1, index - 1)]) for index in range(8)]
        lengths, reach = [rng.randint(1, 6) for _ in parents], rng.choice([{}, {"window": 7}, {"chunk": 5}])
        inputs = tensors(sum(lengths), seed)
        found = segment_attention(*inputs, Segments(lengths, parents), Rule(**reach), kernel=kernel)
        assert_same(found, dense.attend(*inputs, dense.visible(lengths, parents, **reach)), inputs)


def test_a_parent_must_come_before_its_child():
    with pytest.raises(ValueError, match="segment 0 has the parent 1"):
        Segments([2, 3], [1, -1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kernel", [TORCH_KERNEL, dense.PLAIN_KERNEL], ids=["per segment", "varlen"])
def test_random_layouts_equal_a_dense_mask(monkeypatch, kernel):
    monkeypatch.setattr(per_segment, "TILE", 7)  # so that short segments take several tiles
    for seed in range(120):
        rng = random.Random(seed)
        lengths, parents = random_layout(rng)
        reach = rng.choice([{}, {"window": rng.randint(1, 12)}, {"chunk": rng.randint(1, 9)}])
        rule = Rule(scale=rng.choice([None, 0.7]), softcap=rng.choice([None, None, 1.5]), **reach)
        inputs = tensors(sum(lengths), seed, rng.choice([(4, 2, 2), (3, 3, 3), (3, 1, 1)]))
        sinks = torch.linspace(-1, 1, inputs[0].shape[1]).requires_grad_() if seed % 5 == 0 else None
        found = segment_attention(*inputs, Segments(lengths, parents), rule, sinks, kernel)
        expected = dense.attend(*inputs, dense.visible(lengths, parents, **reach), rule.scale, rule.softcap, sinks)
        assert_same(found, expected, inputs if sinks is None else [*inputs, sinks])


@pytest.mark.parametrize("kernel", [TORCH_KERNEL, dense.PLAIN_KERNEL], ids=["per segment", "varlen"])
def test_dealt_queries_cover_the_row_and_attend_as_before(kernel):
    for seed in range(40):
        rng = random.Random(seed)
        (lengths, parents), degree = random_layout(rng), rng.choice([2, 3, 4])
        lengths[-1] += -sum(lengths) % degree
        whole, reach = Segments(lengths, parents), rng.choice([{}, {"window": 5}, {"chunk": 4}])
        query, key, value = tensors(whole.tokens, seed)
        expected = dense.attend(query, key, value, dense.visible(lengths, parents, **reach))
        taken = []
        for hand in deal_queries(whole.blocks, degree):
            places = [place for span, _ in hand for place in range(*span)]
            part = whole.relaid([block for _, block in hand], len(places))
            found = segment_attention(query[places], key, value, part, Rule(**reach), kernel=kernel)
            assert len(places) == whole.tokens // degree
            assert torch.allclose(found.double(), expected[places], atol=1e-5)
            taken += places
        assert sorted(taken) == list(range(whole.tokens))


@pytest.mark.parametrize("degree", [2, 4, 8])
@pytest.mark.parametrize("lengths", [[8192], [5000, 3000, 100, 92], [6001, 1191, 1000]])
def test_dealt_queries_even_out_causal_work(lengths, degree):
    hands = deal_queries(Segments(lengths).blocks, degree)
    work = [sum(b.queries * (b.key_count - (b.queries - 1) / 2) for _, b in hand) for hand in hands]
    assert max(work) / min(work) < 1.01


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_dropout_drops_weights_and_keeps_their_mean(softcap):
    query, key, _ = tensors(400)
    torch.manual_seed(0)
    output = segment_attention(
        query, key, torch.ones(400, 2, 8), Segments([8] * 50), Rule(softcap=softcap, dropout=0.5)
    )
    assert output.mean().item() == pytest.approx(1, abs=0.08)
    assert set(output[::8].flatten().tolist()) == {0.0, 2.0}  # a first token has one weight


def test_autocast_brings_mixed_inputs_to_one_type():
    query, key, value = tensors(12)
    seen = []
    kernel = Kernel("spy", dense.plain_varlen, lambda query, value, rule: seen.append((query.dtype, value.dtype)))
    with torch.autocast("cpu", torch.bfloat16):
        output = segment_attention(query, key, value.bfloat16(), Segments([5, 7]), Rule(), kernel=kernel)
    assert seen == [(torch.bfloat16, torch.bfloat16)]
    assert output.dtype == torch.bfloat16


def _raising(*_):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (_raising, "raised RuntimeError: no kernel image"),
        (lambda *args: dense.plain_varlen(*args[:4], replace(args[4], window=None)), "differs"),
        (lambda q, k, v, *rest: dense.plain_varlen(q, k + (k.detach() - k) / 2, v, *rest), "differs"),
    ],
    ids=["raises", "ignores the window", "wrong gradient"],
)
def test_a_faulty_kernel_falls_back_with_one_warning(call, message):
    kernel = Kernel(f"faulty {next(_names)}", call, lambda *_: True)
    inputs = tensors(300)
    with pytest.warns(UserWarning, match=message) as caught:
        found = [segment_attention(*inputs, Segments([200, 100]), Rule(window=128), kernel=kernel) for _ in range(2)]
    assert len(caught) == 1
    assert_same(found[1], dense.attend(*inputs, dense.visible([200, 100], [-1, -1], window=128)), inputs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("selective", [False, True])
def test_the_first_check_leaves_checkpointing_and_the_random_state_alone(selective):
    kernel, inputs = replace(dense.PLAIN_KERNEL, name=f"fresh {next(_names)}"), tensors(9)
    state = torch.get_rng_state()
    keep = {"context_fn": lambda: create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])}
    arguments = (*inputs, Segments([4, 5]), Rule(), None, kernel)
    found = checkpoint(segment_attention, *arguments, use_reentrant=False, **(keep if selective else {}))
    assert_same(found, dense.attend(*inputs, dense.visible([4, 5], [-1, -1])), inputs)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("window", [None, 4])
def test_torchs_kernel_accepts_the_call_both_ways(window):
    inputs = tensors(20, size=64, device="meta", dtype=torch.bfloat16)
    output = varlen_attention(*inputs, Segments([6, 4, 5, 5], [-1, -1, 1, 1]), Rule(0.1, window), TORCH_KERNEL)
    assert output.shape == inputs[0].shape
    assert [g.shape for g in torch.autograd.grad(output.sum(), inputs)] == [x.shape for x in inputs]


def test_flash_attention_gets_its_window_cap_and_offsets(monkeypatch):
    from transformers import modeling_flash_attention_utils as utils

    from axo_core.attention.varlen import Offsets

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
               causal=False, window_size=(-1, -1), softcap=0.0):  # fmt: skip
        assert causal
        rule = Rule(softmax_scale, window_size[0] + 1 or None, softcap=softcap)
        return dense.plain_varlen(q, k, v, Offsets(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), rule)

    keywords = utils._lazy_define_process_function(varlen)
    monkeypatch.setattr(utils, "lazy_import_flash_attention", lambda name: ((None, varlen), (keywords,)))
    lengths, parents, inputs = [6, 4, 5, 5], [-1, -1, 1, 1], tensors(20)
    rule = Rule(0.3, window=3, softcap=2.0)
    found = varlen_attention(*inputs, Segments(lengths, parents), rule, flash_kernel("flash_attention_2"))
    assert_same(found, dense.attend(*inputs, dense.visible(lengths, parents, window=3), 0.3, 2.0), inputs)
