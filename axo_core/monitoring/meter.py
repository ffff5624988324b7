"""The one source of a run's token counts, times and memory.

Each rank counts its own batches, on the host or in a device scalar that nobody reads. The ranks' counts meet in
`settle`, which costs one small gather and happens only where the loop logs, saves or evaluates anyway.
"""

import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import psutil
import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle
from transformers import TrainerState, TrainingArguments

from axo_core.monitoring.text import duration

# The entry of `TrainerState.stateful_callbacks`, and so of trainer_state.json, that carries a run over a resume.
STATE_KEY = "axo_core.monitoring"
STATE_VERSION = 1

_METERS: "WeakValueDictionary[int, Meter]" = WeakValueDictionary()
GIB = 2**30


class _Counts(NamedTuple):
    """What one rank saw. A tensor is a scalar that stays on its device until `settle`."""

    segment_tokens: int = 0
    capacity: int = 0
    saved_tokens: int = 0  # those that trees spare
    row_tokens: int | torch.Tensor = 0  # in a batch without segments
    samples: int | torch.Tensor = 0


class Meter:
    """Measures one call of `train()`. Several callbacks may report the same event; it is counted once."""

    def __init__(self, args: TrainingArguments, state: TrainerState, watched: torch.nn.Module | None = None) -> None:
        """The training calls of a `watched` model are counted. A callback has no other way to see a batch."""
        self._state, self._device, self._ranks = state, args.device, args.world_size
        self._devices = args.world_size * max(args.n_gpu, 1)
        self._totals = _carried_over(args, state)
        self.run_id: str = self._totals["run_id"]
        self._first_step = self._step = self._settled_step = state.global_step
        self._first_tokens = self._totals["tokens"]
        self.last_step = state.max_steps
        self._started = self._steps_started = self._mark = perf_counter()
        self._training_seconds = self._settled_seconds = 0.0
        self._in_step = False
        self._hook = None if watched is None else self._watch(watched)
        self.is_watching = watched is not None
        self.was_interrupted = False  # whether a signal makes `train()` end early
        self._batches: list[_Counts] = []  # of this step
        self._unsettled = _Counts()
        self._batch_size = args.train_batch_size
        self.samples = 0  # that this `train()` has trained on, over all ranks, as of the last `settle`
        self._has_trees = False
        self._peak_bytes = 0
        # How many ranks count the same tokens.
        self.copies_of_segments = self.copies_of_rows = getattr(watched, "tp_size", None) or 1
        _METERS[id(state)] = self

    @staticmethod
    def of(state: TrainerState) -> "Meter | None":
        """The meter of the `train()` that is running with this state."""
        return _METERS.get(id(state))

    def _watch(self, model: torch.nn.Module) -> RemovableHandle:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def before_forward(module: torch.nn.Module, args: object, kwargs: dict[str, object]) -> None:
            if self._in_step and module.training and torch.is_grad_enabled():
                self.count(kwargs)

        return model.register_forward_pre_hook(before_forward, with_kwargs=True)

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        if Meter.of(self._state) is self:
            del _METERS[id(self._state)]

    def count(self, batch: object) -> None:
        """Note one training micro-batch."""
        if not isinstance(batch, Mapping):
            return
        segments: Any = batch.get("segments")
        mask, ids = batch.get("attention_mask"), batch.get("input_ids")
        if hasattr(segments, "real_tokens"):
            saved, samples = getattr(segments, "saved_tokens", 0), getattr(segments, "samples", 0)
            if "counted_completions" in batch:  # rollouts, of which some are not computed
                samples = int(batch["counted_completions"].sum())
            self._batches.append(_Counts(segments.real_tokens, segments.capacity, saved, samples=samples))
            self._has_trees |= getattr(segments, "is_tree", False)
        elif isinstance(mask, torch.Tensor) and mask.ndim == 2:
            tokens = torch.count_nonzero(mask).to(self._device, non_blocking=True)
            samples = min(len(mask), self._batch_size)  # TRL gives a pair two rows
            self._batches.append(_Counts(row_tokens=tokens, samples=samples))
        elif isinstance(ids, torch.Tensor):
            self._batches.append(_Counts(row_tokens=ids.numel(), samples=self._unmasked_samples(ids, batch)))

    def _unmasked_samples(self, ids: torch.Tensor, batch: Mapping[str, object]) -> int | torch.Tensor:
        """A flattening collator puts several samples in a row, and starts each one's positions at 0."""
        positions = batch.get("position_ids")
        if isinstance(positions, torch.Tensor) and positions.shape == ids.shape:
            return torch.count_nonzero(positions == 0).to(self._device, non_blocking=True)
        return min(len(ids), self._batch_size)

    def step_began(self) -> None:
        self._in_step = True

    def step_ended(self) -> None:
        if self._step == self._state.global_step:
            return
        self._step, self._in_step = self._state.global_step, False
        now = perf_counter()
        self._training_seconds += now - self._mark
        self._mark = now
        self._unsettled = _Counts(*map(sum, zip(self._unsettled, *self._batches, strict=True)))
        self._batches.clear()

    def pause_ended(self) -> None:
        """An evaluation or a save has ended: the time since the last step was not spent on training."""
        if not self._in_step:
            self._mark = perf_counter()
            if self._step == self._first_step:  # `eval_on_start` happens once, so it says nothing about the pace
                self._steps_started = self._mark

    def settle(self) -> None:
        """Add up the finished steps over all ranks, and put the total into the state. Every rank must call this."""
        if self._settled_step == self._step:
            return
        mine = [*map(int, self._unsettled), peak_bytes(self._device)]
        in_segments, capacity, saved, in_rows, samples, peaks = zip(*self._gather(mine), strict=True)
        packed = sum(in_segments) // self.copies_of_segments
        self._totals["tokens"] += packed + sum(in_rows) // self.copies_of_rows
        self._totals["packed_tokens"] += packed
        self._totals["capacity"] += sum(capacity) // self.copies_of_segments
        if any(saved):
            self._totals["saved_tokens"] = self._totals.get("saved_tokens", 0) + sum(saved) // self.copies_of_segments
        self.samples += sum(samples) // self.copies_of_rows  # a share of a row still names all the row's samples
        self._peak_bytes = max(peaks)
        self._unsettled = _Counts()
        self._settled_step, self._settled_seconds = self._step, self._training_seconds

    def _gather(self, values: list[int]) -> list[list[int]]:
        if self._ranks == 1 or not dist.is_initialized():
            return [values]
        mine = torch.tensor(values, dtype=torch.int64, device=self._device)
        everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
        dist.all_gather(everyone, mine)
        return torch.stack(everyone).tolist()

    @property
    def elapsed(self) -> float:
        return perf_counter() - self._started

    @property
    def seconds_per_step(self) -> float | None:
        steps = self._step - self._first_step
        return (perf_counter() - self._steps_started) / steps if steps else None

    @property
    def remaining(self) -> float | None:
        pace = self.seconds_per_step
        return None if pace is None else pace * max(self.last_step - self._step, 0)

    def numbers(self) -> dict[str, float]:
        """The numeric keys of a log, as of the last `settle`. What has not been measured is left out."""
        found: dict[str, float] = {}
        tokens, pace = self._totals["tokens"], self.seconds_per_step
        if tokens:
            found["num_consume_token"] = tokens
            if self._settled_seconds > 0:
                found["avg_tgs"] = (tokens - self._first_tokens) / self._settled_seconds / self._devices
        if self._totals["capacity"]:
            computed = self._totals["packed_tokens"] - self._totals.get("saved_tokens", 0)
            found["packing_efficiency"] = computed / self._totals["capacity"]
            if self._has_trees and computed:
                found["prefix_sharing"] = self._totals["packed_tokens"] / computed
        if pace is not None:
            found["train_speed(s/it)"] = pace
        if self._peak_bytes:
            found["memory(GiB)"] = self._peak_bytes / GIB
        return found

    def texts(self) -> dict[str, str]:
        """The text keys, which are for people and stay out of numeric trackers."""
        found = {"global_step/max_steps": f"{self._step}/{self.last_step}", "elapsed_time": duration(self.elapsed)}
        remaining = self.remaining
        if remaining is not None:
            found["remaining_time"] = duration(remaining)
        return found


