"""Draws each sequence's next token, from random numbers that depend only on the sequence and the step.

A token is the winner of two exponential races: one between blocks of the vocabulary, and one within the winning block.
That takes 2√V random numbers where one race over V tokens takes V. A search in the cumulative probabilities would take
only one, but rounding shifts all of its V boundaries, so that another batch would far more often give another token.
"""

import hashlib
import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor
from torch.nn import functional

# The constants of SplitMix64, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_FIRST_CANDIDATES = 256


def stream_key(seed: int, prompt: tuple[int, ...], number: int) -> int:
    """Names the random numbers of one completion. It fits an int64."""
    digest = hashlib.blake2b(repr((seed, prompt, number)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen. Top-k comes before top-p, and each keeps the tokens that tie with its last one."""

    temperature: float
    top_p: float
    top_k: int

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature is {self.temperature}. Pass a positive number, or 0 for greedy decoding.")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}. Pass a number above 0 and at most 1, which keeps every token.")
        if not isinstance(self.top_k, Integral) or self.top_k < 0:
            raise ValueError(f"top_k is {self.top_k!r}. Pass a number of tokens, or 0 to keep every token.")

    def choose(self, logits: Tensor, keys: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Each row's token and its log-probability, given `logits` [rows, vocabulary] and stream `keys` [rows]."""
        logits = logits.float()
        if self.temperature not in (0, 1):
            logits = logits / self.temperature
        probabilities = logits.softmax(-1)
        is_greedy = self.temperature == 0
        tokens = logits.argmax(-1) if is_greedy else _draw(self._truncated(probabilities), keys, step)
        return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log()

    def _truncated(self, probabilities: Tensor) -> Tensor:
        if 0 < self.top_k < probabilities.shape[1]:
            least = probabilities.topk(self.top_k).values[:, -1:]
            probabilities = probabilities * (probabilities >= least)
        if self.top_p < 1:
            probabilities = probabilities * (probabilities >= _least_in_nucleus(probabilities, self.top_p))
        return probabilities


def _least_in_nucleus(weights: Tensor, share: float) -> Tensor:
    """The least of the fewest `weights` [rows, vocabulary] that add up to `share` of their row, as [rows, 1]."""
    vocabulary = weights.shape[1]
    needed = share * weights.sum(-1, keepdim=True)
    # Sorting a whole vocabulary is slow on a CPU. Elsewhere, asking whether a part suffices would be a host sync.
    candidates = _FIRST_CANDIDATES if weights.is_cpu else vocabulary
    while True:
        largest = weights.topk(min(candidates, vocabulary)).values
        is_short = largest.cumsum(-1) < needed
        if candidates >= vocabulary or not is_short[:, -1].any():
            return largest.gather(1, is_short[:, :-1].sum(-1, keepdim=True))
        candidates *= 16


def _draw(weights: Tensor, keys: Tensor, step: int) -> Tensor:
    """A token for each row, in proportion to `weights` [rows, vocabulary]."""
    rows, vocabulary = weights.shape
    width = 2 ** math.ceil(math.log2(vocabulary) / 2)
    if vocabulary % width:
        weights = functional.pad(weights, (0, -vocabulary % width))
    blocks = weights.reshape(rows, -1, width)
    count = blocks.shape[1] + width
    block_times, token_times = _exponentials(keys, step * count, count).split([blocks.shape[1], width], 1)
    block = (blocks.sum(-1) / block_times).argmax(-1)
    within_block = blocks.gather(1, block.view(rows, 1, 1).expand(rows, 1, width))[:, 0]
    tokens: Tensor = block * width + (within_block / token_times).argmax(-1)
    return tokens.clamp_(max=vocabulary - 1)  # NaN may win anywhere


def _exponentials(keys: Tensor, first: int, count: int) -> Tensor:
    """The numbers `first` to `first + count` of each key's stream, [rows, count]. All are positive and finite."""
    bits = keys[:, None] + torch.arange(first, first + count, device=keys.device) * _INCREMENT
    for shift, factor in _ROUNDS:
        shifted = _low_bits(bits >> shift, 64 - shift)  # torch's shift repeats the sign
        bits = (bits ^ shifted) * factor
    # An unlikely token wins only with a tiny number, and floats are dense near zero.
    uniform = _low_bits(bits, 63).float() * 2.0**-63
    return -torch.log1p(-uniform.clamp_(2.0**-63, 1 - 2.0**-24))


def _low_bits(values: Tensor, count: int) -> Tensor:
    return values & torch.tensor(2**count - 1, device="cpu")
