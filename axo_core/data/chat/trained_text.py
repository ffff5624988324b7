"""Finds the characters of a rendered conversation that the assistant wrote. When unsure, it refuses."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import cast

from axo_core.data.chat.gaps import find_gaps, has_gaps, is_masked
from axo_core.data.chat.locate_content import TOOLS, Located, Marked
from axo_core.data.chat.messages import UNTRAINED, Chat, Message
from axo_core.data.chat.template import ADVICE, Template, any_of, common_prefix
from axo_core.data.marks import Span

_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_EMPTY_THOUGHT = re.compile(r"\s*+(<think>)?\s*+</think>\s*")


@dataclass
class Rendered:
    """What a template renders, and what must be added to make its last turn the one that a model would generate.

    Attributes:
        spans: the trained text: for each turn, what follows the generation prompt, through the token that ends it.
        prompt_end: where the data of the chat's prompt turns ends.
        leads: the starts of `spans` that the template writes by itself, such as a channel header.
        insertion: a place, and the end of the generation prompt that the finished turn lacks there.
        handoff: the stop token that the template leaves to a next turn, or never writes.
        gaps: the text within `spans` that the data excludes from the loss.
    """

    text: str
    spans: list[Span]
    prompt_end: int = 0
    lost_reasoning: bool = False
    leads: list[Span] = field(default_factory=list)
    insertion: tuple[int, str] = (0, "")
    handoff: str = ""
    gaps: list[Span] = field(default_factory=list)

    def moved(self, text: str, place: Callable[[int], int]) -> "Rendered":
        """The same spans in another `text`, in which `place` finds each position of this one."""

        def all_moved(spans: list[Span]) -> list[Span]:
            return [(place(start), place(end)) for start, end in spans]

        spans, leads, gaps = all_moved(self.spans), all_moved(self.leads), all_moved(self.gaps)
        insertion = place(self.insertion[0]), self.insertion[1]
        return Rendered(text, spans, place(self.prompt_end), self.lost_reasoning, leads, insertion, self.handoff, gaps)

    def completed(self) -> "Rendered":
        """With the insertion and the handoff written into the text."""
        done = self
        at, inserted = self.insertion
        if inserted:
            done = self.moved(self.text[:at] + inserted + self.text[at:], lambda x: x + len(inserted) * (x >= at))
            done.spans = [*self.spans[:-1], done.spans[-1]]
            done.prompt_end = self.prompt_end
        if self.handoff:
            text = done.text + self.handoff
            done = replace(done, text=text, spans=[*done.spans[:-1], (done.spans[-1][0], len(text))])
        return done

    def without_additions(self) -> str:
        """The template's own text, of a `completed` one."""
        at, inserted = self.insertion
        return (self.text[: at - len(inserted)] + self.text[at:]).removesuffix(self.handoff)


