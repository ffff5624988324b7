"""Packs samples as they arrive, from a bounded buffer.

Each bin starts with the oldest sample, so that none waits for ever, and is filled by an exact subset sum that stops at
the first perfect fit. The next bin depends only on the buffer's content and order, so refilling a buffer resumes it.
"""

from typing import Generic, TypeVar

Item = TypeVar("Item")

# A buffer is full at this many samples or tokens, but never before it could fill a few bins.
_SAMPLES, _TOKENS, _BINS = 1024, 2**21, 4


class Buffer(Generic[Item]):
    """Call `add` until `is_full` or the samples end, then `take` a bin, and so on.

    Args:
        capacity: the most tokens in a bin. A longer sample gets a bin to itself.
        max_items: the most samples in a bin.
        size: the samples at which the buffer is full, in place of the usual bound.
        sequential: keep the order, and end a bin when the next sample does not fit.
    """

    def __init__(
        self, capacity: int, max_items: int | None = None, size: int | None = None, sequential: bool = False
    ) -> None:
        self.capacity, self.max_items, self.size, self.sequential = capacity, max_items or capacity, size, sequential
        self.items: list[Item] = []  # oldest first
        self._lengths: list[int] = []
        self._tokens = 0

    @property
    def is_full(self) -> bool:
        samples = len(self.items)
        if self.size is not None:
            return samples >= self.size
        if self.sequential:
            return self._tokens >= self.capacity or samples >= self.max_items
        return self._tokens >= _BINS * self.capacity and (samples >= _SAMPLES or self._tokens >= _TOKENS)

    def add(self, item: Item, length: int) -> None:
        self.items.append(item)
        self._lengths.append(min(length, self.capacity))
        self._tokens += self._lengths[-1]

    def take(self) -> list[Item]:
        """Remove and return the next bin, in the order of arrival."""
        lengths = self._lengths
        # A wide bin is filled in order until a few samples' worth of room is left, which keeps the search small.
        reserve = 0 if self.sequential else 4 * max(lengths)
        count, room = 1, self.capacity - lengths[0]
        while count < min(len(lengths), self.max_items) and room - lengths[count] >= reserve:
            room -= lengths[count]
            count += 1
        places = list(range(count))
        if not self.sequential and count < self.max_items:
            places += [count + place for place in _fill(lengths[count:], room, self.max_items - count)]
        taken = [self.items[place] for place in places]
        for place in reversed(places):
            del self.items[place]
            self._tokens -= lengths.pop(place)
        return taken


def _fill(lengths: list[int], room: int, max_items: int) -> list[int]:
    """Ascending places of the samples that leave the least room; of equal choices, the one that ends earliest."""
    reachable, mask = [1], (2 << room) - 1  # bit t of reachable[n]: some of the first n samples sum to t
    for length in lengths:
        if reachable[-1] >> room:
            break
        reachable.append((reachable[-1] | reachable[-1] << length) & mask if length <= room else reachable[-1])
    total, places = reachable[-1].bit_length() - 1, []
    for place in reversed(range(len(reachable) - 1)):
        if not reachable[place] >> total & 1:
            places.append(place)
            total -= lengths[place]
    return places[::-1] if len(places) <= max_items else _longest_first(lengths, room, max_items)


def _longest_first(lengths: list[int], room: int, max_items: int) -> list[int]:
    places: list[int] = []
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        if lengths[place] <= room and len(places) < max_items:
            places.append(place)
            room -= lengths[place]
    return sorted(places)
