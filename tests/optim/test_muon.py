"""`optim="muon"` is torch's Muon for the hidden matrices and its AdamW for the rest."""

import copy

import pytest
import torch

from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import assert_continues, axolotl_trainer, train
from tests.heads.cases import PAIRS, classifier
from tests.parallel.engines import engine
from tests.tiny import tiny_model, token_rows
from tests.training import Gradients, make_trainer, with_lora

ROWS = token_rows([14, 3, 9, 20])


@pytest.mark.parametrize(
    ("family", "hidden"), [("llama", "_proj"), ("gpt2", ".c_"), ("qwen3_moe", ("_proj.", "mlp.gate."))]
)
def test_its_steps_are_torchs(tmp_path, family, hidden):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8} if "moe" in family else {}
    model, recorder = tiny_model(family, **experts), Gradients()
    twin = dict(copy.deepcopy(model).named_parameters())
    rates = {"learning_rate": 0.01, "weight_decay": 0.1, "embedding_lr": 0.003, "optim_args": "momentum=0.9"}
    trainer = make_trainer(tmp_path, model, ROWS, optim="muon", **rates)
    trainer.add_callback(recorder)
    trainer.train()

    marks = [hidden] if isinstance(hidden, str) else hidden
    matrices = [name for name, p in twin.items() if p.ndim == 2 and any(mark in name for mark in marks)]
    ends = [name for name in twin if any(word in name for word in ("embed_tokens", "wte", "lm_head"))]
    rest = [name for name in twin if name not in matrices + ends]
    groups = [{"params": [twin[name]], "weight_decay": 0.1 * (twin[name].ndim > 1)} for name in rest]
    optimizers = [
        torch.optim.Muon([twin[name] for name in matrices], 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([*groups, {"params": [twin[name] for name in ends], "lr": 0.003, "weight_decay": 0}], 0.01),
    ]
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: 1 - step / 4) for each in optimizers]
    for gradients in recorder.steps:
        for name, weight in twin.items():
            weight.grad = gradients[name]
        for each in (*optimizers, *schedules):
            each.step()
    assert len(recorder.steps) == 4
    assert [name for name, weight in model.named_parameters() if not weight.equal(twin[name])] == []


def test_a_scalar_head_goes_to_adamw(tmp_path):
    model, options = classifier(), {"objective": "reward", "optim": "muon"}
    groups = make_trainer(tmp_path, model, PAIRS, **options).create_optimizer().param_groups
    by_muon = {weight for group in groups if group["use_muon"] for weight in group["params"]}
    assert by_muon == {weight for name, weight in model.named_parameters() if "_proj" in name}
    with pytest.raises(ValueError, match="no hidden matrix is trained"):
        make_trainer(tmp_path, with_lora(classifier(), task_type="SEQ_CLS"), PAIRS, **options)


def unbroken_and_resumed(folder):
    unbroken = train(axolotl_trainer(folder, optim="muon", max_steps=4))
    return unbroken, train(axolotl_trainer(folder / "again", optim="muon", max_steps=4), str(folder / "checkpoint-2"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_agree_and_a_resume_is_bit_identical(tmp_path, ranks):
    results = fork(unbroken_and_resumed, tmp_path, ranks=ranks)
    for unbroken, resumed in results:
        assert_continues(resumed, unbroken, after=2)
        assert unbroken.weights == results[0][0].weights


def test_a_resume_refuses_another_optimizer(tmp_path):
    axolotl_trainer(tmp_path, optim="muon", max_steps=1).train()
    with pytest.raises(ValueError, match="optim"):
        axolotl_trainer(tmp_path, max_steps=2).train(True)


def refusals(folder):
    for name in ("fsdp2", "zero1", "zero3"):
        with engine(name) as options, pytest.raises(ValueError, match="needs whole matrices"):
            make_trainer(folder, tiny_model(), ROWS, optim="muon", **options)


def test_engines_that_shard_refuse_it(tmp_path):
    fork(refusals, tmp_path, ranks=2)


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match="no hidden matrix is trained"):
        make_trainer(tmp_path, with_lora(tiny_model()), ROWS, optim="muon")
    with pytest.raises(ValueError, match="Muon's optim_args are"):
        make_trainer(tmp_path, tiny_model(), ROWS, optim="muon", optim_args="beta=1")
