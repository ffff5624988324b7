"""Reads a record of any text shape as a conversation, a preference pair, a scored group or a document."""

import re
from collections.abc import Mapping
from itertools import takewhile

from axo_core.data.chat.gaps import has_gaps
from axo_core.data.chat.messages import UNTRAINED, Chat, Message, is_empty, unmarked
from axo_core.data.chat.tools import read_tools
from axo_core.data.chat.turns import as_turns, read_messages, system_text
from axo_core.data.example import Row
from axo_core.data.layouts import checked_scores
from axo_core.data.summary import EMPTY_PROMPT, EMPTY_RESPONSE, IDENTICAL, UnusableRow, excerpt
from axo_core.data.values import as_structure, as_text

Side = Chat | str
_SPEAKER = re.compile(r"[#\s]*\w+:")


def read_sides(shape: str, fields: Row) -> tuple[Side, ...]:
    """The one sequence that a record stands for, or one for each of its responses."""
    if shape == "text":
        return (read_document(fields),)
    if is_scored(shape, fields):
        return _group(fields)
    if shape == "preference":
        return _pair(fields)
    if shape == "messages":
        messages = read_messages(fields["messages"], "messages")
        if "completion" in fields and messages and messages[-1]["role"] != "assistant":
            messages += as_turns(fields["completion"], "assistant", "completion")
        messages, prompt_turns = with_context(fields, messages), 0
    else:
        asked = read_prompt(fields)
        if "history" in fields:  # its exchanges are a conversation to learn, and those in a prompt are not
            asked = [turn | {UNTRAINED: True} if turn["role"] == "assistant" else turn for turn in asked]
        prompt = with_context(fields, asked)
        messages = prompt + as_turns(fields["completion"], "assistant", "completion")
        prompt_turns = 0 if "history" in fields else len(prompt)
    _require_answers(messages[prompt_turns:])
    opening = list(takewhile(lambda message: message["role"] != "assistant", messages))
    if opening and all(map(is_empty, opening)):
        raise UnusableRow(EMPTY_PROMPT)
    return (Chat(messages, read_tools(fields.get("tools")), prompt_turns),)


def read_document(fields: Row) -> str:
    text = as_text(fields["text"], "text")
    if not text.strip():
        raise UnusableRow("the text is empty")
    return text


def each_turn(chat: Chat) -> list[Chat]:
    """The conversation as it stands when each trained turn has been written."""
    turns = list(enumerate(chat.messages))[chat.prompt_turns :]
    ends = [at for at, message in turns if message["role"] == "assistant" and UNTRAINED not in message]
    if not ends:
        raise UnusableRow("there is no trainable token")
    return [Chat(chat.messages[: end + 1], chat.tools, chat.prompt_turns) for end in ends]


def is_scored(shape: str, fields: Row) -> bool:
    """Beside `messages`, responses count only if the conversation has no answer of its own to train on."""
    if shape != "messages" or not fields.keys() >= {"responses", "scores"} or "completion" in fields:
        return shape == "scored group"
    return [message["role"] for message in read_messages(fields["messages"], "messages")][-1:] != ["assistant"]


def _group(fields: Row) -> tuple[Side, ...]:
    responses = as_structure(fields["responses"], "responses")
    if not isinstance(responses, list | tuple):
        raise ValueError(f"the responses must be a list, but are {excerpt(responses)}.")
    checked_scores(as_structure(fields["scores"], "scores"), len(responses))
    prompt = read_messages(fields["messages"], "messages") if "messages" in fields else read_prompt(fields)
    return _compared(fields, prompt, [as_turns(response, "assistant", "response") for response in responses] or [[]])


def _compared(fields: Row, prompt: list[Message], responses: list[list[Message]]) -> tuple[Side, ...]:
    """A conversation for each response of a pair or a group."""
    if all(map(is_empty, prompt)):
        raise UnusableRow(EMPTY_PROMPT)
    for response in responses:
        _require_whole_response(response)
    prompt, tools = with_context(fields, prompt), read_tools(fields.get("tools"))
    return tuple(Chat(prompt + response, tools, len(prompt)) for response in responses)


