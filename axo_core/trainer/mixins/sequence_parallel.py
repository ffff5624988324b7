"""Sequence parallelism: consecutive ranks load the same rows, and each runs the model on its share of their tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from axo_core.batch.prefix_sharing import share_real_tokens
from axo_core.batch.targets import targets_of
from axo_core.options import option
from axo_core.parallel.groups import sequence_group
from axo_core.parallel.schemes import choose_scheme
from axo_core.parallel.sharding import shard_batch


@dataclass
class SequenceParallelOptions:
    sequence_parallel_degree: int = option(1, "Consecutive ranks that share each row.")
    sequence_parallel_scheme: str = option(
        "auto", "`ulysses` deals heads to ranks, `allgather` gathers keys; `auto` moves the fewest bytes."
    )


class SequenceParallelMixin(Trainer):
    """Shards each packed batch after its items are counted. It needs AxolotlTrainer's loaders and loss."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        degree = self._sequence_degree
        if degree == 1:
            return
        if not hasattr(self, "token_logprobs"):
            raise ValueError("sequence_parallel_degree needs packed batches. Subclass AxolotlTrainer to use it.")
        if self.args.world_size % degree:
            raise ValueError(
                f"sequence_parallel_degree={degree} does not divide the {self.args.world_size} rank(s) of this job. "
                f"Launch a multiple of {degree}, as in: torchrun --nproc-per-node {degree} ..."
            )
        if self.compute_loss_func is not None:
            raise ValueError(
                "compute_loss_func shifts labels itself, which it cannot do on the part of a row that "
                "sequence_parallel_degree leaves a rank. Override compute_loss and use inputs['shift_labels']."
            )
        model: Any = self.model
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", degree)  # a model without any is refused by its probe
        scheme = getattr(self.args, "sequence_parallel_scheme", "auto")
        self._sequence_scheme = choose_scheme(
            scheme, degree, heads, getattr(config, "num_key_value_heads", None) or heads
        )
        self._sequence_group = sequence_group(degree)

    @property
    def _sequence_degree(self) -> int:
        return getattr(self.args, "sequence_parallel_degree", 1)

    def get_cp_size(self) -> int:
        return self._sequence_degree if self._sequence_degree > 1 else super().get_cp_size()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._sequence_degree > 1 and any("segments" not in batch for batch in batches):
            raise ValueError(
                "sequence_parallel_degree needs packed batches. Build the loader with _prepare_dataloader."
            )
        return [self._shard(batch) for batch in batches], items

    def _shard(self, batch: Any) -> Any:
        if self._sequence_degree == 1 or "segments" not in batch:
            return batch
        tree = share_real_tokens(batch) if batch["segments"].is_tree else None
        whole = {**batch, "shift_labels": targets_of(batch)}
        return shard_batch(whole, self._sequence_group, self._sequence_scheme, tree)
