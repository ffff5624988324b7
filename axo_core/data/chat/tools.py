"""Brings the tool definitions of any dialect to the one form that chat templates take."""

from collections.abc import Iterator, Mapping
from typing import Any

from axo_core.data.arrow import without_nulls
from axo_core.data.chat.dialects import listed, vendor_fields, vendor_name
from axo_core.data.chat.messages import Tool
from axo_core.data.layouts import is_list
from axo_core.data.summary import excerpt
from axo_core.data.values import as_structure

_SCHEMA_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")
_NOT_SCHEMAS = ("default", "example", "enum", "const")


def read_tools(value: object) -> list[Tool] | None:
    """Tool definitions in OpenAI's present form, which is the one that templates expect."""
    entries = listed(as_structure(value, "tools") or [])
    tools: list[Any] = [tool for entry in entries for tool in _plain_tools(as_structure(entry, "tool"))]
    result = []
    for tool in without_nulls(tools) if _has_null_property(tools) else tools:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f"each tool must be an object with a name, but one is {excerpt(tool)}.")
        result.append(dict(tool) if "function" in tool else {"type": "function", "function": dict(tool)})
    return result or None


def _has_null_property(schema: object) -> bool:
    """No JSON schema has one, unless Arrow has lent it another tool's."""
    if isinstance(schema, Mapping):
        properties = schema.get("properties", ())
        if properties is None or (isinstance(properties, Mapping) and any(x is None for x in properties.values())):
            return True
        schema = list(schema.values())
    return isinstance(schema, list | tuple) and any(map(_has_null_property, schema))


def _plain_tools(entry: object) -> Iterator[object]:
    """The functions that one entry of a list of tools declares."""
    fields = vendor_fields(entry)
    if "tools" in fields and "name" not in fields:  # Bedrock's toolConfig
        for each in listed(fields["tools"]):
            yield from _plain_tools(each)
    elif "toolspec" in fields and isinstance(fields["toolspec"], Mapping):
        yield _with_parameters(fields["toolspec"])
    elif "functiondeclarations" in fields:
        declarations = listed(fields["functiondeclarations"])
        yield from (_with_parameters(each) if isinstance(each, Mapping) else each for each in declarations)
    elif "cachepoint" not in fields:
        yield entry


def _with_parameters(declaration: Mapping[str, object]) -> dict[str, object]:
    function: dict[str, object] = {}
    for key, value in declaration.items():
        if value is not None and vendor_name(key) in ("parameters", "parametersjsonschema"):
            function["parameters"] = _with_json_types(value)
        elif value is not None and vendor_name(key) == "inputschema":
            function["parameters"] = vendor_fields(value).get("json", value)
        elif value is not None:
            function[key] = value
    return function


def _with_json_types(schema: object, key: str = "") -> object:
    """Gemini spells a type in capitals, and chat templates know only JSON Schema's spelling."""
    if isinstance(schema, Mapping):
        kept = () if key == "properties" else _NOT_SCHEMAS
        return {name: item if name in kept else _with_json_types(item, name) for name, item in schema.items()}
    if is_list(schema):
        return [_with_json_types(item, key) for item in listed(schema)]
    return schema.lower() if key == "type" and isinstance(schema, str) and schema in _SCHEMA_TYPES else schema
