"""Checkpoints that appear whole or not at all, and that hold whatever has been registered."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from accelerate import PartialState
from accelerate.utils import gather_object
from filelock import FileLock, Timeout

from axo_core.checkpoint import folders, nodes
from axo_core.checkpoint.final_save import finish_saves
from axo_core.checkpoint.manifest import MANIFEST, hash_own_files, seal, verify
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.writes import FailedWriteError, explaining_failed_write
from axo_core.parallel.ranks import failing_together, give_up_next_wait, wait_without_limit

logger = logging.getLogger(__name__)
LOCK = "_lock"


class BetweenStepsError(ValueError):
    """Bad input that all ranks meet together, outside any step. The run is whole, and is saved before it fails."""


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
        """Keep any other run out of `run_dir`, or raise on all ranks if one is in it.

        The operating system holds the lock, so a killed run leaves none. filelock keeps forked workers from holding it.
        """
        is_first = PartialState().is_main_process
        with ExitStack() as held:
            with failing_together():
                if is_first:
                    held.callback(_acquire(run_dir).release)
            if saves_here and not is_first:
                with suppress(ValueError):  # this node shares its disk with the one that has the lock
                    held.callback(_acquire(run_dir).release)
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
        except BaseException as error:
            # The other ranks may be inside any collective of the save, so this one cannot tell them. Its exit does.
            if isinstance(error, FailedWriteError):
                shutil.rmtree(staged.parent, ignore_errors=True)
            give_up_next_wait()
            raise
        self.saved_step = step
        return target

    def rotate(self, newest: Path, limit: int | None, best: str | None = None) -> None:
        """Follows each `save`: delete what it has replaced, and all checkpoints but `limit`. The `best` one stays."""
        if self._publishes:
            folders.rotate(newest, limit, best)
            folders.tidy(newest.parent)
        wait_without_limit()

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
        """Each rank hashes its own shards, and then rank 0 seals.

        Another node that then finds no manifest has a disk of its own, and seals its copy.
        """

        def seal_unless_sealed() -> None:
            has_unsealed_copy = staged.is_dir() and not (staged / MANIFEST).exists()
            has_own_disk = has_unsealed_copy and not self.shares_disk
            self._publishes = ranks.is_main_process or has_own_disk
            if self._publishes:
                folders.adopt_early_files(staged, target, self._earlier_files)
                later = [folder for other, folder in folders.checkpoints_in(target.parent).items() if other > step]
                seal(staged, supersedes=later, hashed=hashed)

        ranks = PartialState()
        own = hash_own_files(staged, ranks.process_index)
        wait_without_limit()
        hashed = dict(gather_object(list(own.items())))
        nodes.on_each_node(seal_unless_sealed)
        if self._publishes:
            folders.publish(staged, target)
        wait_without_limit()


def _way_out_of_a_full_disk(run_dir: Path) -> str:
    previous = next(folders.whole_checkpoints(run_dir, warn=False), None)
    way_out = f"resume from {previous[1]}, which is intact" if previous else "start again"
    return f"Make room, counting one checkpoint more than save_total_limit, and {way_out}."


def newest_on_all_ranks(run_dir: Path, on_each_node: bool) -> Path | None:
    """The newest whole checkpoint. With `save_on_each_node`, a kill can leave one on some nodes only."""
    warn, below = PartialState().is_local_main_process, float("inf")
    while True:
        step, folder = next(folders.whole_checkpoints(run_dir, below, warn), (-1, run_dir))
        steps = gather_object([step])
        if max(steps) < 0:
            return None
        if min(steps) < 0:
            raise ValueError(
                f"There is no whole checkpoint in {run_dir} on every node (without a shared disk, set "
                "save_on_each_node). Leave out resume_from_checkpoint to start anew."
            )
        if min(steps) < max(steps):
            if step > min(steps) and warn:
                logger.warning("Skipping %s: it is not whole on every node.", folder.name)
            below = min(steps) + 1
            continue
        try:
            verify_on_all_ranks(folder, on_each_node)
        except DamagedCheckpointError as damage:
            if warn:
                logger.warning("Skipping the damaged %s: %s.", folder.name, damage)
            below = step
        else:
            return folder


def verify_on_all_ranks(folder: Path, on_each_node: bool, needed: Callable[[str], bool] = bool) -> None:
    """Raise on every rank unless the `needed` files are whole. Each is read by one rank of those that share a disk."""
    state = PartialState()
    # Every rank gathers, since `on_each_node` is false on a node that leaves saving to another.
    ranks_on_node = max(gather_object([state.local_process_index])) + 1
    reader = state.local_process_index if on_each_node else state.process_index
    readers = ranks_on_node if on_each_node else state.num_processes
    with failing_together():
        try:
            if not folder.is_dir():
                raise FileNotFoundError(f"There is no checkpoint folder at {folder}.")
            verify(folder, needed, reader, readers)
        finally:
            wait_without_limit()  # one rank's share may be a single file of any size


def check_free(run_dir: Path) -> None:
    """Raise now what `Checkpointer.holding` would raise later."""
    with failing_together():
        if PartialState().is_main_process and (run_dir / LOCK).exists():
            _acquire(run_dir).release()


def _acquire(run_dir: Path) -> FileLock:
    lock = FileLock(run_dir / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(
            f"Another run is training in {run_dir}. Wait for it to end, or choose another output_dir."
        ) from None
    return lock
