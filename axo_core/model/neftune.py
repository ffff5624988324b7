"""NEFTune's noise, scaled by each sample's own length. transformers scales it by the row's, whatever the row holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from axo_core.attention.segments import Segments


class SampleNoise:
    """A forward hook for the input embeddings. `batch` is the micro-batch in hand."""

    def __init__(self) -> None:
        self.batch: Any = None

    def __call__(self, embedding: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not embedding.training:
            return output
        lengths = sample_lengths(self.batch)
        if lengths is None or lengths.shape != output.shape[:2]:  # a call on other tokens than the batch's
            lengths = torch.full(output.shape[:2], output.shape[1])
        alpha: Any = embedding.neftune_noise_alpha
        bound = alpha * (lengths.to(output.device) * output.shape[2]).rsqrt()
        noise: Tensor = torch.empty_like(output).uniform_(-1, 1) * bound[..., None].to(output.dtype)
        return output + noise


def sample_lengths(batch: Any) -> Tensor | None:
    """For each token, the length of its sample: [rows, tokens]. A pair's prompt counts with its chosen response."""
    if not isinstance(batch, Mapping):
        return None
    if not isinstance(segments := batch.get("segments"), Segments):
        mask = batch.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return None
        return mask.count_nonzero(1)[:, None].clamp(min=1).expand_as(mask)
    blocks = Segments(segments.lengths, segments.parents).blocks
    lengths = torch.from_numpy(np.repeat([b.key_count for b in blocks], [b.queries for b in blocks]))
    if (places := getattr(segments.exchange, "places", None)) is not None:  # this rank's share of the rows
        lengths = lengths[places.cpu()]
    return lengths.view(batch["input_ids"].shape)
