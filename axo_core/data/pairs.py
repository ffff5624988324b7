"""Cuts scored groups to pairs, for an objective that compares two responses."""

from collections.abc import Iterator

from datasets import Dataset

from axo_core.data.arrow import batched_rows
from axo_core.data.cache import cached_dataset
from axo_core.data.digests import dataset_digest
from axo_core.data.example import NewRow, Row
from axo_core.data.layouts import GROUP
from axo_core.data.summary import Summary


def best_and_worst(row: Row, summary: Summary, where: str) -> list[NewRow]:
    """The pair, or nothing. `summary` counts a group that is dropped."""
    try:
        pair = GROUP.as_pair(row)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    if pair is None:
        summary.drop("all its scores are equal", where)
    return [] if pair is None else [pair]


def as_pairs(dataset: Dataset, name: str) -> Dataset:
    """A dataset of scored groups as one of pairs, from the cache if it is there."""
    summary = Summary(read=len(dataset))

    def batches() -> Iterator[list[NewRow]]:
        for batch in batched_rows(dataset):
            yield [pair for index, row in batch for pair in best_and_worst(row, summary, f"group {index} of {name}")]
        summary.require_samples(name)

    pairs, summary, _ = cached_dataset([dataset_digest(dataset), "pairs", name], batches, summary)
    summary.report(f"Cut {name} to its best and worst responses")
    return pairs
