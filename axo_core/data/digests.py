"""What the cache's keys are made of. Each digest changes with its thing's content, and is new each time if in doubt."""

import inspect
import json
import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import datasets
import xxhash
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase

from axo_core.data.arrow import arrow_parts, as_python, has_transform
from axo_core.data.chat.template import start_ids


def dataset_digest(dataset: datasets.Dataset) -> str:
    """Of the rows themselves. The dataset's own fingerprint can be set by hand, and misses what a transform reads."""
    if has_transform(dataset):
        return records_digest(dataset)
    digest = xxhash.xxh3_128(repr(dataset.features).encode())
    for part in arrow_parts(dataset, dataset.column_names):
        for batch in part.to_batches():
            digest.update(batch.serialize())
            for column in batch.columns:  # a category is stored as its number, and the names apart
                digest.update(repr(column.dictionary.to_pylist()).encode() if hasattr(column, "dictionary") else b"")
    return digest.hexdigest()


def records_digest(records: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for record in records:
        try:
            digest.update(pickle.dumps(_plain(record)))
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
            return _unique()
    return digest.hexdigest()


def variables_digest(variables: Mapping[str, object]) -> str:
    """A variable that is not plain data may change while its repr stays the same."""
    try:
        return json.dumps(variables)
    except (TypeError, ValueError):
        return _unique()


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    """Everything that decides a text's ids and offsets, and nothing that a call changes (truncation and padding)."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    try:
        if backend is None:
            rules = Hasher.hash(tokenizer).encode()
        else:
            parts = (backend.normalizer, backend.pre_tokenizer, backend.model, backend.post_processor)
            rules = b"\0".join(b"" if part is None else part.__getstate__() for part in parts)
        rules += _own_code(tokenizer)
    except Exception:  # a component written in Python cannot be serialised
        rules = _unique().encode()
    return [
        type(tokenizer).__name__,
        xxhash.xxh3_128_hexdigest(rules),
        sorted(tokenizer.added_tokens_decoder.items()),
        [tokenizer.special_tokens_map, tokenizer.split_special_tokens, start_ids(tokenizer)],
        getattr(tokenizer, "sanitize_control_tokens", False),
    ]


def _own_code(tokenizer: PreTrainedTokenizerBase) -> bytes:
    """The code and the state of a tokenizer that is a subclass of the user's or a model's, or has a method replaced."""
    modules = {cls.__module__ for cls in type(tokenizer).__mro__}
    foreign = sorted(name for name in modules if name.partition(".")[0] not in ("transformers", "builtins", "abc"))
    if not foreign and not any(map(inspect.isroutine, vars(tokenizer).values())):
        return b""
    files = (getattr(sys.modules[name], "__file__", None) for name in foreign)
    return str(Hasher.hash(tokenizer)).encode() + b"".join(Path(file).read_bytes() for file in files if file)


def _plain(record: object) -> object:
    """torch pickles a tensor with its address, which would make equal rows differ."""
    return [(key, as_python(value)) for key, value in record.items()] if isinstance(record, Mapping) else record


def _unique() -> str:
    return os.urandom(16).hex()
