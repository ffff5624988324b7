"""torch's two variable-length CUDA kernels. They are called as aten operators, which give and take the log-sum-exp."""

from typing import Any, cast

import torch
from torch import Tensor

from axo_core.attention.backend import Gradients, Outcome, Pair, at_least_float32
from axo_core.attention.blocks import Blocks, Rule
from axo_core.attention.varlen import Call, Varlen
from axo_core.devices import to_device

HALF = (torch.float16, torch.bfloat16)
WIDEST_FLASH_HEAD = 256
_HEAD_ALIGNMENT = 8
_LOG_SUM_EXP_ALIGNMENT = 32
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2


def is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Flash(Varlen):
    """Flash attention 2. Values that are narrower than the keys, as in DeepSeek's MLA, are padded for the call."""

    name = "torch's flash kernel"

    def obstacle(self, query: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> str | None:
        if rule.softcap is not None:
            return "has no soft-cap"
        if query.dtype not in HALF:
            return "needs half precision"
        if max(query.shape[-1], value.shape[-1]) > WIDEST_FLASH_HEAD:
            return f"takes no heads wider than {WIDEST_FLASH_HEAD}"
        return "needs an Ampere GPU or a later one" if is_before_ampere(query.device) else None

    def head_sizes(self, key_size: int, value_size: int) -> tuple[int, int]:
        size = rounded_up(max(key_size, value_size), _HEAD_ALIGNMENT)
        return size, size

    def forward_call(self, query: Tensor, key: Tensor, value: Tensor, call: Call, rule: Rule) -> Pair:
        output, log_sum_exp, *_ = self._forward(query, key, value, call, rule)
        return output, log_sum_exp.T

    def backward_call(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, call: Call, rule: Rule
    ) -> Gradients:
        if rule.dropout:  # the generator is back where it was, so this gives the forward pass's seed again
            _, _, seed, offset, _ = self._forward(query, key, value, call, rule)
        else:
            seed, offset = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
        tensors = (outcome.grad_output, query, key, value, outcome.output, outcome.log_sum_exp.T)
        gradients: Gradients = torch.ops.aten._flash_attention_backward(
            *(x.contiguous() for x in tensors), *self._layout(call, rule), seed, offset, **self._options(call, rule)
        )
        return gradients

    def _forward(self, query: Tensor, key: Tensor, value: Tensor, call: Call, rule: Rule) -> tuple[Tensor, ...]:
        tensors = (x.contiguous() for x in (query, key, value))
        results: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
            *tensors, *self._layout(call, rule), return_debug_mask=False, **self._options(call, rule)
        )
        return results

    def _layout(self, call: Call, rule: Rule) -> tuple[object, ...]:
        # With one query in each sequence it would take a path for decoding, which the first check has not seen.
        return *call.offsets, max(2, call.most_queries), call.most_keys, rule.dropout, call.causal

    def _options(self, call: Call, rule: Rule) -> dict[str, float | None]:
        left = call.window - 1 if call.window else -1
        return {"scale": rule.scale, "window_size_left": left, "window_size_right": 0 if call.causal else -1}


class Efficient(Varlen):
    """The memory-efficient kernel, which has float32, heads of any width and older GPUs, but no grouped heads."""

    name = "torch's memory-efficient kernel"
    pads = True

    def obstacle(self, query: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> str | None:
        if rule.softcap is not None:
            return "has no soft-cap"
        if rule.dropout:
            return "has no dropout for packed rows"
        if query.dtype == torch.float64 or (query.dtype == torch.bfloat16 and is_before_ampere(query.device)):
            return f"has no {query.dtype} on this device"
        # Its backward pass counts a window from the first key, and its forward pass from the last.
        return "has a window only for whole samples" if rule.window and not blocks.are_whole else None

    def head_sizes(self, key_size: int, value_size: int) -> tuple[int, int]:
        return rounded_up(key_size, _HEAD_ALIGNMENT), rounded_up(value_size, _HEAD_ALIGNMENT)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> Pair:
        return super().forward(query, _repeated(key, query), _repeated(value, query), blocks, rule)

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, blocks: Blocks, rule: Rule
    ) -> Gradients:
        grad_query, grad_key, grad_value = super().backward(
            query, _repeated(key, query), _repeated(value, query), outcome, blocks, rule
        )
        return grad_query, _summed_over_groups(grad_key, key), _summed_over_groups(grad_value, value)

    def forward_call(self, query: Tensor, key: Tensor, value: Tensor, call: Call, rule: Rule) -> Pair:
        output, log_sum_exp, *_ = torch.ops.aten._efficient_attention_forward(
            *_as_one_row(query, key, value),
            None,
            *call.offsets,
            call.most_queries,
            call.most_keys,
            dropout_p=0.0,
            custom_mask_type=_CAUSAL_FROM_BOTTOM_RIGHT if call.causal else _NO_MASK,
            compute_log_sumexp=True,
            scale=rule.scale,
            window_size=call.window,
        )
        sequences, numbers = _indices(call)
        return output[0], log_sum_exp[sequences, :, numbers]

    def backward_call(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, call: Call, rule: Rule
    ) -> Gradients:
        shape = (len(call.query_counts), query.shape[1], rounded_up(call.most_queries, _LOG_SUM_EXP_ALIGNMENT))
        log_sum_exp = outcome.log_sum_exp.new_full(shape, torch.inf)
        sequences, numbers = _indices(call)
        log_sum_exp[sequences, :, numbers] = outcome.log_sum_exp
        unused_seed = torch.empty((), dtype=torch.long, device="cpu")
        kernel = _shapes_of_gradients if query.is_meta else torch.ops.aten._efficient_attention_backward
        grad_query, grad_key, grad_value, *_ = kernel(
            outcome.grad_output.contiguous().unsqueeze(0),
            *_as_one_row(query, key, value),
            None,
            outcome.output.contiguous().unsqueeze(0),
            *call.offsets,
            call.most_queries,
            call.most_keys,
            log_sum_exp,
            dropout_p=0.0,
            philox_seed=unused_seed,
            philox_offset=unused_seed,
            custom_mask_type=_CAUSAL_FROM_BOTTOM_RIGHT if call.causal else _NO_MASK,
            bias_requires_grad=False,
            scale=rule.scale,
            window_size=call.window,
        )
        return grad_query[0], grad_key[0], grad_value[0]


def _shapes_of_gradients(grad_output: Tensor, *tensors: Any, **options: object) -> list[Tensor]:
    """Stands in on the meta device, where torch's own function takes other arguments than its operator."""
    return [torch.empty_like(x) for x in tensors[:3]]


def _indices(call: Call) -> Pair:
    """Where each query lies in the kernel's log-sum-exp, which is [sequences, heads, longest]."""
    if call.derived is None:
        call.derived = tuple(to_device(x, call.device) for x in call.query_indices())
    return cast(Pair, call.derived)


def _as_one_row(*tensors: Tensor) -> list[Tensor]:
    return [x.contiguous().unsqueeze(0) for x in tensors]


def _repeated(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values with a head for each of the query's."""
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], dim=1)


def _summed_over_groups(gradient: Tensor, like: Tensor) -> Tensor:
    if gradient.shape == like.shape:
        return gradient
    return torch.unflatten(gradient, 1, (like.shape[1], -1)).sum(2, dtype=at_least_float32(like.dtype))


FLASH, EFFICIENT = Flash(), Efficient()
