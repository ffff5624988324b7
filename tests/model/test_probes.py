"""The probes find a small leak in any layer, and give each refusal its true cause."""

import pytest
import torch
from transformers import DataCollatorForSeq2Seq

from axo_core import enable_packing
from tests import reference
from tests.sweep.families import family_model
from tests.tiny import tiny_model, tiny_tokenizer, token_rows
from tests.training import make_trainer, one_step

ROWS = token_rows([14, 5, 9])


@pytest.mark.parametrize("part", ["", "mlp", "mlp.up_proj"])
@pytest.mark.parametrize("layer", [0, 5, 11])
def test_a_leak_of_two_percent_in_one_layer_is_found_in_bf16(layer, part):
    model = tiny_model(num_hidden_layers=12).bfloat16()
    module = model.model.layers[layer].get_submodule(part)
    module.register_forward_hook(lambda _, __, states: states + 0.02 * states.roll(1, 1))
    with pytest.raises(ValueError, match=f"its {type(module).__name__} carries information from one sample to another"):
        enable_packing(model)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "gpt_oss", "llama4_text", "qwen3_next"])
def test_rounding_is_no_leak(family):
    model = family_model(family).bfloat16()
    assert enable_packing(model) is model


@pytest.mark.parametrize(
    ("family", "cause"), [("roberta", "does not count a sample's positions from 0"), ("bart", "place in the row")]
)
def test_the_true_cause(family, cause):
    with pytest.raises(ValueError, match=cause):
        enable_packing(family_model(family))


@pytest.mark.parametrize(
    ("family", "options"), [("bart", {}), ("whisper", {}), ("whisper", {"sample_packing": True, "max_seq_length": 16})]
)
def test_a_decoder_whose_loss_does_not_shift_learns_the_next_token(tmp_path, family, options):
    alone = reference.reference_copy(family_model(family))
    trainer = make_trainer(tmp_path, family_model(family), ROWS, gradient_accumulation_steps=3, **options)
    expected = reference.gradients(alone, reference.token_loss(alone, ROWS))
    assert reference.relative_error(one_step(trainer)[0], expected) < 1e-5


def test_labels_that_were_shifted_for_such_a_decoder_are_not_shifted_again(tmp_path):
    rows = [{"input_ids": ROWS[0]["input_ids"], "labels": [*ROWS[0]["labels"][1:], -100]}]
    parts = {"data_collator": DataCollatorForSeq2Seq(tiny_tokenizer())}
    _, log = one_step(make_trainer(tmp_path, family_model("bart"), rows, trainer_options=parts))
    assert log["loss"] == pytest.approx(reference.token_loss(family_model("bart"), ROWS[:1]).item(), rel=1e-5)


def test_a_model_that_sees_the_next_token_is_refused(tmp_path):
    trainer = make_trainer(tmp_path, family_model("xlnet"), ROWS)
    before = trainer.model.lm_loss.bias.clone()
    with pytest.raises(ValueError, match="XLNetLMHeadModel cannot learn the next token: it is not causal"):
        trainer.train()
    assert torch.equal(trainer.model.lm_loss.bias, before)
