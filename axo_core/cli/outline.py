"""What `axo train` says as a run starts: its layout, its steps and what is fused, and which of that looks wrong."""

import logging
import math
import sys

import torch
from datasets import Dataset
from transformers import TrainerCallback, TrainerState, TrainingArguments

from axo_core.batch.batch import Batch
from axo_core.batch.dataset import get_dataset_lengths
from axo_core.batch.samplers import row_capacity
from axo_core.data.layouts import layout_of
from axo_core.data.media.images import Images
from axo_core.data.vocabulary import is_readable
from axo_core.loss.runner import Runner
from axo_core.model.capabilities import Capabilities
from axo_core.model.structure import context_length
from axo_core.names import plural
from axo_core.packing import MultipackBatchSampler
from axo_core.trainer.feeding import names_images
from axo_core.trainer.trainer import AxolotlTrainer

logger = logging.getLogger(__name__)
_FEW_STEPS = 20


class Outline(TrainerCallback):
    """A model that cannot be probed before its first step has its lines on layout and fusion after that step."""

    def __init__(self, trainer: AxolotlTrainer) -> None:
        self.trainer = trainer
        self._waits_for_probes = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *more: object, **kwargs: object) -> None:
        if args.process_index != 0:
            return
        trainer, runner = self.trainer, self.trainer._runner
        print(f"Steps: {_steps(trainer)}.", file=sys.stderr)
        if not runner.has_engine:
            runner.refresh(_like_a_batch(trainer))
        may_be_probed = runner.fuses or not runner.why_plain(runner.model)
        self._waits_for_probes = may_be_probed and runner.model not in runner.probed.scorers
        if not self._waits_for_probes:
            self._state_the_layout()
        _warn_of_few_steps(trainer)
        _warn_of_long_samples(trainer)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self._waits_for_probes:
            self._waits_for_probes = False
            self._state_the_layout()

    def _state_the_layout(self) -> None:
        print(f"Layout: {_layout(self.trainer)}.", _fusion(self.trainer), sep="\n", file=sys.stderr)


def _like_a_batch(trainer: AxolotlTrainer) -> Batch:
    """A padded batch with those of the data's columns that decide whether it stays padded."""
    has_positions = "position_ids" in (getattr(trainer.train_dataset, "column_names", None) or ())
    names = ["input_ids", "labels", *(["position_ids"] if has_positions else [])]
    batch = Batch(dict.fromkeys(names, torch.zeros(1, 2, dtype=torch.long)))
    if names_images(trainer.train_dataset):
        batch.update(images=Images({}), image_ids=batch.input_ids)
    return Batch() if trainer._trains_on_segments else batch


def _why_padded(trainer: AxolotlTrainer) -> str | None:
    runner = trainer._runner
    if not trainer._trains_on_segments:
        return runner.why_padded(_like_a_batch(trainer))
    if trainer.args.padding_free is False:
        return runner.why_plain(runner.model)
    scorer = runner.probed.scorers.get(runner.model)
    return scorer.capabilities.shares_prefixes.reason if scorer and trainer._counts_groups else None


def _layout(trainer: AxolotlTrainer) -> str:
    args, sampler = trainer.args, _packing_sampler(trainer)
    if sampler is not None:
        kind = "packed with shared prefixes" if args.tree_packing else "packed"
        layout = f"{kind}, in rows of up to {sampler.batch_max_len:,} tokens"
    elif args.sample_packing or args.pretraining:
        layout = "packed as the data is read"
    else:
        reason = _why_padded(trainer)
        layout = f"padded ({reason})" if reason else "each micro-batch in one row, with no padding"
        if not reason and trainer._has_own_loss and not trainer._trains_on_segments:
            layout += ", unless the trainer's own loss asks for logits"
    degree = args.sequence_parallel_degree
    return layout if degree == 1 else f"{layout}; {degree} ranks share each row"


