"""`generate`: several completions of each prompt, which do not depend on what else is in the batch."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from axo_core.devices import to_device
from axo_core.model.probes.tools import untouched
from axo_core.model.structure import (
    base_model,
    context_length,
    is_causal,
    is_sharded,
    model_name,
    text_config,
    unwrapped,
)
from axo_core.parallel.ranks import Ranks, failing_together
from axo_core.rollouts.decoding.batches import CACHED_TOKENS, Group, plan_batches
from axo_core.rollouts.decoding.decoders import Decoder, attention_hooked
from axo_core.rollouts.decoding.lockstep import meet_peers
from axo_core.rollouts.decoding.prefix_tree import Indices, Prompt
from axo_core.rollouts.decoding.probe import choose_decoder, require_numbers
from axo_core.rollouts.decoding.projections import direct_projections
from axo_core.rollouts.decoding.token_choice import Sampling, stream_key

# To learn which sequences have finished is a host sync, so an accelerator is asked only now and then.
_STEPS_BETWEEN_LOOKS = {"cpu": 1}
_STEPS_ON_ACCELERATOR = 16
_FILLER = (0, 0)  # the prompt of a rank that has nothing left to sample
T = TypeVar("T")


@dataclass(frozen=True)
class Completion:
    """One sampled continuation of a prompt.

    Attributes:
        token_ids: the new tokens, with the stop token.
        logprobs: each token's log-probability at the temperature (at 1 if greedy), before top-p or top-k.
        finished: whether it ends in a stop token. Otherwise it met `max_new_tokens`.
    """

    token_ids: list[int]
    logprobs: list[float]
    finished: bool


def generate(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    num_generations: int = 8,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    stop_token_ids: Iterable[int] | None = None,
    seed: int | Sequence[int] = 0,
    *,
    max_cached_tokens: int = CACHED_TOKENS,
    ranks: Ranks | None = None,
) -> list[list[Completion]]:
    """Sample `num_generations` completions of each prompt. The model's weights and mode are left as they were.

    Args:
        prompts: lists of token ids.
        temperature: 0 is greedy.
        stop_token_ids: by default the model's own. With an empty list, every completion runs to the limit.
        seed: one integer, or one for each prompt. Equal prompts with equal seeds get equal completions.
        max_cached_tokens: the most tokens whose keys and values are held at once. Further prompts wait.
        ranks: those over which the model is sharded, by default the whole job. All of them must call this together,
            each with its own prompts or with none. A model that is not sharded needs no other rank.
    """
    model = unwrapped(model)
    ranks = ranks_in_lockstep(model, ranks)
    if ranks.size > 1:
        meet_peers()
    with failing_together() if ranks.size > 1 else nullcontext():
        if not is_causal(model):
            raise ValueError(f"generate needs a causal language model, and {model_name(model)} is not one.")
        _check_counts(
            num_generations=num_generations, max_new_tokens=max_new_tokens, max_cached_tokens=max_cached_tokens
        )
        sampling = Sampling(temperature, top_p, top_k)
        checked = [_checked_prompt(model, prompt, index, max_new_tokens) for index, prompt in enumerate(prompts)]
        seeds = _seeds(seed, len(checked))
        stops = (
            own_stop_tokens(model) if stop_token_ids is None else _token_ids(model, stop_token_ids, "stop_token_ids")
        )
    limits = ranks.gather([max_new_tokens])
    if len(set(limits)) > 1:
        raise ValueError(f"The ranks of a sharded model ask for {limits} new tokens. Give all one max_new_tokens.")
    if not ranks.any(bool(checked)):
        return []

    groups: list[list[Completion]] = [[] for _ in checked]
    copies = 1 if temperature == 0 else num_generations
    loop = TokenLoop(sampling, stops, frozenset([max_new_tokens]), ranks)
    with decoding(model, max(map(len, checked), default=0) + max_new_tokens, ranks) as kind:
        batches = plan_batches(checked, copies, max_new_tokens, kind, max_cached_tokens)
        for batch in loop.in_lockstep(batches, model, kind):
            for index, completion in sample_batch(model, kind, loop, batch, seeds):
                groups[index].append(completion)

    check_logprobs(model, chain.from_iterable(groups), ranks)
    return [group * (num_generations // copies) for group in groups]


def own_stop_tokens(model: nn.Module) -> tuple[int, ...]:
    """The tokens at which transformers' `generate` would stop."""
    stops = getattr(getattr(base_model(model), "generation_config", None), "eos_token_id", None)
    if stops is None:
        stops = getattr(text_config(model), "eos_token_id", None)
    return (stops,) if isinstance(stops, int) else tuple(stops or ())


