"""Finds code of the user's inside a model. It would notice another layout, missing logits or a probe's pass."""

from torch import nn

from axo_core.model.hooks import is_users_function, users_global_hooks, users_hooks
from axo_core.model.watch import Snapshot


def find_users_code(model: nn.Module) -> str | None:
    """Names a hook, or a `forward` or a loss function that no known library has written, if there is any."""
    if any(users_global_hooks()):
        return "a hook on all modules"
    modules = list(model.modules())
    for cls in dict.fromkeys(type(module) for module in modules):
        if is_users_function(cls.forward):
            return f"the forward of {cls.__name__}"
    losses = (vars(module).get("_loss_function") for module in modules)
    if any(map(is_users_function, filter(None, losses))):
        return "the model's loss_function"
    return next((f"a hook on {type(module).__name__}" for module in modules if any(users_hooks(module))), None)


class KnownUsersCode:
    """What was last found in one model, so that its modules are not searched at each step."""

    found: str | None = None
    is_on_any_rank = False
    _snapshot: Snapshot | None = None

    def update(self, model: nn.Module) -> None:
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot, self.found = Snapshot(model.modules()), find_users_code(model)
