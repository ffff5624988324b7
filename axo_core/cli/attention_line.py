"""The line in which `axo train` names its attention kernels, and says why a layer has none."""

import sys

from torch import nn
from transformers import TrainerCallback, TrainerState, TrainingArguments

from axo_core.model.patches.attention_hooks import last_backends


class AttentionLine(TrainerCallback):
    """It follows the first step, because a kernel is chosen by the tensors that a layer is really given."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._is_due = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *more: object, **kwargs: object) -> None:
        if not self._is_due or args.process_index != 0:
            return
        self._is_due = False
        backends = last_backends(self.model)
        if backends:
            print(f"Attention: {' and '.join(backends)}.", file=sys.stderr)
