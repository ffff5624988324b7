"""Checkpoints with a vision or audio tower. Text trains their language model, and the rest is kept as it is."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file

from axo_core.heads import names_classifier, output_module
from axo_core.loading.options import ModelOptions
from axo_core.loading.stored import StoredRun

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def model_class(config: PreTrainedConfig, stored: StoredRun | None = None) -> Any:
    """The auto class that loads the whole checkpoint, or None. A run that trained only the text model keeps that."""
    if names_classifier(config):
        return AutoModelForSequenceClassification
    autos: tuple[Any, ...] = (AutoModelForCausalLM, AutoModelForMultimodalLM, AutoModelForSeq2SeqLM)
    suited = [auto for auto in autos if type(config) in auto._model_mapping]
    causal = AutoModelForCausalLM if AutoModelForCausalLM in suited or hasattr(config, "auto_map") else None
    whole = next((auto for auto in suited if auto is not AutoModelForCausalLM), None)
    has_tower = config.get_text_config() is not config and not config.is_encoder_decoder
    if not has_tower or whole is None:
        return causal
    if causal is None or stored is None:
        return whole
    with torch.device("meta"):
        return whole if stored.fits(whole.from_config(config)) else causal


def tower_modules(model: PreTrainedModel) -> list[str]:
    """The names of the largest modules that text does not pass through."""
    config = model.config
    if config.get_text_config() is config:  # the towers, if any, are inside the language model
        towers = [getattr(config, name) for name in config.sub_configs if name.startswith(("vision", "audio"))]
        submodels = {name: each for name, each in model.named_modules() if isinstance(each, PreTrainedModel)}
        return [name for name, submodel in submodels.items() if submodel.config in towers]
    text = [model.get_input_embeddings(), output_module(model), model.get_decoder()]

    def outside(module: nn.Module, name: str) -> list[str]:
        if not any(each in text for each in module.modules()):
            return [name]
        children = () if module in text else module.named_children()
        return [found for part, child in children for found in outside(child, f"{name}.{part}".lstrip("."))]

    return outside(model, "")


def tower_weights(model: PreTrainedModel) -> list[nn.Parameter]:
    return [weight for name in tower_modules(model) for weight in model.get_submodule(name).parameters()]


def freeze_towers(model: PreTrainedModel) -> None:
    """A weight that a tower shares with the text's embeddings stays as it is."""
    shared = {*model.get_input_embeddings().parameters(), *output_module(model).parameters()}
    for weight in set(tower_weights(model)) - shared:
        weight.requires_grad_(False)


def copy_processor_files(model: PreTrainedModel, options: ModelOptions, folder: Path) -> None:
    """They are copied, since loading a processor needs image libraries. The tokenizer and template are the run's."""
    source, revision = str(options.model_name_or_path), options.model_revision
    names = _PROCESSOR_FILES if model.config.sub_configs else ()
    for name in names:
        found = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        if found:
            shutil.copyfile(found, folder / name)
