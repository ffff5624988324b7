"""What the mixins that make up AxolotlTrainer's core expect of each other, and two helpers that they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from transformers import Trainer

if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch import Tensor, nn

    from axo_core.model.scoring import SampleLoss, Scorer, Scores

    class TrainerParts(Trainer):
        """Declarations only: at run time a mixin's base is the stock Trainer."""

        args: Any
        model: Any
        _wants_logits: bool

        def store_metrics(
            self, metrics: Mapping[str, Any], train_eval: str = "train", weight: float | Tensor = 1
        ) -> None: ...
        def count_items(self, batch: Mapping[str, Any]) -> int | float | Tensor: ...
        def _create_dataloader_params(
            self, is_eval: bool = False, custom_batch_size: int | None = None
        ) -> dict[str, Any]: ...
        def _create_multipack_sampler(self, base_sampler: Any, dataset: Any) -> Any: ...
        def _get_bench_sampler(self, bench_dataset: Any) -> Any: ...
        def _packs(self, is_eval: bool) -> bool: ...
        def _fitted(self, dataset: Any, is_eval: bool) -> Any: ...
        def _collator(self, is_eval: bool) -> Any: ...
        def _bin_collator(self, dataset: Any, is_eval: bool, collator: Any = None) -> Any: ...
        def _padded_collator(self, collator: Any) -> Any: ...
        def _kept_columns(self, dataset: Any, collator: Any) -> tuple[Any, Any]: ...
        @property
        def _returns_mean(self) -> bool: ...
        def _divisor(self, given: Tensor | int | None, local: Tensor | int) -> Tensor | int: ...
        def _loss_of_step(self, items: Tensor | int | None, factor: int = 1) -> Any: ...
        def _counts(self, batch: Any) -> bool: ...
        def _check_model(self, model: nn.Module, batch: Any = None) -> None: ...
        def _scorer(self, model: nn.Module) -> Scorer: ...
        def _score(
            self,
            model: nn.Module,
            batch: Mapping[str, Any],
            reduce: bool,
            logits: bool = False,
            loss: SampleLoss | None = None,
        ) -> Scores: ...
        def _shard(self, batch: Any) -> Any: ...
        def _sum_over_row(self, values: Tensor) -> Tensor: ...
        def _stream_dataloader(self, dataset: Any, is_eval: bool, custom_batch_size: int | None = None) -> Any: ...

else:
    TrainerParts = Trainer

_ABSENT = object()


@contextmanager
def shadowed(owner: object, **values: Any) -> Iterator[None]:
    """Give one object other attributes for a while. Its class, and so `super()`, is untouched."""
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


def is_overridden(trainer: object, base: type, name: str) -> bool:
    """Whether a subclass or the instance has replaced the method that `base` defines."""
    return name in vars(trainer) or getattr(type(trainer), name) is not getattr(base, name)
