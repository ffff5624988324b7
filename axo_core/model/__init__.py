"""Puts segment attention and the fused head on a model, and probes both."""
