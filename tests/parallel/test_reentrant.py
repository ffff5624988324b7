"""DDP trains LoRA under reentrant checkpointing, however that was turned on."""

import os

import torch

from tests import reference
from tests.checkpoint.jobs import fork
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer, one_step, with_lora

ROWS = token_rows([14, 3, 9, 20])
REENTRANT = {"use_reentrant": True}


def gradients_of_each_way(folder):
    found = []
    for by_argument in (True, False):
        model = with_lora(tiny_model())
        options = {"activation_checkpointing": True, "activation_checkpointing_kwargs": REENTRANT}
        if not by_argument:
            model.activation_checkpointing_enable(REENTRANT)
            options = {}
        layout = {"gradient_accumulation_steps": 2, "sample_packing": by_argument, "max_seq_length": 20}
        gradients, _ = one_step(make_trainer(folder / os.environ["RANK"], model, ROWS, **options, **layout))
        found.append({name: gradient.tolist() for name, gradient in gradients.items()})
    return found


def test_the_gradient_is_exact(tmp_path):
    alone = reference.reference_copy(with_lora(tiny_model()))
    expected = reference.gradients(alone, reference.token_loss(alone, ROWS))
    for found in fork(gradients_of_each_way, tmp_path, ranks=2)[0]:
        gradients = {name: torch.tensor(values, dtype=torch.float64) for name, values in found.items()}
        torch.testing.assert_close(gradients, expected, atol=1e-6, rtol=1e-4)
