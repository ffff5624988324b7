"""Labels most conversations with one rendering instead of two.

Conversations with the same roles nearly always differ only in their texts. One with made-up texts is labelled the
careful way and kept as a skeleton. Filling that with a row's texts must give exactly what the template renders for the
row; otherwise the row goes the slow way too.
"""

import re
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

from axo_core.data.chat.messages import UNTRAINED_TEXT, Chat, Message, is_empty
from axo_core.data.chat.template import Template
from axo_core.data.chat.trained_text import Rendered, render_chat
from axo_core.data.summary import EMPTY_RESPONSE, UnusableRow

_MOST_SKELETONS = 256
_SLOT = re.compile(r"zq9slot(\d+)z")


class Labeller:
    """`render_chat` for one template, with a skeleton for each sequence of roles."""

    def __init__(self, template: Template, train_on: str) -> None:
        self.template, self.train_on = template, train_on
        self._skeletons: dict[tuple[tuple[str, ...], int], _Skeleton | None] = {}

    def render(self, chat: Chat) -> Rendered:
        chat = replace(chat, messages=_without_doubled_tokens(chat.messages, self.template))
        text = self.template.render(chat.messages, chat.tools)
        contents = [message["content"] for message in chat.messages]
        simple = all(len(message) == 2 and message["content"].strip() for message in chat.messages)
        if simple and not chat.tools and not any("</think>" in content for content in contents):
            skeleton = self._skeleton(tuple(message["role"] for message in chat.messages), chat.prompt_turns)
            filled = skeleton and (skeleton.fill(contents, text) or skeleton.fill([c.strip() for c in contents], text))
            if filled:
                return filled.completed()
        return render_chat(self.template, chat, text, self.train_on).completed()

    def _skeleton(self, roles: tuple[str, ...], prompt_turns: int) -> "_Skeleton | None":
        key = (roles, prompt_turns)
        if key not in self._skeletons and len(self._skeletons) < _MOST_SKELETONS:
            messages = [{"role": role, "content": f"zq9slot{turn}z"} for turn, role in enumerate(roles)]
            try:
                text = self.template.render(messages)
                blank = render_chat(self.template, Chat(messages, None, prompt_turns), text, self.train_on)
                self._skeletons[key] = _Skeleton(blank)
            except ValueError:  # the slow way gives the message, if the real texts fail too
                self._skeletons[key] = None
        return self._skeletons.get(key)


class _Skeleton:
    def __init__(self, blank: Rendered) -> None:
        self.blank = blank
        self.literals = _SLOT.split(blank.text)[::2]
        self.slots = [(int(slot[1]), len(slot[0])) for slot in _SLOT.finditer(blank.text)]
        self.ends = [slot.end() for slot in _SLOT.finditer(blank.text)]

    def fill(self, contents: list[str], text: str) -> Rendered | None:
        filled = (contents[turn] + literal for (turn, _), literal in zip(self.slots, self.literals[1:], strict=True))
        if self.literals[0] + "".join(filled) != text:
            return None
        growth = list(accumulate((len(contents[turn]) - size for turn, size in self.slots), initial=0))
        return self.blank.moved(text, lambda at: at + growth[bisect_right(self.ends, at)])


def _without_doubled_tokens(messages: list[Message], template: Template) -> list[Message]:
    """Takes out the start and stop tokens that the template is about to write too."""
    messages = list(messages)
    if template.start_token and messages[0]["content"].startswith(template.start_token):
        messages[0] = _with_new_start(messages[0], messages[0]["content"].removeprefix(template.start_token))
    for turn, message in enumerate(messages):
        text = message["content"].rstrip()
        if message["role"] != "assistant" or not text.endswith(template.stop_tokens):
            continue
        stop = next(token for token in template.stop_tokens if text.endswith(token))
        messages[turn] = {**message, "content": text.removesuffix(stop)}
        if is_empty(messages[turn]):
            raise UnusableRow(EMPTY_RESPONSE)
        if template.joins_turns_directly and turn + 1 < len(messages):  # so the data's own white space parts them
            space, following = message["content"][len(text) :], messages[turn + 1]
            messages[turn + 1] = _with_new_start(following, space + following["content"])
    return messages


def _with_new_start(message: Message, content: str) -> Message:
    changed, shift = {**message, "content": content}, len(content) - len(message["content"])
    if UNTRAINED_TEXT in message:
        changed[UNTRAINED_TEXT] = [(start + shift, end + shift) for start, end in message[UNTRAINED_TEXT]]
    return changed