def render_chat(template: Template, chat: Chat, text: str, train_on: str) -> Rendered:
    """The trained spans of `text`, which is what the template renders for `chat`."""
    messages = chat.messages
    answers = [i for i in range(chat.prompt_turns, len(messages)) if messages[i]["role"] == "assistant"]
    trained = [i for i in answers if UNTRAINED not in messages[i]]
    is_open = messages[-1]["role"] == "assistant" and (train_on == "all" or len(messages) - 1 in trained)
    handoff = (template.handoffs["tool_calls" in messages[-1]] or template.missing_stop) if is_open else ""
    # Ever fewer marks are tried, until the template does not react to them.
    for tight, assistant_only in ((False, False), (True, False), (True, True)):
        marked = Marked(messages, chat.tools, text, tight, assistant_only)
        unmarked, located = marked.locate(template.render(marked.messages, marked.tools))
        if unmarked == text or (tight and not assistant_only):
            lost_reasoning = _check_nothing_is_dropped(marked, located, answers[-1])
        if unmarked == text:
            break
    else:
        if train_on == "all" and not any(map(is_masked, messages)):
            return Rendered(text, [(0, len(text))], 0, lost_reasoning, handoff=handoff)
        raise ValueError(f"the chat template rewrites the assistant's text, so its tokens cannot be told. {ADVICE}")
    turns = _Turns(template, marked, text, located, exact_prompt=assistant_only)
    prompt_end = max((end for n, (_, end) in located.items() if marked.pieces[n].turn < chat.prompt_turns), default=0)
    if train_on == "all":
        gaps = [gap for turn in range(len(messages)) for gap in turns.untrained(turn, messages)]
        if handoff and UNTRAINED in messages[-1]:
            gaps.append((gaps[-1][1], len(text) + len(handoff)))
        return Rendered(text, [(0, len(text))], prompt_end, lost_reasoning, handoff=handoff, gaps=gaps)
    chosen = trained[-1:] if train_on == "last" else trained
    spans = sorted(span for turn in chosen for span in turns.spans(turn, messages[turn], turn == len(messages) - 1))
    prompt_end = spans[0][0] if assistant_only and spans else prompt_end
    partly_trained = (turn for turn in chosen if has_gaps(messages[turn]))
    gaps = [gap for turn in partly_trained for gap in find_gaps(messages, turn, marked, located, text)]
    return Rendered(text, spans, prompt_end, lost_reasoning, turns.leads, turns.insertion, handoff, gaps)


def _check_nothing_is_dropped(marked: Marked, located: Located, last_answer: int) -> bool:
    """Whether reasoning was left out of earlier turns, which reasoning models' templates do by design."""
    missing = [piece for number, piece in enumerate(marked.pieces) if number not in located]
    for piece in sorted(missing, key=lambda piece: piece.turn == TOOLS):
        if piece.kind != "reasoning" or piece.turn == last_answer:
            role = marked.messages[piece.turn]["role"]
            what = "tool definitions" if piece.turn == TOOLS else f"{piece.kind} of turn {piece.turn + 1} ({role})"
            raise ValueError(f"the chat template would drop the {what}. {ADVICE}")
    return bool(missing)


