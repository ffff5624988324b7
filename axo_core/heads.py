"""Finds a model's output layer, which projects onto the vocabulary or, as a scalar head, onto a few labels."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

CLASSIFIER = "ForSequenceClassification"  # how the name of a class with a scalar head ends


def score_layer(model: Any) -> nn.Module | None:
    """The scalar head of a decoder's classifier, also under an adapter. Any other model has none."""
    base = getattr(model, "get_base_model", lambda: model)()
    is_classifier = any(cls.__name__.endswith(CLASSIFIER) for cls in type(base).__mro__)
    if not is_classifier or getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        return None
    layer: nn.Module | None = getattr(base, "score", None)
    return layer


def output_module(model: Any) -> Any:
    """The head of either kind."""
    return score_layer(model) or model.get_output_embeddings()


def names_classifier(config: object) -> bool:
    """Whether this is the config of a model with a scalar head."""
    return any(name.endswith(CLASSIFIER) for name in getattr(config, "architectures", None) or ())


def class_names(config: PreTrainedConfig) -> list[str]:
    """One for each of the head's outputs."""
    return [str(name) for _, name in sorted((config.id2label or {}).items())]


def name_classes(config: PreTrainedConfig, names: list[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
