import random
from dataclasses import replace
from itertools import count

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from axo_core.attention import dispatch, first_use, flex, plain, tiled
from axo_core.attention.blocks import Block, Blocks, Rule
from axo_core.attention.dispatch import attend, segment_attention
from axo_core.attention.flash_attention import FlashAttention
from axo_core.attention.pieces import plan_calls
from axo_core.attention.plain import PLAIN
from axo_core.attention.segments import Segments
from axo_core.attention.tiled import CPU_FLASH, CpuFlash
from axo_core.parallel.schemes import deal_queries
from tests.attention import dense, kernels

pytestmark = pytest.mark.filterwarnings("error:.*falls back")
_names = count()


@pytest.fixture(params=kernels.NAMES)
def backend(request, monkeypatch):
    for module in (plain, tiled):
        monkeypatch.setattr(module, "SMALL_TILE", 7)  # so that short segments take several tiles
    monkeypatch.setattr(tiled, "LARGE_TILE", 11)
    monkeypatch.setattr(tiled, "_FEW_KEYS", 20)
    monkeypatch.setattr(tiled, "_LONG_PREFIX", 3)
    monkeypatch.setattr(tiled, "_PREFIX_TILE", 9)
    with kernels.only(request.param):
        yield kernels.KERNELS.get(request.param, PLAIN)


def random_blocks(rng):
    """A forest, in which some blocks are not causal and some prefixes are long and have many branches."""
    lengths, parents = [], []
    for _ in range(rng.randint(1, 3)):
        root, is_bushy = len(lengths), rng.random() < 0.4
        lengths.append(rng.randint(40, 60) if is_bushy else rng.choice([1, 2, rng.randint(3, 25)]))
        parents.append(-1)
        for _ in range(9 if is_bushy else rng.choice([0, 0, 2, 3])):
            parents.append(rng.choice([root, rng.randrange(root, len(lengths))]))
            lengths.append(rng.randint(1, 3 if is_bushy else 12))
    return [block._replace(causal=rng.random() < 0.85) for block in Segments(lengths, parents).blocks]


def tensors(tokens, seed=0, heads=(4, 2, 2), size=8, value_size=None, **options):
    generator = torch.Generator().manual_seed(seed)
    shapes = zip(heads, (size, size, value_size or size), strict=True)
    return [torch.randn(tokens, *shape, generator=generator).to(**options).requires_grad_() for shape in shapes]


def assert_same(found, expected, inputs, tolerance=1e-5):
    upstream = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(found.device)
    mine = [found, *torch.autograd.grad((found * upstream).sum(), inputs, retain_graph=True)]
    theirs = [expected, *torch.autograd.grad((expected * upstream).sum(), inputs, retain_graph=True)]
    for a, b in zip(mine, theirs, strict=True):
        assert (a.double() - b.double()).norm() <= tolerance * max(b.double().norm(), 1)  # a lone key's gradient is 0


def flat(results):
    return torch.cat([x.flatten() for x in results])


def test_a_segment_sees_all_its_ancestors(backend):
    for seed in range(30):
        rng = random.Random(seed)
        parents = [rng.choice([index - 1, rng.randint(-1, index - 1)]) for index in range(8)]
        lengths, reach = [rng.randint(1, 6) for _ in parents], rng.choice([{}, {"window": 7}, {"chunk": 5}])
        inputs = tensors(sum(lengths), seed)
        found = segment_attention(*inputs, Segments(lengths, parents), Rule(**reach))
        assert_same(found, dense.attend(*inputs, dense.visible(lengths, parents, **reach)), inputs)


def test_a_parent_must_come_before_its_child():
    with pytest.raises(ValueError, match="segment 0 has the parent 1"):
        Segments([2, 3], [1, -1])


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (Block(4, ((0, 3),)), "too few keys"),
        (Block(4, (), causal=False), "too few keys"),
        (Block(4, ((1, 5),)), "keys up to 5, but attention got 4 queries and 4 keys"),
        (Block(3, ((0, 3),)), "have 3 queries"),
    ],
)
def test_blocks_that_do_not_fit_the_tensors_are_refused(block, message):
    with pytest.raises(ValueError, match=message):
        attend(*tensors(4), [block])


