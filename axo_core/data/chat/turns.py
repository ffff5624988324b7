"""Brings the turns of any dialect to the one form that chat templates take."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from axo_core.data.arrow import as_python, without_nulls
from axo_core.data.chat.dialects import plain_turns, vendor_fields
from axo_core.data.chat.messages import (
    REASONING_KEYS,
    UNTRAINED,
    UNTRAINED_REASONING,
    UNTRAINED_TEXT,
    WANTED,
    Message,
    is_empty,
    unmarked,
)
from axo_core.data.columns import plain_name
from axo_core.data.layouts import is_list
from axo_core.data.marks import Span, check_nothing_is_unread, is_missing, is_trained, untrained_by_detail, without
from axo_core.data.readers.tables import Cell
from axo_core.data.summary import excerpt
from axo_core.data.values import PRINTED_ARRAY, as_structure, as_text

_OTHER_TEXTS = ("name", "tool_call_id", *REASONING_KEYS)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_IMAGE_PART = re.compile(r"""["']type["']\s*:\s*["'](input_)?image""")
_TURNS_AS_TEXT = re.compile(r"""\s*+\[?\s*+\{\s*["'](role|from|content|value)["']\s*:""")
_BLOCKS_AS_TEXT = re.compile(r"""\s*+(\[\s*+\{\s*+["']text|\{\s*+["'](role|parts))["']\s*:""")


def as_turns(value: object, role: str, what: str) -> list[Message]:
    """Turns, or one turn, or the bare text of a turn in `role`."""
    if isinstance(value, Mapping) or is_list(value):
        first = value if isinstance(value, Mapping) else next(iter(value), {"role": role})
        if not isinstance(first, Mapping) or not {"role", "from", "parts"} & set(map(plain_name, first)):
            raise ValueError(f"the {what} must be text or turns, but is {excerpt(value)}. Write it as one string.")
        return read_messages(value, what)
    if isinstance(value, str) and _TURNS_AS_TEXT.match(value) and PRINTED_ARRAY.match(value):
        return read_messages(value, what)  # which refuses it
    if isinstance(value, Cell) and _TURNS_AS_TEXT.match(value):
        if role == "user" and _IMAGE_PART.search(value):
            return read_messages(value, what)  # which refuses it
        with suppress(ValueError):  # an answer that merely is JSON
            return read_messages(value, what)
    return [{"role": role, "content": as_text(value, what)}]


def read_messages(value: object, what: str) -> list[Message]:
    """A conversation in the form that templates take, with the data's marks of what is trained."""
    turns = as_structure(value, what) or []
    if isinstance(turns, Mapping):
        turns = [turns]
    if not isinstance(turns, list | tuple):
        raise ValueError(f"the {what} must be a list of turns, but is {excerpt(turns)}.")
    messages: list[Message] = []
    # Arrow gives each object the keys of all others, as nulls. Turns with unlike keys cannot have passed through it.
    if len({frozenset(turn) for turn in turns if isinstance(turn, Mapping)}) == 1:
        turns = [_without_null_arguments(turn) for turn in turns]
    for number, turn in enumerate(turns, 1):
        try:
            for message in map(_message, plain_turns(turn)):
                if messages and _continues(messages[-1], message):
                    message = _joined(messages.pop(), message)
                messages.append(message)
        except ValueError as error:
            raise ValueError(f"in turn {number} of the {what}, {error}") from None
    return messages


def system_text(value: object) -> str:
    """A record's system prompt: text, Bedrock's list of blocks, or Gemini's turn."""
    if isinstance(value, Cell) and _BLOCKS_AS_TEXT.match(value):
        value = as_structure(value, "system prompt")
    if not (isinstance(value, Mapping) or is_list(value)):
        return as_text(value, "system prompt")
    turn = {"role": "system", "parts": vendor_fields(value).get("parts", value)}
    return "".join(message["content"] for message in read_messages([turn], "system prompt"))


def _continues(earlier: Message, later: Message) -> bool:
    """Some formats give each thought and each call an entry. The model writes them without stopping in between."""
    if not earlier["role"] == later["role"] == "assistant" or any(map(later.get, REASONING_KEYS)):
        return False
    is_thought = not earlier["content"].strip() and "tool_calls" not in earlier and not is_empty(earlier)
    return is_thought or ("tool_calls" in later and not later["content"].strip())


def _joined(earlier: Message, later: Message) -> Message:
    """Two entries as the one turn that the model writes."""
    writer = later if later["content"].strip() else earlier
    joined = {**unmarked(later), **unmarked(earlier), "content": writer["content"]}
    callers = [each for each in (earlier, later) if "tool_calls" in each]
    if callers:
        joined["tool_calls"] = [call for each in callers for call in each["tool_calls"]]
    text = writer["content"]
    gaps = [(0, len(text))] if UNTRAINED in writer and text else writer.get(UNTRAINED_TEXT, [])
    thoughts = [UNTRAINED not in earlier and UNTRAINED_REASONING not in earlier] * any(map(earlier.get, REASONING_KEYS))
    return joined | _marks(text, gaps, thoughts, [UNTRAINED not in each for each in callers])


def _marks(text: str, gaps: list[Span], thoughts: list[bool], calls: list[bool]) -> Message:
    """A turn's marks, from the untrained `gaps` in its text and whether each of its thoughts and calls is trained."""
    if not gaps and all(thoughts) and all(calls):
        return {}
    trains_text = any(text[start:end].strip() for start, end in without([(0, len(text))], gaps))
    if not (trains_text or any(thoughts) or any(calls)):
        return {UNTRAINED: True}
    if not all(calls) or len(set(thoughts)) > 1:
        what = "a tool call" if not all(calls) else "some of the reasoning"
        raise ValueError(f"{what} is marked as untrained, which can be done only with its whole turn. Mark all of it.")
    marks: Message = {UNTRAINED_TEXT: gaps} if gaps else {}
    return marks if all(thoughts) else marks | {UNTRAINED_REASONING: True}


def _without_null_arguments(turn: object) -> object:
    if not isinstance(turn, Mapping):
        return turn
    return {key: without_nulls(x) if key in ("tool_calls", "function_call") else x for key, x in turn.items()}


def _message(turn: object) -> Message:
    """One turn of any dialect, with its text, reasoning and calls under the keys that templates read."""
    if not isinstance(turn, Mapping):
        raise ValueError(f'expected {{"role": ..., "content": ...}}, but found {excerpt(turn)}.')
    fields = {plain_name(key): value for key, value in turn.items() if not is_missing(value)}
    role, content = _role(fields), _content(fields)
    calls = _calls(fields.get("tool_calls")) + _calls(fields.get("function_call"))
    thoughts: list[bool] = []
    if role == "assistant" and isinstance(content, list | tuple | np.ndarray):
        content, thought_parts, more_calls = _sorted_parts(content)
        calls += more_calls
        thought = "".join(text for text, _ in thought_parts)
        thoughts = [trained for _, trained in thought_parts]
        fields = (dict.fromkeys(REASONING_KEYS, thought) if thought else {}) | fields  # each template reads one of them
    if role == "call":
        role, content, calls = "assistant", None, calls + _calls(content)
    if content is None and not calls and not any(plain_name(key) in ("content", "value", "text") for key in turn):
        known = {"role", "from", *_OTHER_TEXTS}
        others = {key for key in fields.keys() - known if is_trained({key: fields[key]}) is None}
        if others:
            raise ValueError(f"there is no 'content', only {excerpt(sorted(others))}. Rename the key with the text.")
    check_nothing_is_unread(fields)
    parts = _parts(content, role)
    message: Message = {"role": role, "content": "".join(text for text, _ in parts)}
    message |= {key: as_text(fields[key], key) for key in _OTHER_TEXTS if key in fields}
    if calls and role != "assistant":
        raise ValueError(f"a {role} turn calls a tool. Only the assistant can.")
    if calls:
        message["tool_calls"] = [_call(call) for call, _ in calls]
    trained, text = is_trained(fields), message["content"]
    if trained is False:
        return message | {UNTRAINED: True}
    detailed = untrained_by_detail(fields, text)
    thoughts = thoughts or [True] * any(map(message.get, REASONING_KEYS))
    message |= _marks(text, _untrained_parts(parts) + (detailed or []), thoughts, [wanted for _, wanted in calls])
    asks = trained or detailed is not None or any(wanted for _, wanted in parts)
    if asks and role != "assistant" and UNTRAINED not in message:
        message[WANTED] = True
    return message


def _role(fields: Message) -> str:
    named = fields.get("role", fields.get("from"))
    role = _ROLES.get(plain_name(str(named)))
    if role is None:
        found = "the role is missing" if named is None else f"the role {excerpt(named)} is not known"
        raise ValueError(f"{found}. Use system, user, assistant or tool (or ShareGPT's human and gpt).")
    return role


def _content(fields: Message) -> object:
    contents = [fields[key] for key in ("content", "value", "text", "refusal") if fields.get(key, "") != ""]
    if any(other != contents[0] for other in contents[1:]):
        raise ValueError("there are two different texts. Keep one, as 'content'.")
    return contents[0] if contents else None


def _untrained_parts(parts: list[tuple[str, bool | None]]) -> list[Span]:
    spans = pairwise(accumulate((len(text) for text, _ in parts), initial=0))
    return [span for span, (text, trained) in zip(spans, parts, strict=True) if text and trained is False]


def _sorted_parts(parts: Iterable[object]) -> tuple[list[object], list[tuple[str, bool]], list[tuple[object, bool]]]:
    """An assistant's content as its other parts, its thoughts and its tool calls, with whether those are trained."""
    others, thoughts, calls = [], [], []
    for part in parts:
        fields = {key: value for key, value in _fields(part).items() if value is not None}
        kind = plain_name(str(fields.get("type")))
        value = next((fields[key] for key in ("value", "text", kind) if key in fields), None)
        if kind in REASONING_KEYS:
            thoughts.append((as_text(value, "reasoning"), is_trained(fields) is not False))
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += _calls(fields if value is None else value, is_trained(fields) is not False)
        else:
            others.append(part)
    return others, thoughts, calls


def _calls(value: object, trained: bool = True) -> list[tuple[object, bool]]:
    """Each call in `value`, with whether it is trained."""
    calls = as_structure(value, "tool call") or []
    calls = calls if isinstance(calls, list | tuple) else [calls]
    return [(call, trained and isinstance(call, Mapping) and is_trained(call) is not False) for call in calls]


def _parts(content: object, role: str) -> list[tuple[str, bool | None]]:
    """Each text of a turn's content, with what it says about being trained."""
    content = as_python(content)
    if not isinstance(content, Mapping | list | tuple):
        return [(as_text(content, "content"), None)]
    parts = [content] if isinstance(content, Mapping) else content
    texts = [_part_text(part) for part in parts]
    if role == "tool" and not (parts and all(isinstance(part, Mapping) and "type" in part for part in parts)):
        return [(json.dumps(content, ensure_ascii=False, default=str), None)]
    for part, text in zip(parts, texts, strict=True):
        if text is None:
            raise ValueError(f"the content has a part that is not text: {excerpt(part)}. Only text can be trained.")
    wanted = (is_trained(part) if isinstance(part, Mapping) else None for part in parts)
    return [(text or "", trained) for text, trained in zip(texts, wanted, strict=True)]


def _part_text(part: object) -> str | None:
    """None if the part is not text."""
    fields = _fields(part)
    texts = [fields[key] for key in ("text", "value") if key in fields]
    if texts and plain_name(str(fields.get("type", "text"))) in ("text", "input_text", "output_text"):
        return as_text(next((text for text in texts if text is not None), None), "text")
    return part if isinstance(part, str) else None


def _fields(value: object) -> dict[str, Any]:
    """An object's values by their plain names. Anything else has none."""
    return {plain_name(key): item for key, item in value.items()} if isinstance(value, Mapping) else {}


def _call(call: object) -> dict[str, object]:
    """A tool call in OpenAI's form, with its arguments as an object."""
    outer = _fields(call)
    function = _fields(outer.get("function") or outer)
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise ValueError(f"a tool call needs a name and arguments, but is {excerpt(call)}.")
    given = [function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None]
    # OpenAI stores the arguments as a string. Templates serialise them, so a string would be quoted twice.
    arguments = as_structure(given[0], "tool call's arguments") if given else None
    while isinstance(arguments, str):  # an export that encoded the string once more
        arguments = as_structure(arguments, "tool call's arguments")
    if arguments is not None and not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of a tool call must be an object, but are {excerpt(arguments)}.")
    identity = {"id": outer["id"]} if outer.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": dict(arguments or {})}}
