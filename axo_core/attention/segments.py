"""A packed batch's segments, and the blocks that attention makes of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup

from axo_core.attention.backend import GatherKeys
from axo_core.attention.blocks import Block, Blocks, Span

if TYPE_CHECKING:
    from axo_core.batch.batch import Batch, ColumnKind
    from axo_core.batch.sharding import TreeShard

T = TypeVar("T")
# With these keys of a batch, a model that knows nothing of segments keeps samples apart.
VARLEN_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Attend(Protocol):
    """One layer's attention over a rank's blocks. Tensors are [tokens, heads, size], and sinks are [heads]."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, gather_keys: GatherKeys | None = None
    ) -> Tensor: ...


class Exchange(Protocol):
    """Runs an `Attend` on tensors of which each rank of `group` holds the tokens at `indices`."""

    group: ProcessGroup
    indices: Tensor

    def __call__(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor: ...


class Segments:
    """A batch's rows, laid end to end, as segments that attend causally to themselves and their ancestors.

    Everything here is a host value, so attention causes no host sync. It is not a dataclass or a tuple because
    DDP and FSDP would take those apart on every call.

    Args:
        lengths: each segment's tokens, padding included.
        parents: each segment's parent or -1. A parent comes before its children.
        samples: the samples, or preference pairs, in the batch.
        real_tokens: the tokens that are not padding.
        columns: the batch's further columns, each with its kind.
        collated_targets: `shift_labels` as collated, to tell later whether they or `labels` were edited.
        scores: for each group, its responses' scores.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        parents: Sequence[int] | None = None,
        *,
        samples: int | None = None,
        real_tokens: int | None = None,
        columns: "Mapping[str, ColumnKind] | None" = None,
        collated_targets: Tensor | None = None,
        scores: Sequence[tuple[float, ...]] = (),
    ) -> None:
        self.lengths = list(lengths)
        self.parents = [-1] * len(self.lengths) if parents is None else list(parents)
        self.bounds = [0, *accumulate(self.lengths)]
        self.tokens = self.bounds[-1]  # those on this rank
        self.samples = len(self.lengths) if samples is None else samples
        self.real_tokens = self.tokens if real_tokens is None else real_tokens
        self.capacity = self.tokens  # what the batch could have held
        self.blocks = self._blocks()
        self.exchange: Exchange | None = None
        self.is_tree = False  # whether its rows fit only with every common prefix computed once
        self.saved_tokens = 0  # the real tokens that this spares
        self.whole: Batch | None = None  # of a shard, the batch that it was cut from
        self.shared: TreeShard | None = None
        self.columns, self.collated_targets = columns or {}, collated_targets
        self.scores = list(scores)
        self._derived: dict[Hashable, Any] = {}

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = []
        paths: list[tuple[Span, ...]] = []  # for each segment, the tokens of its ancestors and its own
        for index, ((start, end), parent) in enumerate(zip(pairwise(self.bounds), self.parents, strict=True)):
            if parent >= index:
                raise ValueError(f"segment {index} has the parent {parent}, which does not come before it.")
            if parent >= 0 and parent == index - 1:  # a first child simply continues its parent
                paths.append((*paths[parent][:-1], (paths[parent][-1][0], end)))
                blocks[-1] = Block(blocks[-1].queries + end - start, paths[-1])
            else:
                paths.append((*(paths[parent] if parent >= 0 else ()), (start, end)))
                blocks.append(Block(end - start, paths[-1]))
        return blocks

    @property
    def shared_blocks(self) -> Blocks:
        """`blocks`, as the one object that all layers attend over."""
        return self.once("blocks", lambda: Blocks(self.blocks))

    def changed(self, **changes: object) -> "Segments":
        """A copy with other attributes."""
        other = copy(self)
        vars(other).update(changes, _derived={})
        return other

    def relaid(self, blocks: list[Block], tokens: int, **changes: object) -> "Segments":
        """The same samples for a model that is given `tokens` tokens and attends over `blocks`, as one rank is."""
        return self.changed(blocks=blocks, tokens=tokens, **changes)

    def once(self, key: Hashable, derive: Callable[[], T]) -> T:
        """`derive()`, computed by the first layer that asks for `key` and shared with the others."""
        if key not in self._derived:
            self._derived[key] = derive()
        value: T = self._derived[key]
        return value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Segments) and (self.lengths, self.parents) == (other.lengths, other.parents)

    def __repr__(self) -> str:
        return f"Segments(lengths={self.lengths}, parents={self.parents})"
