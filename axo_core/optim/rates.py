"""The options that give parts of a model their own learning rate, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import yaml

from axo_core.options import number

DEFAULT, EMBEDDINGS, LORA_B, LORA_EMBEDDINGS = "default", "embeddings", "lora_B", "lora_embeddings"
LORAPLUS_LR_EMBEDDING = 1e-6
_EXAMPLE = 'For example: [{"name": "attention", "modules": ["q_proj", "v_proj"], "lr": 1e-5}]'


@dataclass(frozen=True)
class RateGroup:
    """One entry of `lr_groups`."""

    name: str
    modules: tuple[str, ...]
    lr: float


@dataclass(frozen=True)
class Rates:
    """The fields of `OptimizerOptions`, which explains them."""

    embedding_lr: float | None = None
    embedding_lr_scale: float | None = None
    lr_groups: tuple[RateGroup, ...] = ()
    loraplus_lr_ratio: float | None = None
    loraplus_lr_embedding: float = LORAPLUS_LR_EMBEDDING

    @classmethod
    def of(cls, args: object) -> Self:
        """Read and check the options of any arguments object. Those it lacks are off."""

        def read(name: str, positive: bool = False) -> float | None:
            return number(name, getattr(args, name, None), positive=positive)

        lora_embedding = read("loraplus_lr_embedding")
        rates = cls(
            read("embedding_lr"),
            read("embedding_lr_scale"),
            _read_groups(getattr(args, "lr_groups", None)),
            read("loraplus_lr_ratio", positive=True),
            LORAPLUS_LR_EMBEDDING if lora_embedding is None else lora_embedding,
        )
        if rates.embedding_lr is not None and rates.embedding_lr_scale is not None:
            raise ValueError("embedding_lr and embedding_lr_scale both set the embeddings' rate. Keep one of them.")
        if rates.loraplus_lr_ratio is None and rates.loraplus_lr_embedding != LORAPLUS_LR_EMBEDDING:
            raise ValueError("loraplus_lr_embedding has no effect without loraplus_lr_ratio. Set both, or neither.")
        return rates

    def in_use(self) -> list[str]:
        """The names of the options that are on."""
        names = ("embedding_lr", "embedding_lr_scale", "lr_groups", "loraplus_lr_ratio")
        return [name for name in names if getattr(self, name) not in (None, ())]


def _read_groups(value: object) -> tuple[RateGroup, ...]:
    if isinstance(value, str):  # from a command line
        try:
            value = yaml.safe_load(value)
        except yaml.YAMLError:
            raise ValueError(f"lr_groups is neither JSON nor YAML: {value!r}. {_EXAMPLE}") from None
    if value is None:
        return ()
    entries = value if isinstance(value, list | tuple) else [value]
    groups = tuple(_read_group(f"lr_groups[{i}]", entry) for i, entry in enumerate(entries))
    taken = {DEFAULT, EMBEDDINGS, LORA_EMBEDDINGS}
    for group in groups:
        if group.name in taken or group.name.split("/")[-1] == LORA_B:
            raise ValueError(
                f"The name {group.name!r} in lr_groups is taken. Rates are logged by name, so give each group "
                f"its own, other than {DEFAULT}, {EMBEDDINGS}, {LORA_B} and {LORA_EMBEDDINGS}."
            )
        taken.add(group.name)
    return groups


def _read_group(where: str, entry: object) -> RateGroup:
    if not isinstance(entry, Mapping) or set(entry) != {"name", "modules", "lr"}:
        raise ValueError(f"{where} must have exactly the keys name, modules and lr, but is {entry!r}. {_EXAMPLE}")
    name, modules, lr = entry["name"], entry["modules"], number(f"The lr of {where}", entry["lr"])
    if not isinstance(name, str | int) or not str(name).strip() or not str(name).isprintable():
        raise ValueError(f"The name of {where} must be printable text, not {name!r}.")
    if isinstance(modules, str):
        modules = [module.strip() for module in modules.split(",")]
    if not (isinstance(modules, list | tuple) and modules and all(isinstance(m, str) and m for m in modules)):
        raise ValueError(f"The modules of {where} must be a list of module names, not {modules!r}. {_EXAMPLE}")
    if lr is None:
        raise ValueError(f"The lr of {where} is empty. {_EXAMPLE}")
    return RateGroup(str(name), tuple(modules), lr)
