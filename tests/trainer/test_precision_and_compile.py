from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from axo_core import AxolotlTrainer
from tests import reference
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.training import Gradients, make_trainer, one_step, with_lora

TASKS = {
    "sft": (token_rows([14, 3, 9, 20]), {}, reference.token_loss),
    "orpo": (
        pair_rows([(9, 7, 3), (3, 10, 11)]),
        {"orpo_alpha": 0.5},
        lambda *args: reference.orpo_terms(*args, 0.5)["loss"],
    ),
}
PACKED = {"sample_packing": True, "max_seq_length": 24}
WIDE = {"hidden_size": 128, "intermediate_size": 256}


def error_of_a_step(folder, task, shape=(), **options):
    rows, objective, loss = TASKS[task]
    model = tiny_model(**dict(shape), initializer_range=0.05)
    alone = reference.reference_copy(model)
    options = {**PACKED, **objective, "gradient_accumulation_steps": 4, **options}
    trainer = make_trainer(folder, model, rows, **options)
    found = one_step(trainer)[0]
    return reference.relative_error(found, reference.gradients(alone, loss(alone, rows))), trainer


@pytest.mark.filterwarnings("error:.*(falls back|full logits|failed its check)")
@pytest.mark.parametrize("task", TASKS)
def test_bf16(tmp_path, task):
    assert 1e-4 < error_of_a_step(tmp_path, task, WIDE, bf16=True)[0] < 3e-2


@pytest.mark.parametrize("saved", ["lm_head", "embed_tokens", "norm"])
def test_float32_modules_on_a_bf16_base(tmp_path, saved):
    rows, _, loss = TASKS["sft"]
    model = with_lora(tiny_model(initializer_range=0.05).bfloat16(), modules_to_save=[saved])
    for parameter in model.parameters():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    alone = reference.reference_copy(model)
    found = one_step(make_trainer(tmp_path, model, rows, **PACKED, gradient_accumulation_steps=4, bf16=True))[0]
    assert reference.relative_error(found, reference.gradients(alone, loss(alone, rows))) < 5e-2


class Emulating(AxolotlTrainer):
    def additional_accelerator_args(self, fp8=None, **kwargs):
        settings = super().additional_accelerator_args(fp8, **kwargs)
        (recipe,) = settings["kwargs_handlers"]
        recipe.config = replace(recipe.config, emulate=True)
        return settings


@pytest.mark.parametrize("task", TASKS)
def test_fp8(tmp_path, task):
    error, trainer = error_of_a_step(tmp_path, task, WIDE, fp8=True, cls=Emulating)
    assert 3e-2 < error < 0.3
    assert type(trainer.model.model.layers[0].mlp.up_proj).__name__ == "Float8Linear"
    assert type(trainer.model.lm_head) is torch.nn.Linear


def test_fp8_on_a_device_without_it(tmp_path):
    with pytest.raises(ValueError, match=r"fp8 needs a GPU of compute capability 8\.9"):
        make_trainer(tmp_path, tiny_model(), fp8=True)


@pytest.mark.slow_except("orpo")
@pytest.mark.parametrize("options", [{}, {"orpo_alpha": 0.5, "activation_checkpointing": True}], ids=["sft", "orpo"])
def test_changing_batches_cause_a_bounded_number_of_compilations(tmp_path, monkeypatch, options):
    sizes = [2 + (7 * i) % 19 for i in range(40)]
    rows = pair_rows([(1 + n // 3, n // 2, 1 + n % 5) for n in sizes]) if options else token_rows(sizes)
    counter, counts = CompileCounter(), []
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **settings: compile_(model, **{**settings, "backend": counter}))
    torch._dynamo.reset()

    class Counting(Gradients):
        def on_step_end(self, *_, **__):
            counts.append(counter.frame_count)

    runs = []
    for compiled in (False, True):
        layout = {
            "sample_packing": True,
            "max_seq_length": 32,
            "sample_packing_sequentially": True,
            "learning_rate": 0.0,
        }
        trainer = make_trainer(
            tmp_path, tiny_model(num_hidden_layers=3), rows, torch_compile=compiled, **layout, **options
        )
        trainer.add_callback(recorder := Counting())
        counts.clear()
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            trainer.train()
        runs.append(recorder.steps)
    assert len(counts) > 14
    assert 0 < counts[-1] <= 10, counts
    assert all(reference.relative_error(found, expected) < 1e-5 for expected, found in zip(*runs, strict=True))
