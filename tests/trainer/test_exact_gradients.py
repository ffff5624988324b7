"""One optimizer step has the gradients of its samples run alone, in any layout."""

import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq

from axo_core import AxolotlTrainer
from tests import reference
from tests.tiny import tiny_model, tiny_tokenizer, token_rows
from tests.training import make_trainer, one_step, with_lora

ROWS = token_rows([14, 3, 9, 20, 2, 7, 11])
PACKED = {"sample_packing": True, "max_seq_length": 24}
DEFAULT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
LAYOUTS = {
    "one row": {**PACKED, "per_device_train_batch_size": 3},
    "accumulated": {**PACKED, "gradient_accumulation_steps": 4},
    "checkpointed": {**PACKED, "gradient_accumulation_steps": 4, "activation_checkpointing": True},
    "real batches": {
        **PACKED,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "multipack_real_batches": True,
    },
    "logits": {**PACKED, "gradient_accumulation_steps": 4, "fused_loss": False},
    "default": DEFAULT,
    "padded": {**DEFAULT, "padding_free": False},
    "padded and fused": {**DEFAULT, "padding_free": False, "fused_loss": True},
}


def check_step(folder, model, rows=ROWS, weigh=None, **options):
    alone = reference.reference_copy(model)
    loss = reference.token_loss(alone, rows, *([weigh] if weigh else []))
    trainer = make_trainer(folder, model, rows, **options)
    found, log = one_step(trainer)
    assert reference.relative_error(found, reference.gradients(alone, loss)) < 1e-5
    assert log["loss"] == pytest.approx(loss.item(), rel=1e-5)
    return trainer


