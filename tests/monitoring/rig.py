"""A real Trainer around a model that costs next to nothing, and a clock that only the model advances."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from axo_core import MonitoringMixin, MonitoringOptions


@dataclass
class Arguments(MonitoringOptions, TrainingArguments):
    pass


class Monitored(MonitoringMixin):
    pass


class Clock:
    def __init__(self):
        self.now = 5000.0

    def __call__(self):
        return self.now


class Model(torch.nn.Module):
    """A training call takes 1 s on `clock`, and an evaluation call 50 s."""

    def __init__(self, clock=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.clock = clock or Clock()

    def forward(self, input_ids, attention_mask=None, labels=None, segments=None):
        self.clock.now += 1 if self.training else 50
        return {"loss": self.weight.square().sum()}


def rows(lengths):
    return [{"input_ids": [7] * length} for length in lengths]


def collate(batch):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in batch], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids}


def make(folder, lengths=(10,) * 4, *, cls=Monitored, callbacks=(), clock=None, model=None, parts=None, **options):
    """A trainer that logs every step, at one row a batch, for one epoch. `parts` go to the trainer itself."""
    defaults = {
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "dataloader_pin_memory": False,
    }
    arguments = (Arguments if issubclass(cls, MonitoringMixin) else TrainingArguments)(
        str(folder), **defaults | options
    )
    parts = {"train_dataset": rows(lengths), "eval_dataset": rows([3, 30]), "data_collator": collate} | (parts or {})
    return cls(model=model or Model(clock), args=arguments, callbacks=list(callbacks), **parts)


def stock(folder, *callbacks, **options):
    return make(folder, cls=Trainer, callbacks=callbacks, disable_tqdm=True, **options)


def training_logs(trainer):
    return [logs for logs in trainer.state.log_history if "loss" in logs]


def logged(folder, name="logging.jsonl"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(folder, name).read_text().splitlines()]


class At(TrainerCallback):
    """Calls `action(control)` at `event` of `step`, once. An exception is raised instead."""

    def __init__(self, step, action, event="on_step_end"):
        def handle(args, state, control, **kwargs):
            if state.global_step == step and not self.done:
                self.done = True
                if isinstance(action, BaseException):
                    raise action
                action(control)

        self.done = False
        setattr(self, event, handle)
