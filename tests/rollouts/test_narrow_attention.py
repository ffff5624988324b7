"""The CPU's attention over keys that few sequences share, against float64."""

from itertools import product
from unittest import mock

import pytest
import torch

from axo_core.attention.blocks import Rule
from axo_core.rollouts.decoding import narrow_attention, prefix_cache
from axo_core.rollouts.decoding.narrow_attention import attend_narrowly, spans_of_rows, suits_narrow_attention
from axo_core.rollouts.decoding.thin_linear import suits_this_cpu
from tests.rollouts import on_device

pytestmark = [
    pytest.mark.skipif(not suits_this_cpu(), reason="needs AVX2 and Linux"),
    pytest.mark.filterwarnings("error:.*failed its check"),
]
PARTS = [(range(2), range(5)), (range(1), range(5, 6)), (range(1, 2), range(8, 20))]  # a third sequence has none


def tensors(group, size):
    generator = torch.Generator().manual_seed(size)
    query, tree, own = (
        torch.randn(shape, generator=generator)
        for shape in ((3, 2, group, size), (2, 1, 2, 20, size), (2, 4, 2, 9, size))
    )
    return query, [*tree, *own]


def test_every_remainder_of_keys_and_sizes():
    for group, size, length in product([1, 3], [1, 8, 37, 64], [1, 2, 3, 4, 9]):
        query, held = tensors(group, size)
        output, log_sum = attend_narrowly(query, held, length, spans_of_rows(PARTS, 3), 4.0)
        for row in range(3):
            seen = [key for rows, keys in PARTS if row in rows for key in keys]
            pairs = (held[::2], held[1::2])
            keys, values = (torch.cat([tree[0, :, seen], own[row, :, :length]], 1).double() for tree, own in pairs)
            scores, queries = 4 * query[row].double() @ keys.mT, slice(row * group, (row + 1) * group)
            assert (output[0, :, queries] - scores.softmax(-1) @ values).abs().max() < 1e-4
            assert (log_sum[0, :, queries] - scores.logsumexp(-1)).abs().max() < 1e-4


def test_a_key_that_is_not_a_number_shows_only_in_its_own_sequence():
    query, held = tensors(1, 8)
    held[0][0, :, 9] = torch.nan
    output, _ = attend_narrowly(query, held, 2, spans_of_rows(PARTS, 3), None)
    assert output.isnan().any(-1)[0].tolist() == [[False, True, False]] * 2


def test_what_it_cannot_read_is_left_to_torch():
    query, held = tensors(1, 8)
    assert suits_narrow_attention(query, held, Rule())
    assert not any(suits_narrow_attention(query, held, Rule(**{name: 4})) for name in ("window", "chunk", "softcap"))
    assert not suits_narrow_attention(query.bfloat16(), [x.bfloat16() for x in held], Rule())
    assert not suits_narrow_attention(query, [*held[:3], held[3][..., :4].contiguous()], Rule())


def test_a_wrong_kernel_is_not_used(monkeypatch):
    monkeypatch.setattr(narrow_attention, "attend_narrowly", lambda query, *_: (query, None))
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert not narrow_attention._agrees_with_torch.__wrapped__()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8, "sliding_window": 4}),
    ],
)
def test_episodes_use_it_beside_a_shared_prefix(monkeypatch, family, config):
    monkeypatch.setitem(prefix_cache._CALL_IN_PAIRS, "cpu", 0)
    monkeypatch.setattr(narrow_attention, "_FEW_PAIRS", 12)
    with mock.patch.object(prefix_cache, "attend_narrowly", wraps=attend_narrowly) as used:
        on_device.goes_on_from_cached_keys(lambda model: model, family, **config)
    assert used.called
