"""Tells the ranks that sample together that a `rollout_func` has failed on one, which they would otherwise wait for.

They call the roll before each joint call of a sampler, and once when the function is over. So a rank that has failed
answers whichever roll call the others come to next.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from axo_core.overrides import carrying

logger = logging.getLogger(__name__)
_LEAST_PATIENCE = 60.0  # seconds
_NO_LIMIT = timedelta(days=20).total_seconds()
_is_watched: ContextVar[bool] = ContextVar("is_watched", default=False)
_roll_calls = count()


class PeerFailed(BaseException):
    """It has to pass through the user's function, whatever that catches."""


def meet_peers() -> None:
    """Before a call that takes all ranks."""
    if _is_watched.get() and _has_any_failed(False, _NO_LIMIT):
        raise PeerFailed


def after_meeting_peers(function: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        meet_peers()
        return function(*args, **kwargs)

    return call


@dataclass
class Lockstep:
    """`_longest` is the most seconds that the function has taken for a prompt, on the slowest rank."""

    _longest: float = 0.0

    @contextmanager
    def watching(self, prompts: int) -> Iterator[None]:
        """Around the function, on all ranks. If it fails on another, this one raises `PeerFailed`.

        `prompts` are the most that a rank has. An evaluation may have far more than a step.
        """
        start = time.monotonic()
        try:
            with carrying(_is_watched, True):
                yield
        except Exception as error:
            self._report(error, max(_LEAST_PATIENCE, 3 * self._longest * prompts))
            raise
        if _has_any_failed(False, _NO_LIMIT):
            raise PeerFailed
        self._longest = max(self._longest, (time.monotonic() - start) / max(1, prompts))

    def _report(self, error: Exception, patience: float) -> None:
        """A collective cannot be called off. If the others are in one, all that is left is to end the job."""
        logger.error("Rank %d: %s", dist.get_rank(), error)
        try:
            _has_any_failed(True, patience)
        except dist.DistStoreError:
            raise RuntimeError(
                f"{error} The other ranks have not answered in {patience:.0f} seconds, and may be waiting for this one "
                "inside the model, so no checkpoint can be saved."
            ) from error


def _has_any_failed(has_failed: bool, seconds: float) -> bool:
    store, ranks = dist.distributed_c10d._get_default_store(), dist.get_world_size()
    key = f"axo_core/roll_call/{next(_roll_calls)}"
    failures, arrived = divmod(store.add(key, 1 + has_failed * (ranks + 1)), ranks + 1)
    if arrived == ranks:
        store.set(f"{key}/failures", str(failures))
    store.wait([f"{key}/failures"], timedelta(seconds=seconds))
    return int(store.get(f"{key}/failures")) > 0
