"""Finds and loads the adapters in a checkpoint, and tells which trained tensors peft does not save with them."""

import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from axo_core.checkpoint.folders import checkpoints_in
from axo_core.checkpoint.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from axo_core.checkpoint.records import Record, read_json
from axo_core.checkpoint.tensors import listed, named_tensors, trained_parameters
from axo_core.checkpoint.weights import WeightsMismatchError, mismatch, read_tensors
from axo_core.names import plain_name
from axo_core.overrides import shadowed

if TYPE_CHECKING:
    from peft import PeftConfig

T = TypeVar("T")
DIGESTED_ROWS = 8


def adapter_configs(model: nn.Module) -> Mapping[str, "PeftConfig"]:
    """The model's peft configs by name, if saving it writes only adapters."""
    only_adapters = hasattr(model, "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)
    return getattr(model, "peft_config", {}) if only_adapters else {}


def saved_adapters(folder: Path) -> dict[str, Path]:
    """Each adapter's weight file. peft puts `default` in the folder itself, and any other in a folder of its name."""
    subfolders = set(filter(Path.is_dir, folder.iterdir())) - set(checkpoints_in(folder).values())
    homes = {"default": folder} | {path.name: path for path in sorted(subfolders)}
    # Where there are both, safetensors comes last and so wins.
    candidates = [(name, home / file) for name, home in homes.items() for file in reversed(ADAPTER_WEIGHTS)]
    return {name: path for name, path in candidates if path.is_file()}


def saved_configs(folder: Path) -> dict[str, Record]:
    paths = {name: path.with_name(ADAPTER_CONFIG) for name, path in saved_adapters(folder).items()}
    return {name: read_json(path) for name, path in paths.items() if path.is_file()}


def under_own_names(model: nn.Module, saved: Mapping[str, T]) -> dict[str, T]:
    """`saved`, which is keyed by adapter. A lone adapter is the model's active one, whatever it was called."""
    own = adapter_configs(model)
    if own and len(saved) == 1 and not saved.keys() & own.keys():
        return {_active(model)[0]: next(iter(saved.values()))}
    return dict(saved)


def _active(model: Any) -> list[str]:
    return list(model.active_adapters() if callable(model.active_adapters) else model.active_adapters)


def unsaved_parts(model: nn.Module) -> list[str]:
    """The trained parameters that `save_pretrained` leaves out, with the buffers of their modules."""
    trained = trained_parameters(model)
    configs = adapter_configs(model)
    if not configs:
        return [name for name in getattr(model, "_keys_to_ignore_on_save", None) or () if name in trained]
    tensors, stand_ins = named_tensors(model), _stand_ins(model)
    names = configs if hasattr(model, "get_base_model") else _active(model)
    saved_stand_ins = {id(kept) for name in names for kept in _as_peft_saves(model, stand_ins, name).values()}
    saved = {id(tensors[name]) for name, stand_in in stand_ins.items() if id(stand_in) in saved_stand_ins}
    parts = [name for name, parameter in trained.items() if id(parameter) not in saved]
    owners = {name.rpartition(".")[0] for name in parts}
    buffers = (name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter))
    return parts + [name for name in buffers if name.rpartition(".")[0] in owners]


def _stand_ins(model: nn.Module) -> dict[str, Tensor]:
    """peft is asked about these, because it would gather sharded tensors. Those that it saves come back unchanged."""
    return {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in named_tensors(model).items()}


def _as_peft_saves(model: Any, tensors: Mapping[str, Tensor], adapter: str) -> Mapping[str, Tensor]:
    from peft import get_peft_model_state_dict

    if model.peft_config[adapter].is_prompt_learning:  # of a prompt encoder, it saves only the output
        return {}
    return dict(get_peft_model_state_dict(model, dict(tensors), adapter, save_embedding_layers=False))


def keeping_own_keys(model: nn.Module, adapter: str, stored: Collection[str]) -> AbstractContextManager[None]:
    """peft converts an adapter's keys as if they were the Hub's, which garbles the model's own in some families.

    It does so only for a model with a config, so that is hidden if no key needs converting.
    """
    fits = _as_peft_saves(model, _stand_ins(model), adapter).keys() <= set(stored)
    return shadowed(model, config=None) if fits else nullcontext()