class _Turns:
    """Widens the spans of a turn's data to everything that the model would generate for it."""

    def __init__(self, template: Template, marked: Marked, text: str, located: Located, exact_prompt: bool) -> None:
        self.template, self.marked, self.text, self.located = template, marked, text, located
        self.exact_prompt = exact_prompt
        # A long tool-using conversation repeats a few joints between turns. Each is rendered once, not once a turn.
        self.headers: dict[str, int] = {}  # the text between two turns' data -> where the later turn starts in it
        self.joints: dict[str, int] = {}  # an end-of-turn token and the text after it -> the token's length
        self.leads: list[Span] = []
        self.insertion = 0, ""
        order = sorted(located, key=located.__getitem__)
        self.ordered = [located[number] for number in order]
        owners = (marked.pieces[number].turn for number in order)
        self.roles = ["" if turn == TOOLS else marked.messages[turn]["role"] for turn in owners]
        self.pieces_of: dict[int, list[int]] = {}  # a turn -> the indices of its pieces in `ordered`
        for index, number in enumerate(order):
            self.pieces_of.setdefault(marked.pieces[number].turn, []).append(index)

    def spans(self, turn: int, message: Message, is_last: bool) -> list[Span]:
        """One, unless the template puts a tool's result between the turn's call and its text, as Gemma 4's does."""
        indices = self.pieces_of.get(turn, [])
        gaps = [at for at, (a, b) in enumerate(pairwise(indices), 1) if b > a + 1]
        if not indices or len(gaps) > ("tool_calls" in message):
            raise self._unsure(turn, "stands")
        if not gaps:
            return [self._span(turn, message, indices, is_last)]
        calls, texts = indices[: gaps[0]], indices[gaps[0] :]
        if {*self.roles[calls[-1] + 1 : texts[0]]} != {"tool"}:
            raise self._unsure(turn, "stands")
        _, start, end, next_start = self._bounds(texts)
        return [self._span(turn, message, calls, False, True), (start, self._end_of_text(turn, end, next_start, True))]

    def untrained(self, turn: int, messages: list[Message]) -> list[Span]:
        """What the data excludes of a turn, where every token is otherwise trained."""
        message = messages[turn]
        if UNTRAINED in message and message["role"] == "assistant":
            return self.spans(turn, message, is_last=False)
        return find_gaps(messages, turn, self.marked, self.located, self.text) if is_masked(message) else []

    def _bounds(self, indices: list[int]) -> tuple[int, int, int, int]:
        """Where the piece before these ends, where they start and end, and where the next one starts."""
        previous_end = self.ordered[indices[0] - 1][1] if indices[0] else 0
        next_start = self.ordered[indices[-1] + 1][0] if indices[-1] + 1 < len(self.ordered) else len(self.text)
        return previous_end, self.ordered[indices[0]][0], self.ordered[indices[-1]][1], next_start

    def _span(self, turn: int, message: Message, indices: list[int], is_last: bool, calls_only: bool = False) -> Span:
        """From the end of the prompt that asks for these pieces, through the token that ends them."""
        previous_end, first, end, next_start = self._bounds(indices)
        content = message["content"]
        is_plain = "tool_calls" not in message and len(indices) == 1 and self.text[first:end].strip() == content.strip()
        can_ask = "add_generation_prompt" in self.template.text
        follows_answer = indices[0] > 0 and self.roles[indices[0] - 1] == "assistant"
        try:
            start = self._start_of_turn(turn, previous_end, first, is_last and can_ask and not follows_answer)
        except ValueError:
            if not (is_plain or follows_answer) or (is_last and turn and can_ask and not follows_answer):
                raise
            start = first
        if is_plain and not can_ask and self.text[start:first].strip():
            start = first  # a template that cannot ask for an answer leaves its header to whoever prompts the model
        filler = None if _EMPTY_THOUGHT.match(content) else _EMPTY_THOUGHT.match(self.text, start, first)
        lead_end = first if is_plain else filler.end() if filler else start
        if lead_end > start:
            self.leads.append((start, lead_end))
        if is_plain or ("tool_calls" not in message and content.rpartition("</think>")[2].strip()):
            return start, self._end_of_text(turn, end, next_start)
        end = (
            self._rendered_end(turn, end, next_start, True) if calls_only else self._end_of_turn(turn, end, next_start)
        )
        for call in message.get("tool_calls", ()):
            for key in map(str, call["function"]["arguments"]):
                if not any(form in self.text[start:end] for form in (key, json.dumps(key, ensure_ascii=False))):
                    raise ValueError(f"the chat template would drop the arguments in turn {turn + 1}. {ADVICE}")
        return start, end

    def _end_of_text(self, turn: int, end: int, next_start: int, may_run_on: bool = False) -> int:
        """For a turn that ends in text: after the template's usual ending, if that follows."""
        after_space = max(end, next_start - len(self.text[end:next_start].lstrip()))
        endings = (self.template.inner_ending, self.template.last_ending)
        for ending in endings:
            if ending and self.text.startswith(ending, after_space, next_start):
                return after_space + len(ending)
        following = self.marked.messages[turn + 1 : turn + 2]
        if may_run_on or not endings[not following] or (following and following[0]["role"] == "assistant"):
            return end  # the template does not close such a turn, or joins it to the next
        return self._end_of_turn(turn, end, next_start)

    def _start_of_turn(self, turn: int, previous_end: int, first_piece: int, is_last: bool) -> int:
        """Where the prompt that asks for this turn ends. Tags such as <tool_call> come after it, and are trained."""
        between = self.text[previous_end:first_piece]
        if between in self.headers and not is_last:
            return previous_end + self.headers[between]
        at, tail = self._tail(turn, prompt=True)
        shared = common_prefix(tail, self.text[at:first_piece])
        # A generation prompt may run on (into <think>, say) where the finished turn does not.
        leeway = 0 if self.exact_prompt else max(len(self.template.generation_prompt) - 1, 0)
        if at + shared < previous_end or len(tail[shared:].rstrip()) > leeway:
            raise self._unsure(turn, "starts")
        cut_tag = _OPEN_TAG.search(tail, 0, shared) if shared < len(tail) else None  # <think> against <tool_call>
        shared = cut_tag.start() if cut_tag else shared
        self.headers[between] = at + shared - previous_end
        if is_last and not self.text.startswith(tail[shared:], at + shared):
            self._complete_prompt(turn, at + shared, tail[shared:], self.text[at + shared : first_piece])
        return at + shared

    def _complete_prompt(self, turn: int, at: int, missing: str, lead: str) -> None:
        """The model is asked with `missing`. That is put back if it is blank, or an empty block with `lead`."""
        tags, closers = _TAG.findall(missing), [tag for tag in _TAG.findall(lead)[:1] if "/" in tag]
        names = {re.sub(r"\W", "", tag) for tag in tags + closers}
        if missing.strip() and (len(tags + closers) != 2 or len(names) != 1):
            raise ValueError(
                f"the chat template asks for an answer with a prompt that ends in {missing!r}, but renders turn "
                f"{turn + 1} without that, so the model would be trained on other text than it must write. If it has "
                "a switch for reasoning, set that to suit the data, as in chat_template_kwargs={'enable_thinking': "
                f"False}}. {ADVICE}"
            )
        self.insertion = at, missing

    def _end_of_turn(self, turn: int, last_piece: int, next_start: int) -> int:
        """For a turn that ends in a tool call, which some templates close with a token of its own."""
        following = self.pieces_of.get(turn + 1)
        if not following or self.ordered[following[0]][0] != next_start:
            return self._rendered_end(turn, last_piece, next_start)
        for joint, size in self.joints.items():
            if self.text.endswith(joint, last_piece, next_start):
                return next_start - len(joint) + size
        end = self._rendered_end(turn, last_piece, next_start)
        token = "".join(self.template.added.findall(self.text, last_piece, end)[-1:])
        if token and self.text.endswith(token, last_piece, end):
            self.joints[token + self.text[end:next_start]] = len(token)
        return end

    def _rendered_end(self, turn: int, last_piece: int, next_start: int, calls_only: bool = False) -> int:
        """Where the turn ends if the conversation is rendered only as far as it."""
        at, tail = self._tail(turn + 1, prompt=False, calls_only=calls_only)
        if at != last_piece:
            raise self._unsure(turn, "ends")
        endings = (self.template.inner_ending, self.template.last_ending)
        closers = any_of((self.template.added.findall(ending) or [ending])[-1] for ending in endings if ending)
        closer = closers.search(self.text, at, next_start)
        own = tail.rstrip()
        if closer and closer.start() <= at + common_prefix(tail, self.text[at:next_start]):
            return closer.end()
        if self.text.startswith(own, at, next_start):
            handoff = re.compile(rf"(\s*{re.escape(self.template.handoffs[1])}(?<=\S))?")
            return cast(re.Match[str], handoff.match(self.text, at + len(own), next_start)).end()
        raise self._unsure(turn, "ends")

    def _tail(self, turns: int, prompt: bool, calls_only: bool = False) -> tuple[int, str]:
        """Renders the first `turns` turns. Gives the text after their last piece, and that place in the whole text."""
        if not turns:
            raise self._unsure(0, "starts")
        *earlier, last_turn = self.marked.messages[:turns]
        messages = [*earlier, {**last_turn, "content": ""} if calls_only else last_turn]
        text, located = self.marked.locate(self.template.render(messages, self.marked.tools, prompt))
        last = max((number for number in located if number in self.located), key=located.__getitem__, default=None)
        return (0, text) if last is None else (self.located[last][1], text[located[last][1] :])

    @staticmethod
    def _unsure(turn: int, verb: str) -> ValueError:
        return ValueError(f"it cannot be told where turn {turn + 1} {verb} under this chat template. {ADVICE}")
