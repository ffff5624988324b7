"""Decides whether a run starts or continues, and keeps it from overwriting an earlier one."""

import os
from pathlib import Path

from accelerate.utils import gather_object

from axo_core.checkpoint.checkpointer import check_free, newest_on_all_ranks, verify_on_all_ranks
from axo_core.checkpoint.final_save import finish_saves
from axo_core.checkpoint.folders import checkpoints_in
from axo_core.checkpoint.manifest import has_weights
from axo_core.checkpoint.nodes import on_each_node as in_turn_on_each_node
from axo_core.cli.run_config import RunConfig, read_run_config, stored_settings
from axo_core.options import OptionValues

_RESUME = "resume_from_checkpoint"


def claim(output_dir: str) -> None:
    """Refuse a folder that cannot be written or is in use, and complete a final save that was killed there."""
    folder = Path(output_dir)
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"Cannot write to output_dir {output_dir}: {nearest} is not a writable folder.")
    check_free(folder)
    in_turn_on_each_node(lambda: finish_saves(folder))


def finished_run(output_dir: str, given: OptionValues) -> RunConfig | None:
    """For a requeued job that left no checkpoint: the record of its run, if that has saved its model.

    All ranks must ask together. A run that is to push is never taken for finished, since its push may have failed.
    """
    folder = Path(output_dir)
    if str(given.get(_RESUME)).lower() != "auto" or given.get("push_to_hub"):
        return None
    record = read_run_config(folder) if has_weights(folder) and not checkpoints_in(folder) else None
    if record is not None and record["settings"] | {_RESUME: None} != stored_settings(given) | {_RESUME: None}:
        record = None
    records: list[RunConfig | None] = gather_object([record])
    return records[0]


def holds_a_model(output_dir: str) -> ValueError:
    return ValueError(f"{output_dir} already holds a model, which would be overwritten. Choose another --output_dir.")


def checkpoint_to_resume(output_dir: str, resume: bool | str | None, on_each_node: bool = False) -> str | None:
    """The checkpoint to pass to `train`, or None for a new run."""
    folder = Path(output_dir)
    checkpoints = checkpoints_in(folder)
    newest_wanted = resume is True or str(resume).lower() == "auto"
    newest = newest_on_all_ranks(folder, on_each_node) if newest_wanted else None
    if newest:
        return str(newest)
    if resume is True:
        raise FileNotFoundError(
            f"{output_dir} has no whole checkpoint to resume. --resume_from_checkpoint auto starts a run if so."
        )
    named = Path(resume).expanduser() if resume and not newest_wanted else None
    if named is not None:
        if not named.is_dir():
            raise FileNotFoundError(f"There is no checkpoint {resume}. Name its folder, or use auto for the newest.")
        if named.resolve() == folder.resolve() or checkpoints_in(named):
            raise ValueError(f"{resume} is a run's folder. Name a checkpoint in it, or use auto for the newest.")
        try:
            verify_on_all_ranks(named, on_each_node)
        except ValueError as damage:
            raise ValueError(f"Cannot resume from {resume}: {damage}. Use auto for the newest whole one.") from None
        if named.resolve().parent == folder.resolve():
            return str(named)

    if checkpoints and newest_wanted:
        raise ValueError(f"No checkpoint in {output_dir} is whole. Move them away to start again, or set output_dir.")
    if checkpoints:
        raise ValueError(
            f"{output_dir} holds the checkpoints of an earlier run. Continue that run with "
            "--resume_from_checkpoint auto, or choose another --output_dir."
        )
    if has_weights(folder):
        raise holds_a_model(output_dir)
    return None if named is None else str(named)
