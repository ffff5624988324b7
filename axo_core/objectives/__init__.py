"""The objectives, one file each, and the training arguments that choose one."""

from collections.abc import Callable
from copy import copy
from dataclasses import Field, fields, make_dataclass
from typing import Any

from axo_core.data.example import Row
from axo_core.data.layouts import GROUP, layout_of
from axo_core.objectives.base import HeadKind, Objective, Unit
from axo_core.objectives.classify import Classify
from axo_core.objectives.distill import Distill
from axo_core.objectives.dpo import Dpo
from axo_core.objectives.grpo import Grpo
from axo_core.objectives.kto import Kto
from axo_core.objectives.orpo import Orpo
from axo_core.objectives.reward import Reward
from axo_core.objectives.sft import Sft
from axo_core.objectives.simpo import Simpo
from axo_core.options import option

# Each is a dataclass, whose fields become training arguments.
OBJECTIVES: dict[str, Any] = {
    "sft": Sft,
    "orpo": Orpo,
    "dpo": Dpo,
    "simpo": Simpo,
    "distill": Distill,
    "grpo": Grpo,
    "kto": Kto,
    "reward": Reward,
    "classify": Classify,
}
_CHOICE = f"What to train: {', '.join(OBJECTIVES)}. Unset: orpo if orpo_alpha is set, else sft."
ObjectiveOptions: Any = make_dataclass(
    "ObjectiveOptions",
    [
        ("objective", str | None, option(None, _CHOICE)),
        ("disable_dropout", bool | None, option(None, "Train without dropout. Unset: except under sft and orpo.")),
        *((each.name, each.type, copy(each)) for cls in OBJECTIVES.values() for each in fields(cls)),
    ],
    namespace={"__module__": __name__},
)


def _named(suits: Callable[[type[Objective]], bool]) -> str:
    *others, last = (name for name, cls in OBJECTIVES.items() if suits(cls))
    return f"{', '.join(others)} or {last}" if others else last


# For messages.
WITH_SCALAR_HEAD = _named(lambda cls: cls.head is HeadKind.SCALAR)
WITH_REFERENCE = _named(lambda cls: cls.reference is True)
_COMPARING = _named(lambda cls: cls.unit is Unit.GROUP and not (cls.takes_samples or cls.has_orpo_hooks))


def objective_of(args: object) -> Objective:
    """The objective that training arguments choose. An option of another objective is an error."""
    given = {each.name: getattr(args, each.name, each.default) for each in fields(ObjectiveOptions)}
    name = given["objective"] or ("sft" if given["orpo_alpha"] is None else "orpo")
    if name not in OBJECTIVES:
        raise ValueError(f"objective must be one of {', '.join(OBJECTIVES)}; got {name!r}.")
    chosen = OBJECTIVES[name]
    for other in OBJECTIVES.values():
        idle = [each.name for each in fields(other) if not _is_as_unset(each, given[each.name])]
        if idle and other is not chosen:
            raise ValueError(f"{' and '.join(idle)} would have no effect without {other.setting}.")
    objective: Objective = chosen(**{each.name: given[each.name] for each in fields(chosen)})
    return objective


def _is_as_unset(declared: Field[object], value: object) -> bool:
    """A stored `training_args.bin` may spell out what None stands for."""
    return value in (declared.default, declared.metadata.get("unset_means", declared.default))


def check_data(objective: Objective, name: str, row: Row, has_teacher: bool = False) -> None:
    """Refuse a dataset, by its first row, if it has the wrong shape for the objective."""
    if objective.is_online:  # its prompts are checked as they are tokenised
        return
    layout, takes_groups = layout_of(row), objective.counts_groups and not objective.takes_samples
    if layout.is_group and not takes_groups:
        kind = "scored groups" if layout is GROUP else "preference pairs"
        raise ValueError(
            f"{name} holds {kind}, but orpo_alpha is not set, nor an objective that compares responses. "
            f"Set orpo_alpha (such as 0.1), or objective to {_COMPARING}."
        )
    if takes_groups and not layout.is_group:
        raise ValueError(
            f"{objective.setting} is set, but {name} has no chosen and rejected responses (as tokens: no "
            "`rejected_input_ids`), and no `responses` with `scores`. Give it such data, or remove that setting."
        )
    if objective.columns and not has_teacher:
        if not row.keys() >= {*objective.required_columns}:
            teacher = "teacher_model (to axo train, teacher_model_name_or_path), or " if objective.teacher else ""
            columns = " and ".join(objective.required_columns)
            raise ValueError(f"{objective.setting} needs {teacher}in {name} the columns {columns}.")
        objective.check_columns([row], name)