def _steps(trainer: AxolotlTrainer) -> str:
    """The samples and tokens are those of all ranks, on average."""
    args, total = trainer.args, trainer.state.max_steps
    table, sampler = _table(trainer), _packing_sampler(trainer)
    batches = args.gradient_accumulation_steps * trainer._ranks.dp_size
    rows = batches * args.train_batch_size
    if trainer._get_objective().is_online:
        return f"{total:,}, each of {plural(rows, 'prompt')} × {plural(args.num_generations, 'completion')}"
    if table is None:
        if args.sample_packing or args.pretraining:
            tokens = batches * row_capacity(args.max_seq_length, args.train_batch_size)
            return f"{total:,}, each of about {tokens:,} tokens"
        return f"{total:,}, each of {plural(rows, 'sample')}"
    if sampler is None:
        lengths = get_dataset_lengths(table)
        samples: float = min(rows, len(table))
    elif not len(sampler):  # a resumed epoch has nothing left to measure
        return f"{total:,}"
    else:
        lengths = sampler.lengths[sampler.samples_in(len(sampler))]
        samples = len(lengths) / math.ceil(len(sampler) / args.gradient_accumulation_steps)
    return f"{total:,}, each of about {plural(round(samples), 'sample')} and {samples * lengths.mean():,.0f} tokens"


def _fusion(trainer: AxolotlTrainer) -> str:
    runner = trainer._runner
    scorer = runner.probed.scorers.get(runner.model)
    capabilities = None if scorer is None else scorer.capabilities
    obstacle = _why_loss_is_not_fused(runner, capabilities)
    if obstacle is not None:
        loss = f"not the loss ({obstacle})"
    else:
        loss = "the loss, unless the trainer's own asks for logits" if trainer._has_own_loss else "the loss"
    if capabilities is None:
        layers = "no layers"
    elif capabilities.fused_layers:
        layers = "all layers"
    else:
        layers = f"{'some' if capabilities.fused_modules else 'no'} layers ({capabilities.fused_layers.reason})"
    return f"Fused: {loss}; {layers}."


def _why_loss_is_not_fused(runner: Runner, capabilities: Capabilities | None) -> str | None:
    if runner.demands.fused_loss is False:
        return "fused_loss is false"
    if runner.demands.needs_logits:
        return f"{runner.demands.needs_logits} needs logits"
    if not runner.fuses:
        return f"{runner.why_plain(runner.model)}, so it needs fused_loss: true"
    if capabilities is None:
        return "the trainer calls the model itself"
    if runner.objective.is_cross_entropy and capabilities.shifts_labels and not capabilities.plain_loss:
        return capabilities.plain_loss.reason
    return capabilities.fused_head.reason


def _warn_of_few_steps(trainer: AxolotlTrainer) -> None:
    args, steps = trainer.args, trainer.state.max_steps
    if args.sample_packing and args.max_steps <= 0 and steps < _FEW_STEPS:
        logger.warning(
            "Packing leaves only %s, since the batch size then counts units of %s tokens "
            "and not samples. For more, lower per_device_train_batch_size, gradient_accumulation_steps or "
            "max_seq_length, raise num_train_epochs, or set sample_packing: false.",
            plural(steps, "optimizer step"),
            f"{row_capacity(args.max_seq_length):,}",
        )


def _warn_of_long_samples(trainer: AxolotlTrainer) -> None:
    table, context = _table(trainer), context_length(trainer.model.config)
    if table is None or context is None or "position_ids" in table.column_names:  # such a row holds several samples
        return
    if trainer._get_objective().is_online:  # a prompt without room has been refused
        return
    lengths = layout_of(table[0]).dataset_lengths(table).max(axis=0)
    if lengths.max() > context:
        logger.warning(
            "The model's context of %s tokens is too short for %s; the longest has %s. Set max_seq_length: %d to drop "
            "such samples, with excess_length_strategy: truncate to cut them, or extend the context with RoPE scaling "
            "in model_init_kwargs.",
            f"{context:,}",
            plural(int((lengths > context).sum()), "sample"),
            f"{lengths.max():,}",
            context,
        )


def _table(trainer: AxolotlTrainer) -> Dataset | None:
    """The training data, if it can be measured without running any code of the user's."""
    data = trainer.train_dataset
    return data if isinstance(data, Dataset) and is_readable(data) and "length" in data.column_names else None


def _packing_sampler(trainer: AxolotlTrainer) -> MultipackBatchSampler | None:
    sampler = getattr(trainer.callback_handler.train_dataloader, "batch_sampler", None)
    return sampler if isinstance(sampler, MultipackBatchSampler) else None
