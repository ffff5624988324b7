"""The text that `axo pack` prints."""

import os
import sys
from collections.abc import Sequence
from itertools import groupby
from types import SimpleNamespace

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from axo_core.batch.dataset import get_dataset_lengths
from axo_core.batch.samplers import packing_options
from axo_core.batch.trees import forest_of
from axo_core.cli.errors import printable
from axo_core.data.arrow import arrow_parts
from axo_core.data.example import Row
from axo_core.data.label_column import LABEL
from axo_core.data.layouts import GROUP, layout_of
from axo_core.data.length_limit import USUAL_LENGTH
from axo_core.data.media.spans import SPANS, spans_of
from axo_core.labels import IGNORE
from axo_core.names import plural
from axo_core.options import OptionValues
from axo_core.packing import MultipackBatchSampler
from axo_core.packing.checks import MAX_CAPACITY, checked_effort, whole_number
from axo_core.packing.compiled import Ints
from axo_core.packing.sampler import NoBatchError

_BARS, _BAR_WIDTH = 12, 40


class Lengths:
    """`total` is what each sample takes in a row; `sides` [sides, samples] is what max_seq_length limits."""

    def __init__(self, dataset: Dataset) -> None:
        self.total = get_dataset_lengths(dataset)
        self.sides = layout_of(dataset[0]).dataset_lengths(dataset)

    def limited(self, limit: int, strategy: str) -> tuple[Ints, Ints]:
        """`total` and `sides` of what a limit leaves, without knowing which pieces have no target."""
        if strategy == "split" and len(self.sides) == 1:
            rests = self.total % limit
            pieces = np.concatenate([np.full(int((self.total // limit).sum()), limit), rests[rests > 1]])
            return pieces, pieces[None]
        if strategy == "truncate":
            sides = np.minimum(self.sides, limit)
            total = self.total - (self.sides - sides).sum(axis=0)
            return np.maximum(total, sides.max(axis=0)), sides
        kept = self.sides.max(axis=0) <= limit
        return self.total[kept], self.sides[:, kept]


class Steps:
    """Counts an epoch's steps, packed and padded, from the training arguments."""

    def __init__(self, args: OptionValues, ranks: int) -> None:
        self.args, self.ranks = args, whole_number("--ranks", ranks)
        limit = args["max_seq_length"]
        self.limit = None if limit is None else whole_number("max_seq_length", limit, 2, MAX_CAPACITY)
        self.has_groups = False
        self.batch = whole_number("per_device_train_batch_size", args["per_device_train_batch_size"])
        self.accumulation = whole_number("gradient_accumulation_steps", args["gradient_accumulation_steps"])
        checked_effort(args["sample_packing_effort"])
        self.seed: int = args["seed"] if args["data_seed"] is None else args["data_seed"]
        self.keeps_order = args["curriculum_sampling"] or args["train_sampling_strategy"] == "sequential"

    def packing_options(self, lengths: Ints, limit: int | None) -> OptionValues:
        args = SimpleNamespace(**self.args | {"max_seq_length": limit})
        return packing_options(args, self.batch, longest=0 if self.has_groups else int(lengths.max()))

    def sampler(self, lengths: Ints, limit: int | None, **overrides: object) -> MultipackBatchSampler:
        """The sampler that training would use at this `max_seq_length`."""
        options: OptionValues = {**self.packing_options(lengths, limit), **overrides}
        lengths = lengths.clip(max=options["batch_max_len"])  # a pair longer than a row has one to itself
        order = range(len(lengths)) if self.keeps_order else None
        return MultipackBatchSampler(order, lengths=lengths, num_replicas=self.ranks, **options)

    def packed(self, lengths: Ints, limit: int | None) -> tuple[int, float]:
        """An epoch's optimizer steps, and its real tokens over the capacity of its rows."""
        sampler = self.sampler(lengths, limit)
        try:
            return -(-len(sampler) // self.accumulation), sampler.efficiency()
        except NoBatchError:
            return 0, 0.0

    def padded(self, sides: Ints) -> tuple[int, float]:
        """The same for random batches, each padded to its longest sample."""
        samples, width = sides.shape[1], self.batch * self.ranks
        order = np.arange(samples) if self.keeps_order else np.random.default_rng(0).permutation(samples)
        firsts = np.arange(0, samples, self.batch)
        slots = np.maximum.reduceat(sides.max(axis=0)[order], firsts) @ np.diff(firsts, append=samples) * len(sides)
        batches = samples // width if self.args["dataloader_drop_last"] else -(-samples // width)
        return -(-batches // self.accumulation), float(sides.sum() / slots)


def histogram(lengths: Lengths) -> str:
    """The lengths' percentiles, and a bar for each range."""
    values = lengths.sides.max(axis=0)
    low, median, p90, p99, high = np.percentile(values, [0, 50, 90, 99, 100], method="inverted_cdf").astype(int)
    has_sides = len(lengths.sides) > 1
    what = f"{plural(len(values), 'pair')}, by the longer side" if has_sides else plural(len(values), "sample")
    lines = [f"Lengths of {what}: shortest {low:,}, median {median:,}, 90% {p90:,}, 99% {p99:,}, longest {high:,}"]
    # A few very long samples share the last bar, and do not squeeze the rest into the first.
    width = 1 << int((p99 - low) // _BARS).bit_length()
    edges = list(range((low - 1) // width * width, p99 + width, width))
    edges += [high] if high > edges[-1] else []
    counts = np.bincount(np.searchsorted(edges, values) - 1, minlength=len(edges) - 1)
    digits = len(f"{edges[-1]:,}")
    for start, stop, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * -(-_BAR_WIDTH * count // counts.max())
        lines.append(f"  {start + 1:>{digits},} - {stop:>{digits},}  {bar:<{_BAR_WIDTH}} {count:,}")
    return "\n".join(lines)


def capacities(lengths: Lengths, steps: Steps, limits: Sequence[int] | None, strategy: str) -> str:
    """A table of what each `max_seq_length` in `limits` cuts, and of the steps that it takes."""
    longest = lengths.sides.max(axis=0)
    strategy = "drop" if strategy == "raise" or (strategy == "split" and len(lengths.sides) > 1) else strategy
    if not limits:
        first, last = (max(1, int(size - 1).bit_length()) for size in (np.median(longest), longest.max()))
        limits = [1 << power for power in {*range(first, min(last, first + 5)), last}]
    rows = [
        ["max_seq_length", "samples over", "tokens lost", "packed steps", "efficiency", "padded steps", "efficiency"]
    ]
    for limit in sorted({*limits, steps.limit or USUAL_LENGTH}):
        total, sides = lengths.limited(limit, strategy)
        over, lost = int((longest > limit).sum()), int(lengths.sides.sum() - sides.sum())
        row = [f"{limit:,}", f"{over:,} ({over / len(longest):.1%})", f"{lost:,} ({lost / lengths.sides.sum():.1%})"]
        packed, full = steps.packed(total, limit) if len(total) else (0, 0.0)
        padded, real = steps.padded(sides) if len(total) else (0, 0.0)
        rows.append([*row, f"{packed:,}", f"{full:.1%}", f"{padded:,}", f"{real:.1%}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    title = (
        f"One epoch with excess_length_strategy={strategy}, batch size {steps.batch}, "
        f"accumulation {steps.accumulation} and {plural(steps.ranks, 'rank')}:"
    )
    return "\n".join([title, *("".join(map(str.rjust, row, [width + 2 for width in widths])) for row in rows)])


def verdict(lengths: Lengths, steps: Steps) -> str:
    """Packed against padded, for the samples that training would see."""
    (packed, full), (padded, real) = steps.packed(lengths.total, steps.limit), steps.padded(lengths.sides)
    setting = "With max_seq_length unset" if steps.limit is None else f"At max_seq_length={steps.limit}"
    return (
        f"{setting}, training has {plural(len(lengths.total), 'sample')}: "
        f"{plural(packed, 'step')} an epoch packed ({full:.1%} full), "
        f"against {padded:,} padded ({real:.1%} real tokens)."
    )


def images(dataset: Dataset, lengths: Lengths) -> str:
    """How much of the data they are."""
    parts = arrow_parts(dataset, [SPANS]) if SPANS in dataset.column_names else ()
    spans = [span for part in parts for row in part.to_pylist() for span in spans_of(row)]
    sizes = [span.stop - span.start for span in spans] or [0]
    return (
        f"Images: {len(spans):,} ({len({span.digest for span in spans}):,} distinct), of {min(sizes):,} to "
        f"{plural(max(sizes), 'token')} each. They take {plural(sum(sizes), 'token')}, "
        f"{sum(sizes) / lengths.total.sum():.1%} of all."
    )


def sharing(dataset: Dataset, steps: Steps) -> str:
    """What tree packing would save."""
    lengths, forest = get_dataset_lengths(dataset), forest_of(dataset, True, steps.args["keep_together"])
    sampler = steps.sampler(lengths, steps.limit, sequences=forest, drop_last=False)
    epoch = sampler._current()
    computed = forest.costs(lengths, epoch.indices, epoch.offsets).sum()
    count = -(-len(sampler) // steps.accumulation)
    return (
        f"With tree_packing: {plural(count, 'step')} an epoch ({sampler.efficiency():.1%} full), "
        f"and prefix sharing of {lengths.sum() / computed:.2f}× (real tokens over computed tokens)."
    )


def sample(index: int, row: Row, tokenizer: PreTrainedTokenizerBase, has_targets: bool) -> str:
    """A sample's text, with its trained tokens in colour on a terminal and in double brackets elsewhere."""
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    opening, closing = ("\x1b[1;32m", "\x1b[0m") if coloured else ("[[", "]]")
    layout, parts = layout_of(row), []
    names = [" (chosen)", " (rejected)"] if layout.is_group else [""]
    names = [f" (score {score:g})" for score in row["scores"]] if layout is GROUP else names
    if LABEL in row and not (has_targets or layout.is_group):
        names = [f" (label {printable(row[LABEL])})"]
    for name, (ids, labels, *_) in zip(names, layout.sequences(row), strict=True):
        trained = [False, *(has_targets & (labels[1:] != IGNORE))]  # nothing predicts the first
        shown_as = [""] * len(ids)
        for number, span in enumerate(spans_of(row), 1):
            size = span.stop - span.start
            label = f"[image {number}: {plural(size, 'token')}, {printable(span.path)}]"
            shown_as[span.start : span.stop] = [label] * size
        text, done, end = "", "", 0
        for (is_trained, image), run in groupby(zip(trained, shown_as, strict=True)):
            # Decoding from the start keeps the spaces and characters that depend on the token before.
            end += len(list(run))
            so_far = str(tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False))
            so_far = so_far.rstrip("\ufffd") if end < len(ids) else so_far
            piece, done = image or printable(so_far[len(done) :]), so_far
            text += f"{opening}{piece}{closing}" if is_trained else piece
        targets = f", {sum(trained):,} {opening}trained{closing}" if has_targets else ""
        parts.append(f"Sample {index}{name}: {len(ids):,} tokens{targets}\n{text}")
    return "\n".join(parts)
