"""The text of a workbook's cell. A spreadsheet stores `50%`, `$1.50` and `007` as a number and a format."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from openpyxl.utils.escape import unescape

# One piece of a number format: quoted text, an escaped character, a currency, a colour or padding, digits, or a sign.
_PIECE = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|([#0?,]*\.?[#0?]+)|(.)', re.DOTALL)
_DIGITS = 15  # all that a spreadsheet keeps of what is typed


def cell_text(value: object, number_format: str) -> str:
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime):
        day = value.date().isoformat()
        return day if value.time() == time() else f"{day} {cell_text(value.time(), number_format)}"
    if isinstance(value, time):
        return value.isoformat("auto" if value.second or value.microsecond else "minutes")
    return value.isoformat() if isinstance(value, date) else ""


def _number(value: float, number_format: str) -> str:
    """With the format's zeros, separators and unit, but with no digit rounded away."""
    number = Decimal(value if isinstance(value, int) else f"{value:.{_DIGITS}g}")
    if "?/" in number_format and number.is_finite():
        whole, rest = divmod(abs(Fraction(number)).limit_denominator(), 1)
        return "-" * (number < 0) + " ".join(str(each) for each in (whole, rest) if each) or "0"
    sections = number_format.split(";")
    has_own_sign = number < 0 and len(sections) > 1 and _shows_sign(sections[1])
    layout = _layout(sections[has_own_sign])
    if layout is None or not number.is_finite():
        return f"{number:f}" if number.is_finite() and abs(number.adjusted()) < 21 else str(number)
    before, digits, after = layout
    whole_places, _, decimal_places = digits.partition(".")
    is_percentage = any(piece[4] == "%" for piece in _PIECE.findall(sections[has_own_sign]))  # not a quoted one
    size = abs(number * 100 if is_percentage else number).normalize()
    integer, _, decimals = f"{size:{',' * (',' in whole_places)}f}".partition(".")
    decimals = decimals.ljust(decimal_places.count("0"), "0")
    text = integer.zfill(whole_places.count("0")) + f".{decimals}" * bool(decimals)
    return "-" * (number < 0 and not has_own_sign) + (before + text + after).strip()


def _shows_sign(section: str) -> bool:
    """A format may mark negative numbers only by their colour."""
    shown = "".join("".join(piece) for piece in _PIECE.findall(section))
    return "-" in shown or "(" in shown


@lru_cache(maxsize=256)
def _layout(section: str) -> tuple[str, str, str] | None:
    """The text before the digits, their pattern, and the text after. None unless there is one run of digits."""
    pieces = _PIECE.findall(section)
    runs = [at for at, piece in enumerate(pieces) if piece[3]]
    if len(runs) != 1 or any(piece[4] == "," for piece in pieces):  # a comma after the digits counts thousands
        return None
    texts = ["".join(piece) for piece in pieces]
    return "".join(texts[: runs[0]]), texts[runs[0]], "".join(texts[runs[0] + 1 :])
