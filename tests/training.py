"""Runs tiny trainings and records what they did."""

from datasets import Dataset
from transformers import TrainerCallback

from axo_core import AxolotlTrainer, AxolotlTrainingArguments

QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}


def arguments(folder, **options):
    defaults = {"progress": "none", "max_grad_norm": 0.0, "num_train_epochs": 1, "per_device_train_batch_size": 1}
    return AxolotlTrainingArguments(output_dir=str(folder), **{**QUIET, **defaults, **options})


def make_trainer(folder, model, rows=None, cls=AxolotlTrainer, trainer_options=None, **options):
    data = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return cls(model, arguments(folder, **options), **{"train_dataset": data, **(trainer_options or {})})


class Gradients(TrainerCallback):
    """Keeps the gradients that each optimizer step was given."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})


def one_step(trainer):
    """Train on data that makes exactly one optimizer step, and return its gradients and its log."""
    recorder = Gradients()
    trainer.add_callback(recorder)
    trainer.train()
    assert len(recorder.steps) == 1
    return recorder.steps[0], trainer.state.log_history[0]


def with_lora(model, seed=0, **options):
    """LoRA with both factors away from zero, so that every adapter weight has a gradient."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM", **options}
    return get_peft_model(model, LoraConfig(**config))
