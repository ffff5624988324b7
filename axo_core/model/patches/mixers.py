"""Isolates samples in token mixers other than segment attention: state-space, linear-attention and convolution layers.

A mixer gets each sequence in a right-padded row of its own, since nothing after a causal mixer's last token affects it.
Sequences of similar length share a call. A shared prefix goes through the mixer once for each continuation.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import Cache

from axo_core.attention.backend import is_autocasting
from axo_core.attention.blocks import Block
from axo_core.attention.segments import VARLEN_KEYS, Segments
from axo_core.devices import forked_rng, to_device
from axo_core.model.hooks import Keywords, wrap_forward
from axo_core.model.patches.attention_function import MaskSpec, PackingError
from axo_core.model.structure import is_sharded

if TYPE_CHECKING:
    from axo_core.model.patches.attention_hooks import AttentionHooks

Output = Tensor | tuple[object, ...]  # what a mixer returns: its hidden states, alone or first
# A further call costs about as much as this many tokens of padding.
_CALL_IN_TOKENS = {"cpu": 96}
_CALL_ON_ACCELERATOR = 1024
_MOST_CALLS_ON_ACCELERATOR = 8
_SLACK = "slack of mixers"


class Buckets(NamedTuple):
    """How a packed batch is laid out for a mixer's calls.

    Attributes:
        rows: for each call, the flat indices of its tokens, [sequences, tokens].
        back: for each token of the batch, the index of its output among those of all calls, laid end to end.
    """

    rows: list[Tensor]
    back: Tensor


def set_slack(segments: Segments, tokens: int | None) -> None:
    """Allow each of a mixer's calls on this batch so many tokens of padding. None: what suits the device."""
    segments.once(_SLACK, lambda: tokens)


def _calls(lengths: list[int], slack: float) -> list[list[int]]:
    """Longest first, a call takes sequences until their padding would pass `slack` tokens."""
    calls: list[list[int]] = []
    padding = longest = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padding += longest - lengths[index]
        if not calls or padding > slack:
            calls.append([])
            padding, longest = 0, lengths[index]
        calls[-1].append(index)
    return calls


@torch.inference_mode(False)  # the batch keeps the result, also for a later call that trains
def plan_buckets(blocks: list[Block], slack: float, device: torch.device) -> Buckets:
    """Calls with at most `slack` tokens of padding each. On an accelerator, with more if that keeps them few."""
    sequences = [np.concatenate([np.arange(*span) for span in block.keys]) for block in blocks]
    lengths = [len(sequence) for sequence in sequences]
    calls = _calls(lengths, slack)
    while device.type != "cpu" and len(calls) > _MOST_CALLS_ON_ACCELERATOR:
        slack = 1.25 * slack + 1
        calls = _calls(lengths, slack)

    rows, back, start = [], np.empty(sum(block.queries for block in blocks), np.int64), 0
    for members in calls:
        width = max(2, len(sequences[members[0]]))  # one token would look like a decoding step
        padded = [np.pad(sequences[index], (0, width - len(sequences[index])), "edge") for index in members]
        rows.append(to_device(np.stack(padded), device))
        for index in members:
            own = np.arange(len(sequences[index]) - blocks[index].queries, len(sequences[index]))  # after the prefix
            back[sequences[index][own]] = start + own
            start += width
    return Buckets(rows, to_device(back, device))


