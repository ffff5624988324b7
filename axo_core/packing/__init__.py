"""Sequence packing on numpy and numba. Nothing here imports torch."""

from axo_core.packing.packer import Packing, pack
from axo_core.packing.sampler import MultipackBatchSampler

__all__ = ["MultipackBatchSampler", "Packing", "pack"]
