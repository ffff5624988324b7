"""Cuts scored groups to pairs, for an objective that compares two responses."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from datasets import Dataset

from axo_core.data.cache import cached_dataset
from axo_core.data.digests import dataset_digest
from axo_core.data.layouts import GROUP
from axo_core.data.summary import Summary


def best_and_worst(row: dict[str, Any], summary: Summary, where: str) -> list[dict[str, Any]]:
    """The pair, or nothing. `summary` counts a group that is dropped."""
    try:
        pair = GROUP.as_pair(row)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    if pair is None:
        summary.drop("all its scores are equal", where)
    return [] if pair is None else [pair]


def as_pairs(dataset: Dataset, name: str) -> Dataset:
    summary = Summary(read=len(dataset))

    def batches() -> Iterator[list[dict[str, Any]]]:
        rows = enumerate(dataset if dataset.format["type"] == "custom" else dataset.with_format(None))
        while batch := list(islice(rows, 256)):
            yield [pair for index, row in batch for pair in best_and_worst(row, summary, f"group {index} of {name}")]
        summary.require_samples(name)

    pairs, summary, _ = cached_dataset([dataset_digest(dataset), "pairs", name], batches, summary)
    summary.report(f"Cut {name} to its best and worst responses")
    return pairs
