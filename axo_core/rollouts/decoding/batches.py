"""Deals the sequences to be sampled into batches that each fit the cache. The later ones wait.

The bounds are fixed numbers, and not what memory happens to be free, so that a resumed run has the same batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from axo_core.data.layouts import common_length
from axo_core.rollouts.decoding.decoders import Decoder
from axo_core.rollouts.decoding.prefix_tree import Prompt

CACHED_TOKENS = 32768
MOST_PREFILL_TOKENS = 8000  # in one forward pass, unless a single prompt is longer
_MOST_SEQUENCES = 256  # each has a few vectors as long as the vocabulary


class Group(NamedTuple):
    """The completions with these `numbers`, of the caller's prompt at `place`."""

    place: int
    prompt: Prompt
    numbers: range


@dataclass
class _Batch:
    groups: list[Group] = field(default_factory=list)
    sequences: int = 0
    prompt_tokens: int = 0  # each shared one counted once


def plan_batches(
    prompts: Sequence[Prompt], copies: int, new_tokens: int, kind: type[Decoder], cached_tokens: int
) -> list[list[Group]]:
    """Prompts go in the order that puts shared prefixes, or else equal lengths, side by side."""
    order = sorted(range(len(prompts)), key=lambda at: (0 if kind.shares_prefixes else len(prompts[at]), prompts[at]))
    batches: list[_Batch] = []
    for index in order:
        prompt = prompts[index]
        if kind.shares_prefixes:
            fitting = (cached_tokens - len(prompt)) // new_tokens
        else:
            fitting = cached_tokens // (len(prompt) + new_tokens)
        size = max(1, min(fitting, _MOST_SEQUENCES))
        for first in range(0, copies, size):
            group = Group(index, prompt, range(first, min(first + size, copies)))
            joined = _joined(batches[-1], group, new_tokens, kind, cached_tokens) if batches else None
            if joined is None:
                batches.append(_Batch([group], len(group.numbers), len(prompt)))
            else:
                batches[-1] = joined
    return [batch.groups for batch in batches]


def _joined(batch: _Batch, group: Group, new_tokens: int, kind: type[Decoder], cached_tokens: int) -> _Batch | None:
    """The batch with this further group, if that fits."""
    previous, length = batch.groups[-1].prompt, len(group.prompt)
    if not kind.mixes_lengths and length != len(previous):
        return None
    sequences = batch.sequences + len(group.numbers)
    if kind.shares_prefixes:
        prompt_tokens = batch.prompt_tokens + length - common_length(previous, group.prompt)
        cached = prompt_tokens + sequences * new_tokens
    else:  # all are padded to this prompt, which is the longest
        prompt_tokens = (len(batch.groups) + 1) * length
        cached = sequences * (length + new_tokens)
    prefills_too_much = prompt_tokens > max(MOST_PREFILL_TOKENS, length)
    if sequences > _MOST_SEQUENCES or prefills_too_much or cached > cached_tokens:
        return None
    return _Batch([*batch.groups, group], sequences, prompt_tokens)