@torch.no_grad()
def load_adapters(model: Any, folder: Path, may_lack: Collection[str] = ()) -> None:
    """Load every adapter in `folder`, or none. `may_lack` names the trained tensors that are restored otherwise."""
    files, own = under_own_names(model, saved_adapters(folder)), adapter_configs(model)
    if not own:
        raise WeightsMismatchError(f"{folder} holds an adapter, but the model has none. Add the same adapter to it.")
    trained = trained_parameters(model)
    # peft reports every weight of the base as missing, so the tensors themselves say whether they were written.
    versions = {name: parameter._version for name, parameter in trained.items()}
    backup = {name: parameter.to("cpu", copy=True) for name, parameter in trained.items()}
    try:
        left_over = [key for name in own if name in files for key in _load_adapter(model, name, files[name])]
        missing = [name for name in trained if trained[name]._version == versions[name] and name not in may_lack]
        if missing or left_over:
            raise mismatch(folder, missing, left_over)
    except WeightsMismatchError:
        for name, parameter in trained.items():
            parameter.copy_(backup[name])
        raise
    for name in files.keys() - own.keys():  # as the stock Trainer does: the saved run had a further, frozen adapter
        model.load_adapter(str(files[name].parent), name, is_trainable=False)


def _load_adapter(model: Any, name: str, path: Path) -> list[str]:
    """Returns the file's keys that the model has no place for."""
    from peft import set_peft_model_state_dict

    stored = read_tensors(path)
    try:
        with keeping_own_keys(model, name, stored):
            result: Any = set_peft_model_state_dict(model, stored, name)
    except KeyError as error:  # one of `modules_to_save`
        raise mismatch(path.parent, missing=error.args[:1]) from None
    except RuntimeError as error:
        reshaped = re.findall(r"size mismatch for (\S+):", str(error))
        if not reshaped:
            raise
        raise mismatch(path.parent, reshaped=reshaped) from None
    learns_prompt = adapter_configs(model)[name].is_prompt_learning
    return [] if learns_prompt else [key for key in result.unexpected_keys if not is_second_name(key)]


def is_second_name(key: str) -> bool:
    """Once the vocabulary has grown, peft saves the embeddings under these names too, and loads only the first."""
    return ".modules_to_save." in key or ".token_adapter." in key


def base_digests(model: nn.Module) -> dict[str, str]:
    """A digest of the first rows of each frozen matrix under an adapter, unless it is sharded or quantised.

    They are rounded to bfloat16, so a copy in float32 is the same base. One in float16 cannot be compared.
    """
    starts = [getattr(config, "init_lora_weights", True) for config in adapter_configs(model).values()]
    if not starts or any(isinstance(start, str) and start != "gaussian" for start in starts):
        return {}  # PiSSA and its like rewrite the base, with a rounding that depends on the device
    digests = {}
    for name, weight in model.named_parameters():
        is_whole = weight.ndim == 2 and weight.shape[1] > 1 and not weight.is_meta and not isinstance(weight, DTensor)
        is_base = name.endswith(".base_layer.weight") and not weight.requires_grad
        if is_base and is_whole and weight.dtype in (torch.float32, torch.bfloat16):
            digests[plain_name(name)] = xxhash.xxh3_64_hexdigest(bfloat16_bytes(weight.detach()[:DIGESTED_ROWS]))
    return digests


def bfloat16_bytes(rows: torch.Tensor) -> bytes:
    """The same on any device and under either byte order."""
    bits = rows.to("cpu", torch.bfloat16).contiguous().view(torch.int16)
    return bits.numpy().astype("<i2").tobytes()


def check_base(model: nn.Module, saved: dict[str, str], folder: Path) -> None:
    """Refuse to resume an adapter on other weights than it was trained on, which its own shapes cannot show."""
    changed = [name for name, digest in base_digests(model).items() if saved.get(name, digest) != digest]
    if changed:
        raise ValueError(
            f"The adapter in {folder} was trained on another base model: these frozen weights differ: "
            f"{listed(changed)}. Load that model, or start a new run in another output_dir."
        )
