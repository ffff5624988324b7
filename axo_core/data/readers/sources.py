"""Turns what the user named (files, folders, globs, Hub names, datasets, records) into sources of records."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path

import datasets
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import IterableDataset as TorchStream

from axo_core.data.arrow import has_transform
from axo_core.data.cache import dataset_digest, records_digest
from axo_core.data.columns import Columns
from axo_core.data.readers.features import frame_records, restored_row, stored_rows, undecoded
from axo_core.data.readers.files import DATA_SUFFIXES, Records, file_records, suffix_of
from axo_core.data.readers.workbook import HELD_OUT, WORKBOOK_SUFFIXES
from axo_core.data.summary import Summary, excerpt

_HUB_NAME = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[^@/]+))?(@(?P<split>.+))?")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|changelog|dataset_infos?)(\..*)?", re.IGNORECASE)
_FILE_SUFFIXES = (*DATA_SUFFIXES, ".arrow", ".xls", ".zip")


@dataclass(frozen=True)
class Source:
    """A file, a dataset or a list, which can be read more than once."""

    name: str
    digest: Callable[[], str]  # changes whenever the content does
    records: Callable[[Columns, Summary, str | None], Records]  # the last is a text file's encoding
    rows: int | None = None
    transformed: bool = False  # reading it runs a function of the user's
    folder: Path = Path()  # what the paths of its images are relative to


def find_sources(source: object, streaming: bool = False) -> list[Source]:
    """Every source that `source` stands for, in order. A missing one is an error before any is read."""
    if isinstance(source, str | os.PathLike):
        return _named(os.fspath(source), streaming)
    if isinstance(source, datasets.DatasetDict):
        return [_dataset(_split_of(source, "train", "the DatasetDict"), "the dataset")]
    if isinstance(source, datasets.Dataset):
        return [_dataset(source, "the dataset")]
    if isinstance(source, datasets.IterableDataset | TorchStream):
        raise ValueError("A stream cannot be one of several sources. Join them with datasets.interleave_datasets.")
    if hasattr(source, "to_dict") and hasattr(source, "columns"):  # pandas
        source = frame_records(source)
    elif isinstance(source, TorchDataset) and hasattr(source, "__len__"):
        source = [source[index] for index in range(len(source))]
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise ValueError(f"The data must be a path, a Hub name, a Dataset or a list of records; got {excerpt(source)}.")
    items = list(source)
    if not items or any(isinstance(item, Mapping) and not isinstance(item, datasets.DatasetDict) for item in items):
        return [Source("the list", partial(records_digest, items), lambda *_: _numbered("row", items), len(items))]
    return [found for item in items for found in find_sources(item, streaming)]


def _named(text: str, streaming: bool = False) -> list[Source]:
    if not text.strip():
        raise ValueError("The name of the data is empty. Give a file, a folder or a Hub name.")
    path = Path(os.path.expanduser(text))
    folder, _, split = str(path).rpartition("@")
    if os.path.exists(path):
        return _folder(path, None) if path.is_dir() else [_file(path)]
    if folder and os.path.isdir(folder):
        return _folder(Path(folder), split)
    if os.path.isfile(folder) and suffix_of(Path(folder)) in WORKBOOK_SUFFIXES:
        return [_file(Path(folder), sheet=split)]
    hub = _HUB_NAME.fullmatch(text)
    if hub and suffix_of(Path(hub["path"])) not in _FILE_SUFFIXES and not os.path.isdir(text.partition("/")[0]):
        loaded = _from_hub(text, streaming, **hub.groupdict())
        return _shards(loaded, text) if streaming else [_dataset(loaded, text)]
    if re.search(r"[*?\[]", text):
        matches = sorted(glob.glob(str(path), recursive=True))
        # `**` matches a folder and its files too.
        files = [Path(match) for match in matches if os.path.isfile(match)]
        if not matches:
            raise FileNotFoundError(f"No file matches {excerpt(text, 200)} (from {Path.cwd()}).")
        return [_file(file) for file in files] or [found for match in matches for found in _named(match)]
    neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    hint = "" if path.suffix else " A dataset on the Hub is named as owner/name."
    for name in get_close_matches(path.name, neighbours, n=1):
        hint = f" Did you mean {str(path.parent / name)!r}?"
    raise FileNotFoundError(f"The data file {excerpt(text, 200)} does not exist (from {Path.cwd()}).{hint}")


def _from_hub(
    text: str, streaming: bool, path: str, name: str | None, split: str | None
) -> datasets.Dataset | datasets.IterableDataset:
    try:
        return datasets.load_dataset(path, name, split=split or "train", **({"streaming": True} if streaming else {}))
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        kind = FileNotFoundError if isinstance(error, OSError) else ValueError
        raise kind(
            f"{text!r} is not a file or a folder here. Nor could it be loaded from the Hub, where the form is "
            f"owner/name:config@split: {error}"
        ) from error


def _folder(folder: Path, split: str | None) -> list[Source]:
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        saved = datasets.load_from_disk(str(folder))
        if isinstance(saved, datasets.DatasetDict):
            saved = _split_of(saved, split or "train", str(folder))
        elif split:
            raise ValueError(f"{folder} holds one dataset and no splits. Leave out @{split}.")
        return [replace(_dataset(saved, str(folder)), folder=folder)]
    words = {
        path: set(re.split(r"[^a-z0-9]+", str(path.relative_to(folder)).lower()))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(folder).parts)
        and not _NOT_DATA.fullmatch(path.name)
    }
    files = [path for path in words if suffix_of(path) in DATA_SUFFIXES and (not split or split.lower() in words[path])]
    if not files:
        named = f" with {split!r} in its name" if split else ""
        raise FileNotFoundError(f"{folder} has no data file{named} ({', '.join(DATA_SUFFIXES)}).")
    held_out = [path for path in files if words[path] & HELD_OUT and "train" not in words[path]]
    if held_out and any("train" in words[path] for path in files):
        raise ValueError(
            f"{folder} holds both training files and held-out ones, such as {held_out[0].name}. "
            f"Choose with {folder}@train, or take them all with a glob: {folder}/**"
        )
    skipped = [str(path) for path in words if suffix_of(path) not in DATA_SUFFIXES]
    remark = (
        f"{len(skipped):,} file(s) in {folder} are not data and were skipped, such as {skipped[0]}" if skipped else ""
    )
    return [_file(path, remark) for path in files]


def _split_of(splits: datasets.DatasetDict, split: str, name: str) -> datasets.Dataset:
    if split not in splits:
        raise ValueError(f"{name} has no split {split!r}. Choose one of {list(splits)}, by key or as folder@split.")
    return splits[split]


def _file(path: Path, remark: str = "", sheet: str | None = None) -> Source:
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file first.")

    hashed: list[tuple[int, ...]] = []

    def digest() -> str:
        hashed[:] = [_version(path)]
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() + remark

    def records(columns: Columns, summary: Summary, encoding: str | None) -> Records:
        if remark:
            summary.remark(remark)
        yield from file_records(path, columns, summary, encoding, sheet)
        if hashed and hashed != [_version(path)]:  # these rows would be stored as those of the earlier content
            raise ValueError(f"{path} changed while it was being read. Run again once it is complete.")

    return Source(str(path) if sheet is None else f"{path}@{sheet}", digest, records, folder=path.parent)


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _dataset(dataset: datasets.Dataset, name: str) -> Source:
    def records(*_: object) -> Records:
        return _numbered(f"{name}, row", dataset if has_transform(dataset) else stored_rows(dataset))

    return Source(name, partial(dataset_digest, dataset), records, len(dataset), has_transform(dataset))


def _shards(stream: datasets.IterableDataset, name: str) -> list[Source]:
    def records(number: int, *_: object) -> Records:
        shard = undecoded(stream).shard(stream.num_shards, number)
        rows = (restored_row(row, stream.features or {}) for row in shard)
        return _numbered(f"{name}, shard {number}, row", rows)

    return [Source(name, str, partial(records, number)) for number in range(stream.num_shards)]


def _numbered(place: str, rows: Iterable[object]) -> Records:
    return ((f"{place} {index}", row) for index, row in enumerate(rows))
