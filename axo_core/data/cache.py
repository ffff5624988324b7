"""Writes rows to an Arrow file a batch at a time, once a machine, and maps that file into memory.

The key covers the code of this package as well as the caller's inputs. An entry is therefore read only by the code that
wrote it, and the cache has no format to keep. Each digest that goes into a key changes with its thing's content, and is
new each time if in doubt.
"""

import atexit
import hashlib
import inspect
import json
import os
import pickle
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import xxhash
from datasets.fingerprint import Hasher
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from axo_core.data.arrow import arrow_parts, as_python, column_names, has_transform
from axo_core.data.chat.template import start_ids
from axo_core.data.example import NewRow
from axo_core.data.layouts import SUFFIXES
from axo_core.data.readers.tables import is_numeric_cell
from axo_core.data.summary import Summary

_TYPES = {SUFFIXES: pa.list_(pa.list_(pa.int32()))}  # which the values do not show if all lists are empty


def cached_dataset(
    inputs: Sequence[object], batches: Iterator[list[NewRow] | pa.Table], summary: Summary, title: str
) -> tuple[datasets.Dataset, Summary, bool]:
    """The rows of `batches`, the `summary` that making them filled in, and whether both came from the cache.

    `batches` is read only if they did not. `title` names the data, in the error that no row is left.
    """
    key = hashlib.sha256(json.dumps([_CODE_DIGEST, *inputs], default=repr).encode()).hexdigest()[:32]
    entry = cache_folder() / key
    # The other ranks wait here and then find the entry. The system frees the lock if its holder is killed.
    with FileLock(entry.with_suffix(".lock")):
        found = _load(entry)
        if found:
            return *found, True
        staging = entry.with_suffix(".partial")
        for leftover in (entry, staging):
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir()
        try:
            count = _write(batches, staging, summary, title)
            (staging / "summary.json").write_text(json.dumps([count, vars(summary)]), encoding="utf-8")
            staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return datasets.Dataset.from_file(str(entry / "rows.arrow")), summary, False


def _load(entry: Path) -> tuple[datasets.Dataset, Summary] | None:
    """None if the entry is missing or damaged."""
    try:
        count, stored = json.loads((entry / "summary.json").read_text(encoding="utf-8"))
        rows = datasets.Dataset.from_file(str(entry / "rows.arrow"))
    except (OSError, ValueError):
        return None
    counters = {name: Counter(stored[name]) for name, empty in vars(Summary()).items() if isinstance(empty, Counter)}
    return (rows, Summary(**stored | counters)) if len(rows) == count else None


def code_files() -> list[Path]:
    """The code that an entry may depend on. It is all of axo_core, so that no move takes a module out of the key."""
    return sorted(Path(__file__).parents[1].rglob("*.py"))


def _code_digest() -> str:
    code = b"".join(path.read_bytes() for path in code_files())
    libraries = ("transformers", "datasets", "tokenizers", "jinja2", "pyarrow", "chardet")
    return ":".join([hashlib.sha256(code).hexdigest(), *map(version, libraries)])


# Taken on import. Later, the files may be those of an upgrade that this process does not run.
_CODE_DIGEST = _code_digest()


def cache_folder() -> Path:
    """Beside the cache of `datasets`. Where that is switched off or read-only, a folder that ends with the process."""
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "axo_core"
    if datasets.is_caching_enabled():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.path.isdir(folder) and os.access(folder, os.W_OK):
            return folder
    temporary = tempfile.mkdtemp(prefix="axo_core-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)


def _write(batches: Iterable[list[NewRow] | pa.Table], folder: Path, summary: Summary, title: str) -> int:
    """A kept column's type is known only at the end (whole numbers, then a 0.5), so each change starts a new part."""
    textual: set[str] = set()
    tables = (_table(rows, textual) for rows in batches if len(rows))
    schemas: dict[Path, pa.Schema] = {}
    count = 0
    for schema, alike in groupby(tables, key=lambda table: table.schema):
        part = folder / f"part{len(schemas)}.arrow"
        schemas[part] = schema
        with _writing(part, schema) as writer:
            for table in alike:
                writer.write_table(table)
                count += len(table)
    summary.require_samples(title)
    try:
        typed = [_with_numbers(part, schema, textual) for part, schema in schemas.items()]
        _join(schemas, pa.unify_schemas(typed, promote_options="permissive"), folder / "rows.arrow")
    except pa.ArrowException as error:
        raise ValueError(f"A kept column changes its type from row to row ({error}). Give it one type.") from None
    return count


def _table(rows: list[NewRow] | pa.Table, textual: set[str]) -> pa.Table:
    """Adds to `textual` the columns that hold any text but a table's cells that are numbers."""
    if isinstance(rows, pa.Table):
        textual.update(rows.column_names)
        return rows
    columns = {name: [row.get(name) for row in rows] for name in column_names(rows)}
    table = pa.table({name: _array(name, values) for name, values in columns.items()})
    textual.update(name for name in _of_text(table.schema) - textual if not all(map(is_numeric_cell, columns[name])))
    return table


def _of_text(schema: pa.Schema) -> set[str]:
    return {field.name for field in schema if pa.types.is_string(field.type)}


def _with_numbers(part: Path, schema: pa.Schema, textual: set[str]) -> pa.Schema:
    """The part's schema, in which a table's columns that are not `textual` are numbers."""
    for name in _of_text(schema) - textual:
        cells = (cell for batch in _batches(part) for cell in batch[name].to_pylist())
        with closing(cells):
            whole = all(cell.lstrip("-").isdigit() for cell in cells)
        schema = schema.set(schema.get_field_index(name), pa.field(name, pa.int64() if whole else pa.float64()))
    return schema


def _join(parts: dict[Path, pa.Schema], schema: pa.Schema, target: Path) -> None:
    """Write the parts as one file with this schema."""
    if list(parts.values()) == [schema]:
        next(iter(parts)).rename(target)
        return
    with _writing(target, schema) as writer:
        for part in parts:
            for batch in _batches(part):
                for name in set(schema.names) - set(batch.schema.names):  # prompts keep their own source's columns
                    batch = batch.append_column(name, pa.nulls(len(batch)))
                writer.write_batch(batch.select(schema.names).cast(schema))
            part.unlink()


# Given a name, Arrow keeps the file open after its writer or reader is closed, and Windows cannot rename or delete it.
@contextmanager
def _writing(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatchStreamWriter]:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        yield writer


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


def _array(name: str, values: list[object]) -> pa.Array:
    arrays = [value for value in values if isinstance(value, np.ndarray) and value.ndim == 1]
    if len(arrays) == len(values):
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, np.concatenate(arrays))
    try:
        return pa.array([as_python(value) for value in values], _TYPES.get(name))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise ValueError(f"The kept column {name!r} cannot be stored ({error}). Give it one type.") from None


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
            # torch pickles a tensor with its address, which would make equal rows differ.
            plain = [(key, as_python(x)) for key, x in record.items()] if isinstance(record, Mapping) else record
            digest.update(pickle.dumps(plain))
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


def _unique() -> str:
    return os.urandom(16).hex()
