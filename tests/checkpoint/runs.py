"""A tiny training run with dropout, and a record of everything that a resume must reproduce."""

from dataclasses import dataclass, field

import torch
from torch.utils.data import IterableDataset
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments

from axo_core import AxolotlTrainer, AxolotlTrainingArguments, CheckpointMixin, RngLoaderMixin
from tests.tiny import tiny_model, tiny_tokenizer, token_rows

LENGTHS = [5, 9, 3, 12, 7, 4, 11, 6, 8, 10]
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
USUAL = {**QUIET, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "save_steps": 1, "logging_steps": 1}


class Resumable(CheckpointMixin, RngLoaderMixin, Trainer):
    pass


def small_model(**overrides):
    return tiny_model(**{"num_hidden_layers": 1, "attention_dropout": 0.3, **overrides})


def stock_trainer(output_dir, cls=Resumable, data=None, callbacks=None, **options):
    """`cls` on padded batches of ten rows."""
    return cls(
        model=small_model(),
        args=TrainingArguments(str(output_dir), **{**USUAL, "num_train_epochs": 2, **options}),
        train_dataset=token_rows(LENGTHS) if data is None else data,
        eval_dataset=token_rows([4, 6], seed=1),
        data_collator=DataCollatorForSeq2Seq(tiny_tokenizer()),
        callbacks=callbacks,
    )


def axolotl_trainer(output_dir, data=None, model=None, cls=AxolotlTrainer, callbacks=None, **options):
    """By default it packs twenty rows into batches of 24 tokens."""
    packing = {"sample_packing": True, "max_seq_length": 12, "num_train_epochs": 2, "progress": "none"}
    return cls(
        model=model or small_model(),
        args=AxolotlTrainingArguments(str(output_dir), **{**USUAL, **packing, **options}),
        train_dataset=numbered(LENGTHS * 2) if data is None else data,
        eval_dataset=None if options.keys() & {"orpo_alpha", "objective"} else token_rows([4, 6], seed=1),
        callbacks=callbacks,
    )


def numbered(lengths):
    """Sample n is the token n + 3, repeated."""
    return [dict.fromkeys(("input_ids", "labels"), [n + 3] * length) for n, length in enumerate(lengths)]


def samples_of(records):
    """The numbered samples that these ranks trained on, in the order of the steps."""
    steps = sorted(step for record in records for step in record.batches.items())
    rows = (row for _, batches in steps for batch in batches for row in batch)
    return [token - 3 for row in rows for token in dict.fromkeys(row) if token >= 3]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class At(TrainerCallback):
    """Calls `action()` as step `step` begins."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.action()


class FirstIsBest(TrainerCallback):
    """With `FIRST_IS_BEST`, the first evaluation wins."""

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_earliness"] = -state.global_step


FIRST_IS_BEST = {"eval_strategy": "steps", "load_best_model_at_end": True, "metric_for_best_model": "earliness"}


@dataclass
class Record:
    batches: dict = field(default_factory=dict)  # step -> the token rows of each micro-batch
    logs: dict = field(default_factory=dict)  # step -> rate, loss and token counts
    weights: dict = field(default_factory=dict)
    epochs: list = field(default_factory=list)  # `state.epoch` at each step
    steps: int = 0
    interrupted: bool = False


def train(trainer, resume=None):
    record, step = Record(), trainer.training_step

    def recorded_step(model, inputs, *args, **kwargs):
        record.batches.setdefault(trainer.state.global_step + 1, []).append(inputs["input_ids"].tolist())
        return step(model, inputs, *args, **kwargs)

    trainer.training_step = recorded_step
    trainer.train(resume)
    kept = ("learning_rate", "loss", "num_consume_token", "num_input_tokens_seen")
    for entry in trainer.state.log_history:
        if "loss" in entry:
            record.logs[entry["step"]] = {key: entry[key] for key in kept if key in entry}
            record.epochs.append(entry["epoch"])
    record.weights = {name: _whole(weight).tolist() for name, weight in trainer.model.named_parameters()}
    record.steps, record.interrupted = trainer.state.global_step, getattr(trainer, "interrupted", False)
    return record


def _whole(weight):
    if hasattr(weight, "ds_id"):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(weight) if weight.requires_grad else weight.ds_tensor
    return weight.full_tensor() if isinstance(weight, torch.distributed.tensor.DTensor) else weight


def assert_continues(resumed, unbroken, after):
    """`resumed` took exactly the steps after `after`, and each was the unbroken run's."""
    assert resumed.batches == {step: batch for step, batch in unbroken.batches.items() if step > after}
    assert resumed.logs == unbroken.logs
    assert (resumed.steps, resumed.epochs) == (unbroken.steps, unbroken.epochs)
    assert [name for name in unbroken.weights if resumed.weights[name] != unbroken.weights[name]] == []


def names(output_dir):
    return sorted(path.name for path in output_dir.iterdir() if path.is_dir())
