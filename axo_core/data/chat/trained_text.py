"""Finds the characters of a rendered conversation that the assistant wrote. When unsure, it refuses."""

import json
import re
from dataclasses import dataclass

from axo_core.data.chat.locate_content import TOOLS, Marked, Places
from axo_core.data.chat.messages import UNTRAINED, Message
from axo_core.data.chat.template import ADVICE, Template, any_of, common_prefix
from axo_core.data.shapes import Chat

Span = tuple[int, int]
_SPACE = re.compile(r"\s*")
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_EMPTY_THOUGHT = re.compile(r"\s*+(<think>)?\s*+</think>\s*")


@dataclass
class Rendered:
    text: str
    spans: list[Span]  # one for each trained turn: its text, reasoning, tool calls and end-of-turn token
    prompt_end: int = 0  # where the data of the chat's prompt turns ends
    lost_reasoning: bool = False


def render_chat(template: Template, chat: Chat, text: str, train_on: str) -> Rendered:
    """The trained spans of `text`, which is what the template renders for `chat`."""
    messages = chat.messages
    answers = [i for i in range(chat.prompt_turns, len(messages)) if messages[i]["role"] == "assistant"]
    trained = [i for i in answers if UNTRAINED not in messages[i]]
    for tight, assistant_only in ((False, False), (True, False), (True, True)):
        marked = Marked(messages, chat.tools, text, tight, assistant_only)
        unmarked, places = marked.locate(template.render(marked.messages, marked.tools))
        if unmarked == text or (tight and not assistant_only):
            lost_reasoning = _check_nothing_is_dropped(marked, places, answers[-1])
        if unmarked == text:
            break
    else:
        if train_on == "all":
            return Rendered(text, [(0, len(text))], 0, lost_reasoning)
        raise ValueError(f"the chat template rewrites the assistant's text, so its tokens cannot be told. {ADVICE}")
    turns = _Turns(template, marked, text, places, exact_prompt=assistant_only)
    prompt_end = max((end for n, (_, end) in places.items() if marked.pieces[n].turn < chat.prompt_turns), default=0)
    if train_on == "all":
        return Rendered(text, [(0, len(text))], prompt_end, lost_reasoning)
    spans = [turns.span(turn, messages[turn]) for turn in (trained[-1:] if train_on == "last" else trained)]
    return Rendered(text, spans, spans[0][0] if assistant_only and spans else prompt_end, lost_reasoning)


def _check_nothing_is_dropped(marked: Marked, places: Places, last_answer: int) -> bool:
    """Whether reasoning was left out of earlier turns, which reasoning models' templates do by design."""
    missing = [piece for number, piece in enumerate(marked.pieces) if number not in places]
    for piece in sorted(missing, key=lambda piece: piece.turn == TOOLS):
        if piece.kind != "reasoning" or piece.turn == last_answer:
            role = marked.messages[piece.turn]["role"]
            what = "tool definitions" if piece.turn == TOOLS else f"{piece.kind} of turn {piece.turn + 1} ({role})"
            raise ValueError(f"the chat template would drop the {what}. {ADVICE}")
    return bool(missing)


