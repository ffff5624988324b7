"""Loads a checkpoint's weights into a live model: every trained tensor, or none and an error that names the rest.

`save_pretrained` writes the Hub's key names, which for fused experts, GPT-NeoX, Gemma 3 and many others are not the
model's own. They are converted back with the transforms that `from_pretrained` uses. Its loader cannot be used itself,
because it replaces the parameters that the optimizer and DDP hold.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

from axo_core.checkpoint.records import read_json
from axo_core.checkpoint.tensors import listed, named_tensors, trained_parameters

_FILES = ("model.safetensors", "pytorch_model.bin")


class WeightsMismatchError(ValueError):
    """A checkpoint's tensors are not those of the model."""


def mismatch(
    folder: Path, missing: Collection[str] = (), left_over: Collection[str] = (), reshaped: Collection[str] = ()
) -> WeightsMismatchError:
    kinds = {
        "it lacks these trained tensors": missing,
        "the model lacks, or does not train, these of its tensors": left_over,
        "these have another shape": reshaped,
    }
    found = "; ".join(f"{kind}: {listed(names)}" for kind, names in kinds.items() if names)
    return WeightsMismatchError(
        f"{folder} does not fit this model: {found}. Build the model as the saved run did, with the same adapters "
        "and frozen parts, or start a new run in another output_dir."
    )


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Mapped into memory, so nothing is read before it is used."""
    if path.suffix == ".safetensors":
        return load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))


def weight_files(folder: Path) -> list[Path]:
    """The file or shards of a whole model; none for an adapter."""
    for name in _FILES:
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            return [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]
    return []


def load_weights(model: nn.Module, folder: Path, may_lack: Collection[str] = ()) -> None:
    """`may_lack` names the trained tensors that are restored in another way."""
    stored = {key: tensor for path in weight_files(folder) for key, tensor in read_tensors(path).items()}
    own = model.state_dict()
    # A first pass on shapes alone, so that a checkpoint which does not fit changes nothing.
    on_meta = {key: torch.empty_like(tensor, device="meta") for key, tensor in stored.items()}
    shapes = {name: tensor.shape for part in _converted(model, own, on_meta) for name, tensor in part.items()}
    tensors = named_tensors(model)
    filled = {id(tensors[name]) for name in shapes.keys() & tensors.keys()}
    obsolete = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    missing = [name for name, p in trained_parameters(model).items() if id(p) not in filled and name not in may_lack]
    left_over = [name for name in shapes if name not in own and not any(re.search(key, name) for key in obsolete)]
    reshaped = [name for name in shapes if name in tensors and shapes[name] != own[name].shape]
    if missing or left_over or reshaped:
        raise mismatch(folder, missing, left_over, reshaped)
    for part in _converted(model, own, stored):
        model.load_state_dict(part, strict=False)


def _converted(model: nn.Module, own: dict[str, Tensor], stored: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """`stored` under the model's names, in parts, so that only one layer's experts are fused at a time."""
    transforms = _transforms(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix = getattr(model, "base_model_prefix", None)
    renamed: dict[str, Tensor] = {}
    pending: dict[str, Any] = {}  # converters, which are annotated to take only futures of tensors
    for key in sorted(stored, key=dot_natural_key):  # experts are stacked in this order
        name, pattern = rename_source_key(key, renamings, converters, prefix, own)
        if name not in own:
            name, pattern = rename_source_key(key, [], [], prefix, own)
        if pattern is None:
            renamed[name] = stored[key]
            continue
        if name not in pending:
            pending[name] = deepcopy(by_pattern[pattern])
        pending[name].add_tensor(name, key, pattern, stored[key])
    yield renamed
    for name, converter in pending.items():
        try:
            made = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError):  # some of its parts are absent, so it is reported as missing
            continue
        yield {target: tensor[0] if isinstance(tensor, list) else tensor for target, tensor in made.items()}


def _transforms(model: nn.Module) -> list[WeightTransform]:
    if not isinstance(model, PreTrainedModel):
        return []  # the Trainer saved its state dict as it is
    usual = get_model_conversion_mapping(model)
    # A `key_mapping` given to `from_pretrained` is undone on saving too.
    known = [transform.source_patterns for transform in usual]
    applied = getattr(model, "_weight_conversions", None) or ()
    given = [transform for transform in applied if transform.source_patterns not in known]
    return [*deepcopy(given), *usual]