@contextmanager
def decoding(model: nn.Module, longest: int, ranks: Ranks) -> Iterator[type[Decoder]]:
    """Sets the model up to decode sequences of at most `longest` tokens, and gives the kind of decoder that suits."""
    with untouched(model), attention_hooked(model), _resharded_afterwards(model):
        kind = choose_decoder(model, longest, ranks)
        with direct_projections(model):
            yield kind


@dataclass(frozen=True)
class TokenLoop:
    """Draws a batch's tokens. `rooms` are the limits on new tokens that any sequence has, on any of the `ranks`."""

    sampling: Sampling
    stops: tuple[int, ...]
    rooms: frozenset[int]
    ranks: Ranks

    @property
    def steps(self) -> int:
        """The most that a decoder takes."""
        return max(self.rooms) - 1

    def run(self, decoder: Decoder, stream_keys: list[int], rooms: list[int]) -> list[Completion]:
        results = zip(*self._decode(decoder, stream_keys, np.array(rooms)), rooms, strict=True)
        return [self._completion(tokens[:room], logprobs[:room]) for tokens, logprobs, room in results]

    def in_lockstep(self, batches: Sequence[T], model: nn.Module, kind: Callable[..., Decoder]) -> Iterator[T]:
        """This rank's batches. After them it decodes one sequence, for as long as another rank has any."""
        waiting = list(batches)
        while self.ranks.any(bool(waiting)):
            if waiting:
                yield waiting.pop(0)
            else:
                self.run(kind(model, [_FILLER], np.zeros(1, np.int64), self.steps), [0], [0])

    def _decode(
        self, decoder: Decoder, stream_keys: list[int], rooms: Indices
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Each sequence's tokens and their log-probabilities. What follows a stop token or its room means nothing."""
        device, count, limit = decoder.device, len(stream_keys), self.steps + 1
        interval = _STEPS_BETWEEN_LOOKS.get(device.type, _STEPS_ON_ACCELERATOR)
        all_tokens = torch.zeros(limit, count, dtype=torch.long, device=device)
        all_logprobs = torch.zeros(limit, count, dtype=torch.float32, device=device)
        keys, stops = (to_device(np.array(values, dtype=np.int64), device) for values in (stream_keys, self.stops))
        live = torch.arange(count, device=device)
        stopped = torch.zeros(count, dtype=torch.bool, device=device)

        logits = decoder.prefill()
        for step in range(limit):
            tokens, logprobs = self.sampling.choose(logits, keys, step)
            all_tokens[step].index_copy_(0, live, tokens)
            all_logprobs[step].index_copy_(0, live, logprobs)
            stopped |= (tokens[:, None] == stops).any(1)
            drawn = step + 1
            if drawn == limit:
                break
            if drawn % interval == 0 or drawn in self.rooms:  # a sequence must not run past the model's context
                rows = np.flatnonzero(~stopped.cpu().numpy() & (rooms > drawn))
                if not self.ranks.any(len(rows) > 0):
                    break
                if not len(rows):  # one stays, since the other ranks need this one's part of the weights
                    rows = np.array([rooms.argmax()])
                if len(rows) < len(live):
                    decoder.keep(rows)
                    index, rooms = to_device(rows, device), rooms[rows]
                    tokens, keys, live, stopped = (x.index_select(0, index) for x in (tokens, keys, live, stopped))
            logits = decoder.step(tokens)
        return all_tokens.T.tolist(), all_logprobs.T.tolist()

    def _completion(self, tokens: list[int], logprobs: list[float]) -> Completion:
        length = next((index + 1 for index, token in enumerate(tokens) if token in self.stops), None)
        return Completion(tokens[:length], logprobs[:length], finished=length is not None)


def sample_batch(
    model: nn.Module, kind: Callable[..., Decoder], loop: TokenLoop, batch: list[Group], seeds: list[int]
) -> Iterator[tuple[int, Completion]]:
    """The batch's completions, each with the index of its prompt."""
    sequences = [(group, number) for group in batch for number in group.numbers]
    owners = np.repeat(np.arange(len(batch)), [len(group.numbers) for group in batch])
    decoder = kind(model, [group.prompt for group in batch], owners, loop.steps)
    keys = [stream_key(seeds[group.place], group.prompt, number) for group, number in sequences]
    completions = loop.run(decoder, keys, [loop.steps + 1] * len(keys))
    return zip((group.place for group, _ in sequences), completions, strict=True)


def check_logprobs(model: nn.Module, completions: Iterable[Completion], ranks: Ranks) -> None:
    logprobs = (logprob for completion in completions for logprob in completion.logprobs)
    require_numbers(model, all(map(math.isfinite, logprobs)), ranks)


def ranks_in_lockstep(model: nn.Module, ranks: Ranks | None) -> Ranks:
    """The ranks that must make the same calls of the model."""
    if not is_sharded(model):
        return Ranks()
    return ranks or Ranks(dist.get_rank(), dist.get_world_size())


@contextmanager
def _resharded_afterwards(model: nn.Module) -> Iterator[None]:
    """FSDP2 keeps some weights gathered for a backward pass, and they would miss the next update."""
    yield
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} is {count!r}. Pass a whole number of at least 1.")


