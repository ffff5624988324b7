"""One optimizer step's gradient under any engine, read off the weights, to compare with the float64 reference."""

import torch

from tests import reference
from tests.checkpoint.runs import _whole
from tests.parallel.engines import engine, in_use
from tests.training import make_trainer

_RATE = 64.0  # so that the update is far above the rounding of the weights


def step_error(folder, model, rows, loss_of, name="ddp", trainer_options=None, **options):
    """The relative error of a step over all `rows`. `loss_of(model)` is the same loss on a float64 copy."""
    alone = reference.reference_copy(model).train()
    with reference.only_float64():
        loss = loss_of(alone)
        expected = reference.gradients(alone, loss)
    start = {key: p.detach().double() for key, p in model.named_parameters() if p.requires_grad}
    parts = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": _RATE}), **(trainer_options or {})}
    with engine(name) as chosen:
        options = {"learning_rate": _RATE, "max_grad_norm": 1e9, "gradient_accumulation_steps": 16, **options}
        trainer = make_trainer(folder, model, rows, trainer_options=parts, **chosen, **options)
        trainer.train()
        assert trainer.state.global_step == 1
        assert trainer.args.world_size == 1 or in_use(trainer) == name
        end = {key.replace("._checkpoint_wrapped_module", ""): _whole(p) for key, p in model.named_parameters()}
    assert abs(trainer.state.log_history[0]["loss"] - loss.item()) < 1e-5 * max(1, abs(loss.item()))
    return reference.relative_error({key: (start[key] - end[key]) / _RATE for key in start}, expected)
