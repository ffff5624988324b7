"""Between an episode's turns and its tokens: reads the model's tool calls, and finds the context of its next turn."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from axo_core.data.chat.messages import Message, Tool
from axo_core.data.chat.template import Template, any_of, resolve_template
from axo_core.data.layouts import common_length


class ChatFormat:
    """A tokenizer's chat template, and with `has_tools` its response template, by which transformers finds calls."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, has_tools: bool) -> None:
        self.tokenizer, text = tokenizer, resolve_template(tokenizer, tools=has_tools)
        self.template = Template(tokenizer, text)
        self._response_template = _response_template(tokenizer, text) if has_tools else None
        added = tokenizer.added_tokens_decoder.values()
        self._control = any_of(x.content for x in added if x.special or (x.content.strip() and x.content in text))

    def tokens(self, prompt: list[Message], turns: list[Message], tools: list[Tool]) -> list[int]:
        """What asks for the next turn. A control token that is spelled out in `turns` stays text."""
        text = self.template.render([*prompt, *self._as_text(turns)], tools or None, prompt=True)
        return encode_marked_chat(self.tokenizer, text)

    def read(self, token_ids: list[int], context: Sequence[int], tools: list[Tool]) -> Message | None:
        """A sampled turn as a message, or None if it is malformed."""
        if not tools:
            return self.plain(token_ids)
        parse: Any = self.tokenizer.parse_response
        try:
            message: Message = parse(token_ids, self._response_template, prefix=list(context), tools=tools)
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        calls, content = message.get("tool_calls", []), message.get("content") or ""
        if not (isinstance(content, str) and isinstance(calls, list) and all(map(_is_call, calls))):
            return None
        for call in calls:
            call["function"]["arguments"] = call["function"].get("arguments") or {}
        if token_ids[-1] in self.tokenizer.all_special_ids:
            content = content.removesuffix(self._text(token_ids[-1:]))
        return {"role": "assistant", **message, "content": content}

    def plain(self, token_ids: list[int]) -> Message:
        return {"role": "assistant", "content": self.tokenizer.decode(token_ids, skip_special_tokens=True)}

    def after_turn(
        self, before: list[int], after: list[int], message: Message, replies: list[Message], stop: int
    ) -> list[int] | None:
        """The tokens that the template puts after a turn's `stop` token. None if it rewrites what leads up to that.

        `before` and `after` are the conversation's `tokens` without `message`, and with it and its replies. A template
        that only spells a call in its own way rewrites nothing, so there the model goes on from what it has written.
        """
        shared = common_length(before, after)
        if stop not in after[shared:]:
            return None
        end = after.index(stop, shared)
        rendered, opening = self._text(after[shared:end]), self._text(before[shared:])  # tokens may merge at the seam
        texts = (value.strip() for key, value in message.items() if key != "role" and isinstance(value, str))
        is_kept = rendered.startswith(opening) and all(text in rendered for text in texts)
        # Gemma 4's template ends a turn only after its replies, which the model would then never see.
        added = after[end + 1 :]
        contents = (reply["content"] for reply in replies)
        skips_reply = any(content in rendered and content not in self._text(added) for content in contents)
        return added if is_kept and not skips_reply else None

    def _text(self, token_ids: list[int]) -> str:
        return str(self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def _as_text(self, value: Any) -> Any:
        """transformers leaves keys unmarked, but the model writes those of a call's arguments."""
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._as_text, value))
        return mark_control_tokens(value, self._control)


def _is_call(call: object) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return False
    return isinstance(function.get("name"), str) and isinstance(function.get("arguments"), dict | None)


def _response_template(tokenizer: PreTrainedTokenizerBase, chat_template: str) -> object:
    """The tokenizer's own, or the one that TRL has for this chat template."""
    from trl.chat_template_utils import add_response_schema, supports_tool_calling

    trial = copy(tokenizer)
    trial.chat_template = chat_template
    if not supports_tool_calling(trial):
        raise ValueError(
            "The chat template leaves out tool calls or their results. Set tokenizer.chat_template to one that has "
            "them, such as trl.chat_template_utils.qwen2_5_chat_template for a model that uses ChatML."
        )
    try:
        return getattr(tokenizer, "response_template", None) or add_response_schema(trial).response_template
    except ValueError:
        raise ValueError(
            "The tokenizer has no response_template, by which transformers finds the calls in what the model writes, "
            "and TRL knows none for its chat template. Set tokenizer.response_template: "
            "https://huggingface.co/docs/transformers/chat_response_parsing"
        ) from None
