"""The config and the tokenizer of a foreign config's model, on which some of the other tools' defaults depend."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase


@dataclass
class BaseModel:
    """Each part is read when it is first needed, and is None if it cannot be. No code of the model's is run."""

    name: str | None
    revision: str | None

    @cached_property
    def config(self) -> PreTrainedConfig | None:
        return cast(PreTrainedConfig | None, self._read(AutoConfig))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return cast(PreTrainedTokenizerBase | None, self._read(AutoTokenizer))

    def unchecked(self, question: str) -> str:
        """Why a question about the model stays open, and how to close it."""
        return f"{self.name} cannot be read here, so it is not known whether {question}. Convert where it can be read"

    def _read(self, auto_class: type[AutoConfig | AutoTokenizer]) -> object:
        try:
            return auto_class.from_pretrained(
                os.path.expanduser(self.name or ""), revision=self.revision, trust_remote_code=False
            )
        except (OSError, ValueError):
            return None
