"""The sampler's stored state: plain values that JSON and `torch.load(weights_only=True)` both accept."""

import base64
import binascii
import hashlib
import zlib
from collections.abc import Mapping

import numpy as np

from axo_core.packing.checks import checked_indices
from axo_core.packing.compiled import Indices, Integers

VERSION = 1
_KEYS = ("epoch", "batches", "epoch_is_set", "held_steps", "settings", "lengths", "draw", "excluded", "bins")


def digest(*parts: Integers | str | None) -> str:
    """A hash of arrays and text that is the same on every machine."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(f"[{len(part)}]".encode())
            total.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
        else:
            total.update(repr(part).encode())
    return total.hexdigest()[:32]


def encode_indices(indices: Indices | None) -> str | None:
    if indices is None:
        return None
    return base64.b64encode(zlib.compress(indices.astype("<i4").tobytes(), 1)).decode()


def decode_indices(text: str | None, samples: int) -> Indices | None:
    if text is None:
        return None
    try:
        indices = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i4")
    except (binascii.Error, zlib.error, TypeError, ValueError) as error:
        raise ValueError(f"The sampler state is damaged: its indices cannot be read ({error}).") from None
    return checked_indices(indices, samples, "the sampler state")


def check_state(state: object, settings: Mapping[str, object], lengths: str) -> None:
    """Raise unless `state` is whole, and was saved by a sampler with these settings and this digest of lengths."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("This is not a sampler state. Pass what MultipackBatchSampler.state_dict() returned.")
    if state["version"] != VERSION:
        raise ValueError(
            f"The sampler state has version {state['version']!r}, and this axo-core reads version {VERSION}. "
            "Load it with the release that saved it."
        )
    missing = [key for key in _KEYS if key not in state]
    if missing:
        raise ValueError(f"The sampler state is damaged: it lacks {', '.join(missing)}.")
    saved = state["settings"] if isinstance(state["settings"], Mapping) else {}
    changes = [
        f"{name}={saved.get(name)!r} (now {value!r})" for name, value in settings.items() if saved.get(name) != value
    ]
    if state["lengths"] != lengths:
        changes.append("other lengths")
    if changes:
        raise ValueError(
            f"The sampler state was saved with {', '.join(changes)}, so its position means other samples. "
            "Build the sampler as it was, or start an epoch with set_epoch()."
        )
