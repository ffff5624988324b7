"""Muon for the hidden matrices and AdamW for the rest, as one optimizer. Both steps are torch's own."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments
from transformers.pytorch_utils import Conv1D

from axo_core.optim.groups import ParamGroup, decay_groups, embedding_parameters

_OPTIONS: dict[str, Callable[[str], float]] = {
    "momentum": float,
    "ns_steps": int,
    "nesterov": {"true": True, "false": False}.__getitem__,
}


class Muon(torch.optim.Optimizer):
    """A group with `use_muon` takes Muon's step, scaled to AdamW's RMS so that one learning rate serves both."""

    def __init__(self, params: Iterable[ParamGroup], lr: float, adamw: ParamGroup, muon: ParamGroup) -> None:
        stand_in = [torch.zeros(1, 1)]
        self._steppers = {
            True: torch.optim.Muon(stand_in, lr, adjust_lr_fn="match_rms_adamw", **muon),
            False: torch.optim.AdamW(stand_in, lr, **adamw),
        }
        super().__init__([self._steppers[group["use_muon"]].defaults | group for group in params], {"lr": lr})

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_steppers": self._steppers}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for uses_muon, stepper in self._steppers.items():
            stepper.param_groups = [group for group in self.param_groups if group["use_muon"] == uses_muon]
            stepper.state = self.state
            stepper.step()
        return loss


def muon_settings(optim_args: str | None) -> dict[str, float]:
    """From `optim_args`, such as "momentum=0.9, ns_steps=6"."""
    try:
        pairs = (pair.lower().split("=") for pair in (optim_args or "").replace(" ", "").split(",") if pair)
        return {name: _OPTIONS[name](value) for name, value in pairs}
    except (KeyError, ValueError):
        raise ValueError(f"Muon's optim_args are {', '.join(_OPTIONS)}, as name=value; got {optim_args!r}.") from None


def muon_keywords(
    model: nn.Module, hidden: set[torch.Tensor], args: TrainingArguments, decayed: Collection[str]
) -> dict[str, Any]:
    """What `Muon` is made with."""
    groups = [
        group | {"params": [p for p in group["params"] if (p in hidden) == uses_muon], "use_muon": uses_muon}
        for uses_muon in (True, False)
        for group in decay_groups(model, decayed, args.weight_decay)
    ]
    adamw = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return {
        "params": [group for group in groups if group["params"]],
        "lr": args.learning_rate,
        "adamw": adamw,
        "muon": muon_settings(args.optim_args),
    }


def hidden_matrices(model: nn.Module, scalar_head: nn.Module | None) -> set[torch.Tensor]:
    """The trained 2-D weights that are neither embeddings, the head, nor an adapter's factors."""
    others = embedding_parameters(model)
    others.update(() if scalar_head is None else scalar_head.parameters())
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            others.update(module.parameters())
        for name in getattr(module, "adapter_layer_names", ()) if hasattr(module, "base_layer") else ():
            others.update(getattr(getattr(module, name, None), "parameters", tuple)())
    matrices = (
        module._parameters.get("weight")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) or "expert" not in name
    )
    found = {x for x in matrices if x is not None and x.ndim == 2 and x.requires_grad and x not in others}
    if not found:
        raise ValueError(
            "optim='muon' would have no effect: no hidden matrix is trained. Embeddings, the head and LoRA matrices go "
            "to AdamW, so choose that."
        )
    return found
