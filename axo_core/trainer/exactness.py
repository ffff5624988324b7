"""`check_exactness`: the gradient of the trainer's own loss on a few samples, in layouts that must agree."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass
from itertools import islice
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import DistributedType
from torch import Tensor
from torch.distributed.tensor import DTensor

from axo_core.batch.batch import Batch
from axo_core.batch.dataset import Bin, is_stream
from axo_core.batch.seeding import OwnGenerators
from axo_core.batch.sources import BatchSource
from axo_core.batch.stream_rows import fitted
from axo_core.batch.wrappers import WithCapacity
from axo_core.checkpoint.generators import Generator, host_states, restore_host_states
from axo_core.data.example import Row
from axo_core.data.layouts import SAMPLE, layout_of
from axo_core.data.length_limit import USUAL_LENGTH
from axo_core.data.summary import Summary
from axo_core.data.tokenised import first_label
from axo_core.loss.metrics import MetricBuffers
from axo_core.model.dropout import dropout_rates, zeroed
from axo_core.model.structure import balances_experts
from axo_core.overrides import shadowed

if TYPE_CHECKING:
    from axo_core.trainer.trainer import AxolotlTrainer

_SUM = "Return `losses.sum() / num_items_in_batch`, and override count_items if the items are not targets."
_NEIGHBOURS = (
    "a term mixes neighbouring samples, or counts padding. In a packed row the next position may be another sample's: "
    'keep such a term to `inputs["sample_ids"][:, 1:] == inputs["sample_ids"][:, :-1]`, and to ids of 0 or more.'
)
_RANDOM = "the loss draws random numbers, so no two layouts can agree. Turn that part off for the check."
_LOOKED_AT, _SAMPLES, _MOST_TARGETS = 64, 4, 96
_KEPT = 2**16  # evenly spaced values of each weight's gradient, so that a comparison needs no second copy of them all
_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
Sets = list[list[Row]]  # samples, in sets that stay together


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


def _distance(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).double().norm() / expected.double().norm()).nan_to_num(torch.inf))


def _cause_in_accumulation(whole: Tensor, first: Tensor, both: Tensor, tolerance: float) -> str:
    """If only the scaling is wrong, `whole` is a weighted sum of the two micro-batches' gradients."""
    parts = torch.stack([first, both - first], 1).double().cpu().nan_to_num()
    weights = torch.linalg.lstsq(parts, whole.double().cpu()[:, None]).solution[:, 0]
    if _is_multiple(both, whole, 0.5):
        return f"a division by the accumulation steps. num_items_in_batch covers them already: remove it. {_SUM}"
    if _distance(parts @ weights, whole.cpu()) <= tolerance:
        return f"a mean of means: each micro-batch is divided by its own count, and not by the step's. {_SUM}"
    return (
        "a term depends on which samples share a micro-batch: a mean of means in one part of the loss, or a term that "
        f"mixes neighbouring samples. Divide every term's sum by num_items_in_batch. {_SUM} Samples that belong "
        "together need keep_together."
    )


def _cause_in_ranks(whole: Tensor, found: Tensor, ranks: int) -> str:
    if _is_multiple(found, whole, ranks) or _is_multiple(found, whole, 1 / ranks):
        return "a factor for ranks. The trainer applies it: remove `loss *= num_processes`, or the division by it."
    return f"a mean of means over ranks, or a term that depends on which samples share a rank. {_SUM}"


def _cause_in_shards(whole: Tensor, found: Tensor, ranks: int) -> str:
    if _is_multiple(found, whole, ranks):
        return _cause_in_ranks(whole, found, ranks)
    return (
        "a per-sample term is summed on one rank, which under sequence parallelism holds only part of each sample. "
        "Write `self.sample_sums(values, inputs)`, which sums over the whole sample."
    )


def _is_multiple(found: Tensor, expected: Tensor, factor: float) -> bool:
    return _distance(found, expected * factor) < 0.1


def check_exactness(trainer: "AxolotlTrainer") -> ExactnessReport:
    if trainer.train_dataset is None:
        raise ValueError("check_exactness needs a train_dataset.")
    weights = list(trainer.model.parameters())
    if trainer.is_fsdp_enabled or any(isinstance(p, DTensor) or p.is_meta or hasattr(p, "ds_id") for p in weights):
        raise ValueError("check_exactness needs each rank to hold whole weights. Run it without fsdp and ZeRO 3.")
    if isinstance(trainer.train_dataset, BatchSource) or trainer._get_objective().is_online:
        raise ValueError("check_exactness needs a train_dataset of labelled rows, to lay out in several ways.")
    with _leaving_no_trace(trainer.model, trainer._generators, trainer.args.device), trainer.accelerator.autocast():
        trial = _copy_of(trainer)
        sets = _sets(trial)
        comparisons = list(_Check(trial, sets).comparisons())
    report = ExactnessReport(sum(map(len, sets)), comparisons)
    if trainer.is_world_process_zero():
        print(report)
    return report


