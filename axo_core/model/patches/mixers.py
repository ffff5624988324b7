"""Isolates samples in token mixers other than segment attention: state-space, linear-attention and convolution layers.

A mixer gets each sequence in a right-padded row of its own, since nothing after a causal mixer's last token affects it.
Sequences of similar length share a call. A shared prefix goes through the mixer once for each continuation.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.utils._python_dispatch import _disable_current_modes
from transformers import Cache

from axo_core.attention.segments import VARLEN_KEYS, Block, Segments
from axo_core.devices import forked_rng, to_device
from axo_core.model.patches.attention_function import PackedCall, PackingError, Reach

# A further call costs about as much as this many tokens of padding.
_CALL_IN_TOKENS = {"cpu": 96}
_CALL_ON_ACCELERATOR = 1024


class Owner(Protocol):
    call: PackedCall | None
    last_call: PackedCall | None

    def unpacked(self) -> AbstractContextManager[None]: ...


class Buckets(NamedTuple):
    """`rows`: for each call, the flat places that make its [sequences, tokens]. `back`: each token's own output."""

    rows: list[Tensor]
    back: Tensor


def plan_buckets(blocks: list[Block], slack: float, device: torch.device) -> Buckets:
    """Longest first, a call takes sequences until their padding would pass `slack` tokens."""
    keys = [np.concatenate([np.arange(*span) for span in block.keys]) for block in blocks]
    calls: list[list[int]] = []
    padding = 0
    for index in sorted(range(len(keys)), key=lambda index: -len(keys[index])):
        if not calls or (padding := padding + len(keys[calls[-1][0]]) - len(keys[index])) > slack:
            calls.append([])
            padding = 0
        calls[-1].append(index)
    rows, back, start = [], np.empty(sum(block.queries for block in blocks), np.int64), 0
    for members in calls:
        width = max(2, len(keys[members[0]]))  # one token would look like a decoding step
        rows.append(np.stack([np.pad(keys[index], (0, width - len(keys[index])), "edge") for index in members]))
        for index in members:
            own = np.arange(len(keys[index]) - blocks[index].queries, len(keys[index]))
            back[keys[index][own]] = start + own
            start += width
    *on_device, places = (to_device(each, device) for each in (*rows, back))
    return Buckets(on_device, places)


