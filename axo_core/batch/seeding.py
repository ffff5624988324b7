"""Makes what samplers, datasets and collators draw depend on the data seed, and not on the state of the process."""

import random
from typing import Any

import numpy as np
import torch


def data_seed(args: Any) -> int:
    """The seed of everything about the data, from training arguments."""
    return int(args.seed if args.data_seed is None else args.data_seed)


def mixed_seed(*parts: int) -> int:
    """One 32-bit seed from several numbers."""
    return int(np.random.SeedSequence([part % 2**32 for part in parts]).generate_state(1)[0])


class OwnGenerators:
    """Inside `with`, the global Python, numpy and torch generators start from `seed`. Outside, they are untouched.

    Entered again, they go on from where they stopped.
    """

    def __init__(self, seed: int) -> None:
        self._states: Any = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed % 2**32).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        python, numpy, cpu = self._states
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
