import random

import numpy as np
import torch

from axo_core import PackedCollator
from axo_core.attention.blocks import Rule
from axo_core.attention.dispatch import segment_attention
from axo_core.batch.prefix_sharing import share_prefixes
from tests.attention import dense, kernels


def condensed(batch):
    needed = batch["shift_labels"].flatten().numpy() != -100
    return share_prefixes(
        batch["segments"], batch["input_ids"].flatten().numpy(), batch["position_ids"].flatten().numpy(), needed
    )


def test_a_shared_start_and_untrained_ends_are_left_out():
    system = list(range(20))
    rows = [{"input_ids": [*system, 30 + i, 40, 41, 42], "labels": [-100] * 21 + [40, 41, -100]} for i in range(3)]
    assert len(condensed(PackedCollator()(rows)).tokens) == 20 + 3 * 2


def test_a_batch_with_nothing_to_save_is_left_alone():
    assert condensed(PackedCollator()([{"input_ids": list(range(i, i + 100))} for i in range(3)])) is None


def test_every_needed_token_attends_as_before():
    """Inputs depend on a token's id and position alone, as a first layer's do."""
    table = torch.randn(3, 200, 3, 2, 4, generator=torch.Generator().manual_seed(0))
    saved = 0
    for seed in range(100):
        rng = random.Random(seed)
        trunk = [rng.randrange(3) for _ in range(40)]

        def branch(start, rng=rng):
            return start + [rng.randrange(3) for _ in range(rng.choice([1, 1, 12]))]

        rows = []
        for _ in range(rng.randint(1, 6)):
            prompt = branch(trunk[: rng.choice([0, 7, 8, 20, 40])])
            sides = {prefix: branch(prompt) for prefix in (("", "rejected_") if seed % 2 else ("",))}
            rows.append({f"{prefix}input_ids": ids for prefix, ids in sides.items()})
            rows[-1] |= {"prompt_attention_mask": [1] * len(prompt)} if seed % 2 else {}
            if seed % 4 == 2:
                rows[-1]["labels"] = [rng.choice([token, -100, -100]) for token in sides[""]]
        batch = PackedCollator()([rows[:2], rows[2:]])
        if (short := condensed(batch)) is None:
            continue
        whole, needed = batch["segments"], batch["shift_labels"].flatten() != -100
        reach = rng.choice([{}, {"window": 6}, {"chunk": 16}])
        inputs = table[batch["input_ids"].flatten(), batch["position_ids"].flatten()]
        expected = dense.attend(*inputs.unbind(1), dense.visible(whole.lengths, whole.parents, **reach))[needed]
        for name in ("cpu", "flash"):
            with kernels.only(name):
                found = segment_attention(*inputs[short.tokens].unbind(1), short.segments, Rule(**reach))
            assert torch.allclose(found[short.indices].double(), expected, atol=1e-5)
        saved += len(np.unique(short.indices)) < len(short.indices)
    assert saved > 20  # cases in which two targets are predicted from one token
