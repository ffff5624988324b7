"""`check_exactness`: the gradient of the trainer's own loss on a few samples, in layouts that must agree."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import DistributedType
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from axo_core.batch.dataset import Bin, is_stream
from axo_core.batch.seeding import OwnGenerators
from axo_core.batch.stream_reader import fitted
from axo_core.batch.wrappers import WithCapacity
from axo_core.checkpoint.generators import host_states, restore_host_states
from axo_core.data.layouts import SAMPLE, layout_of
from axo_core.data.summary import Summary
from axo_core.data.tokenised import first_label
from axo_core.model.dropout import dropout_rates, zeroed
from axo_core.model.moe import balances_experts
from axo_core.overrides import shadowed
from axo_core.trainer import diagnosis
from axo_core.trainer.diagnosis import Comparison, ExactnessReport

_LOOKED_AT, _SAMPLES, _MOST_TARGETS = 64, 4, 96
_KEPT = 2**16  # evenly spaced values of each weight's gradient, so that a comparison needs no second copy of them all
_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
Sets = list[list[Any]]  # samples, in sets that stay together


def check_exactness(trainer: Any) -> ExactnessReport:
    if trainer.train_dataset is None:
        raise ValueError("check_exactness needs a train_dataset.")
    weights = list(trainer.model.parameters())
    if trainer.is_fsdp_enabled or any(isinstance(p, DTensor) or p.is_meta or hasattr(p, "ds_id") for p in weights):
        raise ValueError("check_exactness needs each rank to hold whole weights. Run it without fsdp and ZeRO 3.")
    with _leaving_no_trace(trainer), trainer.accelerator.autocast():
        sets = _sets(trainer)
        comparisons = list(_Check(trainer, sets).comparisons())
    report = ExactnessReport(sum(map(len, sets)), comparisons)
    if trainer.is_world_process_zero():
        print(report)
    return report


class _Check:
    def __init__(self, trainer: Any, sets: Sets) -> None:
        self.trainer, self.sets, args = trainer, sets, trainer.args
        self.is_packed = trainer._trains_on_segments
        self.padder = trainer._kept_columns(None, trainer._padded_collator(trainer._collator(is_eval=False)))[1]
        self.packer = (
            WithCapacity(trainer._bin_collator(is_eval=False), 0, args.tree_packing) if self.is_packed else None
        )
        dtypes = {p.dtype for p in trainer.model.parameters() if p.dtype in _TOLERANCES}
        dtypes.add(
            {"no": torch.float32, "fp16": torch.float16}.get(trainer.accelerator.mixed_precision, torch.bfloat16)
        )
        uses_tf32 = args.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.tolerance = max(0.01 * uses_tf32, *map(_TOLERANCES.__getitem__, dtypes))
        self.scale = 256.0 if torch.float16 in dtypes else 1.0  # as a loss scale does

    def comparisons(self) -> Iterator[Comparison]:
        sets, args = self.sets, self.trainer.args
        whole = self._alone([self._batch(sets)])[0]
        if not whole.any() or not whole.isfinite().all():
            raise ValueError(
                "The loss has no finite gradient other than 0 on these samples, so nothing can be compared."
            )
        name, plain = self._plainest()
        yield self._compared(name, whole, plain, whole, lambda: diagnosis.NEIGHBOURS)
        first, both = self._alone([self._batch(sets[:1]), self._batch(sets[1:])])
        yield self._compared(
            "two micro-batches against one",
            both,
            whole,
            whole,
            lambda: diagnosis.of_accumulation(whole, first, both, self.tolerance),
        )
        if (ranks := args.world_size) > 1:
            with shadowed(args, sequence_parallel_degree=1):
                found = self._on_ranks(ranks, args.process_index)
            yield self._compared(
                f"{ranks} ranks against one", found, whole, whole, lambda: diagnosis.of_ranks(whole, found, ranks)
            )
        if (degree := args.sequence_parallel_degree) > 1:
            split = self._on_ranks(ranks // degree, args.process_index // degree)
            yield self._compared(
                "sequence parallelism against one rank",
                split,
                whole,
                whole,
                lambda: diagnosis.of_shards(whole, split, ranks),
            )

    def _compared(
        self, name: str, found: Tensor, expected: Tensor, whole: Tensor, cause: Callable[[], str]
    ) -> Comparison:
        if (error := diagnosis.distance(found, expected)) <= self.tolerance:
            return Comparison(name, error, self.tolerance)
        is_random = diagnosis.distance(self._alone([self._batch(self.sets)], seed=1)[0], whole) > self.tolerance
        return Comparison(name, error, self.tolerance, diagnosis.RANDOM if is_random else cause())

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

    def _batch(self, sets: Sets) -> Any:
        rows = [deepcopy(row) for each in sets for row in each]
        with OwnGenerators(0):
            return self.padder(rows) if self.packer is None else self.packer([Bin(rows, self.sets[0][0])])

    def _alone(self, batches: list[Any], seed: int = 0) -> list[Tensor]:
        """As a job of one process."""
        alone = {"num_processes": 1, "process_index": 0, "distributed_type": DistributedType.NO}
        with (
            shadowed(PartialState(), **alone),
            shadowed(self.trainer.accelerator.state, **alone),
            shadowed(self.trainer.args, sequence_parallel_degree=1),
        ):
            return self._gradients(batches, seed)

    def _on_ranks(self, replicas: int, replica: int) -> Tensor:
        (gradient,) = self._gradients([self._batch(self.sets[replica::replicas])], 0)
        dist.all_reduce(gradient)
        return gradient / dist.get_world_size()  # every engine averages

    def _gradients(self, batches: list[Any], seed: int) -> list[Tensor]:
        """One optimizer step's gradient, after each of its micro-batches."""
        trainer, model, found = self.trainer, self.trainer.model, []
        model.zero_grad()
        with (
            shadowed(trainer.args, gradient_accumulation_steps=len(batches)),
            shadowed(trainer, current_gradient_accumulation_steps=len(batches)),
            shadowed(trainer.accelerator, backward=lambda loss, **_: (loss * self.scale).backward()),
        ):
            torch.manual_seed(seed)
            batches, items = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
            for batch in batches:
                trainer.training_step(model, batch, items)
                found.append(
                    torch.cat([_spaced(p).to(trainer.args.device) for p in model.parameters() if p.requires_grad])
                )
        return found


