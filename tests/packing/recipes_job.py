"""Run on two ranks: both distributed examples, from the command line and against the reference."""

import io
import runpy
from contextlib import redirect_stdout

import torch
from accelerate import Accelerator

from axo_core import MultipackBatchSampler
from tests.paths import ROOT
from tests.reference import gradients, reference_copy, relative_error, token_loss
from tests.tiny import tiny_model, token_rows

TOKENS, EPOCHS, RATE = 16, 2, 0.1
# Three bins, so on two ranks the last step leaves one rank with nothing.
UNEVEN, MIXED = [16, 12, 15], [3, 9, 4, 12, 2, 7, 5, 16, 6, 8]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"sampler_{name}.py"))


def check(train, ranks):
    for lengths in (UNEVEN, MIXED):
        model, rows = tiny_model(), token_rows(lengths)
        reference, start = reference_copy(model), dict(reference_copy(model).named_parameters())
        losses = list(train(model, torch.optim.SGD(model.parameters(), RATE), rows, TOKENS, EPOCHS))
        sampler, expected = MultipackBatchSampler(lengths=lengths, batch_max_len=TOKENS, batch_size=ranks), []
        for batch in (batch for _ in range(EPOCHS) for batch in sampler):
            loss = token_loss(reference, [rows[index] for indices in batch for index in indices])
            expected.append(loss.item())
            for name, gradient in gradients(reference, loss).items():
                reference.get_parameter(name).data -= RATE * gradient
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
        moved, wanted = ({n: (p - start[n]).detach() for n, p in m.named_parameters()} for m in (model, reference))
        assert relative_error(moved, wanted) < 1e-4


def both_recipes(flags):
    """Returns what they printed."""
    ddp, accelerated = example("ddp"), example("accelerate")
    with redirect_stdout(io.StringIO()) as output:
        ddp["main"](flags)
        accelerated["main"](flags)
    check(ddp["train"], 2)
    accelerator = Accelerator(cpu=True)
    check(lambda *arguments: accelerated["train"](accelerator, *arguments), 2)
    accelerator.end_training()
    return output.getvalue()
