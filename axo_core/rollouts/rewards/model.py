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
from axo_core.data.chat.messages import Message, Tool
from axo_core.data.chat.tools import read_tools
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

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        prompt_ids: Sequence[object] | None = None,
        tools: Sequence[object] | None = None,
    ) -> list[float]:
        """`prompt_ids` and `tools` are the data's columns, if it has them."""
        absent = [None] * len(prompts)
        rows = zip(prompts, completions, prompt_ids or absent, tools or absent, strict=True)
        scorer, scores = self._sharing_scorer(), []
        with untouched(self.model):
            for prompt, group in groupby(rows, key=lambda row: row[0]):
                texts = [self._tokens(prompt, text, ids is not None, read_tools(each)) for _, text, ids, each in group]
                scores.append(self._scores(texts, scorer))
        return torch.cat(scores).tolist()

    def _sharing_scorer(self) -> Scorer | None:
        """None for a model that cannot share prefixes, such as an encoder."""
        if score_layer(self.model) is None:
            return None
        if self._scorer is None or self._scorer.probed.change():
            self._scorer = Scorer(self.model)
        return None if self._scorer.why_no_trees() else self._scorer

    def _tokens(self, prompt: Text, completion: Text, has_ids: bool, tools: list[Tool] | None) -> list[int]:
        """As in training. A prompt that is text is a user's turn, unless the policy got it as tokens."""
        if isinstance(prompt, str) and isinstance(completion, str) and (has_ids or not self.tokenizer.chat_template):
            return list(self.tokenizer.encode(prompt + completion))
        turns = [*_as_turns(prompt, "user"), *_as_turns(completion, "assistant")]
        return list(self.tokenizer.apply_chat_template(turns, tools=tools, return_dict=False))

    def _scores(self, texts: list[list[int]], scorer: Scorer | None) -> Tensor:
        device = device_of(self.model)
        if scorer is not None:
            rows = [{"input_ids": ids} for ids in texts]
            batch = with_last_tokens(PackedCollator()(rows), getattr(text_config(self.model), "pad_token_id", None))
            batch = send_to_device(batch, device)
            with suppress(PackingError):  # at this length, the model treats a text in a way that depends on the row
                return response_sums(scorer.score(self.model, batch, ScoreRequest(False)).values, batch)[:, 1, 0]
        alone = (torch.tensor([ids], device=device) for ids in texts)
        results = [self.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, 0] for ids in alone]
        return torch.stack(results).float()


def _as_turns(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text
