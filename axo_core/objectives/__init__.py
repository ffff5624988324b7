"""The objectives, one file each, and the training arguments that choose one."""

from copy import copy
from dataclasses import fields, make_dataclass
from pkgutil import resolve_name
from typing import Any

from axo_core.objectives.base import Objective
from axo_core.options import option, own_option

_CLASSES = (
    "sft:Sft",
    "orpo:Orpo",
)
OBJECTIVES: dict[str, Any] = {path.partition(":")[0]: resolve_name(f"{__name__}.{path}") for path in _CLASSES}
ObjectiveOptions: Any = make_dataclass(
    "ObjectiveOptions",
    [
        ("objective", str | None, option(None, "What to train. Unset: orpo if orpo_alpha is set, else sft.")),
        *((each.name, each.type, copy(each)) for cls in OBJECTIVES.values() for each in fields(cls)),
    ],
)
ObjectiveOptions.__module__ = __name__
_RELEASED_FIRST = ("orpo_alpha", "orpo_nll_on_prompt")  # a subclass that declares these anew only changes the default


def objective_of(args: Any) -> Objective:
    """The objective that training arguments choose. An option of another objective is an error."""

    def value(name: str) -> Any:
        default = getattr(ObjectiveOptions, name)
        return getattr(args, name, default) if name in _RELEASED_FIRST else own_option(args, ObjectiveOptions, name)

    name = value("objective") or ("sft" if value("orpo_alpha") is None else "orpo")
    if name not in OBJECTIVES:
        raise ValueError(f"objective must be one of {', '.join(OBJECTIVES)}; got {name!r}.")
    for other in (cls for cls in OBJECTIVES.values() if cls is not OBJECTIVES[name]):
        if idle := [each.name for each in fields(other) if value(each.name) != each.default]:
            raise ValueError(f"{' and '.join(idle)} would have no effect without {other.setting}.")
    objective: Objective = OBJECTIVES[name](**{each.name: value(each.name) for each in fields(OBJECTIVES[name])})
    return objective


def check_data(objective: Objective, name: str, has_groups: bool) -> None:
    """Refuse a dataset of the wrong shape for the objective."""
    if has_groups and not objective.counts_groups:
        raise ValueError(f"{name} holds preference pairs, but orpo_alpha is not set. Set orpo_alpha, such as 0.1.")
    if objective.counts_groups and not has_groups:
        raise ValueError(
            f"{objective.setting} is set, but {name} has no chosen and rejected responses (as tokens: no "
            "`rejected_input_ids`). Give it preference pairs, or remove that setting."
        )