def peak_bytes(device: torch.device) -> int:
    """The most that the device's allocator has reserved; on a CPU, the process's peak resident size."""
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "max_memory_reserved"):
        return int(backend.max_memory_reserved(device))
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def total_bytes(device: torch.device) -> int:
    """The size of the memory that `peak_bytes` measures."""
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "max_memory_reserved"):
        return int(backend.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def stateful_entries(state: TrainerState) -> dict[str, Any]:
    """What the state keeps for callbacks, by name. transformers declares it as the list that it is made from."""
    return cast(dict[str, Any], state.stateful_callbacks)


def _carried_over(args: TrainingArguments, state: TrainerState) -> dict[str, Any]:
    """The run's entry in the state: the checkpoint's on a resume, else a new one."""
    entries = stateful_entries(state)
    fresh = {"version": STATE_VERSION, "run_id": uuid.uuid4().hex[:16], "tokens": 0, "packed_tokens": 0, "capacity": 0}
    kept: dict[str, Any] = fresh | entries.get(STATE_KEY, {})
    entries[STATE_KEY] = kept
    folder = str(Path(args.output_dir or ".").resolve())
    before = kept.get("output_dir", folder)
    if before != folder and Path(before).is_dir():
        kept["run_id"] = fresh["run_id"]  # a branch: continuing the first run would overwrite its later steps
    kept["output_dir"] = folder
    return kept
