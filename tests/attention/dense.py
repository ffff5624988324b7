"""Attention through a full tokens × tokens mask in float64."""

import torch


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


def visible_in_blocks(blocks, keys, window=None, chunk=None):
    rows = []
    for block in blocks:
        indices = torch.cat([torch.arange(*span) for span in block.keys])
        position = torch.arange(len(indices))
        for own in range(len(indices) - block.queries, len(indices)):
            seen = (position <= own) | (not block.causal)
            if window:
                seen &= own - position < window
            if chunk:
                seen &= position // chunk == own // chunk
            rows.append(torch.zeros(keys, dtype=torch.bool).index_fill(0, indices[seen], True))
    return torch.stack(rows)


def attend(*args, **kwargs):
    return attend_with_log_sum_exp(*args, **kwargs)[0]


def attend_with_log_sum_exp(query, key, value, seen, scale=None, softcap=None, sinks=None):
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value), total[..., 0].log().T