@pytest.mark.slow_except(
    "llama-*",
    "gpt2-accumulated-lora",
    "qwen2-checkpointed-full",
    "qwen3-one row-lora",
    "mistral-accumulated-full",
    "gemma2-one row-full",
)
@pytest.mark.filterwarnings("error:.*full logits")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("layout", ["one row", "accumulated", "checkpointed"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3", "mistral", "gemma2"])
def test_a_packed_step_equals_each_sample_alone(tmp_path, family, layout, lora):
    model = tiny_model(family)
    check_step(tmp_path, with_lora(model) if lora else model, **LAYOUTS[layout])


@pytest.mark.parametrize("layout", ["real batches", "logits", "default", "padded", "padded and fused"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_other_layouts_give_the_same_step(tmp_path, family, layout):
    check_step(tmp_path, tiny_model(family), **LAYOUTS[layout])


def test_reentrant_checkpointing(tmp_path):
    options = {**LAYOUTS["checkpointed"], "activation_checkpointing_kwargs": {"use_reentrant": True}}
    check_step(tmp_path, tiny_model("mistral"), **options)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_rows_with_2_and_20_targets(tmp_path, packed, micro_batches):
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in token_rows([3, 21])]
    sizes = {"per_device_train_batch_size": 2 // micro_batches, "gradient_accumulation_steps": micro_batches}
    check_step(tmp_path, tiny_model(), rows, sample_packing=packed, max_seq_length=21, **sizes)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_five_labelled_tokens_are_four_targets(tmp_path, family, packed):
    seen = []

    class Counting(AxolotlTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            seen.append(num_items_in_batch)
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    rows = [{"input_ids": [5, 6, 7, 8, 9], "labels": [5, 6, 7, 8, 9]}]
    check_step(tmp_path, tiny_model(family), rows, cls=Counting, sample_packing=packed)
    assert seen == [4]


def test_a_micro_batch_without_targets_adds_nothing(tmp_path):
    rows = [*ROWS, {"input_ids": list(range(3, 27)), "labels": [-100] * 24}]
    check_step(tmp_path, tiny_model(), rows, **PACKED, gradient_accumulation_steps=8)


def test_a_step_without_targets_is_zero_and_not_nan(tmp_path):
    rows = [{"input_ids": [4] * 24, "labels": [-100] * 24}, {"input_ids": [4] * 24, "labels": [4] * 24}]
    trainer = make_trainer(
        tmp_path, tiny_model(), rows, **PACKED, curriculum_sampling=True, logging_nan_inf_filter=False
    )
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == 0
    assert all(p.isfinite().all() for p in trainer.model.parameters())


def test_a_collator_written_for_padded_batches_still_sets_the_labels(tmp_path):
    padder = DataCollatorForSeq2Seq(tiny_tokenizer(), pad_to_multiple_of=8)
    unlabelled = Dataset.from_list([{"input_ids": row["input_ids"]} for row in ROWS])
    labels = {tuple(row["input_ids"]): row["labels"] for row in ROWS}

    def collate(rows):
        return padder([{**row, "labels": labels[tuple(row["input_ids"])]} for row in rows])

    options = {"data_collator": collate, "train_dataset": unlabelled}
    check_step(tmp_path, tiny_model(), trainer_options=options, **LAYOUTS["accumulated"])


class OwnLoss(AxolotlTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class OwnLossWithCount(AxolotlTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


class FromLogits(AxolotlTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits, targets = model(**inputs).logits.flatten(0, 1), inputs["shift_labels"].flatten()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


class Weighted(AxolotlTrainer):
    def _set_signature_columns_if_needed(self):
        super()._set_signature_columns_if_needed()
        self._signature_columns = [*self._signature_columns, "weight"]

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return -(self.token_logprobs(model, inputs) * inputs["weight"][inputs["sample_ids"]]).sum() / num_items_in_batch


@pytest.mark.parametrize("cls", [OwnLoss, OwnLossWithCount, FromLogits])
@pytest.mark.parametrize("model", [tiny_model, lambda: tiny_model("gpt2"), lambda: with_lora(tiny_model())])
def test_a_subclass_that_calls_the_model_is_exact(tmp_path, cls, model):
    rows = [{**row, "source": "web", "scaling": 2.0} for row in ROWS]  # names that the model's insides use too
    check_step(tmp_path, model(), rows, cls=cls, **LAYOUTS["accumulated"], remove_unused_columns=False)


@pytest.mark.parametrize("layout", ["accumulated", "real batches", "logits", "default", "padded"])
def test_per_sample_weights_from_a_column(tmp_path, layout):
    rows = [{**row, "weight": 0.5 * (i + 1)} for i, row in enumerate(ROWS)]
    check_step(tmp_path, tiny_model(), rows, lambda row, x: row["weight"] * x, cls=Weighted, **LAYOUTS[layout])


def test_a_plain_mean_is_averaged_over_micro_batches(tmp_path):
    class Mean(OwnLoss):
        loss_is_scaled_for_ga = False

    rows = token_rows([20, 22])
    model = tiny_model()
    alone = reference.reference_copy(model)
    expected = reference.gradients(alone, sum(reference.token_loss(alone, [row]) for row in rows) / 2)
    found, _ = one_step(make_trainer(tmp_path, model, rows, Mean, **LAYOUTS["accumulated"]))
    assert reference.relative_error(found, expected) < 1e-5


def test_count_items_sets_the_divisor(tmp_path):
    class PerSample(AxolotlTrainer):
        def count_items(self, batch):
            return batch["sample_ids"].max() + 1

    ratio = sum(int(reference.trained(row["labels"]).sum()) for row in ROWS) / len(ROWS)
    check_step(tmp_path, tiny_model(), weigh=lambda _, x: x * ratio, cls=PerSample, **LAYOUTS["accumulated"])


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


def test_compute_loss_func_gets_logits(tmp_path):
    check_step(tmp_path, tiny_model(), trainer_options={"compute_loss_func": summed_loss}, **LAYOUTS["accumulated"])


def test_label_smoothing_is_the_same_packed_and_padded(tmp_path):
    steps = [
        one_step(make_trainer(tmp_path, tiny_model(), ROWS, label_smoothing_factor=factor, **LAYOUTS[layout]))[0]
        for layout, factor in (("accumulated", 0.3), ("padded", 0.3), ("padded", 0.0))
    ]
    assert reference.relative_error(steps[0], steps[1]) < 1e-5 < 0.1 < reference.relative_error(steps[0], steps[2])


def test_accuracy_and_perplexity_are_logged(tmp_path):
    model = tiny_model()
    rows = token_rows([12, 9, 15])
    with torch.no_grad():  # make a known share of the targets the argmax
        ids = rows[0]["input_ids"]
        for place in range(1, len(ids)):
            ids[place] = int(model(input_ids=torch.tensor([ids[:place]])).logits[0, -1].argmax())
        rows[0]["labels"] = list(ids)
        hits = [
            model(input_ids=torch.tensor([r["input_ids"]])).logits[0, :-1].argmax(-1) == torch.tensor(r["labels"][1:])
            for r in rows
        ]
    _, log = one_step(make_trainer(tmp_path, model, rows, **LAYOUTS["accumulated"]))
    targets = sum(int(reference.trained(row["labels"]).sum()) for row in rows)
    assert log["mean_token_accuracy"] == pytest.approx(sum(int(h.sum()) for h in hits) / targets)
    assert log["mean_token_accuracy"] > 0.3
    assert log["perplexity"] == pytest.approx(torch.tensor(log["loss"]).exp().item(), rel=1e-4)
