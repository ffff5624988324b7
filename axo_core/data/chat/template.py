"""Chooses the chat template, renders with it, and finds out how it ends the assistant's turns."""

import inspect
import json
import os
import re
from collections.abc import Iterable, Mapping
from datetime import date
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from axo_core.data.chat.messages import Message, unmarked
from axo_core.data.media.marks import with_parts
from axo_core.data.readers.text import read_text
from axo_core.data.summary import excerpt

ADVICE = 'Choose another with the chat_template option: Jinja text, a file, "chatml" or "plain".'
_TOOL_LIST = "{% for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}"
_BODY = (
    "{% if m.role == 'assistant' and (m.reasoning_content or m.thinking or m.reasoning) %}"
    "{{ '<think>\\n' + (m.reasoning_content or m.thinking or m.reasoning) + '\\n</think>\\n' }}{% endif %}"
    "{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{% if m.content or not loop.first %}{{ '\\n' }}{% endif %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)
_BUILT_IN = {
    "plain": (
        "{% if tools %}### Tools:" + _TOOL_LIST + "{{ '\\n\\n' }}{% endif %}"
        "{% for m in messages %}{{ '### ' + m.role | capitalize + ':\\n' }}"
        + _BODY
        + "{{ eos_token if m.role == 'assistant' }}"
        "{% if not loop.last or add_generation_prompt %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% if tools %}{{ '<|im_start|>system\\nYou can call these tools:' }}" + _TOOL_LIST + "{{ '<|im_end|>\\n' }}"
        "{% endif %}{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + _BODY + "{{ '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "none": "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}",
}
_QUESTION, _ANSWER, _FOLLOW_UP = "zq9question", "zq9answer", "zq9again"
TODAY = "strftime_now"  # the function that templates call, and the variable that names the day in its place
_CALL = re.compile(rf"""{TODAY}\(\s*(["'])([^"'\\]*)\1\s*\)""")


def resolve_template(
    tokenizer: PreTrainedTokenizerBase, chat_template: str | os.PathLike[str] | None = None, *, tools: bool = False
) -> str:
    """The Jinja text that `chat_template` stands for: a name, a file or the text itself; by default, the tokenizer's.

    `tools` says that the conversation has tools, for which some tokenizers keep a template of their own.
    """
    own = tokenizer.chat_template
    named: dict[str, str] = own if isinstance(own, dict) else {"default": own} if own else {}
    if chat_template is None:
        if named and "default" not in named:
            raise ValueError(f"The tokenizer has the templates {list(named)}. Name one with the chat_template option.")
        chat_template = "tool_use" if tools and "tool_use" in named else "default" if named else "plain"
    if not isinstance(chat_template, str | os.PathLike):
        raise ValueError(f"chat_template is {excerpt(chat_template)}. {ADVICE}")
    choice = os.fspath(chat_template)
    if choice in named:
        return named[choice]
    built_in = _BUILT_IN.get(choice.strip().lower())
    if built_in:
        if "eos_token" in built_in and tokenizer.eos_token is None:
            raise ValueError("The tokenizer has no eos_token to end an answer with. Set tokenizer.eos_token.")
        return "{{ bos_token }}" * bool(start_ids(tokenizer)) + built_in
    if "{{" in choice or "{%" in choice:
        return choice
    if not os.path.isfile(os.path.expanduser(choice)):
        names = ", ".join([*_BUILT_IN, *named])
        raise FileNotFoundError(f"chat_template={excerpt(choice, 200)} is not a file, Jinja text, or one of {names}.")
    return read_text(os.path.expanduser(choice))


def checked_variables(
    variables: Mapping[str, object] | None, template: str, started_on: str | None
) -> dict[str, object]:
    """`chat_template_kwargs`, each of which `template` must read.

    A template that writes today's date is held to one day, so that a run's tokens are the same when it is resumed: the
    one given, the one that the run `started_on`, or today.
    """
    if not isinstance(variables, Mapping | None):
        raise ValueError(f"chat_template_kwargs must map names to values; got {excerpt(variables)}.")
    ours = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {"documents"}
    for name in variables or ():
        if name in ours:
            raise ValueError(f"chat_template_kwargs cannot set {name!r}, which comes from the data or another option.")
        if not re.search(rf"\b{re.escape(str(name))}\b", template):
            raise ValueError(f"chat_template_kwargs sets {name!r}, which this chat template does not read. Remove it.")
    checked = dict(variables or {})
    if TODAY in template:
        day = checked.get(TODAY) or started_on or date.today()
        try:
            checked[TODAY] = date.fromisoformat(str(day)).isoformat()
        except ValueError:
            raise ValueError(f"chat_template_kwargs sets {TODAY} to {day!r}. Give a day, such as 2026-01-31.") from None
    return checked


def on_day(template: str, day: str) -> str:
    """transformers passes no function to a template, so each call is replaced by its result."""
    return _CALL.sub(lambda call: json.dumps(date.fromisoformat(day).strftime(call[2]), ensure_ascii=False), template)


def stop_token_ids(tokenizer: PreTrainedTokenizerBase, template: str) -> list[int]:
    """The tokens that end the assistant's last turn, so that generation should stop at. The usual one is first."""
    probed, stops = Template(tokenizer, template), []
    for ending in (probed.last_ending or probed.inner_ending, probed.handoffs[1]):
        ids = tokenizer.encode(ending, add_special_tokens=False)
        stops += [ids[-1] if ids and ids[-1] in tokenizer.added_tokens_decoder else tokenizer.eos_token_id]
    return [stop for stop in dict.fromkeys(stops[: 1 + bool(probed.handoffs[1])]) if stop is not None]


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The start token, if this tokenizer puts one before a text."""
    first: list[int] = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] else []


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these words, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def common_prefix(a: str, b: str) -> int:
    """How many characters two texts start with in common."""
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071


def _with_string_arguments(message: Message) -> Message:
    calls = [
        {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return {**message, "tool_calls": calls} if calls else message


class Template:
    """A chat template, and what rendering a few made-up conversations shows about it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str, variables: Mapping[str, Any] = {}) -> None:
        self.tokenizer, self.text = tokenizer, on_day(text, variables[TODAY]) if TODAY in variables else text
        self.variables = {name: value for name, value in variables.items() if name != TODAY}
        self.added = any_of(token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip())
        self._user = {"role": "user", "content": _QUESTION}
        exchange = [self._user, {"role": "assistant", "content": _ANSWER}]
        self._needs_parts = False
        if not self._renders(exchange):  # as some processors' templates, which take no content that is plain text
            self._needs_parts = True
            self._needs_parts = self._renders(exchange)
        single = self.render(exchange)
        if _QUESTION not in single or _ANSWER not in single:
            raise ValueError(f"the chat template does not render a question and its answer. {ADVICE}")
        opening, _, rest = single.partition(_QUESTION)
        tail = rest.rpartition(_ANSWER)[2]
        try:
            longer = self.render([*exchange, {"role": "user", "content": _FOLLOW_UP}, exchange[1]])
            between = longer.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
        except ValueError:  # a template for one exchange only
            between = tail
        self._find_endings(opening, rest, tail, between)
        # A model that is trained on answers with no stop token never stops.
        self.missing_stop = "" if self.ends_with_token else str(tokenizer.eos_token or "")
        stops = (self.last_ending, self.inner_ending) if self.ends_with_token else (self.missing_stop,)
        self.stop_tokens = tuple(stop for stop in stops if stop)
        start = str(tokenizer.bos_token) if start_ids(tokenizer) else ""
        self.start_token = start if opening.startswith(start) else ""
        self.joins_turns_directly = between == self.inner_ending

    def _renders(self, exchange: list[Message]) -> bool:
        try:
            text = self.render(exchange)
        except ValueError:
            return False
        return _QUESTION in text and _ANSWER in text

    def _find_endings(self, opening: str, rest: str, tail: str, between: str) -> None:
        """Find what follows an answer's text, through the end-of-turn token: inside a conversation, and last.

        Args:
            opening: the text before the question, and `rest` that after it.
            tail: the text after the last answer.
            between: the text from an answer to the next question.
        """
        self.inner_ending, self.last_ending = self._ending(between), self._ending(tail)
        self.ends_with_token = bool(self.last_ending or (self.inner_ending and not tail.strip()))
        closer = "".join(self.added.findall(self.inner_ending)[-1:])
        openers = [token for token in self.added.findall(opening) if token != self.tokenizer.bos_token]
        opens = closer in openers[:1] or (closer in openers and closer not in rest)
        if opens and self.last_ending and closer not in tail and closer != self.tokenizer.eos_token:
            self.inner_ending = ""  # that token opens the user's turn
        if self.inner_ending and self.last_ending.startswith(self.inner_ending):
            self.last_ending = self.inner_ending  # the rest closes the document
        self.closing = ""  # further tokens that end every answer, as in <|END_RESPONSE|><|END_OF_TURN_TOKEN|>
        if self.last_ending and not self.added.sub("", tail.strip()) and between.lstrip().startswith(tail.strip()):
            self.closing = tail.strip().removeprefix(self.last_ending) if between != tail else ""
            self.inner_ending, self.last_ending = self.inner_ending + self.closing, self.last_ending + self.closing
        if not self.last_ending and tail.strip():  # an ending spelled in ordinary tokens
            self.last_ending = tail.strip()
            self.inner_ending = self.last_ending if between.lstrip().startswith(self.last_ending) else ""

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """The conversation's text. With `prompt`, it ends by asking for an answer."""
        messages = [with_parts(unmarked(message), self._needs_parts) for message in messages]
        apply: Any = partial(
            self.tokenizer.apply_chat_template,
            tools=tools,
            chat_template=self.text,
            add_generation_prompt=prompt,
            tokenize=False,
            **self.variables,
        )
        try:
            try:
                text = apply(messages)
            except TypeError:  # some templates join a call's arguments to other text, so they need OpenAI's string
                text = apply([_with_string_arguments(message) for message in messages])
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template failed: {error}. {ADVICE}") from error
        return str(text)

    @cached_property
    def generation_prompt(self) -> str:
        """What the template adds to ask for an answer."""
        bare, asking = self.render([self._user]), self.render([self._user], prompt=True)
        return asking[common_prefix(bare, asking) :]

    @cached_property
    def handoffs(self) -> tuple[str, str]:
        """Where only the next turn's header ends a turn, as in GLM: that token after text, and after a tool call."""
        if self.last_ending or not self.inner_ending:
            return "", ""
        call = {"id": "zq9callid", "type": "function", "function": {"name": "f", "arguments": {}}}
        turns: list[Message] = [self._user, {"role": "assistant", "content": "", "tool_calls": [call]}]
        try:
            own, longer = self.render(turns), self.render([*turns, {"role": "tool", "content": _FOLLOW_UP}])
        except ValueError:
            return self.inner_ending, self.inner_ending
        return self.inner_ending, self._ending(longer[common_prefix(own, longer) :]) or self.inner_ending

    def _ending(self, after_answer: str) -> str:
        """Up to the first added token, or up to `eos_token` where that follows it directly."""
        first = token = self.added.search(after_answer)
        while token and token.group() != self.tokenizer.eos_token:
            token = self.added.match(after_answer, token.end())
        last = token or first
        return after_answer[: last.end()].lstrip() if last else ""
