"""Bin packing and the batch sampler. Needs numpy and numba only."""
