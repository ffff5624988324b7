"""Loads a run's result to generate with it."""

from pathlib import Path
from typing import Any

import torch

from axo_core.loading import adapters
from axo_core.loading.base_record import check_record
from axo_core.loading.model import load_base, load_model_config
from axo_core.loading.options import ModelOptions
from axo_core.loading.stored import StoredRun
from axo_core.loading.tokenizer import fit_embeddings, load_tokenizer, set_stop_tokens


def load_for_inference(options: ModelOptions) -> tuple[Any, Any]:
    """The model and its tokenizer. An adapter's base is not quantised, as in `axo merge`."""
    if options.adapter_path:
        adapters.adopt_adapter(options, given={})
    config, (tokenizer, _) = load_model_config(options), load_tokenizer(options)
    on_device = torch.accelerator.is_available()
    loading = {"dtype": "auto", "device_map": "auto"} if on_device else {"dtype": torch.float32}
    model = load_base(options, config, StoredRun.read(options.adapter_path), **loading)
    fit_embeddings(model, tokenizer)
    set_stop_tokens(model, tokenizer)
    if options.adapter_path:
        check_record(Path(options.adapter_path), str(options.model_name_or_path), options.model_revision)
        model = adapters.load_adapter(model, options.adapter_path, trainable=False)
    return model.eval(), tokenizer
