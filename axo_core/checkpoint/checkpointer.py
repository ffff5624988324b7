"""Saves and restores whatever registers with it."""

from pathlib import Path
from typing import Protocol


class Stateful(Protocol):
    """Something that keeps files of its own in each checkpoint."""

    def save(self, folder: Path) -> None:
        """Write into the staged checkpoint. Called on each rank that saves, before the folder is sealed."""

    def restore(self, folder: Path) -> None:
        """Read the checkpoint being resumed. Called on all ranks, once the weights and the optimizer are loaded."""


class Checkpointer:
    def __init__(self) -> None:
        self._registered: dict[str, Stateful] = {}

    def register(self, name: str, stateful: Stateful) -> None:
        """Have `stateful` saved and restored from now on, in place of any other of this name."""
        self._registered[name] = stateful

    def save_registered(self, folder: Path) -> None:
        for stateful in self._registered.values():
            stateful.save(folder)

    def restore(self, folder: Path) -> None:
        for stateful in self._registered.values():
            stateful.restore(folder)
