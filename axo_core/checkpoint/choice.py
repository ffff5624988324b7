"""All ranks choose one checkpoint to load, and share the work of checking its files."""

import logging
from collections.abc import Callable
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object

from axo_core.checkpoint.folders import whole_checkpoints
from axo_core.checkpoint.manifest import check_contents, check_sizes
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.parallel.groups import failing_together

logger = logging.getLogger(__name__)


def newest_on_all_ranks(run_dir: Path, on_each_node: bool) -> Path | None:
    """The newest whole checkpoint. With `save_on_each_node`, a kill can leave one on some nodes only."""
    warn, below = PartialState().is_local_main_process, float("inf")
    while True:
        step, folder = next(whole_checkpoints(run_dir, below, warn), (-1, run_dir))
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
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no checkpoint folder at {folder}.")
        check_sizes(folder, needed)
        check_contents(folder, needed, reader, readers)