def _checked_prompt(model: nn.Module, prompt: Sequence[int], index: int, new_tokens: int) -> Prompt:
    token_ids = _token_ids(model, prompt, f"prompt {index}")
    if not token_ids:
        raise ValueError(f"prompt {index} is empty. Give it at least one token, such as the one that begins a text.")
    context = context_length(model.config)
    if context is not None and len(token_ids) + new_tokens > context:
        raise ValueError(
            f"prompt {index} has {len(token_ids):,} tokens, which leaves no room for {new_tokens:,} new ones in the "
            f"model's context of {context:,}. Shorten the prompt, or ask for fewer new tokens."
        )
    return token_ids


def _token_ids(model: nn.Module, values: Iterable[int], name: str) -> tuple[int, ...]:
    try:
        token_ids = tuple(map(operator.index, values.tolist() if isinstance(values, torch.Tensor) else values))
    except TypeError:
        raise ValueError(
            f"{name} is {values!r:.60}, and not a list of token ids. Encode text with the model's tokenizer."
        ) from None
    embeddings = base_model(model).get_input_embeddings()
    vocabulary = getattr(embeddings, "num_embeddings", None) or text_config(model).vocab_size
    for token in token_ids:
        if not 0 <= token < vocabulary:
            raise ValueError(
                f"{name} has the token id {token}, but the model's ids are 0 to {vocabulary - 1}. Use the model's own "
                "tokenizer, and leave out padding."
            )
    return token_ids


def _seeds(seed: int | Sequence[int], prompts: int) -> list[int]:
    try:
        seeds = [operator.index(each) for each in (seed if isinstance(seed, Iterable) else [seed] * prompts)]
    except TypeError:
        raise ValueError(f"seed is {seed!r:.60}. Pass an integer, or a list with one for each prompt.") from None
    if len(seeds) != prompts:
        raise ValueError(f"seed has {len(seeds)} entries for {prompts} prompts. Pass one integer, or one a prompt.")
    return seeds
