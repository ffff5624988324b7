"""Prepares a run's training and evaluation data, and checks that it suits the task."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase, TrainingArguments

from axo_core.batch.seeding import data_seed
from axo_core.data.prepare import prepare_dataset, split_for_evaluation
from axo_core.objectives import check_data
from axo_core.objectives.base import Objective
from axo_core.options import option
from axo_core.parallel.groups import wait_without_limit

Sources = str | list[str]


@dataclass
class DataOptions:
    dataset: Sources | None = option(None, "Training data: files, folders, globs or Hub names (name:config@split).")
    eval_dataset: Sources | dict[str, Sources] | None = option(None, "Evaluation data, or a mapping of named sets.")
    eval_fraction: float | None = option(None, "Share of dataset to hold out for evaluation, chosen by the seed.")
    train_on: str = option("assistant", "Which turns are trained.", choices=["assistant", "last", "all"])
    columns: dict[str, str] | None = option(
        None, "Your names for the usual columns, such as {prompt: q, completion: a}."
    )
    keep_columns: list[str] | None = option(None, "Columns to pass on to the trainer, for a subclass's loss.")
    chat_template: str | None = option(None, "In place of the model's own: Jinja text, a file, chatml, plain or none.")

    def __post_init__(self) -> None:
        if not self.dataset:
            raise ValueError("dataset is not set. Name the training data in the config, or pass --dataset FILE.")
        if self.eval_fraction and not 0 < self.eval_fraction < 1:
            raise ValueError(f"eval_fraction is {self.eval_fraction}, but must be between 0 and 1, such as 0.05.")
        if self.eval_fraction and self.eval_dataset:
            raise ValueError("eval_dataset and eval_fraction are both set. Keep one.")

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_dataset or self.eval_fraction)

    def prepare(self, sources: Any, tokenizer: PreTrainedTokenizerBase, limit: int, strategy: str | None) -> Any:
        options = {name: getattr(self, name) for name in ("train_on", "columns", "keep_columns", "chat_template")}
        return prepare_dataset(sources, tokenizer, max_seq_length=limit, excess_length_strategy=strategy, **options)


def load_data(
    data: DataOptions,
    args: TrainingArguments,
    tokenizer: PreTrainedTokenizerBase,
    strategy: str | None,
    objective: Objective,
    has_teacher: bool,
) -> tuple[Any, Any]:
    """The training set, and the evaluation set, a dict of them, or None. An unset `strategy` follows the data."""
    declared = getattr(args, "excess_length_strategy", "drop")  # a subclass may have its own default
    strategy = strategy or (None if declared == "drop" else declared)

    def prepare(key: str, sources: Sources | None) -> Any:
        dataset = data.prepare(sources, tokenizer, getattr(args, "max_seq_length", 2048), strategy)
        check_data(objective, key, dataset[0], has_teacher)
        return dataset

    def prepare_all() -> tuple[Any, Any]:
        train = prepare("dataset", data.dataset)
        if data.eval_fraction:
            return split_for_evaluation(train, data.eval_fraction, data_seed(args))
        if isinstance(data.eval_dataset, dict):
            return train, {name: prepare(f"eval_dataset {name}", each) for name, each in data.eval_dataset.items()}
        return train, prepare("eval_dataset", data.eval_dataset) if data.eval_dataset else None

    # One rank of each node prepares the data, for as long as that takes. The others then find it in the cache.
    first = prepare_all() if args.local_process_index == 0 else None
    wait_without_limit()
    prepared = first or prepare_all()
    wait_without_limit()
    return prepared
