"""The state of named random generators, stored as JSON so that loading it runs no code."""

import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import IterableDataset

from axo_core.checkpoint.records import DamagedCheckpointError, Record, read_record, write_record

Generator: TypeAlias = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
States: TypeAlias = dict[str, Record]

# The stock Trainer's own file covers the other accelerators.
_OTHER_DEVICES = ("mps", "xpu")


def check_generator(name: str, generator: object) -> None:
    if not isinstance(name, str):
        raise ValueError(f"A generator's name must be a string, not {name!r}.")
    if not isinstance(generator, Generator) or isinstance(generator, random.SystemRandom):
        raise ValueError(
            f"Generator {name!r} is a {type(generator).__name__}, whose state cannot be saved. "
            "Use a torch.Generator, a numpy Generator or RandomState, or a random.Random."
        )


def save_generators(
    folder: Path, rank: int, generators: Mapping[str, Generator], device: torch.device, read_ahead: States | None
) -> None:
    content: Record = {"generators": {name: _state_of(generator) for name, generator in generators.items()}}
    if read_ahead is not None:
        content["read_ahead"] = read_ahead
    if device.type in _OTHER_DEVICES:
        content[device.type] = torch.get_device_module(device).get_rng_state(device).tolist()
    if generators or len(content) > 1:
        write_record(folder / f"generators_{rank}.json", content)


def load_generators(folder: Path, rank: int, device: torch.device) -> tuple[Record, States | None]:
    """Restore the device's generator. Returns the named states for `restore`, and the `read_ahead` that was saved."""
    path = folder / f"generators_{rank}.json"
    if not path.exists():
        return {}, None
    content = read_record(path, generators=dict)
    if device.type in content:
        torch.get_device_module(device).set_rng_state(torch.tensor(content[device.type], dtype=torch.uint8), device)
    return content["generators"], content.get("read_ahead")


def host_states(generators: Mapping[str, Generator]) -> States:
    """The states of the global generators that loading a batch may draw from, and of the named ones."""
    groups = {"global": _host_generators(), "named": generators}
    return {key: {name: _state_of(generator) for name, generator in group.items()} for key, group in groups.items()}


def restore_host_states(generators: Mapping[str, Generator], states: States) -> None:
    for key, group in (("global", _host_generators()), ("named", generators)):
        for name in group.keys() & states[key].keys():
            restore(name, group[name], states[key][name])


def _host_generators() -> Mapping[str, Any]:
    return {"python": random, "numpy": np.random.mtrand._rand, "torch": torch.default_generator}


def restore(name: str, generator: Generator, state: Any) -> None:
    try:
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        else:
            version, words, gauss = state
            generator.setstate((version, tuple(words), gauss))
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise DamagedCheckpointError(
            f"The saved state of generator {name!r} does not fit a {type(generator).__name__} ({error}). "
            "Register the kind of generator that the saved run had, or use another name."
        ) from None


def _state_of(generator: Generator) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return _plain(generator.get_state(legacy=False))
    return generator.getstate()


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


class ReadAhead:
    """Stands in for a loader's collator, to keep the draws of a random collator or dataset exact on a resume.

    accelerate's loader reads one batch ahead, so the first batch after a checkpoint was made before it, from earlier
    states. `before_last_batch` is None if making that batch drew nothing.
    """

    def __init__(self, collator: Callable[[object], object], generators: Mapping[str, Generator]) -> None:
        self.collator, self._generators = collator, generators
        self.before_last_batch: States | None = None
        self._noted: States | None = None
        self._after_replay: States | None = None

    @classmethod
    def install(cls, loader: object, generators: Mapping[str, Generator]) -> Self | None:
        """Put one in `loader`, if that reads ahead in this process."""
        if not isinstance(loader, DataLoaderShard) or loader.num_workers or isinstance(loader.dataset, IterableDataset):
            return None
        collator = loader.collate_fn.collator if isinstance(loader.collate_fn, cls) else loader.collate_fn
        loader.base_dataloader.collate_fn = watcher = cls(collator, generators)
        return watcher

    def note(self) -> None:
        """Call this just before batches are fetched."""
        self._noted = host_states(self._generators)

    def replay(self, loader: object, before: States) -> bool:
        """Have `loader` make its first batch from `before`, and then go on from the states as they are now."""
        if not isinstance(loader, DataLoaderShard) or loader.collate_fn is not self:
            return False
        loader.base_dataloader.generator = torch.Generator()  # so that starting it draws nothing
        self._after_replay = host_states(self._generators)
        restore_host_states(self._generators, before)
        return True

    def __call__(self, rows: object) -> object:
        batch = self.collator(rows)
        if self._after_replay is not None:
            restore_host_states(self._generators, self._after_replay)
            self._after_replay = None
        before = self._noted
        self.note()
        self.before_last_batch = None if before == self._noted else before
        return batch
