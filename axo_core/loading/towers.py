"""Checkpoints with a vision or audio tower. Text trains their language model, and the rest is kept as it is."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, AutoModelForSeq2SeqLM, PreTrainedModel
from transformers.utils.hub import cached_file

from axo_core.loading.options import ModelOptions
from axo_core.loading.stored import StoredRun

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def model_class(config: Any, stored: StoredRun | None = None) -> Any:
    """The auto class that loads the whole checkpoint, or None. A run that trained only the text model keeps that."""
    causal = AutoModelForCausalLM if _has(AutoModelForCausalLM, config) or hasattr(config, "auto_map") else None
    has_tower = config.get_text_config() is not config and not config.is_encoder_decoder
    whole: Any = next((auto for auto in (AutoModelForMultimodalLM, AutoModelForSeq2SeqLM) if _has(auto, config)), None)
    if not has_tower or whole is None:
        return causal
    if causal is None or stored is None:
        return whole
    with torch.device("meta"):
        return whole if stored.fits(whole.from_config(config)) else causal


def _has(auto: Any, config: Any) -> bool:
    return type(config) in auto._model_mapping


def tower_modules(model: Any) -> list[str]:
    """The names of the largest modules that text does not pass through."""
    text = [model.get_input_embeddings(), model.get_output_embeddings()]
    if model.config.get_text_config() is not model.config:
        text.append(model.get_decoder())
    else:  # the towers, if any, are inside the language model
        towers = [
            getattr(model.config, name) for name in model.config.sub_configs if name.startswith(("vision", "audio"))
        ]
        return [
            name for name, each in model.named_modules() if isinstance(each, PreTrainedModel) and each.config in towers
        ]

    def outside(module: nn.Module, name: str) -> list[str]:
        if not any(each in text for each in module.modules()):
            return [name]
        children = () if module in text else module.named_children()
        return [found for part, child in children for found in outside(child, f"{name}.{part}".lstrip("."))]

    return outside(model, "")


def freeze_towers(model: Any) -> None:
    shared = {
        id(weight)
        for end in (model.get_input_embeddings(), model.get_output_embeddings())
        for weight in end.parameters()
    }
    for name in tower_modules(model):
        for weight in model.get_submodule(name).parameters():
            weight.requires_grad_(id(weight) in shared and weight.requires_grad)


def copy_processor_files(model: Any, options: ModelOptions, folder: Path) -> None:
    """They are copied, since loading a processor needs image libraries. The tokenizer and template are the run's."""
    source, revision = str(options.model_name_or_path), options.model_revision
    for name in _PROCESSOR_FILES if model.config.sub_configs else ():
        if found := cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(found, folder / name)
