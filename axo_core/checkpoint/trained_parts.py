"""Trained tensors that `save_pretrained` leaves out, such as a value head beside an adapter, in a file of their own."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from axo_core.checkpoint import adapters, tensors
from axo_core.checkpoint.model_files import TRAINED_PARTS
from axo_core.checkpoint.weights import load_weights, mismatch, read_tensors, weight_files


def save_parts(model: nn.Module, folder: Path, saves_here: bool) -> None:
    """All ranks must call this together."""
    parts = tensors.gather(model, adapters.unsaved_parts(model))
    if parts and saves_here:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(parts, folder / TRAINED_PARTS, metadata={"format": "pt"})


def load_model_and_parts(model: nn.Module, folder: Path, parts_are_optional: bool) -> None:
    """Load the weights or adapters in `folder` into a model that is not sharded, and the parts beside them."""
    model = getattr(model, "_orig_mod", model)
    parts = _stored_parts(model, folder)
    may_lack = {*parts, *(getattr(model, "_keys_to_ignore_on_save", None) or ())}
    if parts_are_optional:
        may_lack.update(adapters.unsaved_parts(model))
    load = load_weights if weight_files(folder) else adapters.load_adapters
    load(model, folder, may_lack)
    tensors.scatter(model, parts)


def load_parts(model: nn.Module, folder: Path) -> None:
    """For a model whose other weights FSDP or another loader has restored. All ranks must call this together."""
    parts = _stored_parts(model, folder)
    # Of a model with an adapter, FSDP's sharded format holds that adapter alone.
    if any(folder.glob("pytorch_model_fsdp_*")) and adapters.adapter_configs(model):
        missing = [name for name in adapters.unsaved_parts(model) if name not in parts]
        if missing:
            raise mismatch(folder, missing)
    tensors.scatter(model, parts)


def _stored_parts(model: nn.Module, folder: Path) -> dict[str, Tensor]:
    path = folder / TRAINED_PARTS
    parts = read_tensors(path) if path.exists() else {}
    own = tensors.named_tensors(model)
    left_over = [name for name in parts if name not in own]
    reshaped = [name for name in parts if name in own and parts[name].shape != own[name].shape]
    if tensors.is_flattened(model):
        reshaped = []
    if left_over or reshaped:
        raise mismatch(folder, left_over=left_over, reshaped=reshaped)
    return parts
