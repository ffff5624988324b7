"""What became of every row that was read, and how messages show the data."""

import os
import sys
from collections import Counter
from dataclasses import dataclass, field

from axo_core.names import plural, printable

IDENTICAL = "the chosen and the rejected response are identical"
EMPTY_PROMPT = "the prompt is empty"
EMPTY_RESPONSE = "a response is empty"
_MOST_LINES = 20  # of each kind: a folder of a thousand files can have a note for each


class UnusableRow(Exception):
    """A well-formed row that holds nothing to learn. It is dropped, and counted under the exception's text."""


@dataclass
class Summary:
    """Counts by reason. `first` says where each reason was first met."""

    read: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    images: int = 0
    image_tokens: int = 0
    has_chats: bool = False  # whether a chat template was applied
    shapes: Counter[str] = field(default_factory=Counter)  # the samples of each
    cuts: Counter[str] = field(default_factory=Counter)
    drops: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    lost_tokens: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    source_ends: list[int] = field(default_factory=list)  # the samples so far, after each source
    corrections: dict[str, list[list[int]]] = field(default_factory=dict)  # see chat/corrections.py
    class_names: list[str] = field(default_factory=list)  # of the sources' ClassLabel features
    reported_news: int = 0  # how much there was to say at the last `report_progress`

    def cut(self, reason: str, where: str, lost_tokens: int) -> None:
        """A row is kept, but not whole."""
        self._add(self.cuts, reason, where, lost_tokens)

    def drop(self, reason: str, where: str, lost_tokens: int = 0) -> None:
        self._add(self.drops, reason, where, lost_tokens)

    def note(self, reason: str, where: str) -> None:
        """Something about a row that its owner should know."""
        self._add(self.notes, reason, where, 0)

    def _add(self, counts: Counter[str], reason: str, where: str, lost_tokens: int) -> None:
        counts[reason] += 1
        self.lost_tokens[reason] += lost_tokens
        self.first.setdefault(reason, where)

    def count_images(self, tokens: list[int]) -> None:
        self.images += len(tokens)
        self.image_tokens += sum(tokens)

    def remark(self, text: str) -> None:
        """Something about a whole file, or the template."""
        if text not in self.remarks:
            self.remarks.append(text)

    def correct(self, kind: str, ids: list[int]) -> None:
        """Tokens that are trained, and that axo-core 0.1 did not train."""
        if ids and ids not in self.corrections.setdefault(kind, []):
            self.corrections[kind].append(ids)

    def __str__(self) -> str:
        dropped = self.drops.total()
        read = plural(self.read, "row")
        lines = [f"{read} read, {self.read - dropped:,} kept, {self.cuts.total():,} cut, {dropped:,} dropped"]
        if self.tokens:
            shapes = ", ".join(f"{n:,} {name}" if len(self.shapes) > 1 else name for name, n in self.shapes.items())
            samples = plural(self.shapes.total(), "sample")
            lines.append(f"{samples} ({shapes}), {self.tokens:,} tokens, {self.trained_tokens:,} trained")
        if self.images:
            lines.append(f"{plural(self.images, 'image')}, taking {self.image_tokens:,} of the tokens")
        for verb, counts in (("cut", self.cuts), ("dropped", self.drops), ("note on", self.notes)):
            for reason, count in counts.most_common(_MOST_LINES):
                lost = f"{plural(self.lost_tokens[reason], 'token')} lost; " if self.lost_tokens[reason] else ""
                lines.append(f"{verb} {plural(count, 'row')}: {reason} ({lost}first: {self.first[reason]})")
        lines += [f"note: {text}" for text in self.remarks[:_MOST_LINES]]
        hidden = sum(max(len(notes) - _MOST_LINES, 0) for notes in (self.notes, self.remarks))
        if hidden:
            lines.append(f"and {plural(hidden, 'more note')}")
        return "\n  ".join(map(printable, lines))

    def report(self, title: str) -> None:
        """Print the summary, once a job."""
        announce(*f"{printable(title)}: {self}".split("\n"))

    def report_progress(self, title: str) -> None:
        """A stream may never end, so its summary comes whenever there is news, and at every tenfold count of rows."""
        news = len(self.first) + len(self.remarks) + len(str(self.read))
        if news > self.reported_news:
            self.reported_news = news
            self.report(f"Preparing {title}, so far")
        if self.read >= 10_000:
            self.require_samples(title)

    def require_samples(self, title: str) -> None:
        """Raise, with the reasons, if no row is left."""
        if not self.read:
            raise ValueError(f"{title} is empty: it has no rows to train on.")
        if self.read == self.drops.total():
            too_long = any("max_seq_length" in reason for reason in self.drops)
            advice = "Raise max_seq_length." if too_long else "Check the rows named, and the columns option."
            raise ValueError(f"No row of {title} is left with a trainable token: {self}\n{advice}")


def announce(*lines: str) -> None:
    """Print to standard error, on the first rank alone."""
    if os.environ.get("RANK", "0") in ("0", "-1"):
        print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def excerpt(value: object, limit: int = 60) -> str:
    """The start of a value, for a message."""
    text = repr(value[: limit + 1] if isinstance(value, str | list) else value)
    return text if len(text) <= limit else text[:limit] + "..."
