"""Finds a model's dropout rates, and turns them off."""

from torch import nn


def dropout_settings(model: nn.Module, further: tuple[str, ...] = ()) -> list[tuple[nn.Module, str]]:
    """Each module's attributes that hold a rate. Attention keeps its own as a number, and not as a module."""
    endings = ("dropout", "dropout_p", "dropout_prob", *further)
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if (name.endswith(endings) and isinstance(value, float)) or (name == "p" and isinstance(module, nn.Dropout))
    ]


def without_dropout(model: nn.Module) -> None:
    for module, name in dropout_settings(model):
        setattr(module, name, 0.0)
