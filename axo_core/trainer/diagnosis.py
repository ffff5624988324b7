"""What `check_exactness` reports, and how it tells a fault from the way in which two gradients differ."""

from dataclasses import dataclass

import torch
from torch import Tensor

_SUM = "Return `losses.sum() / num_items_in_batch`, and override count_items if the items are not targets."
NEIGHBOURS = (
    "a term mixes neighbouring samples, or counts padding. In a packed row the next position may be another sample's: "
    'keep such a term to `inputs["sample_ids"][:, 1:] == inputs["sample_ids"][:, :-1]`, and to ids of 0 or more.'
)
RANDOM = "the loss draws random numbers, so no two layouts can agree. Turn that part off for the check."


@dataclass(frozen=True)
class Comparison:
    """`error` is the gradient's relative error. `cause` is the likely one, if that is over the tolerance."""

    name: str
    error: float
    tolerance: float
    cause: str | None = None

    @property
    def passed(self) -> bool:
        return self.cause is None


@dataclass(frozen=True)
class ExactnessReport:
    samples: int
    comparisons: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.comparisons)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"The gradient on {self.samples} samples is {'exact' if self else 'NOT exact'}:"]
        for each in self.comparisons:
            verdict = "ok" if each.passed else f"MISMATCH\n    Likely cause: {each.cause}"
            lines.append(f"  {each.name}: relative error {each.error:.1e} (tolerance {each.tolerance:g}), {verdict}")
        return "\n".join(lines)


def distance(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).double().norm() / expected.double().norm()).nan_to_num(torch.inf))


def of_accumulation(whole: Tensor, first: Tensor, both: Tensor, tolerance: float) -> str:
    """If only the scaling is wrong, `whole` is a weighted sum of the two micro-batches' gradients."""
    parts = torch.stack([first, both - first], 1).double().cpu().nan_to_num()
    weights = torch.linalg.lstsq(parts, whole.double().cpu()[:, None]).solution[:, 0]
    if _is_multiple(both, whole, 0.5):
        return f"a division by the accumulation steps. num_items_in_batch covers them already: remove it. {_SUM}"
    if distance(parts @ weights, whole.cpu()) <= tolerance:
        return f"a mean of means: each micro-batch is divided by its own count, and not by the step's. {_SUM}"
    return (
        "a term depends on which samples share a micro-batch: a mean of means in one part of the loss, or a term that "
        f"mixes neighbouring samples. Divide every term's sum by num_items_in_batch. {_SUM} Samples that belong "
        "together need keep_together."
    )


def of_ranks(whole: Tensor, found: Tensor, ranks: int) -> str:
    if _is_multiple(found, whole, ranks) or _is_multiple(found, whole, 1 / ranks):
        return "a factor for ranks. The trainer applies it: remove `loss *= num_processes`, or the division by it."
    return f"a mean of means over ranks, or a term that depends on which samples share a rank. {_SUM}"


def of_shards(whole: Tensor, found: Tensor, ranks: int) -> str:
    if _is_multiple(found, whole, ranks):
        return of_ranks(whole, found, ranks)
    return (
        "a per-sample term is summed on one rank, which under sequence parallelism holds only part of each sample. "
        "Write `self.sample_sums(values, inputs)`, which sums over the whole sample."
    )


def _is_multiple(found: Tensor, expected: Tensor, factor: float) -> bool:
    return distance(found, expected * factor) < 0.1
