"""Datasets that are made from the rows of a tokenised one, and cached as prepared data is."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import pyarrow as pa
from datasets import Dataset

from axo_core.data.arrow import has_transform
from axo_core.data.cache import cached_dataset, dataset_digest
from axo_core.data.example import NewRow, Row
from axo_core.data.layouts import GROUP
from axo_core.data.suffixes import with_suffixes
from axo_core.data.summary import Summary

_BATCH_ROWS = 256


def derived_dataset(
    source: Dataset, inputs: Sequence[object], batches: Iterator[list[NewRow] | pa.Table], summary: Summary, title: str
) -> tuple[Dataset, Summary]:
    """As `cached_dataset`, for `batches` that follow from the rows of `source` and from `inputs`."""
    dataset, summary, _ = cached_dataset([dataset_digest(source), *inputs], batches, summary, title)
    dataset.info.description = source.info.description  # a resume reads from it how the rows were prepared
    return dataset, summary


def remade(dataset: Dataset, pieces: Callable[[int, NewRow], list[NewRow]]) -> Iterator[list[NewRow]]:
    """Batches of what `pieces` makes of every row, which it gets as plain Python or as a transform gives it."""
    rows = enumerate(dataset if has_transform(dataset) else dataset.with_format(None))
    for batch in iter(lambda: list(islice(rows, _BATCH_ROWS)), []):
        yield [piece for index, row in batch for piece in pieces(index, row)]


def best_and_worst(row: Row, summary: Summary, where: str, suffixes: bool = False) -> list[NewRow]:
    """The pair, or nothing. `summary` counts a group that is dropped."""
    try:
        pair = GROUP.as_pair(with_suffixes(row) if suffixes else row)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    if pair is None:
        summary.drop("all its scores are equal", where)
    return [] if pair is None else [pair]


def as_pairs(dataset: Dataset, name: str, suffixes: bool = False) -> Dataset:
    """A dataset of scored groups as one of pairs, from the cache if it is there."""
    summary = Summary(read=len(dataset))
    batches = remade(dataset, lambda index, row: best_and_worst(row, summary, f"group {index} of {name}", suffixes))
    pairs, summary = derived_dataset(dataset, ["pairs", name, suffixes], batches, summary, name)
    summary.report(f"Cut {name} to its best and worst responses")
    return pairs
