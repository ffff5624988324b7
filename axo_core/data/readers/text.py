"""Opens a text file however it was saved: compressed or not, in any usual encoding, with any line ends."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, TextIO

import chardet
from xopen import xopen

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
MAX_RECORD_CHARACTERS = 16 * 2**20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_CHARACTERS:,} characters. Divide it."
_BLOCK = 1 << 20
_SAMPLE_BLOCKS, _SAMPLE_BYTES = 64, 1 << 16
_LONG_ASCII = re.compile(rb"([\x01-\x7f]{32})[\x01-\x7f]+([\x01-\x7f]{32})")
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
# chardet often mistakes one code page for another. Only what Excel saves in the West is read without being named.
_READ_UNASKED = (*_WITH_BYTE_ORDER_MARK, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252")
_CODE_PAGES = (*(f"cp{number}" for number in (874, 932, 949, *range(1250, 1258))), "gb18030", "big5hkscs", "mac-roman")
_CANDIDATES = ("ascii", "utf-8", *_READ_UNASKED, *_CODE_PAGES)


def read_text(path: str | os.PathLike[str], limit: int = MAX_RECORD_CHARACTERS) -> str:
    """The text of a file of at most `limit` bytes, with "\\n" line ends and no byte-order mark."""
    with open_text(Path(path), limit=limit) as file:
        return file.read()


@contextmanager
def open_text(path: Path, encoding: str | None = None, limit: float = float("inf")) -> Iterator[TextIO]:
    """`read_text` as a stream, for files of any size."""
    # A pipe can be read only once, and checking the encoding takes a pass of its own.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as nameless:  # xopen would trust a name
        try:
            raw = xopen(nameless if path.is_file() else io.BytesIO(nameless.read()), "rb", threads=0)
            encoding = _checked_encoding(raw, path, encoding, limit)
        except ValueError:
            raise
        except Exception as error:  # the decompressors' errors share no base class
            raise ValueError(f"{path} is damaged or cut short ({error}). Copy or compress it again.") from None
        raw.seek(0)
        yield io.TextIOWrapper(raw, encoding=encoding)


def known_encoding(name: str) -> str:
    """Python's own name for the encoding that the user gave."""
    try:
        "".encode(name)
    except (LookupError, TypeError):
        raise ValueError(f"encoding={name!r} is not known. Give a name such as utf-8, cp1251 or shift_jis.") from None
    return codecs.lookup(name).name


def _checked_encoding(raw: IO[bytes], path: Path, given: str | None, limit: float) -> str:
    """The encoding to read with, once the whole file is known to be in it."""
    sample = b""
    for passages in islice(_non_ascii_passages(raw), _SAMPLE_BLOCKS):
        sample += passages
        if len(sample) > _SAMPLE_BYTES:
            break
    if sample.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook or an archive, not text. Save it as CSV or .xlsx, or unpack it.")
    detected = chardet.detect(sample, include_encodings=_CANDIDATES, compat_names=False)["encoding"]
    # Where the guess gives Latin-1's letters, as for a lone "café", it is the text that Windows-1252 gives too.
    is_latin = detected in _CODE_PAGES and sample.decode(detected, "ignore") == sample.decode("latin-1")
    if is_latin and not raw.read(1):  # and the sample is the whole file's
        detected = "cp1252"
    if given and detected not in _WITH_BYTE_ORDER_MARK:
        encoding = given
    else:
        encoding = detected if detected in _READ_UNASKED else "utf-8"
    guess = f" It may be {detected}." if detected in _CODE_PAGES and detected != encoding else ""
    _check_text(raw, encoding, path, limit, guess)
    if encoding == "cp1252" and not given and any(map(_has_line_of_utf8, _non_ascii_passages(raw))):
        raise ValueError(f"{path} mixes UTF-8 with another encoding. Save it as UTF-8, or set the encoding option.")
    return "utf-8-sig" if encoding == "utf-8" else encoding


def _blocks(raw: IO[bytes]) -> Iterator[bytes]:
    raw.seek(0)
    return iter(partial(raw.read, _BLOCK), b"")


def _non_ascii_passages(raw: IO[bytes]) -> Iterator[bytes]:
    """Each block without its long runs of ASCII, which read alike in every code page and would drown the rest."""
    return (_LONG_ASCII.sub(rb"\1\n\2", block) for block in _blocks(raw))


def _has_line_of_utf8(block: bytes) -> bool:
    lines = block.decode("utf-8", "replace").split("\n")
    return any(not line.isascii() and "\ufffd" not in line for line in lines)


def _check_text(raw: IO[bytes], encoding: str, path: Path, limit: float, guess: str) -> None:
    """Refuse a file that is not text in `encoding` throughout, or is too large, before any of it is used."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, unbroken = 1, 0
    for block in chain(_blocks(raw), [b""]):
        if raw.tell() > limit:
            raise ValueError(f"{path} is larger than the limit of {limit:,} bytes.")
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise ValueError(
                f"{path}, line {line}: this line is not {encoding}. The file is in another encoding, mixes two, or is "
                f"not text.{guess} Save it as UTF-8, or set the encoding option."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise ValueError(
                f"{path}, line {line}: there is a zero byte, so the file is damaged or not text. Remove it. For "
                "UTF-16 without a byte-order mark, set the encoding option."
            )
        unbroken = 0 if any(end in text for end in "\n\r}") else unbroken + len(text)
        if unbroken > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{path}, line {line}: {TOO_LARGE}")
        line += text.count("\n")
