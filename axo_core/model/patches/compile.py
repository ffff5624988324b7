"""torch.compile for a model that takes packed batches.

Segment attention stays outside the graph, because its offsets change with every batch. Compiling the whole model
around that break fails inside the loop over layers and under gradient checkpointing, and soon reaches the limit on
recompilations. So the parts of each decoder layer are compiled, and all layers share their few graphs.
"""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def compile_layers(model: nn.Module, **settings: Any) -> None:
    """Compile in place: names of weights, and so checkpoints, do not change."""
    for layer in decoder_layers(model):
        for child in layer.children():
            part: nn.Module = getattr(child, "_checkpoint_wrapped_module", child)  # FSDP's checkpointing goes outside
            if part._compiled_call_impl is None:
                part.compile(**settings)
