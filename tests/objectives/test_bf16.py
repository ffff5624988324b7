"""In bf16 a step is no further from float64 than the model's own code is, with each sequence alone.

Rounding can send a token to another expert, or a pair across the hinge, in either computation, and one such event
outweighs all other error. So here every token goes to all experts, and every pair is far from the hinge.
"""

import copy
from statistics import median

import pytest
import torch

from tests import reference
from tests.objectives import formulas
from tests.sweep.families import family_model
from tests.tiny import pair_rows
from tests.training import make_trainer, one_step, with_lora

SHAPES = [(5, 7, 3), (1, 2, 9), (12, 1, 1), (3, 10, 11), (8, 4, 6)]


def orpo_with_token_rows(seed, dtype):
    """The model, its reference, the pairs, the trainer's arguments, and the loss as a function of those two models."""
    rows = pair_rows(SHAPES, seed)
    trained_tokens = sorted({token for row in rows for token in row["input_ids"][-2:]})
    options = {"target_modules": ["q_proj", "v_proj"], "trainable_token_indices": trained_tokens}
    model = with_lora(family_model("gpt_oss", seed, num_experts_per_tok=4).to(dtype), seed, **options)
    return model, None, rows, {"orpo_alpha": 0.5}, lambda model, _: reference.orpo_terms(model, rows, 0.5)["loss"]


def hinge_with_rslora(seed, dtype):
    rows = pair_rows(SHAPES, seed)
    base = family_model("qwen3_5_text", seed).to(dtype).eval()
    model = with_lora(copy.deepcopy(base), seed, use_rslora=True, lora_alpha=1)
    options = {"dpo_loss_type": "hinge", "dpo_beta": 0.05}
    return model, base, rows, {"objective": "dpo", **options}, lambda *models: formulas.dpo(*models, rows, **options)


def errors(folder, case, seed, dtype):
    """Ours and that of the model's own code, both under autocast."""
    model, other, rows, options, loss_of = case(seed, dtype)
    wide, wide_other = (each and reference.reference_copy(each) for each in (model, other))
    with reference.only_float64():
        expected = reference.gradients(wide, loss_of(wide, wide_other))
    plain = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(plain, other)
    own = reference.gradients(plain, loss)
    layout = {"sample_packing": True, "max_seq_length": 128, "bf16": True}
    parts = {"ref_model": other} if other else {}
    ours, _ = one_step(make_trainer(folder, model, rows, trainer_options=parts, **layout, **options))
    return reference.relative_error(ours, expected), reference.relative_error(own, expected)


@pytest.mark.slow_except("orpo_with_token_rows")
@pytest.mark.parametrize("case", [orpo_with_token_rows, hinge_with_rslora])
def test_no_worse_than_the_models_own_code(tmp_path, case):
    ours, own = zip(*(errors(tmp_path / str(seed), case, seed, torch.bfloat16) for seed in range(5)), strict=True)
    assert median(ours) < 1.25 * median(own), (ours, own)
