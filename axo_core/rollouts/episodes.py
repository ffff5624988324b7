"""An episode: what was sampled for a prompt, in one turn or many, with the context that each token was sampled in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

from axo_core.data.chat.messages import Message
from axo_core.rollouts.decoding.generation import Completion


@dataclass
class Branch:
    """One sequence from its first token. Those that `is_sampled` marks were drawn after just the tokens before them."""

    token_ids: list[int]
    is_sampled: list[bool]


@dataclass
class Episode:
    """It has one branch, unless a chat template has rewritten earlier turns.

    Attributes:
        logprobs: the sampler's own, for each sampled token. NaN where it has given none.
        finished: whether the last turn ends in a stop token.
        turns: the assistant's and the tools', if the model could call any.
        events: how often it has called a tool, and met each kind of failure.
    """

    prompt_ids: list[int]
    branches: list[Branch] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False
    turns: list[Message] = field(default_factory=list)
    events: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, prompt_ids: Sequence[int], completion: Completion) -> "Episode":
        """One of a single turn."""
        episode = cls(list(prompt_ids))
        episode.add(prompt_ids, completion)
        return episode

    @property
    def sampled_ids(self) -> list[int]:
        return [token for branch in self.branches for token in compress(branch.token_ids, branch.is_sampled)]

    def add(self, context: Sequence[int], completion: Completion) -> None:
        """A turn goes on with the last branch if that is how its context begins, and otherwise forks."""
        last = self.branches[-1].token_ids if self.branches else None
        if last is None or list(context[: len(last)]) != last:
            self.branches.append(Branch([], []))
        branch = self.branches[-1]
        given = context[len(branch.token_ids) :]
        branch.token_ids += [*given, *completion.token_ids]
        branch.is_sampled += [False] * len(given) + [True] * len(completion.token_ids)
        self.logprobs += completion.logprobs
        self.finished = completion.finished
