"""The trained model as it was at the start of a run, which is a preference objective's reference."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from axo_core.checkpoint.tensors import local_part
from axo_core.model.watch import Snapshot


class StartingWeights:
    """A copy of this rank's part of each weight that is trained, or has been. `engine` is what wraps the model."""

    def __init__(self, model: nn.Module) -> None:
        self.copies: dict[nn.Parameter, Tensor] = {}
        self._copy_trained(model, None)

    def follow(self, model: nn.Module, engine: object) -> None:
        """Before each step: a weight that has been unfrozen since the last one still has its starting value."""
        if any(weight.requires_grad for weight in self._frozen):
            self._copy_trained(model, engine)

    @contextmanager
    def restored(self, model: nn.Module, engine: object) -> Iterator[None]:
        self._exchange(model, engine)
        try:
            yield
        finally:
            self._exchange(model, engine)

    def _copy_trained(self, model: nn.Module, engine: object) -> None:
        release_gathered(model, engine)
        others = [weight for weight in model.parameters() if weight not in self.copies]
        self.copies |= {weight: local_part(weight).clone() for weight in others if weight.requires_grad}
        self._frozen = [weight for weight in others if not weight.requires_grad]

    def _exchange(self, model: nn.Module, engine: object) -> None:
        release_gathered(model, engine)
        for weight, other in self.copies.items():
            current = local_part(weight)
            if current.shape == other.shape:  # or it has been resized, and the model will not pass for the reference
                self.copies[weight] = current.clone()
                current.copy_(other)


def release_gathered(model: nn.Module, engine: object) -> None:
    """Drop the whole weights that a forward pass leaves under FSDP2 and ZeRO 3."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    if hasattr(engine, "empty_partition_cache"):
        engine.empty_partition_cache()


class Unchanged:
    """Whether nothing has touched a model, but for the weights of which `start` has copies. It has no host sync."""

    def __init__(self, model: nn.Module, start: StartingWeights | None) -> None:
        self._snapshot: Snapshot | None = Snapshot(model.modules())
        release_gathered(model, None)
        self._weights = [weight for weight in model.parameters() if start is None or weight not in start.copies]
        self._versions = [weight._version for weight in self._weights]

    def doubt(self) -> None:
        self._snapshot = None

    def holds(self) -> bool:
        return self._snapshot is not None and self._snapshot.is_current() and not self.has_other_weights()

    def has_other_weights(self) -> bool:
        return [weight._version for weight in self._weights] != self._versions
