"""Sequence parallelism: consecutive ranks load the same rows, and each runs the model on its share of their tokens."""

from dataclasses import dataclass
from typing import Any

from transformers import Trainer

from axo_core.options import option
from axo_core.parallel.ranks import Ranks, sequence_group
from axo_core.parallel.schemes import choose_scheme


@dataclass
class SequenceParallelOptions:
    """The arguments that `SequenceParallelMixin` reads."""

    sequence_parallel_degree: int = option(1, "Consecutive ranks that share each row.")
    sequence_parallel_scheme: str = option(
        "auto", "`ulysses` deals heads to ranks, `allgather` gathers keys; `auto` moves the fewest bytes."
    )


class SequenceParallelMixin(Trainer):
    """Tells which ranks share a row. It needs AxolotlTrainer's loaders and loss, which shard each packed batch."""

    _sequence_scheme = "allgather"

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
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        self._sequence_scheme = choose_scheme(scheme, degree, heads, key_heads)
        sequence_group(degree)  # all ranks make it together

    @property
    def _ranks(self) -> Ranks:
        args = self.args
        return Ranks(args.process_index, args.world_size, self.get_cp_size(), self.get_tp_size(), self._sequence_scheme)

    @property
    def _sequence_degree(self) -> int:
        return getattr(self.args, "sequence_parallel_degree", 1)

    def get_cp_size(self) -> int:
        return self._sequence_degree if self._sequence_degree > 1 else super().get_cp_size()
