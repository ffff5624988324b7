"""Sums over responses are right, and build nothing that grows faster than the tokens."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from axo_core import PackedCollator
from axo_core.batch.sums import response_sums
from tests.tiny import group_rows


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_many_groups_in_one_row():
    batch = PackedCollator(orpo_nll_on_prompt=False)(group_rows([(3, 2, 4), (5, 1, 3, 2)] * 50))
    values = torch.randn(batch.input_ids.shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with LargestTensor() as largest:
        sums = response_sums(values, batch)
        sums[:, 1:].sum().backward()
    assert largest.elements <= values.numel()
    assert values.grad.equal((batch["shift_labels"] != -100).float())
    for group, role in ((0, 1), (0, 2), (99, 3)):
        members = (batch["sample_ids"] == group) & (batch["pair_roles"] == role)
        torch.testing.assert_close(sums[group, role], values[members].sum())
    assert sums[0, 3] == 0
