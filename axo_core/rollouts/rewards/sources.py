"""From what a user names as a reward to a function: a built-in, a function in a file, or a reward model."""

import os
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerBase

from axo_core.checkpoint.model_files import ADAPTER_CONFIG
from axo_core.data.summary import excerpt
from axo_core.extras import require_extra
from axo_core.model.frozen import placed
from axo_core.rollouts.rewards import answers
from axo_core.rollouts.rewards.functions import RewardFunction, Rewards
from axo_core.rollouts.rewards.model import RewardModel

BUILT_IN: dict[str, RewardFunction] = {"exact_match": answers.exact_match, "math": answers.math}
_KINDS = f"{', '.join(BUILT_IN)}, file.py:function, or a reward model's folder or Hub name"


def load_rewards(given: object, device: torch.device, tokenizers: object = None) -> Rewards:
    """`given` is one reward or a list of them. `tokenizers` has an entry for each, which only a model reads."""
    sources, given_tokenizers = _as_list(given), _as_list(tokenizers)
    if given_tokenizers and len(given_tokenizers) != len(sources):
        raise ValueError(
            f"reward_processing_classes has {len(given_tokenizers)} entries for {len(sources)} reward_funcs. Give one "
            "for each, with None for a function."
        )
    pairs = zip(sources, given_tokenizers or [None] * len(sources), strict=True)
    read_file = cache(_read_file)  # functions of one file share its globals
    return Rewards([_function(source, tokenizer, device, read_file) for source, tokenizer in pairs])


def runs_a_file(name: str) -> bool:
    """Whether it names a function, in a file or a module."""
    return name.rpartition(":")[0].endswith(".py") or bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _function(
    source: object, tokenizer: Any, device: torch.device, read_file: Callable[[Path], dict[str, object]]
) -> RewardFunction:
    if isinstance(source, nn.Module):
        return RewardModel(placed(source, device), tokenizer)
    if callable(source):
        return source
    if not isinstance(source, str):
        raise ValueError(f"reward_funcs holds {excerpt(source)}. Each must be a function, a model, {_KINDS}.")
    if source in BUILT_IN:
        if source == "math":
            require_extra("math_verify", "math", "The reward math")
        return BUILT_IN[source]
    if not runs_a_file(source):
        model, own_tokenizer = _load_model(source)
        return RewardModel(placed(model, device), tokenizer or own_tokenizer, source)
    file, _, name = source.rpartition(":")
    if file.endswith(".py"):
        function = read_file(Path(file).expanduser().resolve()).get(name)
    else:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # as `python -m` does
        function = getattr(import_module(file), name, None)
    if not callable(function):
        raise ValueError(f"reward_funcs names {source}, but {file} has no function {name!r}.")
    return function


def _read_file(path: Path) -> dict[str, object]:
    if not path.is_file():
        raise FileNotFoundError(f"reward_funcs names a function in {path}, but there is no such file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    name = f"axo_rewards_{path.stem}"
    spec: Any = spec_from_file_location(name, path)
    module = sys.modules[name] = module_from_spec(spec)  # dataclasses and pickle look a module up by its name
    spec.loader.exec_module(module)
    return vars(module)


def _load_model(name: str) -> tuple[nn.Module, PreTrainedTokenizerBase | None]:
    """An adapter comes with its tokenizer."""
    folder = os.path.expanduser(name)
    if not os.path.isdir(folder) and (name.count("/") != 1 or name.endswith(".py")):
        raise ValueError(f"reward_funcs names {name!r}, which is none of {_KINDS}.")
    if os.path.exists(os.path.join(folder, ADAPTER_CONFIG)):
        from axo_core.loading.inference import load_reward_adapter  # imports TRL

        return load_reward_adapter(folder)
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(
            f"{name} is not a reward model: it has no weights for {', '.join(sorted(report['missing_keys'])[:3])}, so "
            "its scores would be random. Name a model that was trained to score."
        )
    return model, None
