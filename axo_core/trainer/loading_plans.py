"""From training arguments to how a loader lays out its batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum, auto

from axo_core.batch.seeding import data_seed
from axo_core.batch.stream import NO_LIMIT, StreamSettings
from axo_core.objectives.base import Objective
from axo_core.parallel.ranks import Ranks
from axo_core.trainer.arguments import AxolotlTrainingArguments


class Purpose(Enum):
    TRAINING = auto()
    EVALUATION = auto()
    PREDICTION = auto()  # it needs one row of logits a sample


# The signatures of the sampler hooks are fixed, so this carries the purpose across a subclass's code.
_purpose = ContextVar("purpose", default=Purpose.TRAINING)
current_purpose = _purpose.get


@contextmanager
def loading_for(purpose: Purpose) -> Iterator[None]:
    token = _purpose.set(purpose)
    try:
        yield
    finally:
        _purpose.reset(token)


def packs(args: AxolotlTrainingArguments, is_eval: bool) -> bool:
    """Whether a packing sampler chooses the samples of each row."""
    if not is_eval:
        return args.sample_packing
    is_asked = args.sample_packing if args.eval_sample_packing is None else args.eval_sample_packing
    return is_asked and current_purpose() is not Purpose.PREDICTION


def is_segmented(args: AxolotlTrainingArguments, objective: Objective, is_eval: bool) -> bool:
    """Whether the batches are packed ones, whoever chooses their samples."""
    if not is_eval:
        return objective.counts_groups or args.trains_on_segments
    needs_whole_rows = objective.counts_groups or args.sequence_parallel_degree > 1
    return packs(args, is_eval) or (needs_whole_rows and current_purpose() is not Purpose.PREDICTION)


def resized(args: AxolotlTrainingArguments, batch_size: int | None) -> dict[str, int]:
    """What another batch size changes in a packing sampler's arguments."""
    if batch_size is None:
        return {}
    return (
        {"batch_size": batch_size}
        if args.multipack_real_batches
        else {"batch_max_len": batch_size * args.max_seq_length}
    )


def stream_settings(
    args: AxolotlTrainingArguments, objective: Objective, ranks: Ranks, is_eval: bool, batch_size: int
) -> StreamSettings:
    if not is_eval and (args.tree_packing or args.keep_together):
        raise ValueError("tree_packing and keep_together plan on the whole dataset, which a stream does not give.")
    bins = batch_size if args.multipack_real_batches else 1
    settings = StreamSettings(
        max_seq_length=args.max_seq_length,
        capacity=args.max_seq_length * batch_size // bins,
        bins=bins,
        strategy=args.excess_length_strategy,
        bin_size=args.sample_packing_bin_size,
        buffer_size=args.sample_packing_group_size,
        sequential=args.sample_packing_sequentially or args.curriculum_sampling,
        drop_last=args.dataloader_drop_last and not is_eval,
        seed=data_seed(args),
        replicas=ranks.dp_size,
        replica=ranks.dp_rank,
        workers=args.dataloader_num_workers,
        pairs=objective.pairs,
    )
    is_packed = args.sample_packing or args.pretraining
    if is_eval and args.eval_sample_packing is not None:
        is_packed = args.eval_sample_packing
    if is_packed:
        return settings
    # Groups or sequence parallelism alone: a batch is the next `batch_size` samples, and only groups are limited.
    limit = args.max_seq_length if objective.counts_groups else NO_LIMIT
    return replace(
        settings,
        max_seq_length=limit,
        capacity=NO_LIMIT,
        bins=1,
        bin_size=batch_size,
        buffer_size=None,
        sequential=True,
    )
