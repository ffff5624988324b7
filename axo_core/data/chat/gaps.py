"""Follows the parts of a turn that the data excludes from the loss, from the record to the rendered text."""

from axo_core.data.chat.locate_content import Located, Marked
from axo_core.data.chat.messages import UNTRAINED, UNTRAINED_REASONING, UNTRAINED_TEXT, WANTED, Message, unmarked
from axo_core.data.chat.template import ADVICE
from axo_core.data.marks import Span


def for_training_on(messages: list[Message], train_on: str) -> list[Message]:
    """`messages` with only the marks that make a difference under `train_on`."""
    kept = []
    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant" or len(message) == 2:
            kept.append(message)
        elif train_on == "all":
            kept.append({key: value for key, value in message.items() if key != WANTED})
        elif WANTED in message:
            raise ValueError(
                f"turn {number} ({message['role']}) is marked to be trained, but only the assistant's turns are. "
                'Set train_on="all" to train every turn that is not marked otherwise, or name the key in ignore_keys.'
            )
        else:
            kept.append(unmarked(message))
    return kept


def has_gaps(message: Message) -> bool:
    return UNTRAINED_TEXT in message or UNTRAINED_REASONING in message


def is_masked(message: Message) -> bool:
    return UNTRAINED in message or has_gaps(message)


def find_gaps(messages: list[Message], turn: int, marked: Marked, located: Located, text: str) -> list[Span]:
    """Where the untrained text and reasoning of one turn stand in `text`."""
    message, gaps = messages[turn], []
    pieces = {number: piece for number, piece in enumerate(marked.pieces) if piece.turn == turn}
    if not pieces and message["content"].strip():
        raise _unsure(turn)
    for number, piece in pieces.items():
        if number not in located:  # reasoning that the template leaves out
            continue
        start, end = located[number]
        is_thought = piece.kind == "reasoning" and piece.offset is None
        if UNTRAINED in message or (is_thought and UNTRAINED_REASONING in message):
            gaps.append((start, end))
        elif piece.offset is not None and UNTRAINED_TEXT in message:
            rendered = text[start:end]
            if rendered.strip() != piece.text.strip():
                raise _unsure(turn)
            shift = start + _indent(rendered) - piece.offset - _indent(piece.text)
            moved = ((max(start, first + shift), min(end, last + shift)) for first, last in message[UNTRAINED_TEXT])
            gaps += [(first, last) for first, last in moved if first < last]
    return gaps


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _unsure(turn: int) -> ValueError:
    return ValueError(f"the chat template rewrites turn {turn + 1}, so its untrained part cannot be told. {ADVICE}")