def _pair(fields: Row) -> tuple[Side, ...]:
    chosen, rejected = (as_turns(fields[side], "assistant", f"{side} response") for side in ("chosen", "rejected"))
    if not chosen or not rejected:
        raise UnusableRow(EMPTY_RESPONSE)
    if chosen == rejected:
        raise UnusableRow(EMPTY_RESPONSE if all(map(is_empty, chosen)) else IDENTICAL)
    if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        # Each side is a whole conversation. A prompt column beside them only repeats how they start.
        same = [unmarked(a) == unmarked(b) for a, b in zip(chosen, rejected, strict=False)]
        if all(same):
            raise UnusableRow(EMPTY_RESPONSE)
        shared = same.index(False)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        if not prompt or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
            raise ValueError(
                f"the chosen and the rejected conversation first differ in turn {shared + 1}, which is not the "
                "assistant's on both sides. A pair must share its prompt."
            )
    elif "messages" in fields:
        prompt = read_messages(fields["messages"], "messages")
    elif "prompt" in fields or "input" in fields:
        prompt = read_prompt(fields)
    elif isinstance(fields["chosen"], str) and isinstance(fields["rejected"], str):
        _require_answers(chosen + rejected)
        return _transcripts(str(fields["chosen"]), str(fields["rejected"]))
    else:
        raise ValueError('the pair has no prompt. Name its column, as in columns={"prompt": "my_question"}.')
    return _compared(fields, prompt, [chosen, rejected])


def _transcripts(chosen: str, rejected: str) -> tuple[str, str]:
    """One may stop where the other runs on, which teaches stopping, but not at a name such as "Assistant:"."""
    shorter, longer = sorted((chosen.rstrip(), rejected.rstrip()), key=len)
    if longer.startswith(shorter) and _SPEAKER.fullmatch(shorter.rpartition("\n")[2]):
        raise UnusableRow(EMPTY_RESPONSE)
    return chosen, rejected


def read_prompt(fields: Row) -> list[Message]:
    first = "prompt" if "prompt" in fields else "input"
    turns = as_turns(fields[first], "user", first)
    extra = as_text(fields.get("input"), "input") if first == "prompt" else ""
    if turns and extra.strip():
        if turns[-1]["role"] != "user":
            raise ValueError("there is an input, but the prompt does not end with a user turn to add it to.")
        last = turns[-1]["content"]
        turns[-1]["content"] = f"{last}\n\n{extra}" if last.strip() else extra
    if all(map(is_empty, turns)):
        raise UnusableRow(EMPTY_PROMPT)
    return turns


def with_context(fields: Row, messages: list[Message]) -> list[Message]:
    """`messages` after the record's system prompt and history."""
    earlier: list[Message] = []
    history = as_structure(fields.get("history"), "history") or []
    for exchange in history if isinstance(history, list | tuple) else [history]:
        if isinstance(exchange, Mapping):
            earlier += read_messages(exchange, "history")
        elif isinstance(exchange, list | tuple) and len(exchange) == 2:
            earlier += as_turns(exchange[0], "user", "history") + as_turns(exchange[1], "assistant", "history")
        else:
            raise ValueError(f"the history must hold [question, answer] pairs, but has {excerpt(exchange)}.")
    lead = 1 if messages and messages[0]["role"] == "system" else 0
    messages = messages[:lead] + earlier + messages[lead:]
    system = system_text(fields.get("system"))
    if not system.strip() or (lead and messages[0]["content"] == system):
        return messages
    if lead:
        raise ValueError("the system column and the first turn give different system prompts. Keep one.")
    return [{"role": "system", "content": system}, *messages]


def _require_whole_response(messages: list[Message]) -> None:
    """Responses are compared from where they part, so none can begin untrained or skip some of its text."""
    _require_answers(messages)
    if all(UNTRAINED in message for message in messages if message["role"] == "assistant"):
        raise UnusableRow("a response is marked as not to be trained")
    if UNTRAINED in messages[0] or any(map(has_gaps, messages)):
        raise ValueError(
            "part of a response is marked as untrained, but responses are compared whole. Move that part to the "
            "prompt, or name the key that marks it in ignore_keys."
        )


def _require_answers(messages: list[Message]) -> None:
    answers = [message for message in messages if message["role"] == "assistant"]
    if not answers:
        raise UnusableRow("there is no assistant turn")
    if any(map(is_empty, answers)):
        raise UnusableRow(EMPTY_RESPONSE)