class Mixer:
    """Replaces one module's `forward`. Outside a packed call, the module works as before."""

    def __init__(self, module: nn.Module, owner: Owner) -> None:
        self.module, self.owner, self.before = module, owner, vars(module).get("forward")
        self.slack: float | None = None
        self.keeps_state = False  # for later layers, which is why all sequences must then be in one call
        self._takes_offsets = _takes_offsets(module)
        self._kernel_isolates: dict[Any, bool] = {}
        self.install()

    def install(self) -> None:
        """Before each packed call too: transformers resets a `forward` that has a Hub kernel at each change of mode."""
        if getattr(self.module.forward, "func", None) != self._forward:
            self.module.forward = partial(self._forward, self.module.forward)

    def remove(self) -> None:
        vars(self.module).pop("forward", None)
        if self.before is not None:
            self.module.forward = self.before

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.owner.call is None and not torch.is_grad_enabled():  # `generate` may compile this
            return forward(*args, **kwargs)
        return self._mix(forward, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _mix(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        hidden = next((x for x in given if isinstance(x, Tensor) and x.ndim > 1), None)
        if (call := self.owner.call) is None or hidden is None:
            self._check_not_recomputed(hidden)
            return forward(*args, **kwargs)
        segments, name = call.segments, type(self.module).__name__
        if segments.exchange is not None:
            raise PackingError(f"its {name} needs whole samples, which sequence parallelism splits between ranks")
        if hidden.shape[:2].numel() != segments.tokens:
            raise PackingError(f"the batch has {segments.tokens} tokens, but {name} got {tuple(hidden.shape)}")
        kwargs = {key: value for key, value in kwargs.items() if key not in ("segments", "seq_idx", *VARLEN_KEYS)}
        self.keeps_state |= any(isinstance(x, Mapping) and type(x) is not dict for x in given)

        def run(change: Callable[[Any], Any], **more: Any) -> Any:
            return forward(*map(change, args), **{key: change(value) for key, value in kwargs.items()}, **more)

        with self.owner.unpacked():
            if (
                len(hidden) == 1
                and kwargs.get("attention_mask") is None
                and not any(isinstance(x, Reach | Cache) for x in given)
            ):
                offsets = segments.once(("offsets for mixers", hidden.device), lambda: _offsets(segments, hidden))
                if offsets and self._has_varlen_kernel(partial(run, **offsets), hidden, segments.blocks[0].queries):
                    return run(lambda x: x, **offsets)
            slack = self._slack(hidden.device)
            plan = partial(plan_buckets, segments.blocks, slack, hidden.device)
            buckets = segments.once(("buckets", slack, hidden.device), plan)
            outputs = [run(partial(_gathered, like=hidden, rows=rows)) for rows in buckets.rows]
        if isinstance(outputs[0], Tensor):
            return _scattered(outputs, buckets, hidden)
        return tuple(
            self._further(parts, number, buckets, hidden) for number, parts in enumerate(zip(*outputs, strict=True))
        )

    def _further(self, parts: Any, number: int, buckets: Buckets, hidden: Tensor) -> Any:
        """One of several outputs."""
        first, shape = parts[0], buckets.rows[0].shape
        if not isinstance(first, Tensor) or (number and first.ndim == 4 and first.is_floating_point()):
            return None  # a cache, attention weights or the last recurrent state, [sequences, heads, ...]
        if isinstance(first, nn.Parameter):
            return first
        if first.shape[:2] != shape:
            raise PackingError(f"its {type(self.module).__name__} returns a state that is not one for each token")
        self.keeps_state |= not first.is_floating_point()
        return _scattered(parts, buckets, hidden)

    def _slack(self, device: torch.device) -> float:
        # ZeRO 3 and FSDP communicate at each call of a module, so every rank must make as many.
        sharded = any(isinstance(each, FSDPModule | FullyShardedDataParallel) for each in self._inner_modules())
        if self.keeps_state or sharded or self._is_partitioned():
            return np.inf
        return _CALL_IN_TOKENS.get(device.type, _CALL_ON_ACCELERATOR) if self.slack is None else self.slack

    def _inner_modules(self) -> list[nn.Module]:
        return list(self.module.modules())[1:]

    def _is_partitioned(self) -> bool:
        return any(hasattr(parameter, "ds_id") for parameter in self.module.parameters())

    def _has_varlen_kernel(self, run: Callable[..., Any], hidden: Tensor, first: int) -> bool:
        """Whether, given offsets, it isolates the first sample. A module picks its kernel by device, dtype and mode."""
        key = (hidden.device, hidden.dtype, self.module.training, torch.is_autocast_enabled(hidden.device.type))
        if key not in self._kernel_isolates:
            sharded = self._slack(hidden.device) == np.inf
            convolutions = (each for each in self.module.modules() if isinstance(each, nn.Conv1d))
            # A convolution that starts at zero shows its leak only after training.
            testable = self._takes_offsets and not sharded and all(c.weight[..., :-1].any() for c in convolutions)
            self._kernel_isolates[key] = testable and _ignores_first_sample(run, hidden, first)
        return self._kernel_isolates[key]

    def _check_not_recomputed(self, hidden: Tensor | None) -> None:
        last = self.owner.last_call
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward and last and hidden is not None and hidden.shape[:2] == last.shape:
            raise PackingError(
                f"{type(self.module).__name__} is recomputed without its packed batch's layout, so samples would see "
                "each other. Use the model's own gradient checkpointing, or torch's checkpoint_wrapper."
            )


def _takes_offsets(module: nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values())


def _offsets(segments: Segments, like: Tensor) -> dict[str, Any]:
    """The keywords that variable-length kernels read, unless a prefix is shared or there is only one sample."""
    lengths = torch.tensor([block.queries for block in segments.blocks])
    if len(lengths) < 2 or any(block.key_count != block.queries for block in segments.blocks):
        return {}
    numbers = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(lengths)[None]
    bounds = nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    numbers, bounds = (to_device(x, like.device) for x in (numbers, bounds))
    values = bounds, bounds, int(lengths.max()), int(lengths.max())
    return {"seq_idx": numbers, **dict(zip(VARLEN_KEYS, values, strict=True))}


def _ignores_first_sample(run: Callable[..., Any], hidden: Tensor, first: int) -> bool:
    def others(states: Tensor) -> Tensor:
        with forked_rng(hidden.device):
            output = run(lambda x: states if x is hidden else x)
        rest: Tensor = (output if isinstance(output, Tensor) else output[0])[:, first:]
        return rest

    with torch.no_grad(), _disable_current_modes():
        try:
            return torch.equal(others(hidden), others(torch.cat([1 - hidden[:, :first], hidden[:, first:]], 1)))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a kernel that refuses the offsets may raise anything
            return False
        finally:
            torch.clear_autocast_cache()  # its casts of the weights have no gradient


def _gathered(value: Any, like: Tensor, rows: Tensor) -> Any:
    """An argument of the packed call, for the call on `rows`."""
    if isinstance(value, Reach):
        return value.mask(len(rows), rows.shape[1], like)
    if type(value) in (tuple, list):
        return type(value)(_gathered(each, like, rows) for each in value)
    if type(value) is dict:
        return {key: _gathered(each, like, rows) for key, each in value.items()}
    if isinstance(value, Tensor) and value.shape == (len(like), like.shape[1] + 1):  # sparse attention's token counts
        return value[:1, : rows.shape[1] + 1].expand(len(rows), -1).contiguous()
    if isinstance(value, Tensor) and value.shape == (like.shape[1],) * 2 != like.shape[:2]:  # distances between places
        return value[: rows.shape[1], : rows.shape[1]]
    if isinstance(value, Tensor) and value.shape[:2] in (like.shape[:2], (1, like.shape[1])):
        flat = value.expand(len(like), *value.shape[1:]).flatten(0, 1)
        return flat.index_select(0, rows.flatten().to(flat.device)).unflatten(0, rows.shape)
    return None if isinstance(value, Cache) else value  # one call's state must not start the next


def _scattered(parts: Any, buckets: Buckets, like: Tensor) -> Tensor:
    flat = torch.cat([part.flatten(0, 1) for part in parts])
    return flat.index_select(0, buckets.back.to(flat.device)).view(*like.shape[:2], *flat.shape[1:])
