"""Learning rates for parts of a model: embeddings, named groups and LoRA+."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_optimizer import is_optimizer_factory

from axo_core.heads import score_layer
from axo_core.optim.groups import LORAPLUS_LR_EMBEDDING, Rates, assign_rates, decay_groups, split_groups
from axo_core.optim.muon import Muon, hidden_matrices, muon_keywords, muon_settings
from axo_core.optim.ownership import require_no_deepspeed_section, require_own
from axo_core.options import option


@dataclass
class OptimizerOptions:
    """The options of `OptimizerMixin`. Combine them with a `TrainingArguments` class by inheriting from both."""

    embedding_lr: float | None = option(
        None, "Learning rate of the input and output embeddings, which are then not decayed."
    )
    embedding_lr_scale: float | None = option(None, "As embedding_lr, but as a multiple of the learning rate.")
    lr_groups: list[dict[str, Any]] | str | None = option(
        None,
        "A list of {name, modules, lr}, or its JSON. Modules match whole parts of a dotted parameter "
        "name, and the first group that matches wins.",
    )
    loraplus_lr_ratio: float | None = option(None, "LoRA+: the rate of the B matrices over that of the A matrices.")
    loraplus_lr_embedding: float = option(LORAPLUS_LR_EMBEDDING, "LoRA+: the learning rate of LoRA embeddings.")

    def __post_init__(self) -> None:
        is_muon = _uses_muon(self)
        if is_muon:
            self.optim = "adamw_torch"  # transformers accepts only its own names
        getattr(super(), "__post_init__", lambda: None)()
        Rates(self)
        if is_muon:
            self.optim = "muon"
            muon_settings(getattr(self, "optim_args", None))


class OptimizerMixin(Trainer):
    """Builds the optimizer with the groups of `OptimizerOptions`, and logs each group's rate by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rate_recorder = _RateRecorder()
        options = Rates(self.args).in_use()
        if options:
            require_own(self, "optimizer", options)
            # DeepSpeed's schedulers set absolute rates, the same for every group.
            require_no_deepspeed_section(self, "scheduler", options)
        if _uses_muon(self.args):
            require_own(self, "optimizer", ["optim='muon'"])
            if self.optimizer_cls_and_kwargs is not None:
                raise ValueError("optim='muon' and optimizer_cls_and_kwargs each choose the optimizer. Keep one.")
            if self.is_deepspeed_enabled or self.is_fsdp_enabled:
                raise ValueError(
                    "optim='muon' needs whole matrices, which FSDP and DeepSpeed shard. Use DDP, or AdamW."
                )
            if self.model_init is None:
                self._hidden_matrices(cast(nn.Module, self.model))

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        rates = Rates(self.args)
        if self.optimizer is not None or not (rates.in_use() or _uses_muon(self.args)):
            return super().create_optimizer(model)
        trained = cast(PreTrainedModel, self.model if model is None else model)
        given = self.optimizer_cls_and_kwargs
        # The Trainer takes `params` from these keyword arguments, and still does the rest of its set-up.
        self.optimizer_cls_and_kwargs = self._grouped_optimizer(trained, rates)
        try:
            optimizer = super().create_optimizer(model)
        finally:
            self.optimizer_cls_and_kwargs = given
        self.remove_callback(_RateRecorder)
        self.add_callback(self._rate_recorder)
        return optimizer

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "learning_rate" in logs:
            logs.update({f"learning_rate/{name}": float(lr) for name, lr in self._rate_recorder.rates.items()})
        super().log(logs, start_time)

    def _hidden_matrices(self, model: nn.Module) -> set[torch.Tensor]:
        """A classifier under the stock Trainer's loss keeps the groups that released checkpoints hold."""
        return hidden_matrices(model, score_layer(model) if getattr(self, "_counts_groups", False) else None)

    def _grouped_optimizer(self, model: PreTrainedModel, rates: Rates) -> tuple[Any, dict[str, Any]]:
        cls: Any
        if _uses_muon(self.args):
            hidden, decayed = self._hidden_matrices(model), self.get_decay_parameter_names(model)
            cls, kwargs = Muon, muon_keywords(model, hidden, self.args, decayed)
        else:
            cls, kwargs = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, model)
        if not rates.in_use():
            return cls, kwargs
        if is_optimizer_factory(cls) or "model" in kwargs:
            raise ValueError(
                f"{', '.join(rates.in_use())} would have no effect on {getattr(cls, '__name__', cls)}, which takes "
                "the model and not parameter groups. Choose another optimizer, or remove the options."
            )
        assigned = assign_rates(model, rates, _base_rate(cls, kwargs))
        if "optimizer_dict" in kwargs:  # layer-wise GaLore and APOLLO have an optimizer for each parameter
            for parameter, rate in assigned.items():
                kwargs["optimizer_dict"][parameter].param_groups[0].update(rate.settings())
            return cls, dict(kwargs)
        groups = list(kwargs.get("params", ()))  # GaLore and APOLLO bring their own
        if not groups:
            groups = decay_groups(model, self.get_decay_parameter_names(model), self.args.weight_decay)
        elif not isinstance(groups[0], dict):
            groups = [{"params": groups}]
        elif any("lr" in group for group in groups):
            raise ValueError(
                f"The groups in optimizer_cls_and_kwargs set their own lr, and so does {rates.in_use()[0]}. "
                "Set the rates in one place."
            )
        return cls, {**kwargs, "params": split_groups(groups, assigned)}


class _RateRecorder(TrainerCallback):
    """Notes the rates that an update used. By the time of the log, the scheduler has moved on."""

    def __init__(self) -> None:
        self.rates: dict[str, float] = {}

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        optimizer = kwargs["optimizer"]
        per_parameter = getattr(getattr(optimizer, "optimizer", optimizer), "optimizer_dict", None)
        optimizers = per_parameter.values() if per_parameter else [optimizer]
        self.rates = {g["name"]: float(g["lr"]) for each in optimizers for g in each.param_groups if "name" in g}


def _uses_muon(args: object) -> bool:
    return getattr(args, "optim", None) == "muon"


def _base_rate(cls: type, kwargs: Mapping[str, object]) -> float:
    """The optimizer's rate without groups: as in the Trainer, its own default if `kwargs` gives none."""
    parameter = inspect.signature(cls).parameters.get("lr")
    lr = kwargs.get("lr", None if parameter is None else parameter.default)
    if not isinstance(lr, int | float | torch.Tensor):
        raise ValueError(f"{cls.__name__} has no learning rate to build on. Add lr to optimizer_cls_and_kwargs.")
    return float(lr)
