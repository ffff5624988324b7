"""Chooses the head that a model is loaded with. A causal checkpoint can be given a new scalar one."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from axo_core.checkpoint.adapters import saved_adapters
from axo_core.checkpoint.head import saved_head
from axo_core.checkpoint.tensors import local_part
from axo_core.checkpoint.weights import read_tensors
from axo_core.heads import name_classes, names_classifier, score_layer
from axo_core.loading.adapters import read_adapter_config
from axo_core.loading.options import ModelOptions
from axo_core.loading.tokenizer import set_stop_tokens
from axo_core.objectives import WITH_SCALAR_HEAD


def follow_adapter(options: ModelOptions, config: PreTrainedConfig) -> None:
    """Give the base's `config` the scalar head that the adapter was trained with, if it has one."""
    folder = Path(str(options.adapter_path))
    saved = saved_head(folder)
    if saved is None and read_adapter_config(str(folder)).task_type != "SEQ_CLS":
        return
    _add_head(options, config)
    if saved is not None:
        name_classes(config, [str(name) for name in saved["classes"]])
        config.problem_type = saved["problem_type"]
        return
    for name, weight in read_tensors(saved_adapters(folder)["default"]).items():  # another trainer has made it
        if name.endswith("score.weight"):
            config.num_labels = len(weight)


def ask_for_scalar_head(options: ModelOptions, config: PreTrainedConfig, setting: str) -> None:
    if options.adapter_path and not names_classifier(config):
        raise ValueError(
            f"{setting} needs a scalar head, and {options.adapter_path} is a language model's adapter. Merge it with "
            "`axo merge`, and start from the result."
        )
    _add_head(options, config)


def require_language_model(options: ModelOptions, config: PreTrainedConfig) -> None:
    if names_classifier(config) or options.lora_task_type == "SEQ_CLS":
        name = options.adapter_path or options.model_name_or_path
        found = name if names_classifier(config) else "lora_task_type"
        raise ValueError(
            f"{found} names a model with a scalar head, which gives scores and predicts no tokens. It goes with "
            f"objective: {WITH_SCALAR_HEAD}, or in reward_funcs."
        )


def _add_head(options: ModelOptions, config: PreTrainedConfig) -> None:
    if names_classifier(config):
        return
    classes: Any = AutoModelForSequenceClassification._model_mapping
    if type(config) not in classes:
        raise ValueError(
            f"{options.model_name_or_path} is a {config.model_type} model, for which transformers has no class with a "
            "scalar head, so nothing could load the result. Choose a family that has one, such as Llama or Qwen."
        )
    config.architectures, options.adds_head = [classes[type(config)].__name__], True


def set_up_head(model: PreTrainedModel, options: ModelOptions, tokenizer: PreTrainedTokenizerBase) -> None:
    """Tell a loaded model where to stop generating or, with a scalar head, which tokens to pass over."""
    layer = score_layer(model)
    if layer is None:
        set_stop_tokens(model, tokenizer)
        return
    for weight in layer.parameters() if options.adds_head else ():
        local_part(weight).zero_()  # each engine would draw other random numbers
    if options.adds_head or options.adapter_path:
        saved = saved_head(Path(options.adapter_path)) if options.adapter_path else None
        pad_token_id = tokenizer.pad_token_id if saved is None else saved["pad_token_id"]
        model.config.get_text_config().pad_token_id = pad_token_id
