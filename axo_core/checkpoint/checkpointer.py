"""Checkpoints that appear whole or not at all, and that hold whatever has been registered."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from accelerate import PartialState

from axo_core.checkpoint import folders, nodes
from axo_core.checkpoint.choice import newest_on_all_ranks, verify_on_all_ranks
from axo_core.checkpoint.final_save import finish_saves
from axo_core.checkpoint.lock import owning
from axo_core.checkpoint.manifest import MANIFEST, seal
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.writes import FailedWriteError, explaining_failed_write


class Stateful(Protocol):
    """Something that keeps files of its own in each checkpoint."""

    def save(self, folder: Path) -> None:
        """Write into the staged checkpoint. Called on each rank that saves, before the folder is sealed."""

    def restore(self, folder: Path) -> None:
        """Read the checkpoint being resumed. Called on all ranks, once the weights and the optimizer are loaded."""


class Checkpointer:
    """Stages, seals, publishes, rotates, chooses and restores the checkpoints of a run.

    All ranks must call its methods together, but for `register` and the two questions about a shared disk.
    `saves_here` is true where what all ranks have alike is written: on rank 0, or on the first rank of each node.
    """

    holds_folder = False
    is_staging = False  # true while `save` has its `write` running
    saved_step = -1  # that of the last checkpoint which this run has published
    _left_to_another_node: Path | None = None  # the run's folder, if this node shares it with one that saves
    _publishes = False  # whether this rank looks after its disk's copy of the run's folder

    def __init__(self) -> None:
        self._registered: dict[str, Stateful] = {}
        self._earlier_files: set[folders.Stamp] = set()

    def register(self, name: str, stateful: Stateful) -> None:
        """Have `stateful` saved and restored from now on, in place of any other of this name."""
        self._registered[name] = stateful

    @contextmanager
    def holding(self, run_dir: Path, saves_here: bool) -> Iterator[None]:
        """Keep any other run out of `run_dir`."""
        with owning(run_dir, saves_here):
            self.holds_folder = True
            try:
                yield
            finally:
                self.holds_folder = False

    @contextmanager
    def running(self, run_dir: Path, saves_here: bool, on_each_node: bool = False) -> Iterator[None]:
        """Around a run: agree on who writes to each disk and, if the folder is held, clear what a kill has left."""
        shares_disk = on_each_node and nodes.another_node_writes(run_dir)
        self._left_to_another_node = run_dir.resolve() if shares_disk else None
        self.saved_step = -1
        cleans_up = self.holds_folder and saves_here and not shares_disk
        if cleans_up:
            finish_saves(run_dir)
        if PartialState().is_local_main_process:
            self._earlier_files = folders.existing_files(run_dir)
        yield
        if cleans_up:  # a run that saved no checkpoint has not tidied yet
            folders.tidy(run_dir)

    @property
    def shares_disk(self) -> bool:
        """Whether this is the first rank of a node that leaves the saving to another."""
        return self._left_to_another_node is not None

    def is_left_to_another_node(self, folder: Path) -> bool:
        """Whether this node must not write `folder`, because one that shares its disk does."""
        return self._left_to_another_node is not None and folder.resolve().is_relative_to(self._left_to_another_node)

    def choose(self, run_dir: Path, named: Path | None = None, on_each_node: bool = False) -> Path:
        """The checkpoint to resume: the `named` one, or else the newest in `run_dir`. It is whole on every node."""
        try:
            if named is not None:
                verify_on_all_ranks(named, on_each_node)
        except DamagedCheckpointError as damage:
            raise DamagedCheckpointError(
                f"Cannot resume from {named}: {damage}. Name another checkpoint, or pass "
                "resume_from_checkpoint=True (to axo train, auto) for the newest whole one."
            ) from None
        chosen = named or newest_on_all_ranks(run_dir, on_each_node)
        if chosen is None:
            raise ValueError(
                f"There is no whole checkpoint in {run_dir}. Leave out resume_from_checkpoint to start anew."
            )
        return chosen

    def restore(self, folder: Path) -> None:
        """Hand the checkpoint to whatever is registered, in the order of registration."""
        for stateful in self._registered.values():
            stateful.restore(folder)

    def save(self, run_dir: Path, step: int, write: Callable[[Path], None], saves_here: bool) -> Path:
        """Make the checkpoint of `step`, and return it. `write` puts this rank's part into the folder that it gets."""
        target = folders.checkpoint_of(run_dir, step)
        staged = folders.checkpoint_of(run_dir / folders.STAGING, step)
        try:
            with explaining_failed_write(target, lambda: _way_out_of_a_full_disk(run_dir)):
                nodes.on_each_node(lambda: folders.tidy(run_dir))
                self._stage(staged, write, saves_here)
                self._seal_and_publish(staged, target, step)
        except FailedWriteError:
            # The other ranks may be inside any collective of the save, so this one cannot tell them. Its exit does.
            shutil.rmtree(staged.parent, ignore_errors=True)
            raise
        self.saved_step = step
        return target

    def rotate(self, newest: Path, limit: int | None, best: str | None = None) -> None:
        """Follows each `save`: delete what it has replaced, and all checkpoints but `limit`. The `best` one stays."""
        if self._publishes:
            folders.rotate(newest, limit, best)
            folders.tidy(newest.parent)
        PartialState().wait_for_everyone()

    def _stage(self, staged: Path, write: Callable[[Path], None], saves_here: bool) -> None:
        self.is_staging = True
        try:
            write(staged)
        finally:
            self.is_staging = False
        if saves_here:
            for stateful in self._registered.values():
                stateful.save(staged)

    def _seal_and_publish(self, staged: Path, target: Path, step: int) -> None:
        """Rank 0 seals first. Another node that then finds no manifest has a disk of its own, and seals its copy."""

        def seal_unless_sealed() -> None:
            has_unsealed_copy = staged.is_dir() and not (staged / MANIFEST).exists()
            has_own_disk = has_unsealed_copy and not self.shares_disk
            self._publishes = ranks.is_main_process or has_own_disk
            if self._publishes:
                folders.adopt_early_files(staged, target, self._earlier_files)
                later = [folder for other, folder in folders.checkpoints_in(target.parent).items() if other > step]
                seal(staged, supersedes=later)

        ranks = PartialState()
        ranks.wait_for_everyone()
        nodes.on_each_node(seal_unless_sealed)
        if self._publishes:
            folders.publish(staged, target)
        ranks.wait_for_everyone()


def _way_out_of_a_full_disk(run_dir: Path) -> str:
    previous = next(folders.whole_checkpoints(run_dir, warn=False), None)
    way_out = f"resume from {previous[1]}, which is intact" if previous else "start again"
    return f"Make room, counting one checkpoint more than save_total_limit, and {way_out}."
