"""What happens to a dataset before it is loaded: it is fitted to the objective and the length limit."""

from dataclasses import dataclass
from typing import Any

import datasets
from torch.utils.data import Subset

from axo_core.batch.dataset import Rows, get_dataset_lengths
from axo_core.data.arrow import as_table
from axo_core.data.derived import as_pairs
from axo_core.data.example import Ints
from axo_core.data.layouts import GROUP, layout_of
from axo_core.data.length_limit import fit_dataset
from axo_core.labels import IGNORE
from axo_core.objectives.base import Objective

_INDEX = "_axo_index"


@dataclass(frozen=True)
class Fitted:
    """A dataset that packed batches can be made of, with its `lengths` if they were measured on the way."""

    dataset: Rows
    lengths: Ints | None = None


def fit(dataset: Rows, name: str, objective: Objective, limit: int | None, strategy: str, measures: bool) -> Fitted:
    """Scored groups are cut to pairs if the objective needs that, and `strategy` is applied to what is over `limit`."""
    if objective.pairs and layout_of(dataset[0]) is GROUP:
        dataset = as_pairs(as_table(dataset), name, objective.has_scalar_head)
    fitted = Fitted(dataset, get_dataset_lengths(dataset) if measures else None)
    if limit is not None and fitted.lengths is not None and fitted.lengths.max() > limit:
        within = _within_limit(dataset, limit, strategy)
        fitted = fitted if within is dataset else Fitted(within)
    rows = (fitted.dataset[index] for index in range(len(fitted.dataset)))
    if not any((layout_of(row).sequences(row)[0].labels[1:] != IGNORE).any() for row in rows):
        raise ValueError(
            f"{name} has no trainable token: in every sample, all labels after the first token are -100. "
            "Check the labels, or the `train_on` option of prepare_dataset."
        )
    return fitted


def _within_limit(dataset: Rows, limit: int, strategy: str) -> Rows:
    """A dataset with code of its own may draw anew in each epoch. If rows are only left out, it stays their source."""
    table = as_table(dataset)
    may_stay = strategy == "drop" and not isinstance(dataset, datasets.Dataset | list | tuple)
    if may_stay:
        table = table.add_column(_INDEX, range(len(table)))
    fitted = fit_dataset(table, limit, strategy)
    if fitted is table:
        return dataset
    if not may_stay:
        return fitted
    has_masks = {"attention_mask", "rejected_attention_mask"} & {*fitted.column_names}
    lost_padding = has_masks and fitted._indices is None
    return fitted.remove_columns(_INDEX) if lost_padding else Subset(dataset, list(fitted[_INDEX]))


def prepare_run(objective: Objective, config: Any, train: Rows, evaluated: Rows, has_new_head: bool = False) -> None:
    """Let the objective hold the model against the data, and a scalar head against every label of every set."""
    objective.prepare_run(config, train, has_new_head)
    named = {"train_dataset": train, **by_name(evaluated)} if objective.has_scalar_head else {}
    for name, dataset in named.items():
        objective.for_model(config).check_columns(dataset, name)


def by_name(eval_dataset: Rows) -> dict[str, Rows]:
    """A trainer's evaluation sets, each under its name for messages."""
    named = eval_dataset if isinstance(eval_dataset, dict) else {"": eval_dataset}
    return {f"eval_dataset {name}".strip(): dataset for name, dataset in named.items() if dataset is not None}
