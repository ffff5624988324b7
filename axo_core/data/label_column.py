"""Finds the column that holds a record's label, beside any shape, and reads its value."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

from axo_core.data.arrow import as_python
from axo_core.data.columns import Columns, Layout, plain_name

LABEL = "label"
_NAMES = (LABEL, "kto_tag", "labels")


class LabelledColumns(Columns):
    """Keeps the label under that name. `columns={"label": ...}` names its column."""

    def __init__(
        self, mapping: Mapping[str, str] | None = None, keep: Iterable[str] = (), ignore: Iterable[str] = ()
    ) -> None:
        named = mapping.get(LABEL) if isinstance(mapping, Mapping) else None
        others = {field: column for field, column in (mapping or {}).items() if field != LABEL} if named else mapping
        super().__init__(others, keep, ignore)
        labels = (plain_name(named),) if named else _NAMES
        self._plain = Columns(others, [name for name in self.keep if plain_name(name) not in labels], self.ignore)
        self.mapping |= {LABEL: named} if named else {}

    def with_mapping(self, mapping: Mapping[str, str]) -> Columns:
        return type(self)(mapping, self.keep, self.ignore)

    def _detect(self, names: tuple[str, ...]) -> Layout:
        column = self._label_column(names)
        layout = self._without_label(tuple(name for name in names if name != column))
        return layout if column is None else replace(layout, kept=layout.kept | {LABEL: column})

    def _without_label(self, names: tuple[str, ...]) -> Layout:
        return self._plain.layout(names)

    def _label_column(self, names: tuple[str, ...]) -> str | None:
        if LABEL in self.mapping:
            return self._candidates(names)[LABEL][0]
        known = _NAMES[:-1] if "input_ids" in names else _NAMES  # there `labels` has a value for each token
        return next((name for wanted in known for name in names if plain_name(name) == wanted), None)


def spelled(label: object) -> str:
    """A label as a class's name. 1 and 1.0 are the same class."""
    value = as_python(label)
    if isinstance(value, bool):
        return json.dumps(value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
