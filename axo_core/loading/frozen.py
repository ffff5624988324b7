"""Loads a run's reference or teacher, which is only read."""

from dataclasses import replace
from typing import Any

import torch
from transformers import TrainingArguments

from axo_core.loading.model import load_base, load_model_config
from axo_core.loading.options import ModelOptions
from axo_core.loading.tokenizer import load_tokenizer


def check_frozen_model(name: str, key: str, options: ModelOptions, tokenizer: Any) -> ModelOptions:
    """The options that load the model `name`, once its tokenizer is known to give the run's ids. No weight is read."""
    own = replace(
        ModelOptions(name), trust_remote_code=options.trust_remote_code, attn_implementation=options.attn_implementation
    )
    load_model_config(own)
    ours, theirs = tokenizer.get_vocab(), load_tokenizer(own)[0].get_vocab()
    if differ := sorted((token for token in ours if theirs.get(token) != ours[token]), key=ours.get):
        raise ValueError(
            f"{key} ({name}) has another vocabulary than the model: {len(differ):,} tokens have other ids or none, "
            f"such as {differ[0]!r}. Choose a model with the same tokenizer."
        )
    return own


def load_frozen_model(options: ModelOptions, args: TrainingArguments) -> Any:
    """In the type that the run computes in, since it is never updated."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision, torch.float32)
    return load_base(options, load_model_config(options), None, dtype=dtype)