def _spaced(weight: Tensor) -> Tensor:
    stride = weight.numel() // _KEPT | 1
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
    spaced: Tensor = gradient.flatten()[::stride].float() * stride**0.5
    return spaced


def _sets(trainer: Any) -> Sets:
    """Short ones among the first samples. The first has fewer targets than the rest, which shows a mean of means."""
    dataset, args, column = (
        trainer._fitted(trainer.train_dataset, is_eval=False),
        trainer.args,
        trainer.args.keep_together,
    )
    count = max(_SAMPLES, args.world_size + 1)
    if is_stream(dataset):
        stream = fitted(iter(dataset), args.max_seq_length, "truncate", Summary(), trainer._get_objective().pairs)
        rows = list(islice(stream, _LOOKED_AT + count))
    else:
        rows = [dataset[index] for index in range(min(len(dataset), _LOOKED_AT + count))]
    sets: dict[Any, list[Any]] = {}
    for index, row in enumerate(rows):
        if "input_ids" in row and layout_of(row) is SAMPLE and "seq_lengths" not in row:
            row = SAMPLE.cut(row, 0, first_label(row.get("labels", [0])) + _MOST_TARGETS)
        sets.setdefault(index if column is None else str(row[column]), []).append(row)
    if len(sets) < max(2, args.world_size):
        raise ValueError(f"check_exactness needs {max(2, args.world_size)} or more samples, but has {len(sets)}.")
    by_size = sorted(sets.values(), key=lambda each: sum(sum(layout_of(row).lengths(row)) for row in each))
    return by_size[:: max(1, len(by_size) // (2 * count))][:count]


@contextmanager
def _leaving_no_trace(trainer: Any) -> Iterator[None]:
    """Without dropout and a MoE's load-balancing loss, which depend on the layout by design."""
    model: nn.Module = trainer.model
    device, attributes = trainer.args.device, dict(vars(trainer))
    states, gradients = host_states(trainer._generators), [(p, p.grad) for p in model.parameters()]
    buffers, modes = [(b, b.clone()) for b in model.buffers()], [(m, m.training) for m in model.modules()]
    vars(trainer).pop("_metric_buffers", None)
    trainer.state, trainer.control = deepcopy(trainer.state), copy(trainer.control)
    if (reference := trainer._axo_reference) is not None:
        trainer._axo_reference = copy(reference)
        trainer._axo_reference.stored = deepcopy(reference.stored)
    trainer._watches_count = False
    with ExitStack() as stack:
        stack.enter_context(
            torch.random.fork_rng([] if device.type == "cpu" else range(torch.accelerator.device_count()))
        )
        stack.enter_context(zeroed(dropout_rates(model, ("jitter_noise",))))
        if balances_experts(model):
            stack.enter_context(shadowed(trainer.model.config.get_text_config(), output_router_logits=False))
        try:
            yield
        finally:
            vars(trainer).clear()
            vars(trainer).update(attributes)
            restore_host_states(trainer._generators, states)
            for weight, gradient in gradients:
                weight.grad = gradient
            for buffer, value in buffers:
                buffer.detach().copy_(value)
            for module, training in modes:
                module.training = training