class _Check:
    def __init__(self, trainer: "AxolotlTrainer", sets: Sets) -> None:
        self.trainer, self.sets, args = trainer, sets, trainer.args
        self.is_packed = trainer._trains_on_segments
        self.padder = trainer._feeding.padded(None, trainer._collator(is_eval=False), is_eval=True)[1]
        self.packer = (
            WithCapacity(trainer._bin_collator(is_eval=False), 0, args.tree_packing) if self.is_packed else None
        )
        dtypes = {p.dtype for p in trainer.model.parameters() if p.dtype in _TOLERANCES}
        precision = trainer.accelerator.mixed_precision
        dtypes.add({"no": torch.float32, "fp16": torch.float16}.get(precision, torch.bfloat16))
        uses_tf32 = args.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.tolerance = max(0.01 * uses_tf32, *map(_TOLERANCES.__getitem__, dtypes))
        self.scale = 256.0 if torch.float16 in dtypes else 1.0  # as a loss scale does

    def comparisons(self) -> Iterator[Comparison]:
        sets, args = self.sets, self.trainer.args
        ranks, degree = args.world_size, args.sequence_parallel_degree
        whole = self._alone([self._batch(sets)])[0]
        if not whole.any() or not whole.isfinite().all():
            raise ValueError(
                "The loss has no finite gradient other than 0 on these samples, so nothing can be compared."
            )
        name, plain = self._plainest()
        yield self._compared(name, whole, plain, whole, lambda: _NEIGHBOURS)
        first, both = self._alone([self._batch(sets[:1]), self._batch(sets[1:])])
        yield self._compared(
            "two micro-batches against one",
            both,
            whole,
            whole,
            lambda: _cause_in_accumulation(whole, first, both, self.tolerance),
        )
        if ranks > 1:
            found = self._on_ranks(ranks, args.process_index, degree=1)
            yield self._compared(
                f"{ranks} ranks against one", found, whole, whole, lambda: _cause_in_ranks(whole, found, ranks)
            )
        if degree > 1:
            split = self._on_ranks(ranks // degree, args.process_index // degree, degree)
            yield self._compared(
                "sequence parallelism against one rank",
                split,
                whole,
                whole,
                lambda: _cause_in_shards(whole, split, ranks),
            )

    def _compared(
        self, name: str, found: Tensor, expected: Tensor, whole: Tensor, cause: Callable[[], str]
    ) -> Comparison:
        error = _distance(found, expected)
        if error <= self.tolerance:
            return Comparison(name, error, self.tolerance)
        is_random = _distance(self._alone([self._batch(self.sets)], seed=1)[0], whole) > self.tolerance
        return Comparison(name, error, self.tolerance, _RANDOM if is_random else cause())

    def _plainest(self) -> tuple[str, Tensor]:
        """One micro-batch with a row for each sample, and in another order, so that each has other neighbours."""
        sets = [*self.sets[1::2], *self.sets[::2]]
        if self.packer is None:
            return "padded rows against their order changed", self._alone([self._batch(sets)])[0]
        if not self.trainer._get_objective().counts_groups and not self.trainer.args.keep_together:
            try:
                return "packed against padded", self._alone([self.padder([row for each in sets for row in each])])[0]
            except (KeyError, TypeError, AttributeError, ValueError, IndexError):  # the loss needs a packed batch
                pass
        return "packed against a row for each", self._alone([self.packer.collator([Bin(each) for each in sets])])[0]

    def _batch(self, sets: Sets) -> Batch:
        rows = [deepcopy(row) for each in sets for row in each]
        with OwnGenerators(0):
            return self.padder(rows) if self.packer is None else self.packer([Bin(rows, self.sets[0][0])])

    def _alone(self, batches: list[Batch], seed: int = 0) -> list[Tensor]:
        """As a job of one process."""
        alone = {"num_processes": 1, "process_index": 0, "distributed_type": DistributedType.NO}
        with ExitStack() as stack:
            for state in (PartialState(), self.trainer.accelerator.state):  # all of the process shares these two
                stack.enter_context(shadowed(state, **alone))
            return self._gradients(batches, seed, degree=1)

    def _on_ranks(self, replicas: int, replica: int, degree: int) -> Tensor:
        (gradient,) = self._gradients([self._batch(self.sets[replica::replicas])], 0, degree)
        dist.all_reduce(gradient)
        return gradient / dist.get_world_size()  # every engine averages

    def _gradients(self, batches: list[Batch], seed: int, degree: int) -> list[Tensor]:
        """One optimizer step's gradient, after each of its micro-batches."""
        trainer, model, device = self.trainer, self.trainer.model, self.trainer.args.device
        trainer.args.sequence_parallel_degree = degree
        trainer.args.gradient_accumulation_steps = trainer.current_gradient_accumulation_steps = len(batches)
        trainer.accelerator.backward = lambda loss, **_: (loss * self.scale).backward()
        model.zero_grad()
        torch.manual_seed(seed)
        prepared, items = trainer.get_batch_samples(iter(batches), len(batches), device)
        found = []
        for batch in prepared:
            trainer.training_step(model, batch, items)
            found.append(
                torch.cat([_spaced(weight).to(device) for weight in model.parameters() if weight.requires_grad])
            )
        return found


def _spaced(weight: Tensor) -> Tensor:
    stride = weight.numel() // _KEPT | 1
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
    spaced: Tensor = gradient.flatten()[::stride].float() * stride**0.5
    return spaced


def _sets(trainer: "AxolotlTrainer") -> Sets:
    """Short ones among the first samples. The first has fewer targets than the rest, which shows a mean of means."""
    dataset = trainer._fitted(trainer.train_dataset, is_eval=False)
    args, column = trainer.args, trainer.args.keep_together
    count = max(_SAMPLES, args.world_size + 1)
    if is_stream(dataset):
        limit = args.max_seq_length or USUAL_LENGTH
        stream = fitted(iter(dataset), limit, "truncate", Summary(), trainer._get_objective().pairs)
        rows = list(islice(stream, _LOOKED_AT + count))
    else:
        rows = [dataset[index] for index in range(min(len(dataset), _LOOKED_AT + count))]
    sets: dict[object, list[Row]] = {}
    for index, row in enumerate(rows):
        if "input_ids" in row and layout_of(row) is SAMPLE and "seq_lengths" not in row:
            row = SAMPLE.cut(row, 0, first_label(row.get("labels", [0])) + _MOST_TARGETS)
        sets.setdefault(index if column is None else str(row[column]), []).append(row)
    if len(sets) < max(2, args.world_size):
        raise ValueError(f"check_exactness needs {max(2, args.world_size)} or more samples, but has {len(sets)}.")
    by_size = sorted(sets.values(), key=lambda each: sum(sum(layout_of(row).lengths(row)) for row in each))
    return by_size[:: max(1, len(by_size) // (2 * count))][:count]


def _copy_of(trainer: "AxolotlTrainer") -> "AxolotlTrainer":
    """A trainer on the same model, whose arguments and state the check may change."""
    trial = copy(trainer)
    trial.args, trial.accelerator, trial.control = copy(trainer.args), copy(trainer.accelerator), copy(trainer.control)
    trial.state, trial._metric_buffers = deepcopy(trainer.state), MetricBuffers()
    for name in ("training_step", "get_batch_samples"):  # a wrapper on the instance would step the original
        vars(trial).pop(name, None)
    if inspect.ismethod(trial.compute_loss) and "compute_loss" in vars(trial):
        vars(trial)["compute_loss"] = MethodType(trial.compute_loss.__func__, trial)
    trial._passes = None
    trial.is_in_train = trial._watches_count = False
    if trainer._axo_reference is not None:
        trial._axo_reference = copy(trainer._axo_reference)
        trial._axo_reference.stored = deepcopy(trainer._axo_reference.stored)
    return trial


@contextmanager
def _leaving_no_trace(model: Any, generators: dict[str, Generator], device: torch.device) -> Iterator[None]:
    """Without dropout and a MoE's load-balancing loss, which depend on the layout by design."""
    states, gradients = host_states(generators), [(weight, weight.grad) for weight in model.parameters()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    modes = [(module, module.training) for module in model.modules()]
    noise = dropout_rates(model, ("jitter_noise",))
    if balances_experts(model):
        noise.append((model.config.get_text_config(), "output_router_logits"))
    with torch.random.fork_rng([] if device.type == "cpu" else range(torch.accelerator.device_count())), zeroed(noise):
        try:
            yield
        finally:
            restore_host_states(generators, states)
            for weight, gradient in gradients:
                weight.grad = gradient
            for buffer, value in buffers:
                buffer.detach().copy_(value)
            for module, training in modes:
                module.training = training
