"""Writes rows to an Arrow file a batch at a time, once a machine, and maps that file into memory.

The key covers the code of this package as well as the caller's inputs. An entry is therefore read only by the code that
wrote it, and the cache has no format to keep.
"""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from itertools import groupby
from json import dumps, loads
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from filelock import FileLock

from axo_core.data.arrow import as_python
from axo_core.data.example import NewRow
from axo_core.data.readers.tables import is_numeric_cell
from axo_core.data.summary import Summary


def cached_dataset(
    inputs: Sequence[object], batches: Callable[[], Iterable[list[NewRow] | pa.Table]], summary: Summary
) -> tuple[datasets.Dataset, Summary, bool]:
    """The rows of `batches()`, the `summary` that making them filled in, and whether both came from the cache."""
    key = hashlib.sha256(dumps([_CODE_DIGEST, *inputs], default=repr).encode()).hexdigest()[:32]
    entry = _folder() / key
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
            count = _write(batches(), staging)
            (staging / "summary.json").write_text(dumps([count, vars(summary)]), encoding="utf-8")
            staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return datasets.Dataset.from_file(str(entry / "rows.arrow")), summary, False


def _load(entry: Path) -> tuple[datasets.Dataset, Summary] | None:
    """None if the entry is missing or damaged."""
    try:
        count, stored = loads((entry / "summary.json").read_text(encoding="utf-8"))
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


def _folder() -> Path:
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


def _write(batches: Iterable[list[NewRow] | pa.Table], folder: Path) -> int:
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
    try:
        unified = pa.unify_schemas(list(schemas.values()), promote_options="permissive")
        _join(list(schemas), unified, textual, folder / "rows.arrow")
    except pa.ArrowException as error:
        raise ValueError(f"A kept column changes its type from row to row ({error}). Give it one type.") from None
    return count


def _table(rows: list[NewRow] | pa.Table, textual: set[str]) -> pa.Table:
    """Adds to `textual` the columns that hold anything but a table's cells that are numbers."""
    if isinstance(rows, pa.Table):
        textual.update(rows.column_names)
        return rows
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    textual.update(name for name in columns.keys() - textual if not all(map(is_numeric_cell, columns[name])))
    return pa.table({name: _array(name, values) for name, values in columns.items()})


def _join(parts: list[Path], schema: pa.Schema, textual: set[str], target: Path) -> None:
    """Write the parts as one file, in which a table's columns that are not `textual` are numbers."""
    for name in set(schema.names) - textual:
        cells = (cell for part in parts for batch in _batches(part) for cell in batch[name].to_pylist())
        with closing(cells):
            whole = all(cell.lstrip("-").isdigit() for cell in cells)
        schema = schema.set(schema.get_field_index(name), pa.field(name, pa.int64() if whole else pa.float64()))
    if len(parts) == 1 and set(schema.names) == textual:
        parts[0].rename(target)
        return
    with _writing(target, schema) as writer:
        for part in parts:
            for batch in _batches(part):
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
        return pa.array([as_python(value) for value in values])
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise ValueError(f"The kept column {name!r} cannot be stored ({error}). Give it one type.") from None
