"""Each hook, when overridden, changes a real run. Some have further tests beside their topic."""

import functools

import pytest
import torch
from accelerate.utils import GradScalerKwargs
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from axo_core import AxolotlTrainer, MultipackBatchSampler, PackedCollator, get_dataset_lengths
from tests import reference
from tests.tiny import pair_rows, tiny_config, tiny_model, tiny_tokenizer, token_rows
from tests.training import QUIET, make_trainer

ROWS = token_rows([6, 7, 8, 5, 4, 8])
DATA = Dataset.from_list(ROWS)
PACKED = {"sample_packing": True, "max_seq_length": 16}
BOTH = pytest.mark.parametrize("options", [PACKED, {}], ids=["packed", "padded"])


def subclass(**members):
    return type("Subclass", (AxolotlTrainer,), members)


def run(folder, cls, rows=ROWS, trainer_options=None, **options):
    trainer = make_trainer(folder, tiny_model(), rows, cls, trainer_options, **options)
    trainer.train()
    return trainer


def tokens_trained(trainer):
    return trainer.state.log_history[-2]["num_consume_token"]


def loss_of(rows):
    return pytest.approx(reference.token_loss(reference.reference_copy(tiny_model()), rows).item(), rel=1e-5)


def classifier():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(tiny_config("bert", num_labels=3))


@pytest.mark.parametrize("strategy", ["random", "group_by_length"])
@pytest.mark.parametrize("kind", ["causal", "classifier"])
def test_padded_batches_end_on_the_stock_trainers_weights(tmp_path, kind, strategy):
    rows, tokenizer = token_rows([6, 7, 8, 5, 4, 8, 12]), tiny_tokenizer()
    build, collator = lambda: tiny_model(attention_dropout=0.2), DataCollatorForSeq2Seq(tokenizer)
    if kind == "classifier":
        build, collator, rows = (
            classifier,
            None,
            [{"input_ids": r["input_ids"], "label": i % 3} for i, r in enumerate(rows)],
        )
    options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "weight_decay": 0.1,
    }
    options |= {
        "learning_rate": 1e-2,
        "max_grad_norm": 1.0,
        "eval_strategy": "epoch",
        "train_sampling_strategy": strategy,
    }
    parts = {
        "train_dataset": Dataset.from_list(rows),
        "eval_dataset": Dataset.from_list(rows),
        "processing_class": tokenizer,
    }
    stock = Trainer(build(), TrainingArguments(str(tmp_path), **QUIET, **options), collator, **parts)
    stock.train()
    layout = {"padding_free": False} if kind == "causal" else {}  # a classifier is padded by default
    for ours in (
        lambda: make_trainer(tmp_path, build(), trainer_options=parts, **options, **layout),
        lambda: AxolotlTrainer(build(), TrainingArguments(str(tmp_path), **QUIET, **options), collator, **parts),
    ):
        trainer = ours()
        vars(trainer.args).update(layout)
        trainer.train()
        assert all(torch.equal(a, b) for a, b in zip(trainer.model.parameters(), stock.model.parameters(), strict=True))


def test_packing_a_classifier_is_refused(tmp_path):
    with pytest.raises(ValueError, match="BertForSequenceClassification is not one"):
        make_trainer(tmp_path, classifier(), **PACKED)


def test_create_multipack_sampler(tmp_path):
    def one_a_row(self, base_sampler, dataset):
        return MultipackBatchSampler(base_sampler, lengths=get_dataset_lengths(dataset), batch_max_len=16, bin_size=1)

    assert run(tmp_path, subclass(_create_multipack_sampler=one_a_row), **PACKED).state.global_step == 6


@BOTH
def test_get_train_sampler(tmp_path, options):
    cls = subclass(_get_train_sampler=lambda self, dataset: [0, len(dataset) - 4])
    assert tokens_trained(run(tmp_path, cls, **options)) == 14


@BOTH
def test_get_eval_sampler(tmp_path, options):
    trainer = make_trainer(tmp_path, tiny_model(), cls=subclass(_get_eval_sampler=lambda self, data: [1, 3]), **options)
    assert trainer.evaluate(DATA)["eval_loss"] == loss_of([ROWS[1], ROWS[3]])


