"""Opens a text file however it was saved: compressed or not, in any usual encoding, with any line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_BLOCK = 1 << 20
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_MARKS = (  # UTF-32 first, because its little-endian mark starts as UTF-16's does
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# What Western text does not look like in Windows-1252: an undefined byte, a whole word of accented letters (Cyrillic,
# Greek, Chinese), or a stray symbol or capital inside a word (the Mac, DOS and Central European code pages).
_NOT_WESTERN = re.compile(
    rb"[\x00\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\x81-\x84][\x40-\xfc][\x81-\x84]"
    rb"|[a-z][\x82-\x84\x86-\x8c\x8e\x98\x9b\x9f\xa1-\xa8\xb3\xb9\xbf-\xd6\xd8-\xde][a-z]|[a-z]{2}[\x82\x8e]"
)


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, with "\\n" line ends and no byte-order mark."""
    with open_text(Path(path)) as file:
        return file.read()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """`read_text` as a stream, for files of any size."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file.")
    # A pipe can be read only once, and finding the encoding takes a pass of its own.
    with _open_bytes(path) if path.is_file() else io.BytesIO(path.read_bytes()) as raw:
        try:
            encoding = _encoding(raw, path)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is damaged or cut short ({error}). Copy or compress it again.") from None
        raw.seek(0)
        yield io.TextIOWrapper(raw, encoding=encoding)


def excerpt(value: object, limit: int = 60) -> str:
    """The start of a value, for a message."""
    text = repr(value[: limit + 1] if isinstance(value, str | list) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        head = file.read(10)
    opener = next((opener for magic, opener in _COMPRESSED.items() if re.match(magic, head)), open)
    raw: IO[bytes] = opener(path, "rb")
    return raw


def _encoding(raw: IO[bytes], path: Path) -> str:
    head = raw.read(4096)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook or an archive, not text. Save it as CSV, or unpack it.")
    declared = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    even, odd = head[::2].count(0), head[1::2].count(0)
    if declared is None and max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
        declared = "utf-16-le" if odd > even else "utf-16-be"
    line = _first_undecodable_line(raw, declared or "utf-8", path)
    if line is None:
        return declared or "utf-8"
    if declared:
        raise ValueError(f"{path}, line {line}: the file starts as {declared}, but this line is not. Save it as UTF-8.")
    raw.seek(0)
    while block := raw.read(_BLOCK):
        if _NOT_WESTERN.search(block) or _UTF8_SEQUENCE.search(block):
            raise ValueError(
                f"{path}, line {line}: this line is not UTF-8, and the file does not read as Windows-1252 either. "
                "It is in another encoding, mixes two, or is not text. Save it as UTF-8."
            )
    return "cp1252"


def _first_undecodable_line(raw: IO[bytes], encoding: str, path: Path) -> int | None:
    raw.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        block = raw.read(_BLOCK)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise ValueError(
                f"{path}, line {line}: there is a zero byte, so the file is damaged or not text. Remove it."
            )
        line += text.count("\n")
        if not block:
            return None
