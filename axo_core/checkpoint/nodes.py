"""`save_on_each_node`: which node writes to each disk, and DeepSpeed's checkpoints where a disk lacks some shards."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from accelerate import PartialState
from accelerate.utils import gather_object

from axo_core.parallel.ranks import wait_without_limit


def on_each_node(action: Callable[[], None]) -> None:
    """Call `action` on rank 0, and then on the other nodes' first ranks, which may share its disk. All ranks wait."""
    state = PartialState()
    for my_turn in (state.is_main_process, state.is_local_main_process and not state.is_main_process):
        if my_turn:
            action()
        wait_without_limit()


def another_node_writes(run_dir: Path) -> bool:
    """Whether this node's first rank shares `run_dir` with a node that saves. Two at once would garble their files.

    All ranks must ask together. The node that makes a marker folder writes, and rank 0 tries first.
    """
    shared_name = gather_object([uuid4().hex])[0]
    marker, made = run_dir / f"_writer-{shared_name}", False

    def claim() -> None:
        nonlocal made
        with suppress(FileExistsError):
            marker.mkdir(parents=True)
            made = True

    on_each_node(claim)
    if made:
        marker.rmdir()
    return PartialState().is_local_main_process and not made


def refuse_fsdp_on_several(saves_here: bool) -> None:
    """For FSDP with `save_on_each_node`. All ranks must call this together."""
    if sum(gather_object([saves_here])) > 1:
        raise ValueError(
            "save_on_each_node cannot go with FSDP on several nodes: no node would hold a checkpoint that it can "
            "resume. Put output_dir on a shared disk and leave the option out, or use DeepSpeed."
        )


def use_own_disk(engine: Any, another_writes: bool) -> None:
    """Make a DeepSpeed engine load what it saves with `use_node_local_storage`.

    It writes the file `latest` on rank 0 alone, and asks for every rank's shard although it reads only its own.
    """
    if not engine.use_node_local_storage():
        return
    load, all_shards = engine.load_checkpoint, engine._get_all_zero_checkpoint_names

    def load_checkpoint(folder: str, tag: str | None = None, **options: object) -> object:
        if tag is None and not any(Path(folder).glob("latest*")):
            tag = max(Path(folder).glob("global_step*")).name
        return load(folder, tag, **options)

    def shards(folder: str, tag: str, bf16: bool) -> object:
        found = all_shards(folder, tag, bf16)
        if found or engine.zero_elastic_checkpoint():
            return found
        own, ranks = engine._get_zero_ckpt_name(folder, tag), engine.loaded_checkpoint_dp_world_size
        names = engine._get_mp_rank_zero_checkpoint_names(folder, tag, engine.checkpoint_mp_rank, ranks, bf16)
        return [name if name == own else None for name in names] if own in names and Path(own).exists() else None

    engine.load_checkpoint, engine._get_all_zero_checkpoint_names = load_checkpoint, shards
    if another_writes and not engine.zero_optimization_partition_weights():  # under ZeRO 3 each rank has its own file
        engine.save_non_zero_checkpoint = False
