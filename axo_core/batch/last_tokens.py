"""Lays a packed batch out for a scalar head: each sequence has one target, at the token where the head is read."""

import numpy as np

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.host import on_host
from axo_core.batch.padded import last_segments
from axo_core.devices import to_device
from axo_core.labels import IGNORE

_DONE = "reads_last_tokens"


def with_last_tokens(batch: Batch, pad_token_id: int | None) -> Batch:
    """A plain sample becomes a group of one. The rows must be whole, and doing it again changes nothing.

    As in transformers, the last token is the last that is not the config's padding token, even if that ends each text.
    """
    if _DONE in batch:
        return batch
    host, segments = on_host(batch), batch.segments
    ids = host.input_ids.numpy().ravel()
    roles = np.zeros(len(ids), np.int64)
    for ends in last_segments(host):
        for number, segment in enumerate(ends, 1):
            start, stop = segments.bounds[segment : segment + 2]
            is_text = ids[start:stop] != pad_token_id
            if not is_text.any() and segments.parents[segment] >= 0:
                raise ValueError(
                    f"A response and the end of its prompt are nothing but the padding token ({pad_token_id}), which "
                    "a scalar head passes over. Remove that pair, or give the model another pad_token_id."
                )
            roles[start + np.flatnonzero(is_text).max(initial=0)] = number
    columns = {"shift_labels": np.where(roles > 0, ids, IGNORE), "pair_roles": roles}
    marked = batch.without(["labels"])  # which cannot express a target at a sequence's end
    marked.update(
        {name: to_device(x.reshape(batch.input_ids.shape), batch.input_ids.device) for name, x in columns.items()}
    )
    marked["segments"] = segments.changed(scores=segments.scores or [(0.0,)] * segments.samples)
    return marked.with_column(_DONE, True, ColumnKind.SAMPLE)
