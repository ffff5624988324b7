"""Opens a text file however it was saved: compressed or not, in any usual encoding, with any line ends."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from charset_normalizer import from_bytes
from xopen import xopen

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
MAX_RECORD_CHARACTERS = 16 * 2**20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_CHARACTERS:,} characters. Divide it."
_BLOCK = 1 << 20
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_UTF8_SEQUENCE = r"[\xc2-\xdf][\x80-\xbf](?<![\xc9\xdf][\x91-\x94\xbb\xab\x85])|[\xe0-\xef][\x80-\xbf]{2}"
# Given the one-byte code pages, charset-normalizer misreads short files. So the only one taken unasked is Windows-1252,
# and not for what Western text never looks like in it: an undefined byte, UTF-8, a whole word of accented letters
# (Cyrillic, Greek, Chinese), a stray symbol or capital inside a word (Mac, DOS, Central Europe), or Turkish letters.
_NOT_WESTERN = re.compile(
    rf"[\x81\x8d\x8f\x90\x9d]|{_UTF8_SEQUENCE}|[\xc0-\xff]{{4}}|[\x81-\x83][\x40-\xfc][\x81-\x84]|[a-z]{{2}}[\x82\x8e]"
    r"|[a-z][\x82-\x84\x86-\x8c\x8e\x98\x9b\x9f\xa1-\xa8\xb3\xb9\xbf-\xd6\xd8-\xde][a-z]".encode()
)
_TURKISH, _ICELANDIC = re.compile(rb"[\xd0\xdd\xde\xf0\xfd\xfe]"), re.compile(rb"[\xe1\xe6\xed\xf3\xfa]")


def read_text(path: str | os.PathLike[str], limit: int = MAX_RECORD_CHARACTERS) -> str:
    """The text of a file of at most `limit` bytes, with "\\n" line ends and no byte-order mark."""
    with open_text(Path(path), limit=limit) as file:
        return file.read()


@contextmanager
def open_text(path: Path, encoding: str | None = None, limit: float = float("inf")) -> Iterator[TextIO]:
    """`read_text` as a stream, for files of any size."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file.")
    # A pipe can be read only once, and checking the encoding takes a pass of its own.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as nameless:  # xopen would trust a name
        try:
            raw: Any = xopen(nameless if path.is_file() else io.BytesIO(nameless.read()), "rb", threads=0)
            encoding = _checked_encoding(raw, path, encoding, limit)
        except ValueError:
            raise
        except Exception as error:  # the decompressors' errors share no base class
            raise ValueError(f"{path} is damaged or cut short ({error}). Copy or compress it again.") from None
        raw.seek(0)
        yield io.TextIOWrapper(raw, encoding=encoding)


def excerpt(value: object, limit: int = 60) -> str:
    """The start of a value, for a message."""
    text = repr(value[: limit + 1] if isinstance(value, str | list) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def known_encoding(name: Any) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        raise ValueError(f"encoding={name!r} is not known. Give a name such as utf-8, cp1251 or shift_jis.") from None
    return codecs.lookup(name).name


def _checked_encoding(raw: IO[bytes], path: Path, given: str | None, limit: float) -> str:
    head = raw.read(4096)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook or an archive, not text. Save it as CSV, or unpack it.")
    match = from_bytes(head, cp_isolation=_UNICODE, threshold=1.0).best()
    is_wide = match is not None and (match.bom or head.count(0) > len(head) / 8)
    found = match.encoding if match and is_wide else "utf_8"
    encoding = given if given and not (match and match.bom) else found
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    if (line := _first_undecodable_line(raw, encoding, path, limit)) is None:
        return encoding
    if given or is_wide:
        raise ValueError(
            f"{path}, line {line}: the file is read as {encoding}, but this line is not. Save it as UTF-8."
        )
    raw.seek(0)
    while block := raw.read(_BLOCK):
        if _NOT_WESTERN.search(block) or len(_TURKISH.findall(block)) > 2 * len(_ICELANDIC.findall(block)):
            raise ValueError(
                f"{path}, line {line}: this line is not UTF-8, and the file does not read as Windows-1252 either. It "
                "is in another encoding, mixes two, or is not text. Save it as UTF-8, or set the encoding option."
            )
    _first_undecodable_line(raw, "cp1252", path, limit)
    return "cp1252"


def _first_undecodable_line(raw: IO[bytes], encoding: str, path: Path, limit: float) -> int | None:
    raw.seek(0)
    decoder, line, size, unbroken = codecs.getincrementaldecoder(encoding)(), 1, 0, 0
    while True:
        block = raw.read(_BLOCK)
        if (size := size + len(block)) > limit:
            raise ValueError(f"{path} is larger than the limit of {limit:,} bytes.")
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise ValueError(
                f"{path}, line {line}: there is a zero byte, so the file is damaged or not text. Remove it."
            )
        unbroken = 0 if any(end in text for end in "\n\r}") else unbroken + len(text)
        if unbroken > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{path}, line {line}: {TOO_LARGE}")
        line += text.count("\n")
        if not block:
            return None
