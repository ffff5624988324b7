"""Finds where each piece of a conversation lands in the rendered text, by rendering it again between marks.

Searching the text for a turn's content fails when a turn quotes another, and comparing ever longer prefixes fails when
the template treats the last turn differently. Marks have neither fault. They are trusted only if taking them out gives
the real text back, which shows that the template did not react to them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from axo_core.data.chat.messages import REASONING_KEYS, Message, Tool
from axo_core.data.media.marks import IMAGE_MARK

TOOLS = -1  # the turn that tool definitions belong to
_THOUGHT = re.compile(r"(\s*+(?:<think>)?)(.*?)(</think>)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Piece:
    """A string of the data that the template should write somewhere."""

    turn: int
    kind: str  # "text", "reasoning", "tool call" or "tool definition"
    offset: int | None = None  # where it starts in the turn's content, if it is part of that
    text: str = ""


Located = dict[int, tuple[int, int]]  # a piece's number -> where it starts and ends


class Marked:
    """A conversation with a numbered pair of marks around each piece of its data.

    With `tight`, the marks go inside a piece's outer white space, for templates that trim it. With `assistant_only`
    the other turns are left alone, for templates that edit them.
    """

    def __init__(
        self, messages: list[Message], tools: list[Tool] | None, text: str, tight: bool, assistant_only: bool
    ) -> None:
        # Letters and digits pass through JSON, repr and trimming unchanged.
        self._tag = next(f"zq{number}m" for number in range(len(text) + 1) if f"zq{number}m" not in text)
        self._tight = tight
        self.pieces: list[Piece] = []
        self.tools = tools if assistant_only or not tools else [self._tool(tool) for tool in tools]
        self.messages = [
            message if assistant_only and message["role"] != "assistant" else self._message(message, turn)
            for turn, message in enumerate(messages)
        ]

    def locate(self, rendered: str) -> tuple[str, Located]:
        """A rendering of the marked conversation without its marks, and the first place of each piece in it."""
        first, *rest = re.split(rf"{self._tag}(\d+)([az])", rendered)
        parts, at = [first], len(first)
        starts: dict[int, int] = {}
        located: Located = {}
        for number, edge, following in zip(map(int, rest[::3]), rest[1::3], rest[2::3], strict=True):
            if edge == "a":
                starts.setdefault(number, at)
            elif number in starts:
                located.setdefault(number, (starts[number], at))
            parts.append(following)
            at += len(following)
        return "".join(parts), located

    def _mark(self, text: str, piece: Piece, tight: bool = False) -> str:
        core = text.strip()
        if not core:
            return text
        name = f"{self._tag}{len(self.pieces)}"
        self.pieces.append(replace(piece, text=text))
        if not (tight or self._tight):
            return f"{name}a{text}{name}z"
        lead = len(text) - len(text.lstrip())
        return f"{text[:lead]}{name}a{core}{name}z{text[lead + len(core) :]}"

    def _tool(self, tool: Tool) -> Tool:
        name = self._mark(tool["function"]["name"], Piece(TOOLS, "tool definition"))
        return {**tool, "function": {**tool["function"], "name": name}}

    def _message(self, message: Message, turn: int) -> Message:
        marked, content = dict(message), message["content"]
        reasoning, call = Piece(turn, "reasoning"), Piece(turn, "tool call")
        thought = _THOUGHT.fullmatch(content) if message["role"] == "assistant" and "</think>" in content else None
        if thought:  # templates take such a turn apart
            opening, inside, closing, answer = thought.groups()
            inside = self._mark(inside, Piece(turn, "reasoning", thought.start(2)), True)
            answer = self._mark(answer, Piece(turn, "text", thought.start(4)), True)
            marked["content"] = opening + inside + closing + answer
        else:
            marked["content"] = self._around_images(content, turn)
        # Data may give the same reasoning under several keys, of which a template reads one.
        thoughts = {key: message[key] for key in REASONING_KEYS if key in message}
        marked_thoughts = {text: self._mark(text, reasoning, True) for text in dict.fromkeys(thoughts.values())}
        marked.update({key: marked_thoughts[text] for key, text in thoughts.items()})
        if "tool_calls" in message:
            marked["tool_calls"] = [
                {**each, "function": self._strings(each["function"], call)} for each in message["tool_calls"]
            ]
        return marked

    def _around_images(self, content: str, turn: int) -> str:
        """A template may move an image, or ask whether a turn begins with one, so each text between them is a piece."""
        marked, start = "", 0
        for image in IMAGE_MARK.finditer(content):
            marked += self._mark(content[start : image.start()], Piece(turn, "text", start)) + image[0]
            start = image.end()
        return marked + self._mark(content[start:], Piece(turn, "text", start))

    def _strings(self, value: object, piece: Piece) -> object:
        if isinstance(value, Mapping):
            return {key: self._strings(item, piece) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._strings(item, piece) for item in value]
        return self._mark(value, piece) if isinstance(value, str) else value
