"""A micro-batch: the mapping that the manual documents, with typed access to it and a kind for each column."""

from collections.abc import Collection, Mapping
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from axo_core.attention.segments import Segments
from axo_core.data.media.images import Images
from axo_core.devices import to_device
from axo_core.labels import IGNORE, shift
from axo_core.overrides import carrying

IMAGE_KEYS = ("images", "image_ids")
_OFFERED = ("shift_labels", "sample_ids", "position_ids")


class ColumnKind(Enum):
    """What a column has one value for. That decides how it is collated, shifted and split between ranks.

    Attributes:
        TOKEN: [rows, tokens, ...], laid out as `input_ids`.
        TARGET: given as `labels` is, and in a batch as `shift_<name>`, laid out as `shift_labels`.
        RESPONSE: [groups, k], with 0 where a group has fewer responses.
        SAMPLE: [samples, ...], in the order of `sample_ids`.
        MEDIA: none of these, such as an image's patches.
    """

    TOKEN = auto()
    TARGET = auto()
    RESPONSE = auto()
    SAMPLE = auto()
    MEDIA = auto()


Columns = Mapping[str, ColumnKind]


class Batch(dict[str, Any]):
    """Rows of tokens: packed, and then described by `segments`, or padded with one sample a row.

    A padded batch offers a packed one's `shift_labels`, `sample_ids` and `position_ids` to whoever asks for them. Until
    then it does not hold them, so `model(**batch)` reads `labels`, and code for the stock Trainer may edit those.
    """

    collated_targets: Tensor | None = None  # a padded batch's `shift_labels` as first made, to tell edits of `labels`

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> Self:
        """`inputs` itself if it is a batch. A packed one is known by its values, so a copy loses nothing."""
        return inputs if isinstance(inputs, cls) else cls(inputs)

    @property
    def is_packed(self) -> bool:
        """Whether its rows hold samples end to end, as `segments` describes."""
        return "segments" in self

    @property
    def is_shard(self) -> bool:
        """Whether other ranks hold the rest of its rows, under sequence parallelism."""
        return self.is_packed and self.segments.exchange is not None

    @property
    def is_tree(self) -> bool:
        return self.is_packed and self.segments.is_tree

    @property
    def has_groups(self) -> bool:
        """Whether it is a packed batch of prompts, each with its responses."""
        return "pair_roles" in self

    @property
    def response_scores(self) -> list[tuple[float, ...]]:
        """For each group of a packed batch, the data's score for each of its responses. A pair has 1 and 0."""
        return self.segments.scores

    @property
    def has_images(self) -> bool:
        """Whether it comes from data with images. Its own samples may have none."""
        return isinstance(self.get("images"), Images)

    @property
    def keyed_ids(self) -> Tensor:
        """`input_ids` with `image_ids` on an image's tokens, so that only equal images make a common prefix."""
        return torch.maximum(self.input_ids, self["image_ids"]) if self.has_images else self.input_ids

    @property
    def has_targets(self) -> bool:
        return isinstance(self.get("shift_labels", self.get("labels")), Tensor)

    @property
    def segments(self) -> Segments:
        segments: Segments = self["segments"]
        return segments

    @property
    def input_ids(self) -> Tensor:
        ids: Tensor = self["input_ids"]
        return ids

    @property
    def targets(self) -> Tensor:
        """Each position's target, or -100: [rows, tokens]. An edit to either `labels` or `shift_labels` counts."""
        labels, collated = self.get("labels"), getattr(self.get("segments", self), "collated_targets", None)
        targets: Tensor = self["shift_labels"] if "shift_labels" in self else shift(self["labels"])
        if "shift_labels" not in self or labels is None or collated is None or labels.shape != collated.shape:
            return targets
        edits, positions = shift(labels), self["position_ids"]
        edited = torch.where(edits != to_device(collated, labels.device), edits, targets)
        # No sample is trained to predict the next one's first token, whatever its label.
        return torch.where(shift(positions) > positions, edited, IGNORE)

    def kind_of(self, name: str) -> ColumnKind:
        """A column's kind. One that a collator's subclass has added is known by its shape alone."""
        if self.is_packed and name in self.segments.columns:
            return self.segments.columns[name]
        like = next(
            self[key] for key in ("input_ids", "inputs_embeds", "position_ids", name) if self.get(key) is not None
        )
        tokens = getattr(like, "shape", ())[:2]
        return ColumnKind.TOKEN if getattr(self[name], "shape", ())[:2] == tokens else ColumnKind.MEDIA

    def with_column(self, name: str, values: object, kind: ColumnKind) -> "Batch":
        """A copy with this column added or replaced."""
        batch = Batch(self, **{name: values})
        if self.is_packed:
            batch["segments"] = self.segments.changed(columns={**self.segments.columns, name: kind})
        return batch

    def without(self, names: Collection[str]) -> "Batch":
        """A copy without these columns."""
        batch = Batch({name: values for name, values in self.items() if name not in names})
        batch.collated_targets = self.collated_targets
        return batch

    def with_declared(self, columns: Columns) -> "Batch":
        """These columns in the form of their kinds. The rows must be whole, and doing it again changes nothing."""
        batch = self
        for name in columns.keys() & self.keys():
            kind, values = columns[name], self[name]
            follows_tokens = kind in (ColumnKind.TOKEN, ColumnKind.TARGET)
            if (self.is_packed or follows_tokens) and follows_tokens != (self.kind_of(name) is ColumnKind.TOKEN):
                raise ValueError(
                    f"The objective declares a value for each {kind.name.lower()} in the column {name!r}, but the "
                    "batch has it otherwise. Check its lengths. A PackedCollator of your own needs `columns`."
                )
            if kind is ColumnKind.TARGET:
                batch = batch.without([name]).with_column(f"shift_{name}", values.roll(-1, 1), kind)
            elif kind is ColumnKind.RESPONSE:
                padded = pad_sequence([torch.as_tensor(each) for each in values], batch_first=True)
                batch = batch.with_column(name, padded.to(self.input_ids.device), kind)
        return batch

    def __missing__(self, name: str) -> Tensor:
        if name not in _OFFERED or self.is_packed or "input_ids" not in self:
            raise KeyError(name)
        ids = self.input_ids
        if name == "shift_labels":
            self.collated_targets = shift(self["labels"])
            self[name] = targets = self.collated_targets.clone()
            return targets
        if name == "position_ids":
            return torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        real = self.get("attention_mask", torch.ones_like(ids)) != 0
        return torch.where(real, torch.arange(len(ids), device=ids.device)[:, None], -1)

    def pop(self, name: str, *default: object) -> Any:
        if not default:
            self[name] = self[name]
        return super().pop(name, *default)


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """Each target's log-probability in at least float32, and 0 at -100. `logits` is [*targets.shape, vocab_size]."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2)
    flat = targets.flatten().to(logits.device)
    return -torch.nn.functional.cross_entropy(wide, flat, reduction="none").view(targets.shape)


def labels_are_tokens(batch: Mapping[str, Any]) -> bool:
    """Whether each label is its own position's token, and not one that the user has shifted or masked."""
    if "segments" in batch or "labels" not in batch:
        return True
    labels, ids = batch["labels"], batch.get("input_ids")
    return ids is not None and labels.shape == ids.shape and bool(((labels == ids) | (labels == IGNORE)).all())


class MicroBatch(NamedTuple):
    """The batch that `compute_loss` is given, and its step's count.

    Attributes:
        items: what a summed loss is divided by: the items of all the step's micro-batches and ranks. None: a mean.
        is_repeat: it only fills up a rank's last evaluation step, so its metrics are not recorded.
        shared_sums: what `sample_sums` has returned, which all ranks that share a row hold alike.
    """

    inputs: Batch
    items: Tensor | int | None = None
    is_repeat: bool = False
    shared_sums: list[Tensor] | None = None

    def divisor(self, own_items: Tensor | int) -> Tensor | int:
        return own_items + (own_items == 0) if self.items is None else self.items


# The package passes a MicroBatch as an argument. This bridges a subclass's own code, which has no such argument.
# None is for calls that have nothing to do with the batch in hand, such as a probe's.
_current: ContextVar[MicroBatch | None] = ContextVar("micro_batch", default=None)
current_micro_batch = _current.get
in_micro_batch = partial(carrying, _current)
