"""Brings OpenAI and ShareGPT turns to the one form that chat templates take."""

import ast
import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from axo_core.data.columns import plain_name
from axo_core.data.readers.features import ClassIndex
from axo_core.data.readers.jsonfile import TypedNumber, parse_json
from axo_core.data.readers.tables import Cell
from axo_core.data.readers.text import excerpt

Message = dict[str, Any]

UNTRAINED = "untrained"  # set on an assistant turn that the data excludes from the loss
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_TURNS_AS_TEXT = re.compile(r"""\s*+\[?\s*+\{\s*["'](role|from|content|value)["']\s*:""")
_PRINTED_ARRAY = re.compile(r"\s*\[\{'.*?(\}\s+\{'|': array\()", re.DOTALL)
_key = lru_cache(maxsize=1024)(plain_name)


def as_text(value: Any, what: str) -> str:
    """A value as it was typed. A missing one is empty."""
    if isinstance(value, str):
        return str(value)
    if is_missing(value):
        return ""
    if isinstance(value, TypedNumber | ClassIndex):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Mapping | list | tuple | bytes) or getattr(value, "ndim", 0) > 0:
        raise ValueError(f"the {what} must be text, but is {excerpt(value)}.")
    return str(value)


def is_missing(value: Any) -> bool:
    """None, or what pandas puts for it: NaN, NA or NaT."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def as_structure(value: Any, what: str) -> Any:
    """A list or an object, which a table's cell holds as JSON or, when pandas wrote it, as Python. None if blank."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        if _PRINTED_ARRAY.match(value):
            raise ValueError(
                f"the {what} is a numpy array as Python prints it, {excerpt(value)}, which cannot be read back whole. "
                "Dataset.to_csv writes lists so. Save the data with to_json or to_parquet."
            ) from None
        try:
            if re.match(r"\s*[\[{]+'", value):
                return parse_json(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            pass
        raise ValueError(f"the {what} must be JSON, but is {excerpt(value)} ({error}).") from None


def as_turns(value: Any, role: str, what: str) -> list[Message]:
    """Turns, or one turn, or the bare text of a turn in `role`."""
    if isinstance(value, Mapping | list | tuple) or getattr(value, "ndim", 0) > 0:
        first = value if isinstance(value, Mapping) else next(iter(value), {"role": role})
        if not isinstance(first, Mapping) or not {"role", "from"} & set(map(_key, first)):
            raise ValueError(f"the {what} must be text or turns, but is {excerpt(value)}. Write it as one string.")
        return read_messages(value, what)
    if isinstance(value, str) and _TURNS_AS_TEXT.match(value) and _PRINTED_ARRAY.match(value):
        return read_messages(value, what)  # which refuses it
    if isinstance(value, Cell) and _TURNS_AS_TEXT.match(value):
        try:
            return read_messages(value, what)
        except ValueError:
            pass  # an answer that merely is JSON
    return [{"role": role, "content": as_text(value, what)}]


def read_messages(value: Any, what: str) -> list[Message]:
    turns = as_structure(value, what) or []
    if isinstance(turns, Mapping):
        turns = [turns]
    if not isinstance(turns, list | tuple):
        raise ValueError(f"the {what} must be a list of turns, but is {excerpt(turns)}.")
    messages = []
    # Arrow gives each object the keys of all others, as nulls. Turns with unlike keys cannot have passed through it.
    if len({frozenset(turn) for turn in turns if isinstance(turn, Mapping)}) == 1:
        turns = [_without_null_arguments(turn) for turn in turns]
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn))
        except ValueError as error:
            raise ValueError(f"in turn {number} of the {what}, {error}") from None
    return messages


def _without_null_arguments(turn: Any) -> Any:
    calls = turn.keys() & {"tool_calls", "function_call"} if isinstance(turn, Mapping) else ()
    return {**turn, **{key: _without_nulls(turn[key]) for key in calls}} if calls else turn


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple | np.ndarray) else value


def _has_null_property(schema: Any) -> bool:
    """No JSON schema has one, unless Arrow has lent it another tool's."""
    if isinstance(schema, Mapping):
        properties = schema.get("properties", ())
        if properties is None or (isinstance(properties, Mapping) and any(x is None for x in properties.values())):
            return True
        schema = list(schema.values())
    return isinstance(schema, list | tuple) and any(map(_has_null_property, schema))


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool definitions in OpenAI's present form, which is the one that templates expect."""
    tools = as_structure(value, "tools") or []
    tools, result = _without_nulls(tools) if _has_null_property(tools) else tools, []
    for tool in tools if isinstance(tools, list | tuple) else [tools]:
        tool = as_structure(tool, "tool")
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f"each tool must be an object with a name, but one is {excerpt(tool)}.")
        result.append(dict(tool) if "function" in tool else {"type": "function", "function": dict(tool)})
    return result or None


