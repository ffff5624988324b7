"""Settles, at the start of a run, which of a model's weights are trained and in what precision."""

import warnings

from torch import nn

from axo_core.checkpoint.adapters import adapter_configs
from axo_core.heads import names_classifier, score_layer
from axo_core.loading.towers import choose_trained_towers
from axo_core.loss.runner import Runner
from axo_core.model.patches.right_padding import allow_right_padding
from axo_core.model.trained_weights import frozen_additions, upcast_trained_weights
from axo_core.quantised import keep_trainable
from axo_core.trainer.arguments import AxolotlTrainingArguments


def prepare_weights(model: nn.Module, args: AxolotlTrainingArguments, runner: Runner) -> None:
    """Under `model_init`, `model` is newer than the runner's."""
    keep_trainable(model)
    allow_right_padding(model)
    if args.train_vision is not None:
        choose_trained_towers(model, args.train_vision)
    if not args.keep_half_precision_weights:
        upcast_trained_weights(model, runner.is_half, runner.has_engine)
    if runner.objective.has_scalar_head:
        _check_head_is_saved(model)
    added = frozen_additions(model)
    if added:
        warnings.warn(
            f"{', '.join(added)} will not be trained: get_peft_model has frozen it. Add it to the model after that "
            "call, name it in the adapter's modules_to_save, or call requires_grad_(True) on it.",
            stacklevel=3,
        )


def _check_head_is_saved(model: nn.Module) -> None:
    """A head that was drawn at random when the model was loaded is lost, unless an adapter trains it."""
    layer = score_layer(model)
    assert layer is not None
    is_trained = any(weight.requires_grad for name, weight in layer.named_parameters() if "lora_" not in name)
    if adapter_configs(model) and not (is_trained or names_classifier(model.config)):
        raise ValueError(
            "The adapter would not train or save the new scalar head, so the result could not be loaded again. Give "
            "its LoraConfig task_type='SEQ_CLS'."
        )
