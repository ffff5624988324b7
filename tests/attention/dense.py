"""Attention through a full tokens × tokens mask in float64, and a plain function with a varlen kernel's contract."""

import torch

from axo_core.attention.varlen import Kernel


def visible(lengths, parents, window=None, chunk=None):
    owner = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    sees, starts = torch.eye(len(lengths), dtype=torch.bool), []
    for index, parent in enumerate(parents):
        starts.append(0 if parent < 0 else starts[parent] + lengths[parent])
        sees[index] |= sees[parent] & (parent >= 0)
    position = torch.cat([torch.arange(start, start + n) for start, n in zip(starts, lengths, strict=True)])
    distance = position[:, None] - position
    seen = sees[owner[:, None], owner] & (distance >= 0)
    if window:
        seen &= distance < window
    if chunk:
        seen &= position[:, None] // chunk == position // chunk
    return seen


def attend(query, key, value, seen, scale=None, softcap=None, sinks=None):
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def plain_varlen(query, key, value, offsets, rule):
    """Causal from the bottom right corner of each block, as flash attention is."""
    assert offsets.queries.dtype == offsets.keys.dtype == torch.int32
    assert (offsets.queries[-1], offsets.keys[-1]) == (len(query), len(key))
    queries, keys = offsets.queries.diff().tolist(), offsets.keys.diff().tolist()
    assert (offsets.most_queries, offsets.most_keys) == (max(queries), max(keys))
    outputs = []
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        outputs.append(
            attend(q, k, v, (distance >= 0) & (distance < (rule.window or len(k))), rule.scale, rule.softcap)
        )
    return torch.cat(outputs).to(query.dtype)


PLAIN_KERNEL = Kernel("plain", plain_varlen, lambda query, value, rule: rule.dropout == 0)
