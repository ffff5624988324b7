"""Which prompts each step samples for. That does not depend on the ranks or the accumulation that share a step."""

import hashlib

from axo_core.batch.samplers import SeededOrder, ShardedBatchSampler
from axo_core.data.example import Ints


class PromptSets(ShardedBatchSampler):
    """Cuts an order into sets of `size` prompts. Each set lasts for `repeats` micro-batches on every replica.

    It counts in those micro-batches, as a loader's sampler does, so that a checkpoint keeps its place in the same way.
    """

    def __init__(self, order: SeededOrder, size: int, drop_last: bool, repeats: int) -> None:
        super().__init__(order, size, drop_last, num_replicas=1, rank=0)
        self.repeats = repeats

    def __len__(self) -> int:
        return super().__len__() * self.repeats

    def remaining(self) -> tuple[list[list[int]], int]:
        """The epoch's sets from where the next pass starts, and how many micro-batches of the first are done."""
        sets_done, batches_done = divmod(self._skip, self.repeats)
        self._skip = 0
        return [[index for part in batch for index in part] for batch in self._batches()[sets_done:]], batches_done

    def samples_in(self, batches: int) -> Ints:
        return super().samples_in(batches // self.repeats)

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{super().fingerprint()} {self.repeats}".encode()).hexdigest()
