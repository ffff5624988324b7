"""From what a user names as a reward to a function: a built-in, a function in a file, or a reward model."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerBase

from axo_core.data.chat.messages import Message
from axo_core.data.summary import excerpt
from axo_core.extras import require_extra
from axo_core.model.frozen import placed
from axo_core.model.structure import device_of
from axo_core.rollouts import answers
from axo_core.rollouts.rewards import RewardFunction, Rewards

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
    return name.rpartition(":")[0].endswith(".py")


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
        return RewardModel(placed(_load_model(source), device), tokenizer)
    file, _, name = source.rpartition(":")
    function = read_file(Path(file).expanduser().resolve()).get(name)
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


def _load_model(name: str) -> nn.Module:
    folder = os.path.expanduser(name)
    if not os.path.isdir(folder) and (name.count("/") != 1 or name.endswith(".py")):
        raise ValueError(f"reward_funcs names {name!r}, which is none of {_KINDS}.")
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(
            f"{name} is not a reward model: it has no weights for {', '.join(sorted(report['missing_keys'])[:3])}, so "
            "its scores would be random. Name a model that was trained to score."
        )
    loaded: nn.Module = model
    return loaded


class RewardModel:
    """A classifier with one label, as a reward function. It reads each text alone, so no score depends on a batch."""

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase | None) -> None:
        path = model.config.name_or_path
        self.__name__ = os.path.basename(path.rstrip("/")) or type(model).__name__
        if model.config.num_labels != 1:
            raise ValueError(f"The reward model {self.__name__} has {model.config.num_labels} labels, and needs one.")
        if tokenizer is None and not path:
            raise ValueError(f"The reward model {self.__name__} needs its tokenizer. Pass reward_processing_classes.")
        self.model = model
        self.tokenizer: Any = AutoTokenizer.from_pretrained(path) if tokenizer is None else tokenizer

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        scores = [self._score(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        return torch.stack(scores).tolist()

    @torch.no_grad()
    def _score(self, whole: str | list[Message]) -> torch.Tensor:
        text = whole if isinstance(whole, str) else self.tokenizer.apply_chat_template(whole, tokenize=False)
        inputs = self.tokenizer(text, add_special_tokens=False, return_tensors="pt")
        score: torch.Tensor = self.model(**inputs.to(device_of(self.model))).logits[0, 0]
        return score.float()