class _Turns:
    """Widens the places of a turn's data to everything that the model would generate for it."""

    def __init__(self, template: Template, marked: Marked, text: str, places: Places, exact_prompt: bool) -> None:
        self.template, self.marked, self.text, self.places = template, marked, text, places
        self.exact_prompt = exact_prompt
        # A long tool-using conversation repeats a few joints between turns. Each is rendered once, not once a turn.
        self.headers: dict[str, int] = {}  # the text between two turns' data -> where the later turn starts in it
        self.joints: dict[str, int] = {}  # an end-of-turn token and the text after it -> the token's length
        order = sorted(places, key=places.__getitem__)
        self.ordered = [places[number] for number in order]
        self.ranks: dict[int, list[int]] = {}
        for rank, number in enumerate(order):
            self.ranks.setdefault(marked.pieces[number].turn, []).append(rank)

    def span(self, turn: int, message: Message) -> Span:
        ranks = self.ranks.get(turn)
        if not ranks or ranks[-1] - ranks[0] >= len(ranks):
            raise self._unsure(turn, "stands")
        start, end = self.ordered[ranks[0]][0], self.ordered[ranks[-1]][1]
        floor = self.ordered[ranks[0] - 1][1] if ranks[0] else 0
        ceiling = self.ordered[ranks[-1] + 1][0] if ranks[-1] + 1 < len(self.ordered) else len(self.text)
        content = message["content"]
        if "tool_calls" not in message and len(ranks) == 1 and self.text[start:end].strip() == content.strip():
            return start, self._end_of_text(turn, end, ceiling)
        first_piece, start = start, self._start_of_turn(turn, floor, start)
        filler = _EMPTY_THOUGHT.match(self.text, start, first_piece)
        if filler and not _EMPTY_THOUGHT.match(content):  # the template's own, as before a plain answer
            start = filler.end()
        if "tool_calls" not in message and content.rpartition("</think>")[2].strip():
            return start, self._end_of_text(turn, end, ceiling)
        end = self._end_of_turn(turn, end, ceiling)
        for call in message.get("tool_calls", ()):
            for key in map(str, call["function"]["arguments"]):
                if not any(form in self.text[start:end] for form in (key, json.dumps(key, ensure_ascii=False))):
                    raise ValueError(f"the chat template would drop the arguments in turn {turn + 1}. {ADVICE}")
        return start, end

    def _end_of_text(self, turn: int, end: int, ceiling: int) -> int:
        space = _SPACE.match(self.text, end, ceiling)
        assert space is not None
        endings = (self.template.inner_ending, self.template.last_ending)
        for ending in endings:
            if ending and self.text.startswith(ending, space.end(), ceiling):
                return space.end() + len(ending)
        following = self.marked.messages[turn + 1 : turn + 2]
        if not endings[not following] or (following and following[0]["role"] == "assistant"):
            return end  # the template does not close such a turn, or joins it to the next
        return self._end_of_turn(turn, end, ceiling)

    def _start_of_turn(self, turn: int, floor: int, first_piece: int) -> int:
        """Where the prompt that asks for this turn ends. Tags such as <tool_call> come after it, and are trained."""
        between = self.text[floor:first_piece]
        if between in self.headers:
            return floor + self.headers[between]
        at, tail = self._tail(turn, prompt=True)
        shared = common_prefix(tail, self.text[at:first_piece])
        # A generation prompt may run on (into <think>, say) where the finished turn does not.
        leeway = 0 if self.exact_prompt else max(len(self.template.generation_prompt) - 1, 0)
        if at + shared < floor or len(tail[shared:].rstrip()) > leeway:
            raise self._unsure(turn, "starts")
        cut_tag = _OPEN_TAG.search(tail, 0, shared) if shared < len(tail) else None  # <think> against <tool_call>
        self.headers[between] = at + (cut_tag.start() if cut_tag else shared) - floor
        return floor + self.headers[between]

    def _end_of_turn(self, turn: int, last_piece: int, ceiling: int) -> int:
        """For a turn that ends in a tool call, which some templates close with a token of its own."""
        following = self.ranks.get(turn + 1)
        if not following or self.ordered[following[0]][0] != ceiling:
            return self._rendered_end(turn, last_piece, ceiling)
        for joint, size in self.joints.items():
            if self.text.endswith(joint, last_piece, ceiling):
                return ceiling - len(joint) + size
        end = self._rendered_end(turn, last_piece, ceiling)
        token = "".join(self.template.added.findall(self.text, last_piece, end)[-1:])
        if token and self.text.endswith(token, last_piece, end):
            self.joints[token + self.text[end:ceiling]] = len(token)
        return end

    def _rendered_end(self, turn: int, last_piece: int, ceiling: int) -> int:
        at, tail = self._tail(turn + 1, prompt=False)
        if at != last_piece:
            raise self._unsure(turn, "ends")
        endings = (self.template.inner_ending, self.template.last_ending)
        closers = any_of((self.template.added.findall(ending) or [ending])[-1] for ending in endings if ending)
        closer = closers.search(self.text, at, ceiling)
        own = tail.rstrip()
        if closer and closer.start() <= at + common_prefix(tail, self.text[at:ceiling]):
            return closer.end()
        if self.text.startswith(own, at, ceiling):
            return at + len(own)
        raise self._unsure(turn, "ends")

    def _tail(self, turns: int, prompt: bool) -> tuple[int, str]:
        """Renders the first `turns` turns. Gives the text after their last piece, and that place in the whole text."""
        if not turns:
            raise self._unsure(0, "starts")
        text, places = self.marked.locate(self.template.render(self.marked.messages[:turns], self.marked.tools, prompt))
        last = max((number for number in places if number in self.places), key=places.__getitem__, default=None)
        return (0, text) if last is None else (self.places[last][1], text[places[last][1] :])

    @staticmethod
    def _unsure(turn: int, verb: str) -> ValueError:
        return ValueError(f"it cannot be told where turn {turn + 1} {verb} under this chat template. {ADVICE}")
