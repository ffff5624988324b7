"""A run's settings as flat JSON values, without its secrets."""

import dataclasses
import math
import os
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from axo_core.monitoring.text import as_number, encodable
from axo_core.redaction import HIDDEN, environment_secrets, is_secret, without_assigned_secrets, without_secrets

_DEEPEST = 8


class Settings:
    """The arguments under their own names, then `model/...` and `peft/...`, with nested keys joined by `/`."""

    def __init__(
        self, args: TrainingArguments, model: object = None, extra: Mapping[str, object] | None = None
    ) -> None:
        self._secrets = environment_secrets()
        self.values: dict[str, object] = {}
        sources = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(args) if field.init}
        sources |= extra or {}
        config, adapters = getattr(model, "config", None), getattr(model, "peft_config", None)
        if config is not None:
            sources["model"] = config
            sources["model/name_or_path"] = getattr(config, "name_or_path", None) or None
        if adapters:
            sources["peft"] = next(iter(adapters.values())) if len(adapters) == 1 else adapters
        self._flatten("", self._plain(sources, 0))
        self.values.pop("model/_name_or_path", None)
        self.name = self.scrub(args.run_name or Path(args.output_dir or ".").resolve().name)

    def scrub(self, text: object) -> str:
        """`text` without the settings' secrets, or anything else that looks like one."""
        return without_secrets(without_assigned_secrets(without_secrets(encodable(str(text)), self._secrets)))

    def _plain(self, value: object, depth: int, secret: bool = False) -> Any:
        """`value` in JSON's types. An unknown object gives only its type, since its repr could show anything."""
        if isinstance(value, Enum):
            value = value.value
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str | os.PathLike) or type(value).__name__ in ("dtype", "device"):
            if secret:
                self._secrets.add(str(value))
            return HIDDEN if secret else str(value)
        number = as_number(value)
        if number is not None:
            return HIDDEN if secret else number if math.isfinite(number) else str(number)
        if depth < _DEEPEST and isinstance(value, list | tuple | set | frozenset):
            items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
            return [self._plain(item, depth + 1, secret) for item in items]
        entries = _entries(value) if depth < _DEEPEST else None
        if entries is not None:
            return {str(k): self._plain(v, depth + 1, secret or is_secret(str(k))) for k, v in entries.items()}
        return f"<{type(value).__name__}>"

    def _flatten(self, prefix: str, entries: dict[str, object]) -> None:
        for key, value in entries.items():
            if isinstance(value, dict) and value:
                self._flatten(f"{prefix}{key}/", value)
            else:
                self.values[self.scrub(prefix + key)] = self._scrubbed(value)

    def _scrubbed(self, value: object) -> object:
        if isinstance(value, list):
            return [self._scrubbed(item) for item in value]
        if isinstance(value, dict):
            return {self.scrub(key): self._scrubbed(item) for key, item in value.items()}
        return self.scrub(value) if isinstance(value, str) else value


def _entries(value: object) -> Mapping[object, object] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if hasattr(value, "to_dict"):
        try:
            return dict(value.to_dict())
        except Exception:  # somebody else's object; describing it must not stop the run
            return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None
