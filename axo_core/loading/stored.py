"""What a checkpoint or an adapter says of how its model was built, so that the same one is built again."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from torch import nn

from axo_core.checkpoint.adapters import saved_adapters
from axo_core.checkpoint.settings import RunSettings
from axo_core.checkpoint.weights import read_tensors

_TARGETS = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")


@dataclass(frozen=True)
class StoredRun:
    """`trained` names the trained tensors. It is empty for a full fine-tune that has no record of its settings."""

    trained: list[str]
    adapter: dict[str, object]

    @classmethod
    def read(cls, folder: str | None) -> Self | None:
        if folder is None:
            return None
        settings, files = RunSettings.load(Path(folder)), saved_adapters(Path(folder)).values()
        try:
            names = settings.trained or [name for file in files for name in read_tensors(file)]
        except SafetensorError as error:
            raise ValueError(f"The weights in {folder} are damaged: {error}") from None
        return cls(
            [name.removeprefix("base_model.model.") for name in names], next(iter(settings.adapters.values()), {})
        )

    def fits(self, model: nn.Module) -> bool:
        """Whether the run's decoder layers have the same path in `model`."""
        paths = {path for name in self.trained for path in re.findall(r"^(.*?)\.\d+\.", name)}
        return bool(self.trained) and paths <= {name for name, _ in model.named_modules()}

    def trains(self, modules: list[str]) -> bool:
        return not self.trained or any(name.startswith(tuple(f"{each}." for each in modules)) for name in self.trained)

    def lora_targets(self) -> dict[str, object]:
        """Keywords for `LoraConfig`. Without a record they are peft's own choice, which such a run was given."""
        return {"target_modules": "all-linear"} | {key: self.adapter[key] for key in _TARGETS if key in self.adapter}
