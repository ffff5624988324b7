"""What happens to a dataset before it is loaded: it is checked, and fitted to the objective and the length limit."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import datasets
import torch
from torch import nn
from torch.utils.data import Subset

from axo_core.batch.dataset import Rows, get_dataset_lengths
from axo_core.data.arrow import as_table
from axo_core.data.chat.template import resolve_template, stop_token_ids
from axo_core.data.example import Ints
from axo_core.data.layouts import GROUP, layout_of
from axo_core.data.length_limit import as_pairs, fit_dataset
from axo_core.data.untrained_tokens import targets_among, with_twin_rows
from axo_core.data.vocabulary import Vocabulary, is_readable
from axo_core.heads import score_layer
from axo_core.labels import IGNORE
from axo_core.model.structure import is_causal
from axo_core.objectives.base import Objective

_INDEX = "_axo_index"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    """A dataset that packed batches can be made of, with its `lengths` if they were measured on the way."""

    dataset: Rows
    lengths: Ints | None = None


def fit(dataset: Rows, name: str, objective: Objective, limit: int | None, strategy: str, measures: bool) -> Fitted:
    """Scored groups are cut to pairs if the objective needs that, and `strategy` is applied to what is over `limit`."""
    if objective.pairs and layout_of(dataset[0]) is GROUP:
        dataset = as_pairs(as_table(dataset), name, objective.has_scalar_head)
    fitted = Fitted(dataset, get_dataset_lengths(dataset) if measures else None)
    if limit is not None and fitted.lengths is not None and fitted.lengths.max() > limit:
        within = _within_limit(dataset, limit, strategy)
        fitted = fitted if within is dataset else Fitted(within)
    rows = (fitted.dataset[index] for index in range(len(fitted.dataset)))
    if not any((layout_of(row).sequences(row)[0].labels[1:] != IGNORE).any() for row in rows):
        raise ValueError(
            f"{name} has no trainable token: in every sample, all labels after the first token are -100. "
            "Check the labels, or the `train_on` option of prepare_dataset."
        )
    return fitted


def _within_limit(dataset: Rows, limit: int, strategy: str) -> Rows:
    """A dataset with code of its own may draw anew in each epoch. If rows are only left out, it stays their source."""
    table = as_table(dataset)
    may_stay = strategy == "drop" and not isinstance(dataset, datasets.Dataset | list | tuple)
    if may_stay:
        table = table.add_column(_INDEX, range(len(table)))
    fitted = fit_dataset(table, limit, strategy)
    if fitted is table:
        return dataset
    if not may_stay:
        return fitted
    has_masks = {"attention_mask", "rejected_attention_mask"} & {*fitted.column_names}
    lost_padding = has_masks and fitted._indices is None
    return fitted.remove_columns(_INDEX) if lost_padding else Subset(dataset, list(fitted[_INDEX]))


def prepare_run(objective: Objective, config: Any, train: Rows, evaluated: Rows, has_new_head: bool = False) -> None:
    """Let the objective hold the model against the data, and a scalar head against every label of every set."""
    objective.prepare_run(config, train, has_new_head)
    named = {"train_dataset": train, **by_name(evaluated)} if objective.has_scalar_head else {}
    for name, dataset in named.items():
        objective.for_model(config).check_columns(dataset, name)


def vocabulary_of(model: Any, others: dict[str, Any], allows_marks: bool) -> Vocabulary | None:
    """The ids that a transformers `model`, and the `others` that read the same batches, can embed.

    None where a `forward` of the user's may give an id another meaning. With `allows_marks`, labels may be below 0.
    """
    is_decoder = is_causal(model) or score_layer(model) is not None
    if not is_decoder or not type(model).forward.__module__.startswith("transformers."):
        return None
    sizes = [each.num_embeddings for each in model.get_input_embeddings().modules() if isinstance(each, nn.Embedding)]
    if not sizes:
        return None
    # An image's placeholder may lie past the embeddings.
    named = (value for name, value in vars(model.config).items() if name.endswith(("_token_id", "_token_index")))
    placeholders = [value for value in named if isinstance(value, int) and model.config.sub_configs]
    vocabulary = Vocabulary(max(sizes), -float("inf") if allows_marks else 0, placeholders)
    for name, other in others.items():
        size = None if other is None else other.config.get_text_config().vocab_size
        if size is not None and size < model.config.get_text_config().vocab_size:
            vocabulary = replace(vocabulary, size=size, second_model=name)
    return vocabulary


def by_name(eval_dataset: Rows) -> dict[str, Rows]:
    """A trainer's evaluation sets, each under its name for messages."""
    named = eval_dataset if isinstance(eval_dataset, dict) else {"": eval_dataset}
    return {f"eval_dataset {name}".strip(): dataset for name, dataset in named.items() if dataset is not None}


def warn_of_unlearnable_targets(model: Any, tokenizer: Any, dataset: Any) -> None:
    """Sharded and quantised output layers are passed over."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or any(parameter.requires_grad for parameter in head.parameters()):
        return
    weight = head.weight
    if type(weight.data) is not torch.Tensor or weight.is_meta or weight.ndim != 2:
        return
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    tokens = with_twin_rows(_special_targets(tokenizer, dataset), weight, len(weight))
    if not tokens:
        return
    embedding, names = model.get_input_embeddings(), {module: name for name, module in model.named_modules()}
    layers = [embedding] if getattr(embedding, "weight", None) is weight else [embedding, head]
    rows = {names[layer].rpartition(".")[2]: tokens for layer in layers}
    logger.warning(
        "The data trains %s, which this model was never trained on, and its output layer is frozen. It cannot learn "
        "to write such a token, so if that ends a turn it will never stop. Give LoraConfig "
        "trainable_token_indices=%s, or start a new adapter with `axo train`, which does that by itself.",
        f"the token ids {tokens}" if tokenizer is None else ", ".join(tokenizer.convert_ids_to_tokens(tokens)),
        rows,
    )


def _special_targets(tokenizer: Any, dataset: Any) -> list[int]:
    has_tokens = hasattr(tokenizer, "added_tokens_decoder")
    if is_readable(dataset):
        if has_tokens:
            return targets_among(tokenizer.added_tokens_decoder, dataset)
        labels = dataset[0].get("labels")
        return [int(label) for label in (() if labels is None else labels) if label != IGNORE][-1:]
    try:
        return stop_token_ids(tokenizer, resolve_template(tokenizer)) if has_tokens and tokenizer.chat_template else []
    except ValueError:  # the stream was not made with this template
        return []
