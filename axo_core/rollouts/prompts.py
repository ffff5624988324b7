"""A dataset as the prompts to complete: each one's tokens, and what a reward function is told of its row."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

import datasets
import numpy as np
from transformers import PreTrainedTokenizerBase

from axo_core.batch.dataset import Rows, is_stream
from axo_core.data.arrow import as_python
from axo_core.data.chat.messages import Chat, is_empty
from axo_core.data.chat.template import Template, resolve_template
from axo_core.data.chat.tools import read_tools
from axo_core.data.chat.turns import as_turns
from axo_core.data.example import NewRow, Row, Tokens
from axo_core.data.media.spans import SPANS, ImageSpan, spans_of
from axo_core.data.prompts import ids_before_answer, prompt_ids
from axo_core.data.vocabulary import Vocabulary
from axo_core.rollouts.agents.openings import Openings
from axo_core.rollouts.users_code import RolloutError


class Prompts:
    """All rows are tokenised and checked when it is made, so that a bad one stops a run before its first step.

    A row's tokens are its `prompt_ids`, or else its `prompt` under the chat template, or else those of its `input_ids`
    that come before its last answer.

    Args:
        name: the dataset's, for messages.
        limit: the most tokens in a prompt with a completion of `max_completion_length`.
        openings: what makes the tokens instead, if the model may call tools.
    """

    def __init__(
        self,
        dataset: Rows,
        name: str,
        tokenizer: PreTrainedTokenizerBase,
        limit: int | None,
        max_completion_length: int,
        vocabulary: Vocabulary | None = None,
        openings: Openings | None = None,
    ) -> None:
        if is_stream(dataset):
            raise ValueError(f"{name} is a stream, but prompts are counted and numbered ahead. Give a dataset.")
        if len(dataset) == 0:
            raise ValueError(f"{name} is empty.")
        self.dataset, self.name, self.tokenizer = dataset, name, tokenizer
        self.limit, self.openings, self._vocabulary = limit, openings, vocabulary
        self.ids: list[Tokens] = []
        self.spans: list[list[ImageSpan]] = []
        self.columns: dict[str, None] = {}  # those that any row has, in order
        template = cache(partial(_own_template, tokenizer))
        rows = dataset if isinstance(dataset, datasets.Dataset) else map(dataset.__getitem__, range(len(dataset)))
        for index, row in enumerate(rows):
            try:
                self.ids.append(self._tokens(row, template))
            except ValueError as error:
                raise ValueError(f"Row {index:,} of {name}: {error}") from None
            self.spans.append(spans_of(row))
            self.columns |= dict.fromkeys(row)
            if row.get("prompt") is None:
                self.columns["prompt_ids"] = None
        self.columns.pop("prompt", None)
        self._check_room(limit, max_completion_length)
        if vocabulary is not None:
            vocabulary.check_dataset([{"input_ids": ids} for ids in self.ids], name)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_images(self) -> bool:
        return SPANS in self.columns

    def row(self, index: int) -> NewRow:
        """With `prompt` and all `columns`. A prompt that the row has only as tokens is their text."""
        given = self.dataset[index]
        row = {name: as_python(given.get(name)) for name in ("prompt", *self.columns)}
        if row["prompt"] is None:
            row["prompt"] = self.tokenizer.decode(self.ids[index], skip_special_tokens=True)
            row["prompt_ids"] = self.ids[index].tolist()
        elif isinstance(row["prompt"], list):  # Arrow gives each turn the keys of all others
            row["prompt"] = [{key: value for key, value in turn.items() if value is not None} for turn in row["prompt"]]
        return row

    def check_sampled(self, sequences: Iterable[list[int]]) -> None:
        """An outside sampler may have another tokenizer, and a teacher fewer tokens."""
        try:
            if self._vocabulary is not None:
                self._vocabulary.check_dataset([{"input_ids": ids} for ids in sequences], "the rollouts")
        except ValueError as error:
            raise RolloutError(str(error)) from None

    def _tokens(self, row: Row, template: Callable[[bool], Template]) -> Tokens:
        if not isinstance(row, Mapping):
            raise ValueError(f'it is a {type(row).__name__}. Give each prompt a row, as in {{"prompt": "2 + 2?"}}.')
        if self.openings is not None:
            return self.openings.tokens(row)
        if row.get("prompt_ids") is not None:
            ids = np.asarray(row["prompt_ids"])
            if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
                raise ValueError("its prompt_ids must be a list of one or more token ids.")
            return ids.astype(np.int32)
        if row.get("prompt") is not None:
            chat = Chat(as_turns(as_python(row["prompt"]), "user", "prompt"), read_tools(row.get("tools")), 0)
            if all(map(is_empty, chat.messages)):
                raise ValueError("its prompt is empty. Remove the row.")
            return prompt_ids(chat, template(bool(chat.tools)))
        if row.get("input_ids") is not None:
            return ids_before_answer(row)
        raise ValueError(
            f"it has no `prompt` or `prompt_ids`; its columns are {', '.join(row)}. Rename the column, or make such "
            "rows with prepare_dataset(..., prompts_only=True)."
        )

    def _check_room(self, limit: int | None, max_completion_length: int) -> None:
        if limit is None:
            return
        too_long = [index for index, ids in enumerate(self.ids) if len(ids) + max_completion_length > limit]
        if too_long:
            raise ValueError(
                f"The prompt in row {too_long[0]:,} of {self.name} has {len(self.ids[too_long[0]]):,} tokens, which "
                f"leaves no room for max_completion_length={max_completion_length} in {limit:,} tokens "
                f"(max_seq_length, or the model's context). {len(too_long):,} prompt(s) are too long. Lower "
                "max_completion_length, or drop them: with max_seq_length in prepare_dataset, or in axo train with "
                "excess_length_strategy: drop."
            )


def _own_template(tokenizer: PreTrainedTokenizerBase, has_tools: bool) -> Template:
    return Template(tokenizer, resolve_template(tokenizer, tools=has_tools))