def test_get_bench_sampler_and_bench_data_collator(tmp_path):
    parts = {"bench_data_collator": lambda rows: {"size": torch.tensor([len(row["input_ids"]) for row in rows])}}
    cls = subclass(_get_bench_sampler=lambda self, data: [4, 0])
    trainer = make_trainer(tmp_path, tiny_model(), None, cls, parts, **PACKED)
    assert [batch["size"].tolist() for batch in trainer.get_bench_dataloader(DATA)] == [[4, 6]]


@pytest.mark.parametrize(("options", "steps"), [(PACKED, 1), ({}, 2)])
def test_create_dataloader_params_and_prepare_dataloader(tmp_path, options, steps):
    class Params(AxolotlTrainer):
        def _create_dataloader_params(self, is_eval=False, custom_batch_size=None):
            return {**super()._create_dataloader_params(is_eval, custom_batch_size), "batch_size": 3}

    class Prepare(AxolotlTrainer):
        def _prepare_dataloader(self, dataset, sampler, is_eval=False, custom_batch_size=None):
            return super()._prepare_dataloader(dataset, sampler, is_eval, custom_batch_size=3)

    assert [run(tmp_path, cls, **options).state.global_step for cls in (Params, Prepare)] == [steps, steps]


def test_get_train_dataloader_and_get_eval_dataloader(tmp_path):
    def loader(self, *_):
        return torch.utils.data.DataLoader(ROWS[:2], batch_size=2, collate_fn=PackedCollator())

    trainer = run(
        tmp_path, subclass(get_train_dataloader=loader, get_eval_dataloader=loader), learning_rate=0.0, **PACKED
    )
    assert tokens_trained(trainer) == 13
    assert trainer.evaluate(DATA)["eval_loss"] == trainer.state.log_history[0]["loss"] == loss_of(ROWS[:2])


@BOTH
def test_train_data_collator_and_eval_data_collator(tmp_path, options):
    def cutting(size):
        padder = DataCollatorForSeq2Seq(tiny_tokenizer())
        return lambda rows: padder(
            [{"input_ids": r["input_ids"][:size], "labels": r["input_ids"][:size]} for r in rows]
        )

    parts = {"eval_data_collator": cutting(3)}
    trainer = make_trainer(tmp_path, tiny_model(), ROWS, trainer_options=parts, learning_rate=0.0, **options)
    trainer.train_data_collator = cutting(2)
    trainer.train()
    assert tokens_trained(trainer) == 12
    assert trainer.evaluate(DATA)["eval_loss"] == loss_of([dict.fromkeys(row, row["input_ids"][:3]) for row in ROWS])


@BOTH
@pytest.mark.parametrize("container", [Dataset.from_list, tuple])
@pytest.mark.parametrize("remove", [True, False])
def test_remove_unused_columns(tmp_path, options, container, remove):
    rows = container([{**row, "source": "web"} for row in ROWS])
    trainer = run(tmp_path, AxolotlTrainer, rows, remove_unused_columns=remove, **options)
    assert ("source" in next(iter(trainer.get_train_dataloader()))) != remove


@pytest.mark.parametrize(
    "name", ["orpo_compute_loss", "orpo_compute_custom_loss", "orpo_compute_logps", "orpo_concatenate_inputs"]
)
def test_orpo_hooks(tmp_path, name):
    def changed(self, *args, **kwargs):
        if name == "orpo_concatenate_inputs":
            return {key: x[:, :4] for key, x in AxolotlTrainer.orpo_concatenate_inputs(*args, **kwargs).items()}
        return 2 * getattr(AxolotlTrainer, name)(self, *args, **kwargs)

    pairs, options = pair_rows([(3, 4, 5)]), {"orpo_alpha": 1.0}
    usual, log = (
        run(tmp_path, cls, pairs, **options).state.log_history[0]
        for cls in (AxolotlTrainer, subclass(**{name: changed}))
    )
    doubled = {
        "orpo_compute_loss": "loss",
        "orpo_compute_custom_loss": "nll_loss",
        "orpo_compute_logps": "rewards/margins",
    }
    if name in doubled:
        assert log[doubled[name]] == pytest.approx(2 * usual[doubled[name]], rel=1e-4)
    else:
        cut = [{key: values[:4] for key, values in pairs[0].items()}]
        assert log["loss"] == pytest.approx(reference.orpo_terms(tiny_model(), cut, 1.0)["loss"].item(), rel=1e-5)


