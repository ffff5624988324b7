"""Preference pairs: a prompt with two children in a packed row, or two padded sides."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from axo_core.attention.segments import Segments
from axo_core.data.rows import Ints, shifted, unpadded
from axo_core.labels import IGNORE

# The values of a batch's `pair_roles`: which response a position's target belongs to.
NEITHER, CHOSEN, REJECTED = 0, 1, 2
SIDE_COLUMNS = ("input_ids", "labels", "attention_mask")
PAIR_COLUMNS = (*SIDE_COLUMNS, *(f"rejected_{name}" for name in SIDE_COLUMNS), "prompt_attention_mask")


def is_pair(row: Mapping[str, Any]) -> bool:
    return row.get("rejected_input_ids") is not None


class Pair:
    """One row's two sides.

    Attributes:
        ids, responses, kept: for each side, its tokens, which of them are its response, and their places in the row.
        shared: the leading tokens that are computed once. The prompt's last token is not among them: its target
            differs between the sides, so each side starts with its own copy.
    """

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.ids, labels, self.kept = zip(unpadded(row), unpadded(row, "rejected_"), strict=True)
        mask = row.get("prompt_attention_mask")
        if mask is None and (row.get("labels") is None or row.get("rejected_labels") is None):
            raise ValueError(
                "A preference pair needs `labels` and `rejected_labels`, or `prompt_attention_mask`, to tell the "
                f"prompt from the responses; its columns are {', '.join(row)}."
            )
        prompt = 1 if mask is None else max(1, int(np.count_nonzero(np.asarray(mask))))
        self.responses = [(side != IGNORE) & (np.arange(len(side)) >= prompt) for side in labels]
        if not all(response.any() for response in self.responses):
            raise ValueError(
                "A preference pair has a response with no trained token. Remove such pairs; "
                "axo_core.prepare_dataset drops and counts them."
            )
        limit = min(int(response.argmax()) for response in self.responses)
        differ = np.flatnonzero(self.ids[0][:limit] != self.ids[1][:limit])
        self.shared = max(0, (int(differ[0]) if len(differ) else limit) - 1)

    def lay_out(self, chosen: Any, rejected: Any) -> Any:
        """Per-token values of the two sides, in the order of the packed row."""
        return np.concatenate([chosen, rejected[self.shared :]])

    def targets(self, nll_on_prompt: bool) -> tuple[Ints, Ints]:
        """Each position's target and role, in the order of the packed row."""
        trained = [self.responses[0] | nll_on_prompt, self.responses[1]]
        targets = (shifted(np.where(on, ids, IGNORE)) for ids, on in zip(self.ids, trained, strict=True))
        roles = (np.append(on[1:] * role, NEITHER) for on, role in zip(self.responses, (CHOSEN, REJECTED), strict=True))
        return self.lay_out(*targets), self.lay_out(*roles)


def pair_length(row: Mapping[str, Any]) -> int:
    """The tokens that a pair takes in a packed row."""
    pair = Pair(row)
    return len(pair.ids[0]) + len(pair.ids[1]) - pair.shared


def padded_sides(batch: Mapping[str, Any], pad_token: int = 0) -> dict[str, Tensor]:
    """The pairs of a packed batch as `PAIR_COLUMNS`, one row a pair. A batch with no pair gives one filler row."""
    segments: Segments = batch["segments"]
    if segments.exchange is not None:
        raise ValueError("Padded pairs need whole rows, but sequence_parallel_degree splits them between ranks.")
    ids, roles = batch["input_ids"].flatten(), batch["pair_roles"].flatten()
    labels = torch.where(roles != NEITHER, batch["shift_labels"].flatten(), IGNORE)
    owners = batch["sample_ids"].flatten()[segments.bounds[:-1]].tolist()
    spans: dict[int, list[Tensor]] = {}
    for owner, start, length in zip(owners, segments.bounds, segments.lengths, strict=False):
        spans.setdefault(owner, []).append(torch.arange(start, start + length, device=ids.device))
    if segments.samples == 0:
        labels, spans = ids, {0: spans[-1][:1] * 2}
    pairs = [parts for owner, parts in spans.items() if owner >= 0]
    columns = {}
    for prefix, side in (("", -2), ("rejected_", -1)):
        places = [torch.cat([*parts[:-2], parts[side]]) for parts in pairs]
        columns[prefix + "input_ids"] = pad_sequence([ids[p] for p in places], True, pad_token)
        columns[prefix + "attention_mask"] = pad_sequence([torch.ones_like(p) for p in places], True, 0)
        targets = pad_sequence([labels[p[:-1]] for p in places], True, IGNORE)
        columns[prefix + "labels"] = torch.nn.functional.pad(targets, (1, 0), value=IGNORE)
    return {**columns, "prompt_attention_mask": prompt_mask(columns["labels"], columns["rejected_labels"])}


def prompt_mask(labels: Tensor, rejected_labels: Tensor) -> Tensor:
    """1 on the tokens before either response starts, shaped as `labels`: [pairs, tokens]."""
    starts = [(side != IGNORE).int().argmax(1, keepdim=True) for side in (labels, rejected_labels)]
    return (torch.arange(labels.shape[1], device=labels.device) < torch.minimum(*starts)).long()
