"""Checkpoints with a vision or audio tower. Unless `train_vision` says so, only their language model is trained."""

import re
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

TRAIN_VISION = ("none", "projector", "all")
_PROJECTOR = re.compile(r"merger|projector|connector")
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


def has_vision_tower(config: PreTrainedConfig) -> bool:
    return "vision_config" in config.sub_configs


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


def vision_modules(model: PreTrainedModel, train_vision: str | None) -> list[str]:
    """The names of the modules that `train_vision` trains.

    The projector is what lies beside the image encoder, or inside it under such a name, as Qwen's mergers do.
    """
    if train_vision in (None, "none"):
        return []
    towers = [name for name in tower_modules(model) if "audio" not in name and _has_weights(model.get_submodule(name))]

    def projectors(name: str, is_projector: bool) -> list[str]:
        module = model.get_submodule(name)
        if is_projector and not isinstance(module, nn.ModuleList):
            return [name]
        parts = ((part, is_projector or bool(_PROJECTOR.search(part))) for part, _ in module.named_children())
        return [found for part, is_one in parts for found in projectors(f"{name}.{part}", is_one)]

    if train_vision == "projector":
        encoders = [name for name in towers if isinstance(model.get_submodule(name), PreTrainedModel)]
        towers = [found for name in towers for found in projectors(name, name not in encoders)]
    if not towers:
        raise ValueError(f"train_vision is {train_vision}, but {type(model).__name__} has no such part to train.")
    return towers


def choose_trained_towers(model: Any, train_vision: str | None) -> None:
    """Freeze all that `train_vision` leaves out. Under LoRA, what it chooses must have weights of the adapter's.

    A weight that a tower shares with the text's embeddings stays as it is.
    """
    base = getattr(model, "get_base_model", lambda: model)()
    shared = {*base.get_input_embeddings().parameters(), *output_module(base).parameters()}
    chosen = {weight for name in vision_modules(base, train_vision) for weight in base.get_submodule(name).parameters()}
    for weight in set(tower_weights(base)) - shared:
        is_adapted = base is model or weight.requires_grad
        weight.requires_grad_(weight in chosen and is_adapted and weight.is_floating_point())
    if chosen and not any(weight.requires_grad for weight in chosen):
        raise ValueError(
            f"train_vision is {train_vision}, but the adapter has no weights there. Name those modules in its "
            "target_modules or modules_to_save, or start a new adapter with `axo train`."
        )


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def processor_source(options: ModelOptions) -> tuple[str, str | None]:
    """The folder or Hub name with the processor's files, and its revision. An adapter's may have its own resolution."""
    if options.adapter_path and any(Path(options.adapter_path, name).exists() for name in _PROCESSOR_FILES):
        return options.adapter_path, None
    return str(options.model_name_or_path), options.model_revision


def copy_processor_files(model: PreTrainedModel, options: ModelOptions, folder: Path) -> None:
    """They are copied, since loading a processor needs image libraries. The tokenizer and template are the run's."""
    source, revision = processor_source(options)
    is_saved = (folder / _PROCESSOR_FILES[0]).exists()  # by the trainer of a run with images
    names = _PROCESSOR_FILES if model.config.sub_configs and not is_saved else ()
    for name in names:
        found = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        if found:
            shutil.copyfile(found, folder / name)