class Mixer:
    """Replaces one module's `forward`. Outside a packed call, the module works as before."""

    def __init__(self, module: nn.Module, hooks: "AttentionHooks") -> None:
        self.module, self.hooks, self.before = module, hooks, vars(module).get("forward")
        self.keeps_state = False  # for later layers, which is why all sequences must then be in one call
        parameters = inspect.signature(module.forward).parameters.values()
        self._takes_offsets = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._kernel_isolates: dict[tuple[torch.device, torch.dtype, bool, bool], bool] = {}
        self.install()

    def install(self) -> None:
        """Before each packed call too: transformers resets a `forward` that has a Hub kernel at each change of mode."""
        wrap_forward(self.module, self._forward)

    def remove(self) -> None:
        vars(self.module).pop("forward", None)
        if self.before is not None:
            self.module.forward = self.before

    def _forward(self, forward: Callable[..., Output], /, *args: object, **kwargs: object) -> object:
        if self.hooks.call is None and not torch.is_grad_enabled():  # `generate` may compile this
            return forward(*args, **kwargs)
        return self._mix(forward, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _mix(self, forward: Callable[..., Output], args: tuple[object, ...], kwargs: Keywords) -> Output:
        given = (*args, *kwargs.values())
        hidden = next((x for x in given if isinstance(x, Tensor) and x.ndim > 1), None)
        if hidden is None or self.hooks.is_unpacked:  # a mixer around this one has separated the sequences
            return forward(*args, **kwargs)
        if self.hooks.call is None:
            self._check_not_recomputed(hidden)
            return forward(*args, **kwargs)
        segments, name = self.hooks.call.segments, type(self.module).__name__
        if segments.exchange is not None:
            raise PackingError(f"its {name} needs whole samples, which sequence parallelism splits between ranks")
        if hidden.shape[:2].numel() != segments.tokens:
            raise PackingError(f"the batch has {segments.tokens} tokens, but {name} got {tuple(hidden.shape)}")
        kwargs = {key: value for key, value in kwargs.items() if key not in ("segments", "seq_idx", *VARLEN_KEYS)}
        self.keeps_state |= any(isinstance(x, Mapping) and type(x) is not dict for x in given)
        has_mask_or_cache = kwargs.get("attention_mask") is not None or any(
            isinstance(x, MaskSpec | Cache) for x in given
        )

        def run(change: Callable[[object], object], /, **more: object) -> Output:
            """Call the module with each of its arguments passed through `change`."""
            return forward(*map(change, args), **{key: change(value) for key, value in kwargs.items()}, **more)

        with self.hooks.unpacked():
            if len(hidden) == 1 and not has_mask_or_cache:
                offsets = segments.once(("offsets for mixers", hidden.device), lambda: _offsets(segments, hidden))
                if offsets and self._has_varlen_kernel(partial(run, **offsets), hidden, segments.blocks[0].queries):
                    return run(lambda x: x, **offsets)
            buckets = self._buckets(segments, hidden.device)
            outputs = [run(partial(_gathered, like=hidden, rows=rows)) for rows in buckets.rows]
        if isinstance(outputs[0], Tensor):
            return _scattered(outputs, buckets, hidden)
        by_position = enumerate(zip(*outputs, strict=True))
        return tuple(self._joined(parts, position, buckets, hidden) for position, parts in by_position)

    def _joined(self, parts: Sequence[object], position: int, buckets: Buckets, hidden: Tensor) -> Tensor | None:
        """The output at one position of the module's tuple, from what each call has returned there."""
        first = parts[0]
        if not isinstance(first, Tensor) or (position and first.ndim == 4 and first.is_floating_point()):
            return None  # a cache, attention weights or the last recurrent state, [sequences, heads, ...]
        if isinstance(first, nn.Parameter):
            return first
        if first.shape[:2] != buckets.rows[0].shape:
            raise PackingError(f"its {type(self.module).__name__} returns a state that is not one for each token")
        self.keeps_state |= not first.is_floating_point()
        return _scattered(parts, buckets, hidden)

    def _buckets(self, segments: Segments, device: torch.device) -> Buckets:
        slack: float | None = np.inf if self._needs_one_call() else segments.once(_SLACK, lambda: None)
        if slack is None:
            slack = _CALL_IN_TOKENS.get(device.type, _CALL_ON_ACCELERATOR)
        return segments.once(("buckets", slack, device), partial(plan_buckets, segments.blocks, slack, device))

    def _needs_one_call(self) -> bool:
        # ZeRO 3 and FSDP communicate at each call of a module, so every rank must make as many.
        is_partitioned = any(hasattr(weight, "ds_id") for weight in self.module.parameters(recurse=False))
        return self.keeps_state or is_partitioned or any(map(is_sharded, self.module.children()))

    def _has_varlen_kernel(self, run: Callable[..., Output], hidden: Tensor, first: int) -> bool:
        """Whether, given offsets, it isolates the first sample. A module picks its kernel by device, dtype and mode."""
        key = (hidden.device, hidden.dtype, self.module.training, is_autocasting(hidden.device))
        if key not in self._kernel_isolates:
            # A convolution that starts at zero shows its leak only after training.
            can_leak = (each.weight[..., :-1].any() for each in self.module.modules() if isinstance(each, nn.Conv1d))
            testable = self._takes_offsets and not self._needs_one_call() and all(can_leak)
            self._kernel_isolates[key] = testable and _ignores_first_sample(run, hidden, first)
        return self._kernel_isolates[key]

    def _check_not_recomputed(self, hidden: Tensor) -> None:
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward and hidden.shape[:2] == self.hooks.trained_shape:
            raise PackingError(
                f"{type(self.module).__name__} is recomputed without its packed batch's layout, so samples would see "
                "each other. Use the model's own gradient checkpointing, or torch's checkpoint_wrapper."
            )


@torch.inference_mode(False)
def _offsets(segments: Segments, like: Tensor) -> dict[str, Tensor | int]:
    """The keywords that variable-length kernels read, unless a prefix is shared or there is only one sample."""
    lengths = torch.tensor([block.queries for block in segments.blocks])
    if len(lengths) < 2 or any(block.key_count != block.queries for block in segments.blocks):
        return {}
    sample_ids = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(lengths)[None]
    bounds = to_device(nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), like.device)
    values: list[Tensor | int] = [bounds, bounds, int(lengths.max()), int(lengths.max())]
    return {"seq_idx": to_device(sample_ids, like.device), **dict(zip(VARLEN_KEYS, values, strict=True))}


