"""What would be dropped, frozen or rounded away without a word is trained, or named."""

from functools import partial

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, DataCollatorForSeq2Seq

from tests import reference
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import train
from tests.loading.test_towers import _ROPE
from tests.parallel.steps import step_error
from tests.sweep.families import family_config
from tests.tiny import tiny_model, tiny_tokenizer, token_rows
from tests.training import make_trainer, one_step, with_lora

ROWS = token_rows([9, 14, 5, 11])
PACKED = {"sample_packing": True, "max_seq_length": 64}


def with_further(**keys):
    pad = DataCollatorForSeq2Seq(tiny_tokenizer())
    return {"data_collator": lambda rows: {**pad(rows), **{name: make(len(rows)) for name, make in keys.items()}}}


@pytest.mark.parametrize("patches", [16, len(ROWS)], ids=["flattened patches", "as many as samples"])
def test_images_are_refused_by_name_under_packing(tmp_path, patches):
    config = family_config("qwen3_vl")
    config.text_config.rope_parameters = _ROPE
    parts = with_further(pixel_values=lambda _: torch.zeros(patches, 24))
    trainer = make_trainer(
        tmp_path, AutoModelForImageTextToText.from_config(config), ROWS, trainer_options=parts, **PACKED
    )
    with pytest.raises(ValueError, match=r"`pixel_values`.* cannot be packed"):
        trainer.train()


def test_a_collators_flag_reaches_the_packed_batch(tmp_path):
    trainer = make_trainer(tmp_path, tiny_model(), ROWS, trainer_options=with_further(strength=lambda _: 0.5), **PACKED)
    assert next(iter(trainer.get_train_dataloader()))["strength"] == 0.5


def unchanged_share(folder, make, **options):
    model = make(tiny_model().bfloat16())
    name, weight = next((name, p) for name, p in model.named_parameters() if "q_proj" in name and p.requires_grad)
    before = weight.detach().float().clone()
    make_trainer(folder, model, ROWS, max_steps=10, **PACKED, **options).train()
    return (model.get_parameter(name) == before).float().mean()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("make", [lambda model: model, lambda model: with_lora(model).bfloat16()], ids=["all", "LoRA"])
def test_weights_in_half_precision_are_trained_in_float32(tmp_path, make, bf16):
    assert unchanged_share(tmp_path, make, bf16=bf16) == 0
    assert unchanged_share(tmp_path, make, bf16=bf16, keep_half_precision_weights=True) > 0.3


def test_a_module_that_is_trained_among_frozen_half_precision_ones(tmp_path):
    model = tiny_model().bfloat16().requires_grad_(False)
    model.model.layers[0].mlp.requires_grad_(True)
    alone = reference.reference_copy(model)
    found, _ = one_step(make_trainer(tmp_path, model, ROWS, **PACKED))
    assert reference.relative_error(found, reference.gradients(alone, reference.token_loss(alone, ROWS))) < 1e-5


def test_a_value_head_that_peft_has_frozen_is_named(tmp_path, recwarn):
    tiny_model().save_pretrained(tmp_path / "base")

    def warnings_of(model):
        recwarn.clear()
        make_trainer(tmp_path, model, ROWS, max_steps=1).train()
        return [str(each.message) for each in recwarn if "will not be trained" in str(each.message)]

    def with_head():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.value_head = torch.nn.Linear(32, 1)
        return model

    [message] = warnings_of(with_lora(with_head(), target_modules=["q_proj"]))
    assert message.startswith("value_head will not be trained")
    assert not warnings_of(with_lora(with_head(), target_modules=["q_proj"], modules_to_save=["value_head"]))
    assert not warnings_of(with_lora(tiny_model()))


def padded_step_error(folder, count):
    rows = token_rows([9, 14, 5, 11, 7, 6, 8][:count])
    return step_error(
        folder, tiny_model(), rows, partial(reference.token_loss, rows=rows), per_device_train_batch_size=2
    )


def padded_step_errors(folder):
    return [padded_step_error(folder, count) for count in (5, 6, 7)]


def test_no_sample_is_trained_twice_to_fill_the_last_padded_step(tmp_path):
    assert max(fork(padded_step_errors, tmp_path, ranks=2)[0]) < 1e-5


def test_a_random_dataset_still_draws_when_a_sample_is_dropped(tmp_path):
    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"input_ids": torch.randint(3, 200, (100 if index == 1 else 5,)).tolist()}

    batches = train(make_trainer(tmp_path, tiny_model(), Augmented(), num_train_epochs=2, **PACKED)).batches
    first, second = (sorted(batches[step][0][0]) for step in (1, 2))
    assert len(first) == len(second) == 10
    assert first != second


def test_an_evaluation_set_is_fitted_again_after_a_change_of_the_limit(tmp_path):
    trainer = make_trainer(
        tmp_path, tiny_model(), ROWS, trainer_options={"eval_dataset": Dataset.from_list(ROWS)}, **PACKED
    )
    whole, trainer.args.max_seq_length = trainer.evaluate()["eval_loss"], 10
    assert whole != trainer.evaluate()["eval_loss"] == pytest.approx(trainer.evaluate([ROWS[0], ROWS[2]])["eval_loss"])
