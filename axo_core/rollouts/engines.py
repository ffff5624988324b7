"""What samples an episode's next turn: the model itself, or vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import nn

from axo_core.model.patches.attention_hooks import place_limit
from axo_core.model.structure import text_config
from axo_core.parallel.ranks import Ranks
from axo_core.rollouts.decoding.batches import CACHED_TOKENS, plan_batches
from axo_core.rollouts.decoding.continuing import ContinuingDecoder, Trace
from axo_core.rollouts.decoding.decoders import Decoder, SharedPrefixDecoder
from axo_core.rollouts.decoding.generation import Completion, TokenLoop, check_logprobs, decoding
from axo_core.rollouts.decoding.prefix_tree import Prompt
from axo_core.rollouts.decoding.token_choice import Sampling, stream_key


class Request(NamedTuple):
    """A turn of at most `room` tokens, for the episode with this `number` among those of its prompt's `seed`."""

    context: Prompt
    room: int
    seed: int
    number: int
    trace: Trace | None = None


class Turn(NamedTuple):
    completion: Completion
    trace: Trace | None = None


class Engine(Protocol):
    @property
    def ranks(self) -> Ranks:
        """Those that must call `complete` together, each with its own requests or with none."""

    def waves(self, contexts: Sequence[Prompt], room: int) -> list[list[int]]:
        """The indices of episodes that begin with these contexts, in sets that can be in progress together."""

    def complete(self, requests: Sequence[Request]) -> list[Turn]: ...


@dataclass(frozen=True)
class OwnEngine:
    """Samples as `generate` does. A model that cannot share prefixes computes each turn's context again."""

    model: nn.Module
    sampling: Sampling
    stops: tuple[int, ...]
    ranks: Ranks

    def waves(self, contexts: Sequence[Prompt], room: int) -> list[list[int]]:
        return _batches(contexts, room, SharedPrefixDecoder)

    def complete(self, requests: Sequence[Request]) -> list[Turn]:
        rooms = frozenset(self.ranks.gather([request.room for request in requests]))
        if not rooms:
            return []
        loop, contexts = TokenLoop(self.sampling, self.stops, rooms, self.ranks), [each.context for each in requests]
        longest = max((len(each.context) + each.room for each in requests), default=max(rooms))
        turns: dict[int, Turn] = {}
        with decoding(self.model, longest, self.ranks) as kind:
            # Where a token's place in the row matters, only the bounds of `plan_batches` keep that row short enough.
            continues = kind is SharedPrefixDecoder and place_limit(text_config(self.model)) is None
            whole = [sorted(range(len(contexts)), key=contexts.__getitem__)] if contexts else []
            batches = whole if continues else _batches(contexts, max(rooms), kind)
            for batch in loop.in_lockstep(batches, self.model, kind):
                sampled = self._sample([requests[at] for at in batch], loop, None if continues else kind)
                turns.update(zip(batch, sampled, strict=True))
        check_logprobs(self.model, (turn.completion for turn in turns.values()), self.ranks)
        return [turns[at] for at in range(len(requests))]

    def _sample(self, batch: list[Request], loop: TokenLoop, kind: type[Decoder] | None) -> list[Turn]:
        """`batch` is sorted by context. Without a `kind`, each turn goes on from its trace and leaves a new one."""
        numbers = {context: at for at, context in enumerate(dict.fromkeys(each.context for each in batch))}
        prompts, owners = list(numbers), np.array([numbers[each.context] for each in batch])
        keys = [stream_key(each.seed, each.context, each.number) for each in batch]
        rooms = [each.room for each in batch]
        if kind is not None:
            return list(map(Turn, loop.run(kind(self.model, prompts, owners, loop.steps), keys, rooms)))
        decoder = ContinuingDecoder(self.model, prompts, owners, loop.steps, [each.trace for each in batch])
        completions = loop.run(decoder, keys, rooms)
        return [Turn(each, decoder.trace(at, each.token_ids)) for at, each in enumerate(completions)]


def _batches(contexts: Sequence[Prompt], room: int, kind: type[Decoder]) -> list[list[int]]:
    return [[group.place for group in batch] for batch in plan_batches(contexts, 1, room, kind, CACHED_TOKENS)]
