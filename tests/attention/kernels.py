"""Stand-ins for CUDA's kernels, so that the code around them runs on a CPU.

The aten operators get CPU implementations in float64, with the layouts and limits of the real ones. As those do, the
backward passes trust the output and the log-sum-exp that they are given.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn.functional import pad

from axo_core.attention import dispatch
from axo_core.attention.cuda import EFFICIENT, Flash
from axo_core.attention.flex import Flex
from axo_core.attention.tiled import CPU_FLASH
from tests.attention import dense


def sequences(query, key, value, query_offsets, key_offsets, most_queries, most_keys):
    assert all(x.is_contiguous() and x.shape[-1] % 8 == 0 for x in (query, key, value))
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (query_offsets[-1], key_offsets[-1]) == (len(query), len(key))
    queries, keys = query_offsets.diff().tolist(), key_offsets.diff().tolist()
    assert min(queries + keys) > 0
    assert most_queries >= max(queries)
    assert most_keys >= max(keys)
    return queries, list(zip(query.split(queries), key.split(keys), value.split(keys), strict=True))


def seen(queries, keys, causal, window, window_from_first_key=False):
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    reach = distance - (keys - queries) * window_from_first_key
    return ((distance >= 0) | (not causal)) & (reach < (window or torch.inf))


def forward(tensors, layout, scale, *rule):
    _, parts = sequences(*tensors, *layout)
    results = [dense.attend_with_log_sum_exp(q, k, v, seen(len(q), len(k), *rule), scale) for q, k, v in parts]
    return torch.cat([output for output, _ in results]).to(tensors[0].dtype), [x.float() for _, x in results]


def backward(tensors, layout, grad_output, output, log_sum_exp, scale, *rule):
    queries, parts = sequences(*tensors, *layout)
    by_query = (x.double().split(queries) for x in (grad_output, output, log_sum_exp))
    gradients = []
    for (q, k, v), grad, out, log_sum in zip(parts, *by_query, strict=True):
        group = q.shape[1] // k.shape[1]
        q, k, v = q.double(), k.double().repeat_interleave(group, 1), v.double().repeat_interleave(group, 1)
        weights = (torch.einsum("qhd,khd->hqk", q, k) * scale - log_sum.T[..., None]).exp()
        weights = weights * seen(len(q), len(k), *rule)
        grad_scores = scale * weights * (torch.einsum("qhd,khd->hqk", grad, v) - (grad * out).sum(-1).T[..., None])
        by_key = torch.einsum("hqk,qhd->khd", grad_scores, q), torch.einsum("hqk,qhd->khd", weights, grad)
        grad_query = torch.einsum("hqk,khd->qhd", grad_scores, k)
        gradients.append([grad_query, *(x.unflatten(1, (-1, group)).sum(2) for x in by_key)])
    return [torch.cat(each).to(tensors[0].dtype) for each in zip(*gradients, strict=True)]


def flash_rule(causal, window_size_left, window_size_right):
    assert window_size_right == (0 if causal else -1)
    return causal, window_size_left + 1


def flash_forward(query, key, value, *args, scale, **window):
    *layout, dropout, causal, _ = args
    assert not dropout
    assert key.shape == value.shape
    output, log_sums = forward((query, key, value), layout, scale, *flash_rule(causal, **window))
    return output, torch.cat(log_sums).T.contiguous(), *[torch.empty(0)] * 3


def flash_backward(grad_output, query, key, value, output, log_sum_exp, *args, scale, **window):
    *layout, _, causal, _, _ = args
    assert log_sum_exp.is_contiguous()
    rule = flash_rule(causal, **window)
    return tuple(backward((query, key, value), layout, grad_output, output, log_sum_exp.T, scale, *rule))


def efficient_forward(query, key, value, bias, *args, scale, window_size=None):
    *layout, _, mask_type, _ = args
    assert query.shape[2] == key.shape[2]
    assert mask_type == 2 or (mask_type == 0 and not window_size)
    output, log_sums = forward((query[0], key[0], value[0]), layout, scale, mask_type == 2, window_size)
    width = -(-layout[2] // 32) * 32
    padded = torch.stack([pad(x.T, (0, width - len(x)), value=torch.inf) for x in log_sums])
    return output[None], padded, torch.empty(()), torch.empty(()), *layout[2:]


def efficient_backward(grad_output, query, key, value, bias, output, *args, scale, window_size=None):
    *layout, padded, _, _, _, mask_type, _ = args
    assert padded.shape == (len(layout[0]) - 1, query.shape[2], -(-layout[2] // 32) * 32)
    log_sum_exp = torch.cat([x.T[:count] for x, count in zip(padded, layout[0].diff(), strict=True)])
    rule = (mask_type == 2, window_size, True)
    gradients = backward((query[0], key[0], value[0]), layout, grad_output[0], output[0], log_sum_exp, scale, *rule)
    return *(x[None] for x in gradients), torch.empty(())


class AnyPrecisionFlash(Flash):
    name = "flash, in any precision"

    def obstacle(self, query, value, blocks, rule):
        return super().obstacle(query[:0].half(), value, blocks, rule)


def seen_by_flex(mask):
    """As in the compiled kernel, only listed tiles are visited, and the function is not asked about full ones."""
    queries, keys = (torch.arange(count) for count in mask.seq_lengths)

    def listed(counts, numbers):
        is_listed = torch.arange(numbers.shape[-1]) < counts[0, 0, :, None]
        tiles = torch.zeros_like(is_listed).scatter(1, numbers[0, 0].long(), is_listed)
        return tiles[queries[:, None] // 128, keys // 128]

    partial, full = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (partial & full).any()
    return full | (partial & mask.mask_mod(0, 0, queries[:, None], keys))


class OneOperation(torch.autograd.Function):
    """The shapes of a compiled kernel, for the meta device."""

    @staticmethod
    def forward(ctx, query, key, value):
        ctx.save_for_backward(query, key, value)
        return query.new_empty(*query.shape[:3], value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32)

    @staticmethod
    def backward(ctx, *gradients):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


class DenseFlex(Flex):
    name = "flex, with a dense kernel"

    def obstacle(self, query, value, blocks, rule):
        return "has no dropout" if rule.dropout else None

    def kernel(self, query, key, value, mask, cap, scale):
        if query.is_meta:
            return OneOperation.apply(query, key, value)
        tensors = (x[0].transpose(0, 1) for x in (query, key, value))
        output, log_sum_exp = dense.attend_with_log_sum_exp(*tensors, seen_by_flex(mask), scale, cap)
        return output.transpose(0, 1)[None].to(query.dtype), log_sum_exp.T[None].float()


KERNELS = {"cpu": CPU_FLASH, "flash": AnyPrecisionFlash(), "efficient": EFFICIENT, "flex": DenseFlex()}
NAMES = ["plain", *KERNELS]


@contextmanager
def only(*kernels, device="cpu"):
    """Within it, attention on `device` has these kernels, by name or as they are, and then plain operations."""
    chosen = [KERNELS.get(kernel, kernel) for kernel in kernels if kernel != "plain"]
    with torch.library._scoped_library("aten", "IMPL") as library, patch.dict(dispatch.KERNELS, {device: chosen}):
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        library.impl("_efficient_attention_forward", efficient_forward, "CPU")
        library.impl("_efficient_attention_backward", efficient_backward, "CPU")
        yield
