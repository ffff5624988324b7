"""Warns when the data trains a token that the model, with its output layer frozen, cannot learn to write."""

import logging
from typing import Any

import torch
from torch import nn

from axo_core.data.chat.template import resolve_template, stop_token_ids
from axo_core.data.untrained_tokens import targets_among, with_twin_rows
from axo_core.data.vocabulary import is_readable
from axo_core.labels import IGNORE

logger = logging.getLogger(__name__)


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
