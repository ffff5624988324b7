"""Families whose code in transformers fails on an ordinary batch of text."""

import pytest
import torch

from tests import reference
from tests.objectives import formulas
from tests.parallel.steps import step_error
from tests.sweep.checks import ROWS
from tests.sweep.families import family_model
from tests.tiny import pair_rows
from tests.training import make_trainer

PACKED = {"sample_packing": True, "max_seq_length": 36}
PAIRS = pair_rows([(5, 7, 3), (1, 2, 9), (12, 1, 1)])


def sft_error(folder, model, **layout):
    return step_error(folder, model, ROWS, lambda alone: reference.token_loss(alone, ROWS), **layout)


@pytest.mark.parametrize("options", [{}, {"tree_packing": True}, {"fused_loss": False}], ids=str)
def test_git_whose_own_loss_expects_an_image_is_packed(tmp_path, options):
    assert sft_error(tmp_path, family_model("git"), **PACKED, **options) < 1e-5


def test_git_trains_on_pairs(tmp_path):
    def loss(alone):
        return formulas.simpo(alone, None, PAIRS)

    assert step_error(tmp_path, family_model("git"), PAIRS, loss, objective="simpo") < 1e-5


@pytest.mark.parametrize("options", [{}, {"fused_loss": True, "activation_checkpointing": True}], ids=str)
def test_an_indexer_that_assumes_left_padding_takes_right_padded_rows(tmp_path, options):
    padded = {"per_device_train_batch_size": 3, "padding_free": False}
    assert sft_error(tmp_path, family_model("kolibri1_1"), **padded, **options) < 1e-5


def test_a_router_that_sees_later_tokens_is_refused(tmp_path):
    model = family_model("doge/moe").eval()
    ids = torch.tensor([ROWS[0]["input_ids"]])
    other_end = torch.cat([ids[:, :4], ids[:, 4:].flip(1)], 1)
    starts = [model(input_ids=tokens).logits[:, :4] for tokens in (ids, other_end)]
    assert not torch.allclose(*starts, atol=1e-4), "transformers has mended it, so the refusal can go"
    with pytest.raises(ValueError, match="picks a token's experts from later tokens"):
        make_trainer(tmp_path, model, ROWS)
