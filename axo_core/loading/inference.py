"""Loads a model that is not trained: a reference, a teacher, or a run's result to generate with or to merge."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from axo_core.heads import names_classifier
from axo_core.loading import adapters
from axo_core.loading.base_record import check_record
from axo_core.loading.heads import require_language_model, set_up_head
from axo_core.loading.model import load_base, load_model_config
from axo_core.loading.options import ModelOptions
from axo_core.loading.precision import COMPUTE_DTYPES
from axo_core.loading.stored import StoredRun
from axo_core.loading.tokenizer import fit_embeddings, load_tokenizer
from axo_core.names import plural


def load_for_inference(options: ModelOptions) -> tuple[Any, PreTrainedTokenizerBase]:
    """The model and its tokenizer. An adapter's base is not quantised, as in `axo merge`."""
    if options.adapter_path:
        adapters.adopt_adapter(options, given={})
    on_device = torch.accelerator.is_available()
    loading = {"dtype": "auto", "device_map": "auto"} if on_device else {"dtype": torch.float32}
    config = load_model_config(options)
    require_language_model(options, config)
    base, tokenizer = load_fitted_base(options, config, **loading)
    model = adapters.load_adapter(base, options.adapter_path, trainable=False) if options.adapter_path else base
    return model.eval(), tokenizer


def load_reward_adapter(folder: str) -> tuple[Any, PreTrainedTokenizerBase]:
    """An adapter with a scalar head on its base, and its tokenizer."""
    options = ModelOptions(adapter_path=folder)
    adapters.adopt_adapter(options, given={})
    config = load_model_config(options)
    if not names_classifier(config):
        raise ValueError(f"{folder} is not a reward model, but a language model's adapter.")
    base, tokenizer = load_fitted_base(
        options, config, dtype="auto" if torch.accelerator.is_available() else torch.float32
    )
    return adapters.load_adapter(base, folder, trainable=False), tokenizer


def load_fitted_base(
    options: ModelOptions, config: PreTrainedConfig, **loading: object
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The run's tokenizer, and its model without the adapter, but with that tokenizer's embeddings and stop tokens."""
    tokenizer, _ = load_tokenizer(options)
    model = load_base(options, config, StoredRun.read(options.adapter_path), **loading)
    if options.adapter_path:
        check_record(Path(options.adapter_path), str(options.model_name_or_path), options.model_revision)
    fit_embeddings(model, tokenizer)
    set_up_head(model, options, tokenizer)
    return model, tokenizer


def check_frozen_model(name: str, key: str, options: ModelOptions, tokenizer: PreTrainedTokenizerBase) -> ModelOptions:
    """The options that load the model `name`, once its tokenizer is known to give the run's ids. No weight is read."""
    own = ModelOptions(
        name,
        trust_remote_code=options.trust_remote_code,
        attn_implementation=options.attn_implementation,
        model_init_kwargs=options.model_init_kwargs if key == "ref_model_name_or_path" else None,
    )
    require_language_model(own, load_model_config(own))
    ours, theirs = tokenizer.get_vocab(), load_tokenizer(own)[0].get_vocab()
    differ = [token for token in ours if theirs.get(token) != ours[token]]
    if differ:
        raise ValueError(
            f"{key} ({name}) has another vocabulary than the model: it has another id, or none, for "
            f"{plural(len(differ), 'token')}, such as {min(differ, key=ours.__getitem__)!r}. "
            "Choose a model with the same tokenizer."
        )
    return own


def load_frozen_model(options: ModelOptions, args: TrainingArguments) -> PreTrainedModel:
    """In the type that the run computes in, since it is never updated."""
    dtype = COMPUTE_DTYPES.get(args.mixed_precision, torch.float32)
    return load_base(options, load_model_config(options), None, dtype=dtype)