def test_additional_accelerator_args(tmp_path):
    def further(self, fp8=None):
        return {"kwargs_handlers": [GradScalerKwargs(init_scale=4.0)], "mixed_precision": "bf16"}

    trainer = make_trainer(tmp_path, tiny_model(), ROWS, subclass(additional_accelerator_args=further), **PACKED)
    types = set()
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    trainer.train()
    assert types == {torch.bfloat16}
    assert trainer.accelerator.scaler_handler.init_scale == 4.0
    assert trainer.accelerator.ddp_handler is not None  # the Trainer's own handler stays


def test_store_metrics_and_log(tmp_path):
    class Storing(AxolotlTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            size = inputs["input_ids"].shape[1]
            self.store_metrics({"size": size, "tensor": torch.tensor(float(size), requires_grad=True)}, weight=size)
            return super().compute_loss(model, inputs, *args, **kwargs)

        def log(self, logs, start_time=None):
            super().log({**logs, "mine": 1.0}, start_time)

    trainer = run(tmp_path, Storing, curriculum_sampling=True, logging_steps=3)
    logs = trainer.state.log_history
    assert [log["size"] for log in logs[:2]] == pytest.approx([(36 + 49 + 64) / 21, (25 + 16 + 64) / 17])
    assert (logs[0]["tensor"], logs[0]["mine"]) == (pytest.approx(logs[0]["size"]), 1.0)
    trainer.store_metrics({"late": 3}, "eval")
    trainer.log({"eval_loss": 1.0})
    assert logs[-1]["eval_late"] == 3
    with pytest.raises(ValueError, match="'name' is a str"):
        trainer.store_metrics({"name": "text"})


def test_a_callback_generates_during_packed_training(tmp_path):
    ids, same = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]]), []

    class Sampling(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            stock = tiny_model()
            stock.load_state_dict(model.state_dict())
            options = {"attention_mask": (ids != 0).long(), "max_new_tokens": 5, "do_sample": False}
            same.append(torch.equal(model.generate(ids, **options), stock.generate(ids, **options)))

    run(tmp_path, AxolotlTrainer, trainer_options={"callbacks": [Sampling()]}, **PACKED, learning_rate=1e-2)
    assert same == [True] * 3


def test_store_metrics_is_given_the_objectives_metrics(tmp_path):
    class Renaming(AxolotlTrainer):
        def store_metrics(self, metrics, *args, **kwargs):
            super().store_metrics({f"mine/{name}": value for name, value in metrics.items()}, *args, **kwargs)

    assert "mine/mean_token_accuracy" in run(tmp_path, Renaming, **PACKED, max_steps=1).state.log_history[0]


def test_a_trainer_that_is_mixed_in_behind_gets_keywords_as_keywords(tmp_path):
    class Behind(Trainer):
        def __init__(self, model, args, scale=1.0, **kwargs):
            super().__init__(model, args, **kwargs)
            self.scale = scale

    cls, collator = type("Both", (AxolotlTrainer, Behind), {}), PackedCollator()
    trainer = make_trainer(tmp_path, tiny_model(), ROWS, cls, {"data_collator": collator}, **PACKED)
    assert (trainer.scale, trainer.data_collator) == (1.0, collator)


def test_an_override_counts_though_it_copies_the_hooks_name(tmp_path):
    @functools.wraps(AxolotlTrainer.orpo_compute_custom_loss)
    def no_nll(self, logits, labels):
        return logits.new_zeros(len(logits))

    trainer = run(tmp_path, subclass(orpo_compute_custom_loss=no_nll), pair_rows([(3, 2, 4)]), orpo_alpha=0.1)
    assert trainer.state.log_history[0]["nll_loss"] == 0
