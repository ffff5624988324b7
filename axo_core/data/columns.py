"""Decides from a record's column names what shape it has, and which column plays which part."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache
from unicodedata import normalize

from axo_core.data.layouts import SUFFIX_COLUMNS, TEACHER_COLUMNS
from axo_core.data.summary import excerpt

_TOKEN_FIELDS = (
    "input_ids",
    "labels",
    "shift_labels",
    "attention_mask",
    "completion_mask",
    "assistant_masks",
    "position_ids",
    "seq_lengths",
    "rejected_input_ids",
    "rejected_labels",
    "rejected_attention_mask",
    "prompt_attention_mask",
)
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user"),
    "input": ("input", "inputs", "context"),
    "completion": (
        "completion",
        "output",
        "outputs",
        "answer",
        "response",
        "solution",
        "target",
        "targets",
        "assistant",
    ),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "images": ("images", "image"),
    "text": ("text",),
    "responses": ("responses", "completions"),
    "scores": ("scores", "rewards"),
    **{name: (name,) for name in (*_TOKEN_FIELDS, "prompt_ids", "response_ids", *SUFFIX_COLUMNS)},
}
_FIELD_OF = {name: field for field, names in _NAMES.items() for name in names}
_VENDORS = ("contents", "preferred_output", "non_preferred_output")  # vendors.py renames these
COMPARING = frozenset({"rejected", "rejected_input_ids", "scores"})  # any of these fields makes a pair or a group
_CONTEXT = ("system", "history", "tools", "images")
# In order of precedence: the fields that make a shape, and those that it also reads.
_SHAPES = (
    ("tokens", ("input_ids",), (*_TOKEN_FIELDS, *SUFFIX_COLUMNS)),
    ("preference", ("chosen", "rejected", "prompt"), ("input", *_CONTEXT)),
    ("preference", ("chosen", "rejected", "messages"), _CONTEXT),
    ("preference", ("chosen", "rejected"), ("input", *_CONTEXT)),
    ("messages", ("messages",), ("completion", *_CONTEXT, "responses", "scores")),
    ("prompt and completion", ("prompt", "completion"), ("input", *_CONTEXT)),
    ("input and output", ("input", "completion"), _CONTEXT),
    ("text", ("text",), ()),
    ("scored group", ("responses", "scores", "prompt"), ("input", *_CONTEXT)),
    ("scored tokens", ("prompt_ids", "response_ids", "scores"), SUFFIX_COLUMNS),
)
_PROMPT_SHAPES = (
    ("prompt tokens", ("prompt_ids",), ()),
    ("tokens", ("input_ids",), _TOKEN_FIELDS),
    ("messages", ("messages",), _CONTEXT),
    ("prompt", ("prompt",), ("input", *_CONTEXT)),
    ("prompt", ("input",), _CONTEXT),
    ("preference", ("chosen", "rejected"), _CONTEXT),
)
_EXAMPLE = 'columns={"prompt": "my_question", "completion": "my_answer"}'


@lru_cache(maxsize=1024, typed=True)
def plain_name(name: Hashable) -> str:
    """A column, key or role name without its case, stray spaces and invisible characters."""
    visible = re.sub("[\ufeff\u200b]", "", normalize("NFKC", str(name)))
    return re.sub(r"[\s_-]+", "_", visible.strip()).lower()


def field_of(name: str) -> str | None:
    """The field that a column of this name holds, unless the user says otherwise."""
    return _FIELD_OF.get(plain_name(name))


def column_holding(path: str, names: tuple[str, ...]) -> str | None:
    """The column that a name such as `answers.text[0]` reaches into. A column of that very name comes first."""
    if plain_name(path) in map(plain_name, names):
        return None
    holders = (name for name in names if isinstance(name, str) and path.startswith((f"{name}.", f"{name}[")))
    return max(holders, key=len, default=None)


@dataclass(frozen=True)
class Layout:
    """What the columns of a record are for."""

    shape: str
    fields: dict[str, str]  # field -> column
    kept: dict[str, str]  # name in the result -> column
    unused: tuple[str, ...]


class Columns:
    """The user's `columns`, `keep_columns` and `ignore_keys`, applied to each distinct set of column names."""

    prompts_only = False  # whether a record needs no more than a prompt to have a shape

    def __init__(
        self, mapping: Mapping[str, str] | None = None, keep: Iterable[str] = (), ignore: Iterable[str] = ()
    ) -> None:
        if mapping is not None and not isinstance(mapping, Mapping):
            raise ValueError(f"columns must map fields to column names, as in {_EXAMPLE}; got {excerpt(mapping)}.")
        self.keep = (keep,) if isinstance(keep, str) else tuple(keep or ())
        self.ignore = sorted(map(plain_name, (ignore,) if isinstance(ignore, str) else ignore or ()))
        self.mapping: dict[str, str] = {}
        for field, column in (mapping or {}).items():
            if not isinstance(column, str):
                raise ValueError(f"columns must give one name for {field!r}, as in {_EXAMPLE}; got {excerpt(column)}.")
            if plain_name(field) not in _FIELD_OF and plain_name(column) in _FIELD_OF:
                field, column = column, field  # written as a renaming, which can mean only one thing
            if plain_name(field) not in _FIELD_OF:
                raise ValueError(
                    f"columns names the field {field!r}, which does not exist.{_guess(field, _FIELD_OF)} "
                    f"The fields are {', '.join(name for name in _NAMES if name not in _TOKEN_FIELDS[2:])}."
                )
            if self.mapping.setdefault(_FIELD_OF[plain_name(field)], column) != column:
                raise ValueError(f"columns gives two columns for the {_FIELD_OF[plain_name(field)]}. Keep one.")
        for name in (*self.keep, *self.mapping.values()):
            if plain_name(name) in self.ignore:
                raise ValueError(f"ignore_keys names {name!r}, and so does columns or keep_columns. Keep one.")
        self._layouts: dict[tuple[str, ...], Layout] = {}

    @cached_property
    def paths(self) -> list[str]:
        """The user's names that may reach into a column."""
        return [name for name in (*self.mapping.values(), *self.keep) if re.search(r"[.\[]", name)]

    @cached_property
    def _reached(self) -> set[str]:
        """The columns that the mapping names, or reaches into."""
        return {plain_name(re.split(r"[.\[]", name)[0]) for name in self.mapping.values()}

    def with_mapping(self, mapping: Mapping[str, str]) -> "Columns":
        """For a source that names its own columns."""
        other = Columns(mapping, self.keep, self.ignore)
        other.prompts_only = self.prompts_only
        return other

    def layout(self, names: tuple[str, ...]) -> Layout:
        if names not in self._layouts:
            self._layouts[names] = self._detect(self._without_ignored(names))
        return self._layouts[names]

    def prompt_layout(self, names: tuple[str, ...]) -> Layout:
        """Where the prompt is. Every column is kept, and one that is named as the answer also as `answer`."""
        names = self._without_ignored(names)
        found, kept = self._candidates(names), {name: name for name in names}
        if "completion" in self.mapping:
            kept["answer"] = found["completion"][0]
        named = self.mapping.keys() & {"messages", "prompt", "input"}
        for shape, needed, optional in _PROMPT_SHAPES:
            if set(needed) <= set(found) and named <= {*needed, *optional}:
                fields = {field: _only(field, found[field]) for field in (*needed, *optional) if field in found}
                return Layout(shape, fields, kept, ())
        raise ValueError(
            f"none of the columns {excerpt(list(names), 200)} is known as a prompt. Expected prompt, question, "
            'instruction, messages or prompt_ids. Say which it is, as in columns={"prompt": "my_question"}.'
        )

    def has_shape(self, names: tuple[str, ...]) -> bool:
        try:
            (self.prompt_layout if self.prompts_only else self.layout)(names)
        except ValueError:
            return False
        return True

    def known(self, names: Iterable[str]) -> int:
        """How many of these names mean something: a table's header has some, and a title above it has none."""
        mapped = {*map(plain_name, self.mapping.values()), *self._reached, *_VENDORS}
        return sum(name in _FIELD_OF or name in mapped for name in map(plain_name, names))

    def is_named(self, column: str) -> bool:
        """Whether one of the three options says what to do with this column."""
        return plain_name(column) in (*self._reached, *self.ignore, *map(plain_name, self.keep))

    def _without_ignored(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if plain_name(name) not in self.ignore)

    def _candidates(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """For each field, the columns that could hold it."""
        found = {field: [_find(column, names, "columns")] for field, column in self.mapping.items()}
        taken = {columns[0] for columns in found.values()}
        for name in names:
            field = _FIELD_OF.get(plain_name(name))
            if field and field not in self.mapping and name not in taken and plain_name(name) not in self._reached:
                found.setdefault(field, []).append(name)
        return found

    def _detect(self, names: tuple[str, ...]) -> Layout:
        found = self._candidates(names)
        halves = {"chosen", "rejected"} & set(found)
        if len(halves) == 1 and not set(self.mapping) - halves:
            raise ValueError(
                f"the record has {halves.pop()!r}, but a preference pair needs both 'chosen' and 'rejected'. "
                'To train on one side alone, pass columns={"completion": "chosen"}.'
            )
        for shape, needed, optional in _SHAPES:
            if set(needed) <= set(found) and set(self.mapping) <= {*needed, *optional}:
                fields = {field: _only(field, found[field]) for field in (*needed, *optional) if field in found}
                kept = {name: _find(name, names, "keep_columns") for name in self.keep}
                kept |= {name: name for name in TEACHER_COLUMNS if shape == "tokens" and name in names}
                if fields.keys() & COMPARING and "margin" in names:
                    kept["margin"] = "margin"
                used = {*fields.values(), *kept.values()}
                used |= {name for name in names if plain_name(name) in self._reached}
                return Layout(shape, fields, kept, tuple(name for name in names if name not in used))
        if {"role", "from"} & set(map(plain_name, names)):
            raise ValueError('this is a single turn. Give each conversation one record, as {"messages": [...]}.')
        raise ValueError(
            f"the columns {excerpt(list(names), 200)} match no known shape. Expected messages, prompt and completion, "
            "question and answer, instruction and output, chosen and rejected, responses and scores, text, or "
            f"input_ids. Say which is which with the columns option, as in {_EXAMPLE}."
        )


def _only(field: str, columns: list[str]) -> str:
    if len(columns) > 1:
        raise ValueError(
            f"the columns {' and '.join(map(repr, columns))} could each be the {field}. "
            f'Choose with columns={{"{field}": "{columns[0]}"}}.'
        )
    return columns[0]


def _find(column: str, names: tuple[str, ...], option: str) -> str:
    if column in names or column_holding(column, names):
        return column
    alike = [name for name in names if plain_name(name) == plain_name(column)]
    if len(alike) != 1:
        raise ValueError(
            f"{option} names {column!r}, but the columns are {excerpt(list(names), 200)}.{_guess(column, names)}"
        )
    return alike[0]


def _guess(word: object, choices: Iterable[object]) -> str:
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(word), list(map(str, choices)), n=1))
