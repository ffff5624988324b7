"""One mixin, alone, on the stock Trainer or one of TRL's, ready to train a tiny model."""

from dataclasses import dataclass

from datasets import Dataset
from transformers import Trainer, TrainingArguments

from axo_core import OptimizerMixin, OptimizerOptions, SchedulerMixin, SchedulerOptions
from tests.tiny import tiny_model, tiny_tokenizer, token_rows

HOSTS = ["Trainer", "SFTTrainer", "DPOTrainer"]
QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}


@dataclass
class Arguments(OptimizerOptions, SchedulerOptions, TrainingArguments):
    pass


class BothMixins(OptimizerMixin, SchedulerMixin):
    pass


def build(folder, mixin=BothMixins, options=None, host="Trainer", model=None, trainer_kwargs=None, **arguments):
    """`mixin=None` gives the host itself. With `options`, the arguments class has that dataclass alone."""
    kwargs = {"train_dataset": Dataset.from_list(token_rows([8] * 8)), **(trainer_kwargs or {})}
    trainer_cls, config = Trainer, TrainingArguments
    arguments = QUIET | {"per_device_train_batch_size": 2, "max_steps": 2, "learning_rate": 0.01} | arguments
    if host != "Trainer":
        import trl

        trainer_cls, config = getattr(trl, host), getattr(trl, host.replace("Trainer", "Config"))
        kwargs["processing_class"] = tiny_tokenizer()
        arguments |= {"bf16": False, "activation_checkpointing": False}
    if host == "DPOTrainer":
        pairs = [{"prompt": f"{i}+1=", "chosen": str(i + 1), "rejected": "no"} for i in range(8)]
        kwargs |= {"train_dataset": Dataset.from_list(pairs), "ref_model": tiny_model()}
    if mixin is not None:
        trainer_cls = mixin if host == "Trainer" else type("Mixed", (mixin, trainer_cls), {})
        config = Arguments if options is None else dataclass(type("Config", (options, config), {}))
    return trainer_cls(model=model or tiny_model(), args=config(str(folder), **arguments), **kwargs)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