def test_random_layouts_equal_a_dense_mask(backend):
    """The output and the log-sum-exp, and the gradient through both."""
    used = 0
    for seed in range(48):
        rng = random.Random(seed)
        blocks = Blocks(random_blocks(rng))
        reach = rng.choice([{}, {}, {"window": rng.choice([1, 4, 12, 50])}, {"chunk": rng.randint(2, 9)}])
        rule = Rule(scale=0.7 if seed % 3 == 0 else None, softcap=1.5 if seed % 6 == 0 else None, **reach)
        heads, value_size = [((4, 2, 2), 8), ((3, 3, 3), 4), ((3, 1, 1), 12)][seed % 3]
        inputs = tensors(blocks.queries, seed, heads, value_size=value_size)
        sinks = torch.linspace(-1, 1, heads[0]).requires_grad_() if seed % 5 == 0 else None
        seen = dense.visible_in_blocks(blocks, blocks.queries, **reach)
        found = attend(*inputs, blocks, rule, sinks)
        expected = dense.attend_with_log_sum_exp(*inputs, seen, rule.scale, rule.softcap, sinks)
        assert_same(flat(found), flat(expected), inputs if sinks is None else [*inputs, sinks])
        used += any(name.startswith(backend.name) for name in blocks.backends)
    assert used >= 24  # the rest have a rule that it lacks


def test_queries_that_are_not_keys_read_a_cache(backend):
    """As in decoding. Some keys are seen by no query, and some queries outnumber their keys."""
    blocks = [Block(1, ((0, 300), (310 + 2 * row, 312 + 2 * row)), causal=False) for row in range(5)]
    blocks.append(Block(9, ((301, 303),), causal=False))
    (query, *_), (_, key, value) = tensors(14), tensors(330, seed=1)
    output, log_sum_exp = attend(query, key, value, blocks)
    expected = dense.attend_with_log_sum_exp(query, key, value, dense.visible_in_blocks(blocks, 330))
    assert_same(output, expected[0], [query, key, value])
    assert_same(log_sum_exp, expected[1], [query, key])


@pytest.mark.parametrize("window", [None, 300])
def test_long_and_short_samples_together(backend, window):
    """These cross FlexAttention's tiles, and take two calls of a kernel that pads."""
    lengths = [3, 2, 420, *[5] * 12]
    inputs, segments = tensors(sum(lengths), heads=(2, 1, 1)), Segments(lengths)
    assert len(plan_calls(segments.blocks, window, pads=True)) == 2
    found = segment_attention(*inputs, segments, Rule(window=window))
    assert_same(found, dense.attend(*inputs, dense.visible(lengths, segments.parents, window)), inputs)


def test_dealt_queries_cover_the_row_and_attend_as_before(backend):
    for seed in range(20):
        rng = random.Random(seed)
        blocks, degree = random_blocks(rng), rng.choice([2, 3, 4])
        tokens = sum(block.queries for block in blocks)
        padding = degree - tokens % degree
        blocks, tokens = [*blocks, Block(padding, ((tokens, tokens + padding),))], tokens + padding
        reach = rng.choice([{}, {"window": 5}, {"chunk": 4}])
        query, key, value = tensors(tokens, seed)
        expected = dense.attend(query, key, value, dense.visible_in_blocks(blocks, tokens, **reach))
        taken = []
        for hand in deal_queries(blocks, degree):
            places = [place for span, _ in hand for place in range(*span)]
            found, _ = attend(query[places], key, value, [block for _, block in hand], Rule(**reach))
            assert len(places) == tokens // degree
            assert torch.allclose(found.double(), expected[places], atol=1e-5)
            taken += places
        assert sorted(taken) == list(range(tokens))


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


def test_the_backward_pass_drops_what_the_forward_pass_did():
    def dropped(*inputs):
        torch.manual_seed(0)
        return attend(*inputs[:3], Segments([3, 2, 2], [-1, 0, 0]).blocks, Rule(softcap=2.0, dropout=0.3), inputs[3])

    inputs = [*tensors(7, size=2, dtype=torch.float64), torch.arange(4.0, dtype=torch.float64, requires_grad=True)]
    assert torch.autograd.gradcheck(dropped, inputs, fast_mode=True)
    output, _ = dropped(*inputs)
    torch.rand(1)
    state = torch.get_rng_state()
    output.sum().backward()
    assert torch.equal(state, torch.get_rng_state())


def test_autocast_brings_mixed_inputs_to_one_type(backend):
    query, key, value = tensors(12)
    with torch.autocast("cpu", torch.bfloat16):
        output, log_sum_exp = attend(query, key, value.bfloat16(), Segments([5, 7]).blocks)
        assert_same(output, dense.attend(query, key, value, dense.visible([5, 7], [-1, -1])), [query, key], 2e-2)
    assert (output.dtype, log_sum_exp.dtype) == (torch.bfloat16, torch.float32)


def fresh_kernel(**methods):
    return type("Kernel", (CpuFlash,), {"name": f"kernel {next(_names)}", **methods})()


def _raising(*_):
    raise RuntimeError("no kernel image")


def _ignoring_the_window(self, *args):
    return CPU_FLASH.forward(*args[:4], replace(args[4], window=None))


def _halving_a_gradient(self, *args):
    grad_query, grad_key, grad_value = CPU_FLASH.backward(*args)
    return grad_query, grad_key / 2, grad_value


