"""Models that are only read: a teacher or a reference."""

import math

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig

from axo_core.checkpoint.tensors import gather
from axo_core.model.patches.right_padding import allow_right_padding
from axo_core.model.structure import base_model

# Released models round their vocabulary up to a multiple of a power of two, and this is the largest in use.
_LARGEST_MULTIPLE = 512


def frozen(model: object, student: nn.Module, device: torch.device, name: str) -> nn.Module:
    """`model`, checked against the one that is trained, and placed. `name` is its argument's."""
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise ValueError(f"{name} must be a transformers model, not a {type(model).__name__}. Load it first.")
    if {id(p) for p in model.parameters()} & {id(p) for p in student.parameters() if p.requires_grad}:
        raise ValueError(f"{name} shares weights that are trained, so it would change with the model. Pass a copy.")
    _check_same_tokens(base_model(student).config, base_model(model).config, name)
    allow_right_padding(model)
    return placed(model, device)


def placed(model: nn.Module, device: torch.device) -> nn.Module:
    """`model`, whole on this rank's device and in evaluation mode."""
    for key, parameter in list(model.named_parameters()):
        if hasattr(parameter, "ds_id"):  # ZeRO 3 partitions whatever is loaded while it is configured
            whole = nn.Parameter(gather(model, [key])[key])
            for module in model.modules():
                module._parameters.update({k: whole for k, p in module._parameters.items() if p is parameter})
    is_placed = getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)
    return (model if is_placed else model.to(device)).eval()


def _check_same_tokens(ours: PreTrainedConfig, theirs: PreTrainedConfig, name: str) -> None:
    """Raise unless both models mean the same token by each id.

    Models of one family often pad the same tokenizer's vocabulary to different sizes, so sizes alone cannot tell. The
    tokenizers that lie beside their weights decide. Without them, the configs must be plausible.
    """
    our_ids, their_ids = _ordinary_tokens(ours), _ordinary_tokens(theirs)
    if our_ids and their_ids:
        their_tokens = {index: token for token, index in their_ids.items()}
        differ = [token for token, index in our_ids.items() if their_tokens.get(index, token) != token]
        if differ:
            raise ValueError(
                f"{name} has another vocabulary than the model: the ids of {len(differ):,} tokens mean other tokens "
                f"to it, such as that of {min(differ, key=our_ids.__getitem__)!r}. Choose a model with the same "
                "tokenizer."
            )
        return
    ours, theirs = ours.get_text_config(), theirs.get_text_config()
    if ours.vocab_size != theirs.vocab_size and not _differ_by_padding(ours, theirs):
        raise ValueError(
            f"{name} has a vocabulary of {theirs.vocab_size:,} tokens, and the model of {ours.vocab_size:,}. They must "
            "have the same tokenizer, and may differ only in padding rows. If they do, load each from a folder that "
            "also holds its tokenizer, so that the two can be compared."
        )


def _ordinary_tokens(config: PreTrainedConfig) -> dict[str, int]:
    """Empty if no tokenizer is at hand. Added tokens are left out, since fine-tunes rename the reserved ones."""
    if not config.name_or_path:
        return {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(config.name_or_path, local_files_only=True, trust_remote_code=False)
    except Exception:  # each tokenizer class fails in its own way when its files or its library are missing
        return {}
    if len(tokenizer) < config.get_text_config().vocab_size // 2:  # where files are missing, it is built nearly empty
        return {}
    added = tokenizer.get_added_vocab()
    return {token: index for token, index in tokenizer.get_vocab().items() if token not in added}


def _differ_by_padding(ours: PreTrainedConfig, theirs: PreTrainedConfig) -> bool:
    """Whether the larger size is the smaller one rounded up, and the special tokens do not speak against that."""
    smaller, larger = sorted((ours.vocab_size, theirs.vocab_size))
    multiple = math.gcd(larger, _LARGEST_MULTIPLE)
    our_marks, their_marks = _start_and_end_ids(ours), _start_and_end_ids(theirs)
    marks_agree = bool(our_marks & their_marks) or not (our_marks and their_marks)
    return bool(larger - smaller <= multiple) and marks_agree


def _start_and_end_ids(config: PreTrainedConfig) -> set[int]:
    values = (getattr(config, key, None) for key in ("bos_token_id", "eos_token_id"))
    return {index for value in values for index in ([value] if isinstance(value, int) else value or ())}
