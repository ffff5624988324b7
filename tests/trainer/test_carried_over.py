"""Subclasses and models that were written for the stock Trainer or Axolotl get the right gradient, or an error."""

import pytest
from transformers import LlamaForCausalLM

from axo_core import AxolotlTrainer, PackedCollator, enable_packing
from tests import reference
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.trainer.test_exact_gradients import LAYOUTS, ROWS, OwnLoss, check_step
from tests.training import make_trainer, one_step, with_lora

PACKED = LAYOUTS["accumulated"]


def with_loss(compute):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return compute(self, model, inputs)

    return type("Subclass", (AxolotlTrainer,), {"compute_loss": compute_loss})


WITHOUT_COUNT = with_loss(AxolotlTrainer.compute_loss)
CALLS = {
    "super without the count": WITHOUT_COUNT,
    "ids and mask only": with_loss(
        lambda _, model, x: (
            model(input_ids=x["input_ids"], attention_mask=x.get("attention_mask"), labels=x["labels"]).loss
        )
    ),
    "positional ids": with_loss(lambda _, model, x: model(x["input_ids"], labels=x["labels"]).loss),
    "copied ids": with_loss(lambda _, model, x: model(x["input_ids"].clone(), labels=x["labels"]).loss),
    "no shift_labels": with_loss(lambda _, model, x: model(**{k: x[k] for k in x if k != "shift_labels"}).loss),
}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_partial_calls(tmp_path, call, lora):
    check_step(tmp_path, with_lora(tiny_model()) if lora else tiny_model(), cls=CALLS[call], **PACKED)


def test_orpo_without_the_count(tmp_path):
    pairs, options = pair_rows([(3, 4, 5), (2, 2, 6)]), {"orpo_alpha": 0.5, "gradient_accumulation_steps": 2}
    steps = [
        one_step(make_trainer(tmp_path, tiny_model(), pairs, cls, **options))[0]
        for cls in (WITHOUT_COUNT, AxolotlTrainer)
    ]
    assert reference.relative_error(*steps) == 0


def test_other_tokens_without_a_layout_are_refused(tmp_path):
    cls = with_loss(lambda _, model, x: model(input_ids=x["input_ids"].flip(1)).logits.sum())
    with pytest.raises(ValueError, match="samples would see each other"):
        make_trainer(tmp_path, tiny_model(), ROWS, cls, **PACKED).train()


@pytest.mark.parametrize("cls", [AxolotlTrainer, OwnLoss])
@pytest.mark.parametrize("key", ["labels", "shift_labels"])
def test_a_collator_may_edit_either_kind_of_labels(tmp_path, key, cls):
    class EvenTokens(PackedCollator):
        def __call__(self, bins):
            batch = super().__call__(bins)
            ids = batch["input_ids"] if key == "labels" else batch["input_ids"].roll(-1)
            batch[key] = ids.masked_fill(ids % 2 == 1, -100)  # this labels first tokens too
            return batch

    rows = [{**row, "labels": [-100 if t % 2 else t for t in row["input_ids"]]} for row in ROWS]
    check_step(
        tmp_path,
        tiny_model(),
        rows,
        cls=cls,
        trainer_options={"data_collator": EvenTokens(), "train_dataset": ROWS},
        **PACKED,
    )


@pytest.mark.parametrize("layout", ["accumulated", "default", "padded"])
def test_data_with_shift_labels_alone(tmp_path, layout):
    given = [{"input_ids": row["input_ids"], "shift_labels": [*row["labels"][1:], -100]} for row in ROWS]
    check_step(
        tmp_path, tiny_model(), trainer_options={"train_dataset": given}, remove_unused_columns=False, **LAYOUTS[layout]
    )


@pytest.mark.parametrize("base", [AxolotlTrainer, OwnLoss])
@pytest.mark.parametrize("options", [{}, {"sample_packing": True, "max_seq_length": 24}])
def test_turning_off_model_accepts_loss_kwargs_means_a_plain_mean(tmp_path, options, base):
    rows, alone = token_rows([20, 22]), reference.reference_copy(tiny_model())
    expected = reference.gradients(alone, sum(reference.token_loss(alone, [row]) for row in rows) / 2)
    trainer = make_trainer(tmp_path, tiny_model(), rows, base, gradient_accumulation_steps=2, **options)
    trainer.model_accepts_loss_kwargs = False
    assert reference.relative_error(one_step(trainer)[0], expected) < 1e-5


def as_class(cls):
    model = tiny_model()
    model.__class__ = cls
    return model


def test_label_smoothing_shifts_labels_whatever_the_class_is_called(tmp_path):
    models = (as_class(type("Renamed", (LlamaForCausalLM,), {})), tiny_model())
    steps = [one_step(make_trainer(tmp_path, model, ROWS, label_smoothing_factor=0.2, **PACKED))[0] for model in models]
    assert reference.relative_error(*steps) == 0


class ReadsAColumn(LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, factor=None, **kwargs):
        outputs = super().forward(input_ids, labels=labels, **kwargs)
        if factor is not None:
            outputs["loss"] = outputs["loss"] * factor.mean()
        return outputs


class TriplesItsMean(LlamaForCausalLM):
    accepts_loss_kwargs = False

    def forward(self, input_ids=None, labels=None, **kwargs):
        outputs = super().forward(input_ids, labels=labels, **kwargs)
        if labels is not None and self.training:
            outputs["loss"] = outputs["loss"] * 3
        return outputs


@pytest.mark.filterwarnings("ignore:.*own loss is not the plain")
@pytest.mark.parametrize("cls", [ReadsAColumn, TriplesItsMean])
def test_a_models_own_loss_is_kept(tmp_path, cls):
    alone = reference.reference_copy(tiny_model())
    expected = reference.gradients(alone, 3 * reference.token_loss(alone, ROWS))
    found, _ = one_step(make_trainer(tmp_path, as_class(cls), [{**row, "factor": 3.0} for row in ROWS], **PACKED))
    assert reference.relative_error(found, expected) < 1e-5


def test_the_models_own_loss_scales_its_balancing_term(tmp_path):
    def step(cls):
        model = tiny_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)
        return one_step(make_trainer(tmp_path, model, ROWS, cls, **PACKED))[0]

    assert reference.relative_error(step(OwnLoss), step(AxolotlTrainer)) < 1e-5


def test_a_bidirectional_prefix_is_refused():
    model = enable_packing(tiny_model("hrm_text", head_dim=8, num_key_value_heads=4))
    rows = [{"input_ids": [5, 6, 7, 8], "token_type_ids": [1, 1, 0, 0]}] * 2
    with pytest.raises(ValueError, match="rule of its own"):
        model(**PackedCollator()(rows))
