"""Takes out of a conversation the start and stop tokens that its template is about to write too."""

from axo_core.data.chat.messages import UNTRAINED_TEXT, Message, is_empty
from axo_core.data.chat.template import Template
from axo_core.data.shapes import EMPTY_RESPONSE
from axo_core.data.summary import UnusableRow


def without_doubled_tokens(messages: list[Message], template: Template) -> list[Message]:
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
