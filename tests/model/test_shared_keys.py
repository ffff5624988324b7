"""Gemma 4, whose last layers reuse the keys and values of earlier ones, is exact in every layout."""

import pytest
import torch

from axo_core import PackedCollator, enable_packing
from tests import reference
from tests.checkpoint.jobs import fork
from tests.parallel.engines import engine
from tests.parallel.steps import step_error
from tests.sweep.checks import ROWS
from tests.sweep.families import family_model
from tests.training import make_trainer, with_lora

PACKED = {"sample_packing": True, "max_seq_length": 48}
START = list(range(10, 20))
BRANCHES = [{"input_ids": START + row["input_ids"], "labels": [-100] * 10 + row["labels"]} for row in ROWS]


def gemma4():
    return family_model("gemma4_text", num_kv_shared_layers=2, global_head_dim=16)


def error(folder, model, name="ddp", **layout):
    return step_error(folder, model, BRANCHES, lambda alone: reference.token_loss(alone, BRANCHES), name, **layout)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tree_packing": True},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=str,
)
def test_packed(tmp_path, options):
    assert error(tmp_path, gemma4(), **PACKED, **options) < 3e-5


def test_lora_on_a_tree_with_recomputation(tmp_path):
    assert error(tmp_path, with_lora(gemma4()), **PACKED, tree_packing=True, activation_checkpointing=True) < 3e-5


def test_logits_to_keep_is_named_as_the_cause():
    with pytest.raises(TypeError, match="logits_to_keep"):
        enable_packing(gemma4())(**PackedCollator()([ROWS]), logits_to_keep=3)


def on_two_ranks(folder):
    return {
        scheme: error(folder, gemma4(), **PACKED, sequence_parallel_degree=2, sequence_parallel_scheme=scheme)
        for scheme in ("allgather", "auto")
    }


def under_fsdp(folder):
    found = error(folder, gemma4(), "fsdp2", **PACKED)
    with engine("fsdp2") as options:
        trainer = make_trainer(
            folder, gemma4(), BRANCHES, bf16=True, gradient_accumulation_steps=8, **PACKED, **options
        )
        trainer.train()
    return found, trainer.state.log_history[0]["loss"]


def test_sequence_parallelism(tmp_path):
    for errors in fork(on_two_ranks, tmp_path, ranks=2):
        assert max(errors.values()) < 3e-5, errors


def test_fsdp2_in_float32_and_bf16(tmp_path):
    with torch.no_grad():
        expected = reference.token_loss(reference.reference_copy(gemma4()), BRANCHES).item()
    for found, loss_in_bf16 in fork(under_fsdp, tmp_path, ranks=2):
        assert found < 3e-5
        assert loss_in_bf16 == pytest.approx(expected, rel=5e-3)
