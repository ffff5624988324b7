"""A classifier with one label, as a reward function."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from axo_core.batch.collator import PackedCollator
from axo_core.batch.last_tokens import with_last_tokens
from axo_core.batch.sums import response_sums
from axo_core.data.chat.messages import Message
from axo_core.heads import score_layer
from axo_core.model.forward import Scorer, ScoreRequest
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.probes.tools import untouched
from axo_core.model.structure import device_of, text_config

Text = str | list[Message]


class RewardModel:
    """Each score is the model's on that text alone. A decoder computes a prompt once for all its completions."""

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase | None, name: str | None = None) -> None:
        path = model.config.name_or_path
        self.__name__ = os.path.basename((name or path).rstrip("/")) or type(model).__name__
        if model.config.num_labels != 1:
            raise ValueError(f"The reward model {self.__name__} has {model.config.num_labels} labels, and needs one.")
        if tokenizer is None and not path:
            raise ValueError(f"The reward model {self.__name__} needs its tokenizer. Pass reward_processing_classes.")
        self.model = model
        self.tokenizer: Any = AutoTokenizer.from_pretrained(path) if tokenizer is None else tokenizer
        self._scorer: Scorer | None = None

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        scorer, scores = self._sharing_scorer(), []
        with untouched(self.model):
            for _, group in groupby(zip(prompts, completions, strict=True), key=lambda each: each[0]):
                scores.append(self._scores([self._text(prompt + completion) for prompt, completion in group], scorer))
        return torch.cat(scores).tolist()

    def _sharing_scorer(self) -> Scorer | None:
        """None for a model that cannot share prefixes, such as an encoder."""
        if score_layer(self.model) is None:
            return None
        if self._scorer is None or self._scorer.probed.change():
            self._scorer = Scorer(self.model)
        return None if self._scorer.why_no_trees() else self._scorer

    def _text(self, whole: Text) -> str:
        return whole if isinstance(whole, str) else str(self.tokenizer.apply_chat_template(whole, tokenize=False))

    def _scores(self, texts: list[str], scorer: Scorer | None) -> Tensor:
        device = device_of(self.model)
        if scorer is not None:
            rows = [{"input_ids": ids} for ids in self.tokenizer(texts, add_special_tokens=False)["input_ids"]]
            batch = with_last_tokens(PackedCollator()(rows), getattr(text_config(self.model), "pad_token_id", None))
            batch = send_to_device(batch, device)
            with suppress(PackingError):  # at this length, the model treats a text in a way that depends on the row
                return response_sums(scorer.score(self.model, batch, ScoreRequest(False)).values, batch)[:, 1, 0]
        alone = (self.tokenizer(text, add_special_tokens=False, return_tensors="pt").to(device) for text in texts)
        return torch.stack([self.model(**inputs).logits[0, 0] for inputs in alone]).float()
