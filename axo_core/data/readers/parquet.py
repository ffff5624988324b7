"""Reads a Parquet file, once it is known not to expand without bound."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from datasets import Features

from axo_core.data.readers.features import restored_row

_ALWAYS_ALLOWED, _MOST_EXPANSION = 2**28, 2000
_BATCH_BYTES = 2**25


def parquet_records(path: Path) -> Iterator[tuple[str, object]]:
    """Each row after its place, as messages give it."""
    try:
        batch_size = _checked_batch_size(path)
        with pq.ParquetFile(path) as file:
            features = _features(file.schema_arrow)
            rows = (row for batch in file.iter_batches(batch_size) for row in batch.to_pylist())
            for index, row in enumerate(rows):
                where = f"{path}, row {index}"
                try:
                    record = restored_row(row, features, json_is_text=True)
                except ValueError as error:
                    raise ValueError(f"{where}: a column of JSON cannot be read ({error}).") from None
                yield where, record
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}). Download or write it again.") from None


def _features(schema: pa.Schema) -> dict[str, object]:
    features: dict[str, object] = {}
    for field in schema:
        try:
            features |= Features.from_arrow_schema(pa.schema([field], schema.metadata))
        except (ValueError, TypeError):  # a type that `datasets` lacks, such as a map, stays as it is
            continue
    return features


def _checked_batch_size(path: Path) -> int:
    """Measures the file with its strings left in their dictionaries."""
    metadata = pq.read_metadata(path)
    limit = max(_ALWAYS_ALLOWED, _MOST_EXPANSION * path.stat().st_size)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
    size = sum(chunk.total_uncompressed_size + 4 * chunk.num_values for chunk in chunks)
    widest = 1
    strings = list({chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"})
    with pq.ParquetFile(path, read_dictionary=strings, arrow_extensions_enabled=False) as file:
        batches = (b for at in range(len(groups)) for b in file.iter_batches(256, row_groups=[at], columns=strings))
        for batch in batches if strings and size <= limit else ():
            expanded = sum(map(_dictionary_bytes, batch.columns))
            size, widest = size + expanded, max(widest, expanded)
            if size > limit:
                break
    if size > limit:
        raise ValueError(
            f"{path} expands to more than the limit of {limit:,} bytes, which is {_MOST_EXPANSION:,} times its size or "
            f"{_ALWAYS_ALLOWED >> 20} MiB. If that is meant, write it with use_dictionary=False and less compression."
        )
    return max(1, min(256, 256 * _BATCH_BYTES // widest))


def _dictionary_bytes(array: pa.Array) -> int:
    """The size of its strings once each stands wherever it is used."""
    if pa.types.is_dictionary(array.type):
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if pa.types.is_struct(array.type):
        return sum(map(_dictionary_bytes, array.flatten()))
    if pa.types.is_map(array.type):
        return _dictionary_bytes(array.values)
    return _dictionary_bytes(array.flatten()) if pa.types.is_nested(array.type) else 0
