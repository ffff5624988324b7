"""Gives a record that was made for OpenAI, Bedrock, Gemini or ms-swift the columns that `columns.py` knows."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from axo_core.data.chat.dialects import listed, plain_turns, vendor_fields, vendor_name
from axo_core.data.columns import Columns, field_of, plain_name
from axo_core.data.example import NewRow, Row
from axo_core.data.layouts import checked_scores, is_list
from axo_core.data.summary import excerpt
from axo_core.data.values import as_structure

_TELLING = {"contents", "systeminstruction", "toolconfig", "schemaversion", "preferredoutput"}
_REJECTED = ("rejectedresponse", "rejectedmessages")
_ONE_SIDED = ("rejectedimages", "rejectedvideos", "rejectedaudios", "rejectedtools")


def plain_record(record: Row, columns: Columns) -> Row:
    """A column that the user names is left alone, and with `columns` the user also says whether there is a pair."""
    if not _may_be_a_vendors(tuple(record)) and not _has_candidates(record.get("messages")):
        return record
    free = {vendor_name(name): name for name in record if not columns.is_named(name)}
    plain = dict(record)
    plain.pop(free.get("schemaversion", ""), None)
    is_gemini = "contents" in free and _has_parts(record[free["contents"]])
    if is_gemini:
        _move(plain, free["contents"], "messages")
    if "systeminstruction" in free and (is_gemini or _has_parts(record[free["systeminstruction"]])):
        _move(plain, free["systeminstruction"], "system")
    if "toolconfig" in free and "tools" in vendor_fields(as_structure(record[free["toolconfig"]], "toolConfig")):
        _move(plain, free["toolconfig"], "tools")
    if columns.mapping:
        return plain
    if free.keys() >= {"preferredoutput", "nonpreferredoutput"}:
        _openai_pair(plain, free)
    elif is_gemini and plain.get(free.get("completions", "")) is not None:
        _gemini_pair(plain, free["completions"])
    elif _has_candidates(plain.get("messages")):
        _bedrock_pair(plain)
    elif free.keys() & _REJECTED and "chosen" not in map(field_of, record):
        _swift_pair(plain, free)
    return plain


@lru_cache(maxsize=1024)
def _may_be_a_vendors(names: tuple[str, ...]) -> bool:
    return any(vendor_name(name) in (*_TELLING, *_REJECTED) for name in names)


def _has_parts(value: object) -> bool:
    """Whether these are Gemini's turns. A corpus may call its texts `contents` too."""
    if isinstance(value, str):
        return value.lstrip().startswith(("[", "{")) and ('"parts"' in value or "'parts'" in value)
    return any("parts" in vendor_fields(turn) for turn in listed(value)[:1])


def _move(record: NewRow, column: str, field: str) -> None:
    _put(record, field, record.pop(column), column)


def _put(record: NewRow, name: str, value: object, source: str) -> None:
    if record.get(name) is None:
        record[name] = value
    elif value is not None:
        raise ValueError(f"both {source!r} and {name!r} give the {name}. Name one of them in ignore_keys.")


def _openai_pair(record: NewRow, free: dict[str, str]) -> None:
    request = as_structure(record.pop(free.get("input", ""), None), "input")
    if not isinstance(request, Mapping):
        raise ValueError(
            f'beside preferred_output, the input must be {{"messages": [...]}}, but is {excerpt(request)}.'
        )
    for name, value in request.items():
        _put(record, name, value, "input")
    _move(record, free["preferredoutput"], "chosen")
    _move(record, free["nonpreferredoutput"], "rejected")


def _gemini_pair(record: NewRow, column: str) -> None:
    given = [vendor_fields(each) for each in listed(as_structure(record.pop(column), "completions"))]
    if len(given) != 2 or not all(each.keys() >= {"score", "completion"} for each in given):
        raise ValueError(f"the {column} must be two objects, each with a score and a completion.")
    first, second = checked_scores([each["score"] for each in given], 2)
    if first == second:
        raise ValueError(f"both {column} have the score {first:g}, so neither is preferred. Remove the row.")
    for side, each in zip(("chosen", "rejected"), given if first > second else given[::-1], strict=True):
        _put(record, side, _as_answer(each["completion"]), column)


def _as_answer(turn: object) -> object:
    """Gemini's turns are the user's unless they say otherwise, but a completion is always the model's."""
    return {**turn, "role": "model"} if isinstance(turn, Mapping) else turn


def _has_candidates(messages: Any) -> bool:
    """Bedrock gives the last turn of a pair these in place of its content."""
    if isinstance(messages, str):  # a table's cell
        return '"preferenceLabel"' in messages and _has_candidates(as_structure(messages, "messages"))
    last = messages[-1] if is_list(messages) and len(messages) else None
    return isinstance(last, Mapping) and last.get("candidates") is not None


def _bedrock_pair(record: NewRow) -> None:
    *record["messages"], last = as_structure(record["messages"], "messages")
    candidates = [vendor_fields(each) for each in listed(last["candidates"])]
    labels = [vendor_name(each.get("preferencelabel")) for each in candidates]
    if sorted(labels) != ["nonpreferred", "preferred"]:
        raise ValueError("the candidates must be two, one with the preferenceLabel preferred and one non-preferred.")
    for side, label in (("chosen", "preferred"), ("rejected", "nonpreferred")):
        answer = {"role": last.get("role"), "content": candidates[labels.index(label)].get("content")}
        _put(record, side, answer, "candidates")


def _swift_pair(record: NewRow, free: dict[str, str]) -> None:
    """The record is an ordinary one with the chosen answer, and one column has what was rejected in its place."""
    for name in _ONE_SIDED:
        if name in free and record[free[name]] is not None:
            raise ValueError(f"{free[name]} gives the rejected side a prompt of its own. A pair must share its prompt.")
    own = {field_of(name): name for name in free.values()}
    if "messages" not in own:
        if "completion" in own and "rejectedresponse" in free:
            _move(record, own["completion"], "chosen")
        return
    entries = listed(as_structure(record.pop(own["messages"]), "messages") or [])
    turns = record["chosen"] = [turn for entry in entries for turn in plain_turns(entry)]
    response, whole = (record.pop(free.get(name, ""), None) for name in _REJECTED)
    if whole is not None:
        record["rejected"] = as_structure(whole, "rejected_messages")
    elif is_list(response):  # all that follows the last question
        roles = [plain_name(vendor_fields(turn).get("role")) for turn in turns]
        asked = max((at for at, role in enumerate(roles, 1) if role == "user"), default=0)
        record["rejected"] = turns[:asked] + listed(response)
    else:
        record["rejected"] = [*turns[:-1], {"role": "assistant", "content": response}]
