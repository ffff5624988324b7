"""Sequence classification, with the loss that transformers takes for the model's `problem_type`."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.dataset import Rows
from axo_core.data.arrow import as_python
from axo_core.data.classes import ClassEncoder, declared_classes, labels_of, with_names_as_labels
from axo_core.data.example import Row
from axo_core.data.label_column import LABEL, spelled
from axo_core.heads import class_names, name_classes
from axo_core.objectives.base import HeadKind, Metrics, Objective, Scores, Unit
from axo_core.options import option

Problem = Literal["single_label_classification", "multi_label_classification", "regression"]
_SINGLE: Problem = "single_label_classification"
_MULTIPLE: Problem = "multi_label_classification"
_REGRESSION: Problem = "regression"


@dataclass
class Classify(Objective):
    class_names: list[str] | None = option(None, "A classifier's classes, in order. Unset: the model's, or the data's.")
    setting = "objective='classify'"
    unit = Unit.GROUP
    head = HeadKind.SCALAR
    takes_samples = True
    encoder = ClassEncoder
    columns = {LABEL: ColumnKind.SAMPLE}  # noqa: RUF012
    learning_rates = (5e-5, 2e-4)
    _config = None  # the model's

    def __post_init__(self) -> None:
        if self.class_names is None:
            return
        self.class_names = [] if isinstance(self.class_names, str) else list(map(spelled, self.class_names))
        if len(set(self.class_names)) < max(2, len(self.class_names)):
            raise ValueError("class_names must be a list of two or more different names.")

    def for_model(self, config: PreTrainedConfig | None) -> Self:
        bound = copy(self)
        vars(bound).update(_config=config)
        return bound

    def prepare_run(self, config: PreTrainedConfig, dataset: Rows, has_new_head: bool = False) -> None:
        """A new head gets the data's classes. One whose classes have no names yet gets the data's names."""
        labels = [label for label in labels_of(dataset) if label is not None]
        names = self.class_names or declared_classes(dataset)
        vectors = [label for label in labels[:1] if isinstance(label, list)]
        has_fractions = any(isinstance(label, float) and not label.is_integer() for label in labels)
        if has_new_head and (vectors or (not names and (has_fractions or config.problem_type == _REGRESSION))):
            config.num_labels = len(vectors[0]) if vectors else 1
        elif has_new_head:
            names = names or _sorted_names(labels)
            if len(names) < 2:
                raise ValueError(
                    f"A classifier needs two or more classes, but the data shows {names}. Set class_names."
                )
            config.num_labels = len(names)
        elif not names and any(isinstance(label, str) for label in labels):
            names = None if {*map(spelled, labels)} <= {*class_names(config)} else _sorted_names(labels)
        if names:
            self._name(config, names)
        if config.problem_type is None and (labels or names):
            config.problem_type = _problem_type(config, bool(vectors))

    def _name(self, config: PreTrainedConfig, names: list[str]) -> None:
        present = class_names(config)
        if present != [f"LABEL_{index}" for index in range(len(present))]:
            if self.class_names not in (None, present):
                raise ValueError(f"class_names is {names!r:.200}, but the model has the classes {present!r:.200}.")
        elif len(names) != len(present):
            raise ValueError(
                f"There are {len(names)} classes ({', '.join(names):.200}), but the model has {len(present)} labels. "
                f"Load it with num_labels={len(names)}, or name all its classes in class_names."
            )
        else:
            name_classes(config, names)

    def arranged(self, dataset: Rows, name: str, limit: int, strategy: str) -> Rows:
        is_unlabelled = declared_classes(dataset) is not None and {*labels_of(dataset)} == {None}
        if name == "test_dataset" and is_unlabelled:  # as GLUE's test splits, whose labels are all -1
            return dataset.remove_columns(LABEL)
        return with_names_as_labels(dataset)

    def check_columns(self, dataset: Rows, name: str) -> None:
        if self._config is None:
            return
        for index, label in enumerate(labels_of(dataset)):
            self._target(label, f"Row {index:,} of {name}")

    def complete_row(self, row: Row) -> Row:
        if LABEL in row and row.get("labels") is not None:
            raise ValueError(
                "A sample has `labels` beside its `label`, as a language model's has, so its tokens need not be those "
                "that a classifier gets in use. Prepare the data with prepare_dataset(..., classify=True)."
            )
        return {**row, LABEL: self._target(as_python(row[LABEL]), "A sample")} if LABEL in row else row

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        if LABEL not in batch:
            raise ValueError(f"{self.setting} needs the column `label`, which the batch lacks.")
        logits = scores.values[:, 0]
        targets = batch[LABEL][: len(logits)]
        problem = self._problem(targets.ndim > 1)
        if problem == _SINGLE:
            losses = functional.cross_entropy(logits, targets, reduction="none")
            return losses.sum(), {"accuracy": (logits.argmax(1) == targets).to(torch.float32)}
        targets = targets.to(logits).view_as(logits)
        if problem == _REGRESSION:
            return (logits - targets).square().mean(1).sum(), {}
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.mean(1).sum(), {"accuracy": ((logits > 0) == (targets > 0.5)).all(1).to(torch.float32)}

    @cached_property
    def _indices(self) -> dict[str, int]:
        """A whole number is a class's index, unless the classes are themselves named by numbers."""
        assert self._config is not None
        names = class_names(self._config)
        by_name = {name: index for index, name in enumerate(names)}
        if any(name.lstrip("-").isdigit() for name in names):
            return by_name
        return {"false": 0, "true": 1} | {str(index): index for index in range(len(names))} | by_name

    def _problem(self, is_vector: bool) -> str:
        assert self._config is not None
        return self._config.problem_type or _problem_type(self._config, is_vector)

    def _target(self, label: object, where: str) -> int | float | list[float]:
        """What the loss compares the head's result with."""
        assert self._config is not None
        problem, count = self._problem(isinstance(label, list)), self._config.num_labels
        if problem == _SINGLE:
            if spelled(label) not in self._indices:
                classes = ", ".join(class_names(self._config))
                raise ValueError(
                    f"{where} has label={label!r:.60}, which is outside the {count} classes: {classes:.200}."
                )
            return self._indices[spelled(label)]
        try:
            values = np.asarray(label, np.float64).reshape(count)
        except (TypeError, ValueError):
            values = np.full(1, np.nan)
        if not np.isfinite(values).all() or (problem == _MULTIPLE and not 0 <= values.min() <= values.max() <= 1):
            wanted = "a number" if count == 1 else f"a list of {count} numbers"
            bounds = " from 0 to 1" if problem == _MULTIPLE else ""
            raise ValueError(f"{where} has label={label!r:.60}, but the model's {problem} needs {wanted}{bounds}.")
        return values.item() if count == 1 else values.tolist()


def _problem_type(config: PreTrainedConfig, is_vector: bool) -> Problem:
    if config.num_labels == 1:
        return _REGRESSION
    return _MULTIPLE if is_vector else _SINGLE


def _sorted_names(labels: list[object]) -> list[str]:
    """Numbers in their own order, so that 10 comes after 9."""
    values = {spelled(label): label for label in labels}
    are_numbers = all(isinstance(label, int | float) for label in values.values())
    return sorted(values, key=values.__getitem__ if are_numbers else None)  # type: ignore[arg-type]
