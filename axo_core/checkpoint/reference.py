"""A reference model's scores, keyed by a hash of each group's tokens, with what identifies that model."""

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

from axo_core.checkpoint.records import FORMAT, DamagedCheckpointError, refuse_later_format
from axo_core.checkpoint.tensors import gather
from axo_core.checkpoint.writes import whole_file
from axo_core.names import plain_name

FILE_NAME = "reference_scores.safetensors"
_SAMPLED = 4096
_BLOCK, _BLOCKS_AT_ONCE = 256, 2**16
# LoRA draws these at random, and they have no effect while their partners are zero, as in a new adapter.
_DRAWN = ("lora_A", "lora_embedding_B")


@dataclass
class ReferenceScores:
    """What is stored.

    Attributes:
        digest, checksum: of evenly spaced weights, and of all of them. A file from before 0.3 has no checksum.
        plan: the fingerprint of the sampler whose first batches were scored.
        witness: the log-probabilities of a made-up group. They identify what no weight shows, such as the config, the
            active adapter or a hook, and hold nothing of the data.
        rounding: how far those may be off in the precision that they were computed in.
    """

    model: str
    digest: str
    checksum: str = ""
    plan: str = ""
    scores: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    witness: NDArray[np.float32] | None = None
    rounding: float = 0.0

    def has_weights_of(self, other: Self) -> bool:
        return self.digest == other.digest and self.checksum in ("", other.checksum)

    def save(self, folder: Path) -> None:
        tensors: dict[str, NDArray[Any]] = {
            "keys": np.fromiter(self.scores, np.uint64, len(self.scores)),
            "responses": np.fromiter(map(len, self.scores.values()), np.int32, len(self.scores)),
            "logp": np.fromiter(chain.from_iterable(self.scores.values()), np.float32),
        }
        if self.witness is not None:
            tensors["witness"] = self.witness
        about = {name: str(getattr(self, name)) for name in ("model", "digest", "checksum", "plan", "rounding")}
        with whole_file(folder / FILE_NAME) as place:
            save_file(tensors, place, {"format": str(FORMAT), **about})

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        path = folder / FILE_NAME
        if not path.exists():
            return None
        try:
            with safe_open(path, "numpy") as file:
                about = file.metadata() or {}
                refuse_later_format(path, int(about["format"]))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
            groups = np.split(tensors["logp"], tensors["responses"].cumsum())
            return cls(
                model=about["model"],
                digest=about["digest"],
                checksum=about.get("checksum", ""),
                plan=about["plan"],
                scores=dict(zip(tensors["keys"].tolist(), groups, strict=False)),
                witness=tensors.get("witness"),
                rounding=float(about.get("rounding", 0)),
            )
        except (SafetensorError, KeyError):
            raise DamagedCheckpointError(f"{path} is cut short or corrupt") from None


def weight_digests(model: nn.Module) -> tuple[str, str]:
    """A `digest` and a `checksum`. All ranks must call this together, and rank 0's result counts."""
    digest, checksum = xxhash.xxh3_128(), xxhash.xxh3_128()
    for name, parameter in model.named_parameters():
        if parameter.is_meta or any(part in name for part in _DRAWN):
            continue
        is_whole = not hasattr(parameter, "ds_id") and not hasattr(parameter, "full_tensor")
        values = (parameter.detach() if is_whole else gather(model, [plain_name(name)])[plain_name(name)]).flatten()
        digest.update(values[:: len(values) // _SAMPLED | 1].to("cpu", torch.float32).numpy().tobytes())
        for part in values.split(_BLOCK * _BLOCKS_AT_ONCE):
            # Integer sums are the same on any device, and only they travel to the host.
            bits = nn.functional.pad(part.float().view(torch.int32), (0, -len(part) % _BLOCK))
            checksum.update(bits.view(-1, _BLOCK).sum(1).cpu().numpy().tobytes())
    return digest.hexdigest(), checksum.hexdigest()
