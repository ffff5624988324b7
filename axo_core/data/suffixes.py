"""The tokens of a pair or a group for a scalar head: those of `apply_chat_template`, or of `tokenizer(text)`.

A language model is trained on others. Its response ends at a stop token, which is added if the text has none, and its
prompt is the one that asks for an answer. A row holds those, and each response's suffix, which gives the plain text.
"""

from collections.abc import Sequence

import numpy as np

from axo_core.data.example import Ints, NewRow, Row, Tokens
from axo_core.data.layouts import COLUMNS, GROUP, PAIR, REPLACED, SUFFIX_COLUMNS, SUFFIXES, common_length, layout_of
from axo_core.data.summary import excerpt
from axo_core.data.tokenised import integers
from axo_core.data.values import as_structure
from axo_core.labels import IGNORE


def suffix_columns(trained: Sequence[Tokens], plain: Sequence[Tokens]) -> NewRow:
    """What makes each `trained` sequence its `plain` one."""
    shared = [common_length(*each) for each in zip(trained, plain, strict=True)]
    return {
        SUFFIXES: [ids[start:].tolist() for ids, start in zip(plain, shared, strict=True)],
        REPLACED: [len(ids) - start for ids, start in zip(trained, shared, strict=True)],
    }


def read_suffixes(fields: Row, row: Row) -> NewRow:
    """Those among the `fields` that the tokenised `row` was read from."""
    layout = layout_of(row)
    suffixes = as_structure(fields.get(SUFFIXES), SUFFIXES) if layout.is_group else None
    if suffixes is None:
        return {}
    lengths = layout.lengths(row)
    if not isinstance(suffixes, list | tuple) or len(suffixes) != len(lengths):
        raise ValueError(f"{SUFFIXES} must have a list for each response, but is {excerpt(suffixes)}.")
    replaced = [0] * len(lengths) if fields.get(REPLACED) is None else integers(fields[REPLACED], REPLACED).tolist()
    if len(replaced) != len(lengths) or not all(0 <= n <= size for n, size in zip(replaced, lengths, strict=True)):
        raise ValueError(f"{REPLACED} must have a number of its tokens for each response, but is {excerpt(replaced)}.")
    return {SUFFIXES: [integers(suffix, "a suffix").tolist() for suffix in suffixes], REPLACED: replaced}


def with_suffixes(row: Row) -> Row:
    """`row` as a scalar head reads it. Doing it again changes nothing."""
    bare = {name: value for name, value in row.items() if name not in SUFFIX_COLUMNS}
    layout = layout_of(row)
    if row.get(SUFFIXES) is None or not layout.is_group:
        return bare
    sequences = [sequence.ids for sequence in layout.sequences(row)]
    replaced = [0] * len(sequences) if row.get(REPLACED) is None else row[REPLACED]
    plain = [
        np.append(ids[: len(ids) - int(count)], np.asarray(suffix, np.int64))
        for ids, count, suffix in zip(sequences, replaced, row[SUFFIXES], strict=True)
    ]
    made = {name: value for name, value in bare.items() if name not in COLUMNS}
    made |= _group(plain) if layout is GROUP else _pair(plain)
    return made | ({"length": layout.packed_length(made)} if "length" in row else {})


def _prompt_length(sequences: list[Ints]) -> int:
    """What they all start with, but for a last token: one text may stop where another runs on."""
    return max(1, min(common_length(sequences[0], ids[:-1]) for ids in sequences))


def _group(sequences: list[Ints]) -> NewRow:
    prompt = _prompt_length(sequences)
    return {"prompt_ids": sequences[0][:prompt].tolist(), "response_ids": [ids[prompt:].tolist() for ids in sequences]}


def _pair(sequences: list[Ints]) -> NewRow:
    prompt, row = _prompt_length(sequences), {}
    for prefix, ids in zip(PAIR.prefixes, sequences, strict=True):
        row[f"{prefix}input_ids"] = ids.tolist()
        row[f"{prefix}labels"] = [IGNORE] * prompt + ids[prompt:].tolist()
    return row
