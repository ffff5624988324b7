"""Tells whether a model still is the one that gave some stored scores, by scoring a made-up pair again."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from axo_core.batch.collator import PackedCollator
from axo_core.checkpoint.reference import ReferenceScores
from axo_core.loss.runner import Runner
from axo_core.model.probes.tools import random_tokens

SAME = 1e-5  # the relative difference up to which a score is reused. A larger one only costs scoring anew.
_ROUNDING_IN_HALF, _ROUNDING_IN_TF32, _ROUNDING = 0.05, 0.01, 1e-4


def score_witness(model: nn.Module, runner: Runner) -> tuple[NDArray[np.float32], float]:
    """Each target's log-probability, and how far rounding may move them on average."""
    tokens = random_tokens(model, 32)
    prompt, chosen, rejected = tokens[:8], tokens[8:20], tokens[20:]
    pair = {"input_ids": prompt + chosen, "rejected_input_ids": prompt + rejected, "prompt_attention_mask": [1] * 8}
    values, _ = runner.read(model, PackedCollator()([pair]))
    rounding = _ROUNDING if values.is_cpu else _ROUNDING_IN_TF32
    if runner.is_half or any(weight.dtype not in (torch.float32, torch.float64) for weight in model.parameters()):
        rounding = _ROUNDING_IN_HALF
    return values.flatten().float().cpu().numpy(), rounding


def differs(model: nn.Module, runner: Runner, stored: ReferenceScores, strict: bool) -> bool:
    """Unless `strict`, another precision or device makes no difference."""
    assert stored.witness is not None
    found, rounding = score_witness(model, runner)
    allowed = SAME * np.abs(stored.witness).mean() if strict else max(rounding, stored.rounding)
    return bool(np.abs(found - stored.witness).mean() > allowed)
