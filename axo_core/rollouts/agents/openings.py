"""How an episode with tools begins: its row's prompt, the tools that this offers, and what the environment adds."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from axo_core.batch.seeding import OwnGenerators
from axo_core.data.arrow import as_python
from axo_core.data.chat.messages import Message, is_empty, unmarked
from axo_core.data.chat.tools import read_tools
from axo_core.data.chat.turns import as_turns
from axo_core.data.example import Row, Tokens
from axo_core.rollouts.agents.agent import Play
from axo_core.rollouts.agents.conversation import ChatFormat
from axo_core.rollouts.agents.tools import Toolbox
from axo_core.rollouts.engines import Request
from axo_core.rollouts.episodes import Episode
from axo_core.rollouts.users_code import RolloutError, blaming

NO_PROMPT: list[Message] = [{"role": "user", "content": ""}]  # for an environment to write in


class Openings:
    """`limit` is the most tokens in a prompt with `room` more."""

    def __init__(self, toolbox: Toolbox, tokenizer: PreTrainedTokenizerBase, room: int, limit: int | None) -> None:
        self.toolbox, self.room, self.limit = toolbox, room, limit
        self.chat = ChatFormat(tokenizer, has_tools=any(toolbox.schemas.values()))

    def tokens(self, row: Row) -> Tokens:
        """Those of the row's prompt with its tools, before an environment has added to it."""
        prompt, tools = self._prompt(row), self.toolbox.schemas[self.toolbox.name_for(row)]
        given = row.get("prompt_ids")
        if given is not None and not np.array_equal(
            given, self.chat.tokens(prompt, [], read_tools(row.get("tools")) or [])
        ):
            raise ValueError(
                "its prompt_ids are not what the tokenizer's chat template makes of its prompt, and each turn with "
                "tools is made by that template. Set tokenizer.chat_template, and remove the column."
            )
        return np.array(self.chat.tokens(prompt, [], tools), np.int32)

    def begin(self, rows: Sequence[Row], seeds: Sequence[int], copies: int) -> list[Play]:
        """The episodes of one row draw alike from the global generators as they are reset, and so get the same task."""
        with blaming("environment_factory"):
            workspaces = iter(self.toolbox.lend([self.toolbox.name_for(row) for row in rows for _ in range(copies)]))
        plays = []
        for row, seed in zip(rows, seeds, strict=True):
            *earlier, last = self._prompt(row)
            known: dict[str, list[int]] = {}
            for number, workspace in zip(range(copies), workspaces, strict=False):
                with blaming(f"{type(workspace.environment).__name__}.reset"), OwnGenerators(seed):
                    observation = workspace.reset({name: as_python(value) for name, value in row.items()})
                prompt = [*earlier, {**last, "content": last["content"] + observation}]
                tools = self.toolbox.schemas[workspace.name]
                if observation not in known:
                    known[observation] = self._checked(self.chat.tokens(prompt, [], tools))
                ids = known[observation]
                request = Request(tuple(ids), self.room, seed, number)
                plays.append(Play(prompt, tools, workspace, request, Episode(ids), ids))
        return plays

    def _prompt(self, row: Row) -> list[Message]:
        given, has_environments = row.get("prompt"), self.toolbox.has_environments
        if given is None and (not has_environments or row.keys() & {"prompt_ids", "input_ids"}):
            raise ValueError("it has no `prompt`. The tools are written into the prompt, so give it as turns or text.")
        turns = NO_PROMPT if given is None else list(map(unmarked, as_turns(as_python(given), "user", "prompt")))
        if not turns or (all(map(is_empty, turns)) and not has_environments):
            raise ValueError("its prompt is empty. Remove the row.")
        if turns[-1]["role"] == "assistant":
            raise ValueError("the prompt ends with the assistant's turn. Remove that, so that the model writes it.")
        return turns

    def _checked(self, ids: list[int]) -> list[int]:
        if self.limit is not None and len(ids) + self.room > self.limit:
            raise RolloutError(
                f"With what the environment's reset has returned, a prompt has {len(ids):,} tokens, which leaves no "
                f"room for max_completion_length={self.room} in {self.limit:,}. Return less, or lower that."
            )
        return ids
