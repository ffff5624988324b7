"""Writes the turns of Bedrock, Gemini, Anthropic and ms-swift as OpenAI's. Any others stay as they are."""

import json
from collections.abc import Mapping
from typing import Any

from axo_core.data.arrow import as_python, without_nulls
from axo_core.data.columns import plain_name
from axo_core.data.layouts import is_list
from axo_core.data.summary import excerpt

_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))


def vendor_name(key: object) -> str:
    """Gemini takes both `functionCall` and `function_call`."""
    return plain_name(key).replace("_", "")


def vendor_fields(value: object) -> dict[str, Any]:
    """An object's values that are not null, by their vendor names. Anything else has none."""
    if not isinstance(value, Mapping):
        return {}
    return {vendor_name(key): item for key, item in value.items() if item is not None}


def listed(value: object) -> list[object]:
    """A list's items, or any other value as the only one."""
    value = as_python(value)
    return list(value) if isinstance(value, list | tuple) else [value]


def plain_turns(turn: object) -> list[object]:
    """The turns that one entry of a conversation stands for. Each tool's result among its parts becomes one."""
    if not isinstance(turn, Mapping) or ("role" in turn and isinstance(turn.get("content"), str)):
        return [turn]
    fields = {plain_name(key): value for key, value in turn.items() if value is not None}
    if not fields.keys() & {"role", "from", "parts"}:
        return _exchange(fields) or [turn]
    if "parts" in fields and "content" not in fields:
        fields = {"role": "user", "content": listed(fields.pop("parts"))} | fields  # Gemini's role is optional
    elif not is_list(fields.get("content")) or not any(map(_is_block, fields["content"])):
        return [turn]
    blocks = [block for block in fields["content"] if "cachepoint" not in vendor_fields(block)]
    results = [_tool_result(block) for block in blocks]
    parts = [_part(block) for block, result in zip(blocks, results, strict=True) if result is None]
    turns: list[object] = [fields | result for result in results if result is not None]
    return turns if turns and not parts else [*turns, fields | {"content": parts}]


def _exchange(fields: dict[str, Any]) -> list[object]:
    """A question and its answer in one entry. Its other keys, such as a weight, are the answer's."""
    for question, answer in _EXCHANGES:
        if question in fields and answer in fields:
            system = [{"role": "system", "content": fields.pop("system")}] if fields.get("system") else []
            asked, answered = fields.pop(question), fields.pop(answer)
            return [*system, {"role": "user", "content": asked}, fields | {"role": "assistant", "content": answered}]
    return []


def _is_block(part: object) -> bool:
    """Bedrock's parts have no `type`: their one key tells it."""
    fields = vendor_fields(part)
    kinds = {"tooluse", "toolresult", "reasoningcontent", "cachepoint"}
    is_file = any("source" in vendor_fields(fields.get(kind)) for kind in ("image", "video", "audio", "document"))
    return fields.get("type") == "tool_result" or is_file or bool(fields.keys() & kinds)


def _part(block: object) -> object:
    """A part with a `type`. It keeps its other keys, which may say whether it is trained."""
    fields = vendor_fields(block)
    if not isinstance(block, Mapping) or "type" in fields:
        return block
    call = fields.get("tooluse", fields.get("functioncall"))
    if isinstance(call, Mapping):
        has_met_arrow = len(fields) < len(block)  # which lends each object the keys of all others, as nulls
        call = without_nulls(call) if has_met_arrow else call
        return {**block, "type": "tool_call", "tool_call": {"id": vendor_fields(call).get("tooluseid"), **call}}
    thought = vendor_fields(vendor_fields(fields.get("reasoningcontent")).get("reasoningtext"))
    if "text" in thought or (fields.get("thought") and "text" in fields):
        return {**block, "type": "reasoning", "text": (thought or fields)["text"]}
    image = _image(fields)
    if image is not None:
        return {"type": "image", "image": image}
    return {key: value for key, value in block.items() if value is not None}


def _image(fields: dict[str, Any]) -> object:
    """A data URL, or the address of a file."""
    file = vendor_fields(fields.get("inlinedata", fields.get("filedata")))
    source = vendor_fields(vendor_fields(fields.get("image")).get("source"))
    if not source and not str(file.get("mimetype")).startswith("image/"):
        return None
    data = file.get("data", source.get("bytes"))
    if isinstance(data, str):
        return f"data:{file.get('mimetype', 'image/png')};base64,{data}"
    return data or file.get("fileuri") or vendor_fields(source.get("s3location")).get("uri")


def _tool_result(block: object) -> dict[str, object] | None:
    fields = vendor_fields(block)
    if "functionresponse" in fields:
        result = vendor_fields(fields["functionresponse"])
        if result.get("parts"):
            raise ValueError(f"a tool's result has parts that are not text: {excerpt(result['parts'])}.")
        content = _as_json(result.get("response", {}), block)
    elif "toolresult" in fields or fields.get("type") == "tool_result":
        result = vendor_fields(fields.get("toolresult", block))
        content = "".join(_result_text(part, block) for part in listed(result.get("content", "")))
    else:
        return None
    call_id = result.get("tooluseid", result.get("id"))
    return {"role": "tool", "content": content, "name": result.get("name"), "tool_call_id": call_id}


def _result_text(part: object, block: Any) -> str:
    fields = vendor_fields(part)
    text = _as_json(fields["json"], block) if "json" in fields else fields.get("text", part)
    if not isinstance(text, str):
        raise ValueError(f"a tool's result has a part that is not text: {excerpt(part)}.")
    return text


def _as_json(value: object, block: Any) -> str:
    value = without_nulls(value) if None in map(as_python, block.values()) else value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=as_python)
