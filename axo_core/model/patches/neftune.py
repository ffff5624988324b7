"""NEFTune's noise, scaled by each sample's own length. transformers scales it by the row's, whatever the row holds."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from axo_core.attention.segments import Segments
from axo_core.batch.batch import current_micro_batch
from axo_core.devices import to_device


def add_noise(embedding: nn.Module, args: object, output: Tensor) -> Tensor:
    """A forward hook for the input embeddings."""
    if not embedding.training:
        return output
    micro_batch = current_micro_batch()
    lengths = sample_lengths(micro_batch.inputs) if micro_batch else None
    if lengths is None or lengths.shape != output.shape[:2]:  # a call on other tokens than the batch's
        lengths = torch.full(output.shape[:2], output.shape[1])
    bound = cast(float, embedding.neftune_noise_alpha) * (to_device(lengths, output.device) * output.shape[2]).rsqrt()
    noise: Tensor = torch.empty_like(output).uniform_(-1, 1) * bound[..., None].to(output.dtype)
    return output + noise


def sample_lengths(batch: Mapping[str, Any]) -> Tensor | None:
    """For each token, the length of its sample: [rows, tokens]. A pair's prompt counts with its chosen response."""
    segments = batch.get("segments")
    if not isinstance(segments, Segments):
        mask = batch.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return None
        return mask.count_nonzero(1)[:, None].clamp(min=1).expand_as(mask)
    blocks = Segments(segments.lengths, segments.parents).blocks
    lengths = torch.from_numpy(np.repeat([b.key_count for b in blocks], [b.queries for b in blocks]))
    if segments.exchange is not None:  # this rank's share of the rows
        lengths = lengths[segments.exchange.indices.cpu()]
    return lengths.view(batch["input_ids"].shape)
