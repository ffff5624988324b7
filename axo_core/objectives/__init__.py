"""The objectives, one file each, and the training arguments that choose one."""

from copy import copy
from dataclasses import fields, make_dataclass, replace
from pkgutil import resolve_name
from typing import Any

from axo_core.data.example import Row
from axo_core.data.layouts import GROUP, layout_of
from axo_core.objectives.base import Objective
from axo_core.options import option

_CLASSES = (
    "sft:Sft",
    "orpo:Orpo",
    "dpo:Dpo",
    "simpo:Simpo",
    "distill:Distill",
)
OBJECTIVES: dict[str, Any] = {path.partition(":")[0]: resolve_name(f"{__name__}.{path}") for path in _CLASSES}
ObjectiveOptions: Any = make_dataclass(
    "ObjectiveOptions",
    [
        (
            "objective",
            str | None,
            option(None, f"What to train: {', '.join(OBJECTIVES)}. Unset: orpo if orpo_alpha is set, else sft."),
        ),
        ("disable_dropout", bool | None, option(None, "Train without dropout. Unset: except under sft and orpo.")),
        *((each.name, each.type, copy(each)) for cls in OBJECTIVES.values() for each in fields(cls)),
    ],
)
ObjectiveOptions.__module__ = __name__


def objective_of(args: Any) -> Objective:
    """The objective that training arguments choose. An option of another objective is an error."""

    def value(name: str) -> Any:
        return getattr(args, name, getattr(ObjectiveOptions, name))

    name = value("objective") or ("sft" if value("orpo_alpha") is None else "orpo")
    if name not in OBJECTIVES:
        raise ValueError(f"objective must be one of {', '.join(OBJECTIVES)}; got {name!r}.")
    for other in (cls for cls in OBJECTIVES.values() if cls is not OBJECTIVES[name]):
        if idle := [each.name for each in fields(other) if value(each.name) != each.default]:
            raise ValueError(f"{' and '.join(idle)} would have no effect without {other.setting}.")
    made = OBJECTIVES[name](**{each.name: value(each.name) for each in fields(OBJECTIVES[name])})
    objective: Objective = made if isinstance(made, Objective) else replace(made.objective(), setting=made.setting)
    return objective


def check_data(objective: Objective, name: str, row: Row, has_teacher: bool = False) -> None:
    """Refuse a dataset, by its first row, if it has the wrong shape for the objective."""
    layout = layout_of(row)
    if layout.is_group and not objective.counts_groups:
        kind = "scored groups" if layout is GROUP else "preference pairs"
        raise ValueError(
            f"{name} holds {kind}, but orpo_alpha is not set, nor an objective that compares responses. "
            "Set orpo_alpha (such as 0.1), or objective to dpo or simpo."
        )
    if objective.counts_groups and not layout.is_group:
        raise ValueError(
            f"{objective.setting} is set, but {name} has no chosen and rejected responses (as tokens: no "
            "`rejected_input_ids`), and no `responses` with `scores`. Give it such data, or remove that setting."
        )
    if objective.columns and not has_teacher:
        _check_stored_teacher(objective, name, row)


def _check_stored_teacher(objective: Any, name: str, row: Row) -> None:
    if not row.keys() >= set(objective.columns):
        raise ValueError(
            f"{objective.setting} needs teacher_model (to axo train, teacher_model_name_or_path), or in {name} the "
            f"columns {' and '.join(objective.columns)}."
        )
    if objective.distill_divergence != "forward_kl":
        raise ValueError(
            f"distill_divergence={objective.distill_divergence!r} needs a teacher_model, and not its top k."
        )
