"""Renders a record's conversations as the texts that are tokenised, each with its trained characters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from axo_core.data.chat.corrections import MASKED
from axo_core.data.chat.gaps import for_training_on, is_masked
from axo_core.data.chat.label_cache import Labeller
from axo_core.data.chat.messages import Chat
from axo_core.data.chat.template import Template, resolve_template
from axo_core.data.chat.trained_text import Rendered
from axo_core.data.example import NewRow
from axo_core.data.media.encode import ImageEncoder, SampleImages
from axo_core.data.media.turns import RecordImages
from axo_core.data.record_checks import refuse_escaped_tokens
from axo_core.data.shapes import Side, each_turn
from axo_core.data.summary import Summary
from axo_core.data.token_labels import check_characters

_LOST_REASONING = "the chat template leaves out the reasoning of earlier turns"


@dataclass
class Draft:
    """A record that is ready to be tokenised."""

    where: str
    shape: str
    kept: NewRow
    sides: list[Rendered] = field(default_factory=list)
    documents: bool = False  # the sides are bare text, with no template
    scores: object = None  # if it is a scored group
    row: NewRow | None = None  # if it arrived tokenised
    is_turn: bool = False  # one of the samples that a conversation gives, a turn each
    images: SampleImages = field(default_factory=list)


@dataclass
class Renderer:
    """For a tokenizer as it is now. `summary` gets what the templates show about themselves and the data."""

    tokenizer: PreTrainedTokenizerBase
    chat_template: str | None
    variables: Mapping[str, object]
    images: ImageEncoder | None
    summary: Summary

    def __post_init__(self) -> None:
        self._templates: dict[bool, Template] = {}
        self._labellers: dict[tuple[bool, str], Labeller] = {}

    def drafts(self, draft: Draft, sides: Sequence[Side], train_on: str, images: RecordImages | None) -> list[Draft]:
        """`draft` with its text, or a draft for each turn where the turns cannot be trained in one sample."""
        chats = [replace(x, messages=for_training_on(x.messages, train_on)) for x in sides if isinstance(x, Chat)]
        if any(is_masked(message) for chat in chats for message in chat.messages):
            self.summary.note(MASKED, draft.where)
        can_split = len(chats) == 1 and draft.scores is None
        if not (can_split and train_on == "each_turn"):
            draft = self._with_sides(draft, chats or sides, train_on, images)
            if not any(side.lost_reasoning for side in draft.sides):
                return [draft]
            if not (can_split and train_on == "auto"):
                self.summary.note(_LOST_REASONING, draft.where)
                return [draft]
            self.summary.note(f"{_LOST_REASONING}, so each turn is a sample", draft.where)
        return [self._with_sides(replace(draft, is_turn=True), [turn], "last", images) for turn in each_turn(chats[0])]

    def template(self, chat: Chat) -> Template:
        has_tools = bool(chat.tools)
        if has_tools not in self._templates:
            text = resolve_template(self.tokenizer, self.chat_template, tools=has_tools)
            self._templates[has_tools] = Template(self.tokenizer, text, self.variables)
            if self.chat_template is None and not self.tokenizer.chat_template:
                self.summary.remark('the tokenizer has no chat template, so the "plain" format was used')
            self.summary.has_chats = True
        return self._templates[has_tools]

    def labeller(self, chat: Chat, train_on: str) -> Labeller:
        """For a model that writes the assistant's turns, and so must learn to end them."""
        key = (bool(chat.tools), train_on)
        if key not in self._labellers:
            self._note_endings(self.template(chat), train_on)
            self._labellers[key] = Labeller(self.template(chat), train_on)
        return self._labellers[key]

    def _with_sides(self, draft: Draft, sides: Sequence[Side], train_on: str, images: RecordImages | None) -> Draft:
        draft.sides = [self._render(side, train_on) for side in sides]
        if self.images is None or images is None:
            return draft
        chats = [side for side in sides if isinstance(side, Chat)]
        is_compared = len(sides) > 1 or draft.scores is not None
        if is_compared and any(images.files_in(chat.messages[chat.prompt_turns :]) for chat in chats):
            raise ValueError(
                "a response has an image. Responses that are compared may have images only in their prompt."
            )
        files = images.files_in(chats[0].messages) if chats else []
        if images.files and not chats:
            raise ValueError("the images have no turn to stand in. Give the record a prompt, or whole conversations.")
        for number, side in enumerate(draft.sides):
            draft.sides[number], draft.images = self.images.expanded(side, files)
        return draft

    def _render(self, side: Side, train_on: str) -> Rendered:
        rendered = Rendered(side, []) if isinstance(side, str) else self.labeller(side, train_on).render(side)
        if isinstance(side, Chat) and getattr(self.tokenizer, "sanitize_control_tokens", False):
            refuse_escaped_tokens(side, self.template(side))
        check_characters(rendered.text)
        return rendered

    def _note_endings(self, template: Template, train_on: str) -> None:
        if template.missing_stop:
            stop = template.missing_stop
            self.summary.remark(f"the chat template has no stop token, so {stop} ends each sample of a language model")
        elif not template.ends_with_token:
            self.summary.remark("the chat template ends an answer with no special token to stop generation at")
        for end in {template.closing, template.handoffs[1]} - {template.handoffs[0]} if train_on != "all" else ():
            self.summary.correct("ends", self.tokenizer.encode(end, add_special_tokens=False))