def _in_base_two(self, *args):
    output, log_sum_exp = CPU_FLASH.forward(*args)
    return output, log_sum_exp * 1.4427


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"forward": _raising}, "raised RuntimeError: no kernel image"),
        ({"forward": _ignoring_the_window}, "differs"),
        ({"backward": _halving_a_gradient}, "differs"),
        ({"forward": _in_base_two}, "differs"),
        ({"backward": lambda self, *args: [x * torch.nan for x in args[:3]]}, "differs"),
    ],
    ids=["raises", "ignores the window", "wrong gradient", "wrong log-sum-exp", "not a number"],
)
def test_a_faulty_kernel_falls_back_with_one_warning(methods, message):
    inputs = tensors(300)
    with kernels.only(fresh_kernel(**methods)), pytest.warns(UserWarning, match=message) as caught:
        found = [segment_attention(*inputs, Segments([200, 100]), Rule(window=128)) for _ in range(2)]
    assert len(caught) == 1
    assert_same(found[1], dense.attend(*inputs, dense.visible([200, 100], [-1, -1], window=128)), inputs)


def test_a_kernel_whose_two_passes_drop_other_weights_is_not_used():
    def backward(self, *args):
        torch.rand(1)
        return PLAIN.backward(*args)

    sound = {"obstacle": PLAIN.obstacle, "forward": PLAIN.forward, "backward": PLAIN.backward}
    faulty, kernel = fresh_kernel(**sound | {"backward": backward}), fresh_kernel(**sound)
    blocks = Blocks(Segments([4, 5]).blocks)
    with kernels.only(faulty, kernel), pytest.warns(UserWarning, match=f"{faulty.name} differs"):
        attend(*tensors(9), blocks, Rule(dropout=0.1))
    assert blocks.backends == {kernel.name}


def test_the_first_check_sees_both_ways_to_share_keys():
    _, copied, shared = (plan_calls(blocks, None, pads=False) for blocks in first_use.LAYOUTS)
    assert any(len(piece.keys) > 1 for call in copied for piece in call)
    assert any(len(piece.queries) > 1 for call in shared for piece in call)


@pytest.mark.parametrize("selective", [False, True])
def test_the_first_check_leaves_checkpointing_and_the_random_state_alone(selective):
    inputs, state = tensors(9), torch.get_rng_state()
    keep = {"context_fn": lambda: create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])}
    with kernels.only(fresh_kernel()):
        arguments = (*inputs, Segments([4, 5]), Rule())
        found = checkpoint(segment_attention, *arguments, use_reentrant=False, **(keep if selective else {}))
        assert_same(found, dense.attend(*inputs, dense.visible([4, 5], [-1, -1])), inputs)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_torchs_own_flex_attention_takes_the_call(monkeypatch):
    """Uncompiled, and allowed a backward pass on a CPU."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(flex, "_compiled", lambda: flex.flex)
    monkeypatch.setattr(dispatch, "fault_of", lambda *args: None)
    lengths, parents, inputs = [6, 4, 5, 5], [-1, -1, 1, 1], tensors(20)
    sinks, segments = torch.linspace(-1, 1, 4).requires_grad_(), Segments(lengths, parents)
    with kernels.only(flex.FLEX):
        found = segment_attention(*inputs, segments, Rule(0.3, window=3, softcap=2.0), sinks)
        expected = dense.attend(*inputs, dense.visible(lengths, parents, window=3), 0.3, 2.0, sinks)
        assert_same(found, expected, [*inputs, sinks])
    assert segments.shared_blocks.backends == {flex.FLEX.name}


@pytest.mark.parametrize(("parents", "is_used"), [([-1] * 4, True), ([-1, -1, 1, 1], False)])
def test_flash_attention_gets_its_window_cap_and_offsets(monkeypatch, parents, is_used):
    from transformers import modeling_flash_attention_utils as utils

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
               causal=False, window_size=(-1, -1), softcap=0.0):  # fmt: skip
        _, parts = kernels.sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        masks = [kernels.seen(len(part[0]), len(part[1]), causal, window_size[0] + 1) for part in parts]
        outputs = [dense.attend(*part, mask, softmax_scale, softcap) for part, mask in zip(parts, masks, strict=True)]
        return torch.cat(outputs).to(q.dtype)

    keywords = utils._lazy_define_process_function(varlen)
    monkeypatch.setattr(utils, "lazy_import_flash_attention", lambda name: ((None, varlen), (keywords,)))
    lengths, inputs = [6, 4, 5, 5], tensors(20, dtype=torch.float16)
    segments, rule = Segments(lengths, parents), Rule(0.3, window=3, softcap=2.0)
    found = segment_attention(*inputs, segments, rule, flash=FlashAttention("flash_attention_2"))
    assert_same(found, dense.attend(*inputs, dense.visible(lengths, parents, window=3), 0.3, 2.0), inputs, 2e-3)
    assert ("flash_attention_2" in segments.shared_blocks.backends) == is_used
