"""Which tokens of a batch the model is given, and where among them each target is predicted."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from axo_core.attention.segments import Segments
from axo_core.batch.batch import Batch
from axo_core.batch.collator import SHORTEST_ROW
from axo_core.batch.host import on_host
from axo_core.batch.prefix_sharing import share_prefixes
from axo_core.data.example import Ints
from axo_core.devices import to_device
from axo_core.labels import IGNORE
from axo_core.model.unpadding import PaddedRows


class ForwardPlan(NamedTuple):
    """It is made on the host. The arrays and tensors have one value for each target.

    Attributes:
        in_batch, in_model: its flat index in the batch, and among the tokens that the model is given.
        tokens: how many those are.
        shorter_row: the inputs that replace the batch's own, if prefixes are shared or padding is left out.
        labels, owners: the target itself, and its sample.
    """

    in_batch: Tensor
    in_model: Tensor
    tokens: int
    shorter_row: dict[str, Any]
    labels: Ints
    owners: Ints


def plan_forward(batch: Batch, shares: bool) -> ForwardPlan:
    """With `shares`, each common prefix is computed once, and tokens that no target needs are left out."""
    is_as_collated = batch.is_packed or "shift_labels" not in batch
    host = on_host(batch.without(["attention_mask"]) if is_as_collated else {"shift_labels": batch.targets})
    labels = host.targets.numpy().ravel()
    is_target = labels != IGNORE
    in_batch = in_model = np.flatnonzero(is_target)
    inputs, segments = {}, None
    if shares and batch.segments.shared is not None:  # a tree's shard, which was laid out before it was cut
        inputs, in_model = batch.segments.shared.inputs, batch.segments.shared.indices.numpy()[in_batch]
        segments = batch.segments.changed(shared=None)
    elif shares:
        names = ("input_ids", "position_ids", *(["image_ids"] if batch.has_images else []))
        whole = {name: host[name].numpy().ravel() for name in names}
        row = share_prefixes(batch.segments, host.keyed_ids.numpy().ravel(), whole["position_ids"], is_target)
        if row is not None:
            inputs = {name: torch.from_numpy(values[None, row.tokens]) for name, values in whole.items()}
            segments, in_model = row.segments, row.indices

    device, width = batch.targets.device, batch.targets.shape[1]
    shorter_row = {name: to_device(values, device) for name, values in inputs.items()}
    return ForwardPlan(
        in_batch=to_device(in_batch, device),
        in_model=to_device(in_model, device),
        tokens=len(labels) if segments is None else segments.tokens,
        shorter_row={} if segments is None else {**shorter_row, "segments": segments},
        labels=labels[in_batch],
        owners=host["sample_ids"].numpy().ravel()[in_batch] if "sample_ids" in host else in_batch // width,
    )


def plan_unpadded(rows: PaddedRows, shares: bool, device: torch.device) -> ForwardPlan:
    """The real tokens of right-padded rows, end to end in one row. `shares` is as for `plan_forward`."""
    lengths = [length for length in rows.is_real.sum(1).tolist() if length]
    tokens = np.flatnonzero(rows.is_real)
    is_target = rows.targets.ravel()[tokens] != IGNORE
    in_batch, in_model = tokens[is_target], np.flatnonzero(is_target)
    filler = max(0, SHORTEST_ROW - len(tokens))  # each is the batch's first token, as a sample of its own
    tokens, segments = np.pad(tokens, (0, filler)), Segments(lengths + [1] * filler)

    columns = {"input_ids": rows.ids.ravel()[tokens], "position_ids": tokens % rows.ids.shape[1]}
    keyed = columns["input_ids"]
    if rows.image_ids is not None:
        columns["image_ids"] = rows.image_ids.ravel()[tokens]
        keyed = np.maximum(keyed, columns["image_ids"])
    shared = share_prefixes(segments, keyed, columns["position_ids"], is_target) if shares and not filler else None
    if shared is not None:
        segments, in_model = shared.segments, shared.indices
        columns = {name: values[shared.tokens] for name, values in columns.items()}
    row = {name: to_device(values[None], device) for name, values in columns.items()}
    return ForwardPlan(
        in_batch=to_device(in_batch, device),
        in_model=to_device(in_model, device),
        tokens=segments.tokens,
        shorter_row={**row, "segments": segments},
        labels=rows.targets.ravel()[in_batch],
        owners=in_batch // rows.ids.shape[1],
    )
