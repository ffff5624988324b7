"""Tells whether a padded batch gives the same result when the model is given its real tokens in one row.

Only the model's call changes. Loaders, collators, objectives and subclasses keep the padded batch.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import TransformersKwargs

from axo_core.attention.segments import Segments
from axo_core.batch.batch import IMAGE_KEYS, Batch
from axo_core.batch.host import on_host
from axo_core.data.example import Ints
from axo_core.labels import IGNORE
from axo_core.model.patches.attention_function import PackingError
from axo_core.model.patches.attention_hooks import check_limits
from axo_core.model.patches.direct_calls import parameters_of
from axo_core.model.structure import text_config

_TEXT_KEYS = {
    *("input_ids", "attention_mask", "position_ids", "use_cache"),
    *("labels", "shift_labels", "sample_ids", "num_items_in_batch"),
}
_READ_FROM_KEYWORDS = {*TransformersKwargs.__annotations__, "adapter_names", "task_ids"}


class PaddedRows(NamedTuple):
    """A padded batch on the host. Each array is [rows, tokens]."""

    ids: Ints
    mask: Ints
    targets: Ints
    image_ids: Ints | None = None

    @classmethod
    def of(cls, batch: Batch) -> "PaddedRows":
        labels = {"shift_labels": batch.targets} if "shift_labels" in batch else {"labels": batch["labels"]}
        images = {"image_ids": batch["image_ids"]} if batch.has_images else {}
        host = on_host(
            {"input_ids": batch.input_ids, "attention_mask": batch.get("attention_mask"), **labels, **images}
        )
        ids = host.input_ids.numpy()
        mask = host["attention_mask"].long().numpy() if "attention_mask" in host else np.ones_like(ids)
        return cls(ids, mask, host.targets.numpy(), host["image_ids"].numpy() if images else None)

    @property
    def is_real(self) -> NDArray[np.bool_]:
        is_real: NDArray[np.bool_] = self.mask != 0
        return is_real


def other_inputs(model: nn.Module, batch: Batch) -> list[str]:
    """The batch's keys, such as `pixel_values`, that the model may read besides the text. No probe has tried those."""
    further = batch.keys() - _TEXT_KEYS - {*(IMAGE_KEYS if batch.has_images else ())}
    if not further:
        return []
    forwards = {type(module).forward for module in model.modules() if isinstance(module, PreTrainedModel)}
    read = _READ_FROM_KEYWORDS.union(*map(parameters_of, forwards))
    return sorted(name for name in further if name in read or not isinstance(batch[name], Tensor | list))


def why_batch_stays_padded(model: nn.Module, batch: Batch) -> str | None:
    """What can be told from the batch's keys and shapes."""
    names = other_inputs(model, batch)
    if names:
        return f"the batch has `{names[0]}`"
    if "position_ids" in batch:
        return "the batch has its own position_ids"
    columns = (batch.get(name) for name in ("attention_mask", "labels", "shift_labels"))
    if any(column is not None and column.shape != batch.input_ids.shape for column in columns):
        return "the batch's attention_mask or labels are not shaped as its input_ids"
    rows, width = batch.input_ids.shape
    try:
        check_limits(text_config(model), Segments([width] * max(rows, 2)))  # a lone sample may be cut short, too
    except PackingError:
        return f"at {width:,} tokens a row, the model treats a sample in a way that depends on the layout"
    return None


def why_rows_stay_padded(rows: PaddedRows) -> str | None:
    lengths, indices = rows.is_real.sum(1, keepdims=True), np.arange(rows.ids.shape[1])
    if not np.array_equal(rows.mask, indices < lengths):  # left padding counts in a sample's positions
        return "the batch's attention_mask is not that of rows padded on the right"
    is_last_or_padding = (indices >= lengths - 1) & (indices < len(indices) - 1)
    if (rows.targets != IGNORE)[is_last_or_padding | ~rows.is_real].any():
        return "the batch has labels on its padding"
    return None