def _message(turn: Any) -> Message:
    if not isinstance(turn, Mapping):
        raise ValueError(f'expected {{"role": ..., "content": ...}}, but found {excerpt(turn)}.')
    fields = {_key(key): value for key, value in turn.items() if not is_missing(value)}
    named = fields.get("role", fields.get("from"))
    role = _ROLES.get(_key(str(named)))
    if role is None:
        found = "the role is missing" if named is None else f"the role {excerpt(named)} is not known"
        raise ValueError(f"{found}. Use system, user, assistant or tool (or ShareGPT's human and gpt).")
    contents = [fields[key] for key in ("content", "value", "text", "refusal") if fields.get(key, "") != ""]
    if any(other != contents[0] for other in contents[1:]):
        raise ValueError("there are two different texts. Keep one, as 'content'.")
    content = contents[0] if contents else None
    calls = _listed(fields.get("tool_calls")) + _listed(fields.get("function_call"))
    if role == "assistant" and isinstance(content, list | tuple | np.ndarray):
        content, thought, more_calls = _sorted_parts(content)
        calls += more_calls
        fields = (dict.fromkeys(REASONING_KEYS, thought) if thought else {}) | fields  # each template reads one of them
    if role == "call":
        role, content, calls = "assistant", None, calls + _listed(content)
    if content is None and not calls and not any(_key(key) in ("content", "value", "text") for key in turn):
        others = set(fields) - {"role", "from", "name", "tool_call_id", "weight", *REASONING_KEYS}
        if others:
            raise ValueError(f"there is no 'content', only {excerpt(sorted(others))}. Rename the key with the text.")
    message: Message = {"role": role, "content": _content(content, role)}
    message.update(
        {key: as_text(fields[key], key) for key in ("name", "tool_call_id", *REASONING_KEYS) if key in fields}
    )
    if calls:
        if role != "assistant":
            raise ValueError(f"a {role} turn calls a tool. Only the assistant can.")
        message["tool_calls"] = [_call(call) for call in calls]
    for key in ("weight", "train", "loss"):
        if role == "assistant" and key in fields:
            if fields[key] not in (0, 1, "0", "1"):
                raise ValueError(f"the {key} must be 0 or 1, but is {excerpt(fields[key])}.")
            if not int(fields[key]):
                message[UNTRAINED] = True
    return message


def _sorted_parts(parts: Any) -> tuple[list[Any], str, list[Any]]:
    """An assistant's content as its other parts, its reasoning and its tool calls."""
    others, thought, calls = [], "", []
    for part in parts:
        fields = {_key(key): x for key, x in part.items() if x is not None} if isinstance(part, Mapping) else {}
        kind = _key(str(fields.get("type")))
        value = next((fields[key] for key in ("value", "text", kind) if key in fields), None)
        if kind in REASONING_KEYS:
            thought += as_text(value, "reasoning")
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += _listed(fields if value is None else value)
        else:
            others.append(part)
    return others, thought, calls


def _listed(calls: Any) -> list[Any]:
    calls = as_structure(calls, "tool call") or []
    return list(calls) if isinstance(calls, list | tuple) else [calls]


def _content(content: Any, role: str) -> str:
    if hasattr(content, "tolist"):
        content = content.tolist()
    if not isinstance(content, Mapping | list | tuple):
        return as_text(content, "content")
    parts = [content] if isinstance(content, Mapping) else content
    texts = [_part_text(part) for part in parts]
    if role == "tool" and not (parts and all(isinstance(part, Mapping) and "type" in part for part in parts)):
        return json.dumps(content, ensure_ascii=False, default=str)
    for part, text in zip(parts, texts, strict=True):
        if text is None:
            raise ValueError(f"the content has a part that is not text: {excerpt(part)}. Only text can be trained.")
    return "".join(text or "" for text in texts)


def _part_text(part: Any) -> str | None:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping):
        fields = {_key(key): value for key, value in part.items()}
        texts = [fields[key] for key in ("text", "value") if key in fields]
        if _key(str(fields.get("type", "text"))) in ("text", "input_text", "output_text") and texts:
            return as_text(next((text for text in texts if text is not None), None), "text")
    return None


def _call(call: Any) -> dict[str, Any]:
    outer = {_key(key): value for key, value in call.items()} if isinstance(call, Mapping) else {}
    inner = outer.get("function") or outer
    function = {_key(key): value for key, value in inner.items()} if isinstance(inner, Mapping) else {}
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise ValueError(f"a tool call needs a name and arguments, but is {excerpt(call)}.")
    given = [function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None]
    # OpenAI stores the arguments as a string. Templates serialise them, so a string would be quoted twice.
    arguments = as_structure(given[0], "tool call's arguments") if given else None
    if arguments is not None and not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of a tool call must be an object, but are {excerpt(arguments)}.")
    identity = {"id": outer["id"]} if outer.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": dict(arguments or {})}}


def is_empty(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message or any(map(message.get, REASONING_KEYS)))