def _ignores_first_sample(run: Callable[..., Output], hidden: Tensor, first: int) -> bool:
    def others(states: Tensor) -> Tensor:
        with forked_rng(hidden.device):
            output = run(lambda x: states if x is hidden else x)
        return cast(Tensor, output if isinstance(output, Tensor) else output[0])[:, first:]

    with torch.no_grad(), _disable_current_modes():
        try:
            return torch.equal(others(hidden), others(torch.cat([1 - hidden[:, :first], hidden[:, first:]], 1)))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a kernel that refuses the offsets may raise anything
            return False
        finally:
            torch.clear_autocast_cache()  # its casts of the weights have no gradient


def _gathered(value: object, like: Tensor, rows: Tensor) -> object:
    """An argument of the packed call, for the call on `rows`."""
    if isinstance(value, MaskSpec):
        return value.mask(len(rows), rows.shape[1], like)
    if type(value) is tuple or type(value) is list:
        return type(value)(_gathered(each, like, rows) for each in value)
    if type(value) is dict:
        return {key: _gathered(each, like, rows) for key, each in value.items()}
    if not isinstance(value, Tensor):
        return None if isinstance(value, Cache) else value  # one call's state must not start the next
    (batch_rows, tokens), (sequences, width) = like.shape[:2], rows.shape
    if value.shape == (batch_rows, tokens + 1):  # sparse attention's running count of tokens
        return value[:1, : width + 1].expand(sequences, -1).contiguous()
    if value.shape == (tokens, tokens) and batch_rows != tokens:  # distances between tokens
        return value[:width, :width]
    if value.shape[:2] not in ((batch_rows, tokens), (1, tokens)):
        return value
    flat = value.expand(batch_rows, *value.shape[1:]).flatten(0, 1)
    return flat.index_select(0, rows.flatten().to(flat.device)).unflatten(0, rows.shape)


def _scattered(parts: Sequence[Any], buckets: Buckets, like: Tensor) -> Tensor:
    flat = torch.cat([part.flatten(0, 1) for part in parts])
    return flat.index_select(0, buckets.back.to(flat.device)).view(*like.shape[:2], *flat.shape[1:])
