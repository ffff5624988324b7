"""A tiny random model of any family in transformers' causal mapping, made by shrinking its default config."""

import copy
import dataclasses
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.sweep.released import RELEASED, VARIANTS
from tests.sweep.sizes import ALWAYS_SET, BY_FAMILY, LAYERS, SIZES
from tests.tiny import VOCAB

FAMILIES = [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VARIANTS]
_MOST_WEIGHTS = 10_000_000
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def family_config(family, **overrides):
    model_type = family.partition("/")[0]
    settings = _shrunk(CONFIG_MAPPING[model_type], _particular(model_type)) | VARIANTS.get(family, {}) | overrides
    return CONFIG_MAPPING[model_type](**copy.deepcopy(settings))  # configs write into the dictionaries they are given


def _particular(model_type):
    return BY_FAMILY.get(model_type, {}) | RELEASED.get(model_type, {})


def family_model(family, seed=0, **overrides):
    """The same weights for the same seed. None is left at zero, so that every part of the model has a gradient."""
    return seeded_model(AutoModelForCausalLM, family_config(family, **overrides), seed)


def seeded_model(auto_class, config, seed):
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in auto_class.from_config(config).parameters())
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"its smallest config still has {weights:,} weights")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
    return model


def _shrunk(config_class, particular):
    """The constructor's arguments. Those that the config derives from others are left to it."""
    declared = {field.name: field.default for field in dataclasses.fields(config_class)}
    try:
        default = config_class()
    except Exception:  # some need their parts to be named
        default = None
    settings = {}
    for name, value in declared.items():
        actual = vars(default).get(name) if default is not None else value
        if isinstance(actual, PreTrainedConfig):
            inner = _particular(actual.model_type) | particular.get(name, {})
            settings[name] = _shrunk(type(actual), inner) | (
                {"model_type": actual.model_type} if actual.model_type else {}
            )
        elif name in SIZES and (name in ALWAYS_SET or (isinstance(value, int) and value > 0)):
            settings[name] = SIZES[name]
        elif re.search(r"layer_types$|^layers_block_type$|^indexer_types$", name) and isinstance(actual, list):
            settings[name] = _each_kind(actual)
        elif re.search(r"_token_(id|index)$", name) and actual is not None:
            settings[name] = _SPECIAL_TOKENS.get(name, VOCAB - 1)
        elif re.search(r"drop(out)?(_prob|_rate)?$|jitter", name) and isinstance(value, float):
            settings[name] = 0.0
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in declared and "num_key_value_heads" in declared:  # multi-head latent attention has no GQA
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
    return settings | {name: value for name, value in particular.items() if not isinstance(settings.get(name), dict)}


def _each_kind(kinds):
    """Layer types of the tiny depth, with every kind that the full model has."""
    distinct = list(dict.fromkeys(kinds))
    return [distinct[layer % len(distinct)] for layer in range(LAYERS)]
