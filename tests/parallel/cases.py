"""Trainings that must come out the same in one process and in any parallel layout."""

import json
from pathlib import Path

import torch
from datasets import Dataset

from axo_core import AxolotlTrainer
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.training import make_trainer, with_lora

SHARED_START = list(range(10, 20))
SAMPLES = [
    {
        "input_ids": SHARED_START * (i % 2) + row["input_ids"],
        "labels": [-100] * 10 * (i % 2) + row["labels"],
        "weight": 1.0 + i,
    }
    for i, row in enumerate(token_rows([31, 3, 9, 20, 2, 7, 11]))
]
PAIRS = pair_rows([(5, 7, 3), (1, 2, 9), (12, 1, 1), (3, 10, 11), (8, 4, 6)])
PACKED = {"sample_packing": True, "max_seq_length": 32}
EIGHT = [{"input_ids": list(range(1, 9)), "labels": list(range(1, 9))}]
LAST_ONLY = [{"input_ids": list(range(1, 17)), "labels": [-100] * 15 + [16]}]


class Weighted(AxolotlTrainer):
    """A subclass's own loss, with a metric."""

    def _set_signature_columns_if_needed(self):
        super()._set_signature_columns_if_needed()
        self._signature_columns = [*self._signature_columns, "weight"]

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        weights, trained = inputs["weight"][inputs["sample_ids"]], inputs["shift_labels"] != -100
        self.store_metrics({"weight": weights[trained].mean()}, "train" if model.training else "eval", trained.sum())
        return -(self.token_logprobs(model, inputs) * weights).sum() / num_items_in_batch


class ModelsLoss(AxolotlTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def _row_sums(prediction):
    """Depends on the order and the number of the rows."""
    logits, labels = prediction
    sums = (logits[..., 7] * (labels != -100)).sum(1)
    return {"ordered_sum": float(sum(place * value for place, value in enumerate(sums, 1)))}


# name: (model, rows, trainer class, arguments). Each epoch is one optimizer step, so a step has the same samples.
CASES = {
    "sft": (lambda: tiny_model("mistral", tie_word_embeddings=True), SAMPLES, AxolotlTrainer, PACKED),
    "orpo": (tiny_model, PAIRS, AxolotlTrainer, {**PACKED, "orpo_alpha": 0.5, "activation_checkpointing": True}),
    "weighted": (lambda: tiny_model(tie_word_embeddings=True), SAMPLES, Weighted, PACKED),
    "lora": (
        lambda: with_lora(tiny_model("qwen2")),
        SAMPLES,
        AxolotlTrainer,
        {**PACKED, "activation_checkpointing": True},
    ),
    "models loss": (lambda: tiny_model("gpt2"), SAMPLES, ModelsLoss, PACKED),
    "unpacked": (lambda: tiny_model("gemma2"), SAMPLES[:4], AxolotlTrainer, {}),
    "unpacked orpo": (tiny_model, PAIRS, AxolotlTrainer, {"orpo_alpha": 0.5, "per_device_train_batch_size": 2}),
    "smoothed": (tiny_model, SAMPLES, AxolotlTrainer, {**PACKED, "label_smoothing_factor": 0.2}),
    "metrics": (tiny_model, SAMPLES, AxolotlTrainer, {**PACKED, "per_device_eval_batch_size": 3}),
    "nine heads": (
        lambda: tiny_model(hidden_size=36, num_attention_heads=9, num_key_value_heads=3),
        SAMPLES,
        AxolotlTrainer,
        PACKED,
    ),
    "eight tokens": (tiny_model, EIGHT, AxolotlTrainer, PACKED),
    "one target": (tiny_model, LAST_ONLY, AxolotlTrainer, PACKED),
}
RATE = 0.5


def build(case, folder, **layout):
    model, rows, cls, options = CASES[case]
    trainer_options = {
        "eval_dataset": Dataset.from_list(rows),
        # With momentum there is optimizer state to resume, and the first update is still the gradient.
        "optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": RATE, "momentum": 0.5}),
        "compute_metrics": _row_sums if case == "metrics" else None,
    }
    steps = {
        "num_train_epochs": 2,
        "gradient_accumulation_steps": 8,
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "save_steps": 1,
    }
    options = {
        **steps,
        "per_device_eval_batch_size": 1,
        "learning_rate": RATE,
        "max_grad_norm": 1e6,
        **options,
        **layout,
    }
    return make_trainer(folder, model(), rows, cls, trainer_options, **options)


def run(case, folder, resume=None, **layout):
    """Train, and leave the final weights and the logs in `folder`."""
    trainer = build(case, folder, **layout)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model(str(Path(folder, "final")))
    if trainer.is_world_process_zero():
        Path(folder, "history.json").write_text(json.dumps(trainer.state.log_history))
    return trainer
