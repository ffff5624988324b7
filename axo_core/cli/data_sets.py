"""Prepares a run's training and evaluation data, and checks that it suits the task."""

from typing import Any

from transformers import PreTrainedTokenizerBase, TrainingArguments

from axo_core.cli.options import DataOptions, Sources
from axo_core.data.prepare import prepare_dataset, split_for_evaluation
from axo_core.data.seeding import data_seed
from axo_core.parallel.groups import wait_without_limit


def load_data(
    data: DataOptions, args: TrainingArguments, tokenizer: PreTrainedTokenizerBase, strategy: str | None
) -> tuple[Any, Any]:
    """The training set, and the evaluation set, a dict of them, or None. An unset `strategy` follows the data."""
    declared = getattr(args, "excess_length_strategy", "drop")  # a subclass may have its own default
    strategy = strategy or (None if declared == "drop" else declared)

    def prepare(key: str, sources: Sources | None) -> Any:
        dataset = prepare_dataset(
            sources,
            tokenizer,
            max_seq_length=getattr(args, "max_seq_length", 2048),
            train_on=data.train_on,
            excess_length_strategy=strategy,
            columns=data.columns,
            keep_columns=data.keep_columns or (),
            chat_template=data.chat_template,
        )
        _check_task(key, "rejected_input_ids" in dataset.column_names, getattr(args, "orpo_alpha", None) is not None)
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


def _check_task(key: str, has_pairs: bool, is_orpo: bool) -> None:
    if has_pairs and not is_orpo:
        raise ValueError(f"{key} holds preference pairs. Set orpo_alpha (such as 0.1) to train on them.")
    if is_orpo and not has_pairs:
        raise ValueError(f"orpo_alpha is set, but {key} has no chosen and rejected replies. Remove it, or give pairs.")
