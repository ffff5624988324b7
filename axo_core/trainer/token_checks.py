"""Holds a dataset's tokens against the model: ids that it cannot embed, and targets that it cannot learn."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from axo_core.batch.dataset import Rows
from axo_core.data.chat.template import resolve_template, stop_token_ids
from axo_core.data.untrained_tokens import targets_among, with_twin_rows
from axo_core.data.vocabulary import Vocabulary, is_readable
from axo_core.heads import score_layer
from axo_core.labels import IGNORE
from axo_core.model.structure import is_causal

logger = logging.getLogger(__name__)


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


def check_token_ids(vocabulary: Vocabulary, fitted: Rows, given: Rows, evaluated: dict[str, Rows]) -> None:
    """`fitted` is the training set as it is trained, and `given` as it was before any samples were dropped."""
    try:
        vocabulary.check_dataset(fitted, "train_dataset")
    except ValueError:
        vocabulary.check_dataset(given, "train_dataset")  # names the sample by the number that the user knows
        raise
    for name, dataset in evaluated.items():
        vocabulary.check_dataset(dataset, name)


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
