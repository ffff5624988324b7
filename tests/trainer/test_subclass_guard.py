"""Ordinary code in a subclass is exact, or is told what to write."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq

from axo_core import AxolotlTrainer, prepare_dataset
from tests import reference
from tests.parallel.steps import step_error
from tests.tiny import tiny_model, tiny_tokenizer, token_rows
from tests.training import make_trainer, with_lora

ROWS = token_rows([14, 3, 9, 20, 2, 7, 11, 5])
PACKED = {"sample_packing": True, "max_seq_length": 32}
PADDED = {"per_device_train_batch_size": 2}
LAYOUTS = pytest.mark.parametrize("layout", [PACKED, PADDED], ids=["packed", "padded"])
pytestmark = pytest.mark.filterwarnings("error:compute_loss")


def trainer_with(loss, **attributes):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return loss(model, inputs, num_items_in_batch)

    return type("Own", (AxolotlTrainer,), {"compute_loss": compute_loss, "__module__": __name__, **attributes})


def nll(logits, inputs, reduction="sum"):
    return F.cross_entropy(logits.flatten(0, 1), inputs["shift_labels"].flatten(), reduction=reduction)


def error(folder, loss, model=None, rows=ROWS, expected=None, **options):
    expected = expected or (lambda alone: reference.token_loss(alone, ROWS))
    cls = AxolotlTrainer if loss is None else trainer_with(loss)
    return step_error(folder, model or tiny_model(), rows, expected, cls=cls, **options)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "lfm2"])
def test_the_inner_model_keeps_samples_apart(tmp_path, family):
    def loss(model, inputs, count):
        logits = model.lm_head(model.base_model(input_ids=inputs["input_ids"]).last_hidden_state)
        return nll(2 * (logits / 2).tanh() if family == "gemma2" else logits, inputs) / count

    layers = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    model = tiny_model(family, attn_implementation="eager", **layers)
    assert error(tmp_path, loss, model, **PACKED) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2", "lora"])
def test_a_teacher_that_never_met_enable_packing(tmp_path, kind):
    teacher = (with_lora(tiny_model(seed=1)) if kind == "lora" else tiny_model(kind, seed=1)).eval()
    alone = reference.reference_copy(teacher)

    def loss(model, inputs, count):
        with torch.no_grad():
            weights = (-nll(teacher(inputs["input_ids"]).logits, inputs, "none")).exp()
        return 100 * (weights * nll(model(input_ids=inputs["input_ids"]).logits, inputs, "none")).sum() / count

    def weigh(row, logprobs):
        teachers = reference.next_token_logprobs(alone, row["input_ids"])[reference.trained(row["labels"])]
        return 100 * teachers.exp().detach() * logprobs

    assert error(tmp_path, loss, expected=lambda model: reference.token_loss(model, ROWS, weigh), **PACKED) < 1e-5


def test_a_teacher_with_no_inner_model_is_isolated_from_its_first_call(tmp_path):
    teacher, errors = tiny_model(seed=1).model.eval(), []
    alone = reference.reference_copy(teacher)

    def loss(model, inputs, count):
        ids, last = inputs["input_ids"], inputs["sample_ids"] == inputs["sample_ids"].max()
        found, expected = teacher(input_ids=ids).last_hidden_state[last], alone.forward(ids[last][None])[0][0]
        errors.append((int(inputs["sample_ids"].max()), (found - expected).abs().max().item()))
        return nll(model(**inputs).logits, inputs) / count

    make_trainer(tmp_path, tiny_model(), ROWS, trainer_with(loss), max_steps=1, sample_packing=True).train()
    assert errors == [(len(ROWS) - 1, pytest.approx(0, abs=1e-5))]


def test_a_teacher_that_cannot_be_packed_is_reported(tmp_path):
    teacher = tiny_model("bloom").eval()

    def loss(model, inputs, count):
        return nll(model(**inputs).logits + teacher(inputs["input_ids"]).logits, inputs) / count

    with pytest.raises(ValueError, match=r"calls a Bloom.* on a packed row.*one padded row a sample"):
        make_trainer(tmp_path, tiny_model(), ROWS, trainer_with(loss), max_steps=1, **PACKED).train()


def test_a_mask_of_ones_does_not_join_the_samples(tmp_path):
    def loss(model, inputs, count):
        ids = inputs["input_ids"]
        mask = torch.ones(ids.shape if dimensions == 2 else (1, 1, ids.shape[1], ids.shape[1]), dtype=torch.bool)
        return nll(model(input_ids=ids, attention_mask=mask).logits, inputs) / count

    dimensions = 2
    assert error(tmp_path, loss, **PACKED) < 1e-5
    dimensions = 4
    with pytest.raises(ValueError, match=r"takes no attention_mask that is 4D.*Leave it out"):
        error(tmp_path, loss, **PACKED)


@LAYOUTS
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_models_own_loss(tmp_path, layout, family):
    assert error(tmp_path, lambda model, inputs, _: model(**inputs).loss, tiny_model(family), **layout) < 1e-5


@LAYOUTS
def test_a_plain_mean_is_reported_once_unless_it_is_declared(tmp_path, layout):
    def loss(model, inputs, _):
        return nll(model(**inputs).logits, inputs, "mean")

    def messages(steps, **attributes):
        cls = trainer_with(loss, **attributes)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(tmp_path, tiny_model(), ROWS, cls, gradient_accumulation_steps=steps, **layout).train()
        return [str(each.message) for each in caught if "num_items_in_batch" in str(each.message)]

    (message,) = messages(2)
    assert "`losses.sum() / num_items_in_batch`" in message
    assert messages(2, loss_is_scaled_for_ga=False) == messages(1) == []


@pytest.mark.parametrize("collator", [None, DataCollatorForSeq2Seq(tiny_tokenizer())], ids=["ours", "stock"])
def test_a_padded_batch_offers_a_packed_batchs_keys(tmp_path, collator):
    def loss(model, inputs, count):
        assert inputs["sample_ids"][:, 0].tolist() == [0, 1]
        assert inputs["position_ids"].shape == inputs["input_ids"].shape
        return nll(model(**inputs).logits, inputs) / count

    assert error(tmp_path, loss, trainer_options={"data_collator": collator}, **PADDED) < 1e-5


@pytest.mark.parametrize("options", [{}, {"eval_sample_packing": True, "max_seq_length": 32}])
def test_a_collators_edit_of_the_labels_is_kept(tmp_path, options):
    class Editing(AxolotlTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            inner = self.data_collator

            def collate(rows):
                batch = inner(rows)
                batch["labels"][batch["labels"] % 2 == 1] = -100
                return batch

            self.train_data_collator = collate

    rows = [{**row, "labels": [-100 if label % 2 else label for label in row["labels"]]} for row in ROWS]
    found = step_error(
        tmp_path, tiny_model(), ROWS, lambda m: reference.token_loss(m, rows), cls=Editing, **PADDED, **options
    )
    assert found < 1e-5


@LAYOUTS
@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize("container", [Dataset.from_list, tuple])
def test_a_mask_column_is_read_as_prepare_dataset_reads_it(tmp_path, layout, column, container):
    rows = [{"input_ids": row["input_ids"], column: [int(label != -100) for label in row["labels"]]} for row in ROWS]
    assert error(tmp_path, None, rows=container(rows), **layout) < 1e-5
    assert [labels[1:] for labels in prepare_dataset(rows, tiny_tokenizer())["labels"]] == [
        r["labels"][1:] for r in ROWS
    ]


@LAYOUTS
@pytest.mark.parametrize("column", ["seq_lengths", "attention_mask"])
def test_a_row_of_several_samples(tmp_path, layout, column):
    rows = []
    for first, second in zip(ROWS[::2], ROWS[1::2], strict=True):
        sizes = [len(first["labels"]), len(second["labels"])]
        rows.append({name: first[name] + second[name] for name in first})
        rows[-1][column] = sizes if column == "seq_lengths" else [1] * sizes[0] + [2] * sizes[1]
    assert error(tmp_path, None, rows=rows, **layout) < 1e-5


def test_a_loss_that_reads_the_mask_itself_gets_the_labels_unmasked(tmp_path):
    seen = []

    def loss(model, inputs, count):
        seen.append((inputs["labels"].tolist(), inputs["completion_mask"].tolist()))
        return nll(model(inputs["input_ids"]).logits, inputs) / count

    rows = [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}]
    make_trainer(tmp_path, tiny_model(), rows, trainer_with(loss), remove_unused_columns=False).train()
    assert seen == [([[5, 6, 7]], [[0, 0, 1]])]


@pytest.mark.parametrize("layout", [PACKED, PADDED, {**PACKED, "stream": True}], ids=["packed", "padded", "stream"])
def test_every_loader_comes_from_get_dataloader(tmp_path, layout):
    calls, data, layout = [], Dataset.from_list(ROWS), dict(layout)

    class Noting(AxolotlTrainer):
        def _get_dataloader(self, dataset, description, *args, **kwargs):
            calls.append(
                (
                    description,
                    kwargs["is_training"],
                    loader := super()._get_dataloader(dataset, description, *args, **kwargs),
                )
            )
            return loader

    train = data.to_iterable_dataset() if layout.pop("stream", False) else data
    trainer = make_trainer(tmp_path, tiny_model(), train, Noting, max_steps=1, **layout)
    others = (trainer.get_eval_dataloader, trainer.get_test_dataloader, trainer.get_bench_dataloader)
    loaders = [trainer.get_train_dataloader(), *(get(data) for get in others)]
    assert calls == list(
        zip(["Training", "Evaluation", "Test", "Benchmark"], [True, False, False, False], loaders, strict=True)
    )


def test_store_metrics_reductions(tmp_path):
    trainer = make_trainer(tmp_path, tiny_model())
    for value in (2, torch.tensor([1.0, 7.0]), 4.0):
        trainer.store_metrics({"mean": value, "min": (value, "min"), "max": (value, "max")})
        trainer.store_metrics({"sum": value}, reduction="sum")
        trainer.store_metrics({"third": value}, "train", "max")
    with pytest.raises(ValueError, match="one reduction throughout"):
        trainer.store_metrics({"sum": 1})
    with pytest.raises(ValueError, match="got 'median'"):
        trainer.store_metrics({"new": 1}, reduction="median")
    trainer.log({"loss": 0.0})
    expected = {"mean": 10 / 3, "min": 1, "max": 7, "sum": 14, "third": 7}
    assert {key: trainer.state.log_history[0][key] for key in expected} == pytest.approx(expected)
