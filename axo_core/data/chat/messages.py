"""A conversation in the form that chat templates take, with the data's marks of what is trained."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]  # a turn, as JSON
Tool = dict[str, Any]  # a tool's definition, as JSON

# What the data says about training a turn. No template is given these keys.
UNTRAINED = "untrained"  # the whole turn is excluded from the loss
UNTRAINED_TEXT = "untrained_text"  # these spans of its content are
UNTRAINED_REASONING = "untrained_reasoning"
WANTED = "wanted"  # a turn that is not the assistant's is to be trained
_MARKS = frozenset((UNTRAINED, UNTRAINED_TEXT, UNTRAINED_REASONING, WANTED))
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass
class Chat:
    """A conversation, as a chat template takes it."""

    messages: list[Message]
    tools: list[Any] | None = None
    prompt_turns: int = 0  # turns that are context only, even the assistant's


def unmarked(message: Message) -> Message:
    """The turn as a template is given it."""
    return {key: value for key, value in message.items() if key not in _MARKS}


def is_empty(message: Message) -> bool:
    """Whether the turn has no text, no reasoning and no call."""
    return not (message["content"].strip() or "tool_calls" in message or any(map(message.get, REASONING_KEYS)))
