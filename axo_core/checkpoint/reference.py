"""A reference model's scores, keyed by a hash of each group's tokens and by a digest of that model."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import nn

from axo_core.checkpoint.records import FORMAT, DamagedCheckpointError
from axo_core.checkpoint.tensors import gather
from axo_core.names import plain_name

FILE_NAME = "reference_scores.safetensors"
_SAMPLED = 4096
# LoRA draws these at random, and they have no effect while their partners are zero, as in a new adapter.
_DRAWN = ("lora_A", "lora_embedding_B")


@dataclass
class ReferenceScores:
    """`plan` is the fingerprint of the sampler whose first batches were scored."""

    model: str
    digest: str
    plan: str = ""
    scores: dict[int, NDArray[np.float32]] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        tensors: dict[str, NDArray[Any]] = {
            "keys": np.fromiter(self.scores, np.uint64, len(self.scores)),
            "responses": np.fromiter(map(len, self.scores.values()), np.int32, len(self.scores)),
            "logp": np.fromiter(chain.from_iterable(self.scores.values()), np.float32),
        }
        folder.mkdir(parents=True, exist_ok=True)
        about = {"format": str(FORMAT), "model": self.model, "digest": self.digest, "plan": self.plan}
        save_file(tensors, staged := folder / f".{FILE_NAME}", about)
        staged.replace(folder / FILE_NAME)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (path := folder / FILE_NAME).exists():
            return None
        try:
            with safe_open(path, "numpy") as file:
                about = file.metadata() or {}
                if int(about["format"]) > FORMAT:
                    raise ValueError(f"{path} has format {about['format']}, which is too new. Upgrade axo-core.")
                keys, counts, logp = (file.get_tensor(name) for name in ("keys", "responses", "logp"))
            scores = dict(zip(keys.tolist(), np.split(logp, counts.cumsum()), strict=False))
            return cls(about["model"], about["digest"], about["plan"], scores)
        except (SafetensorError, KeyError):
            raise DamagedCheckpointError(f"{path} is cut short or corrupt") from None


def weights_digest(model: nn.Module) -> str:
    """Of evenly spaced values of every parameter. All ranks must call this together, and rank 0's result counts."""
    digest = xxhash.xxh3_128()
    for name, parameter in model.named_parameters():
        if parameter.is_meta or any(part in name for part in _DRAWN):
            continue
        is_whole = not hasattr(parameter, "ds_id") and not hasattr(parameter, "full_tensor")
        values = (parameter.detach() if is_whole else gather(model, [plain_name(name)])[plain_name(name)]).flatten()
        digest.update(values[:: len(values) // _SAMPLED | 1].to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()
