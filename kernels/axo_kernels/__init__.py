"""Fused linear log-probabilities: a language model's head and its loss, without the logits tensor."""

from axo_kernels.api import linear_cross_entropy, linear_logprobs

__all__ = ["linear_cross_entropy", "linear_logprobs"]
