"""A MoE resumes bit for bit into a fresh model under every engine, and loads its best model."""

import pytest
import torch
from transformers import TrainerCallback

from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import FIRST_IS_BEST, FirstIsBest, _whole, assert_continues, axolotl_trainer, train
from tests.parallel.engines import engine, in_use
from tests.sweep.families import family_model
from tests.training import with_lora

BEST = {**FIRST_IS_BEST, "max_steps": 3}


def make(kind, seed):
    if kind == "full":
        return family_model("qwen3_moe", seed, num_hidden_layers=2)
    model = with_lora(family_model("qwen3_moe", num_hidden_layers=2), seed)
    if kind == "a trained norm beside LoRA":
        model.get_base_model().model.norm.weight.requires_grad_().data += seed
    return model


class LastWeights(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights = {name: _whole(p).tolist() for name, p in model.named_parameters() if p.requires_grad}


def run(folder, name, kind, seed, resume=None, **more):
    with engine(name.removesuffix(" sharded")) as options:
        if name.endswith("sharded"):
            options["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"
        model, last = make(kind, seed), LastWeights()
        trainer = axolotl_trainer(folder, model=model, callbacks=[last, FirstIsBest()], **BEST | options | more)
        record = train(trainer, resume)
        assert in_use(trainer) == name.split()[0]
        evaluated = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert trainer.evaluate()["eval_loss"] == evaluated[0] != evaluated[-1]
        record.weights = last.weights
    return record


def resume_in_every_way(folder, name, kind):
    unbroken, checkpoint = run(folder / kind, name, kind, 0), folder / kind / "checkpoint-1"
    assert_continues(run(folder / kind / "resumed", name, kind, 1, checkpoint), unbroken, 1)
    if kind == "full":
        slower = run(folder / "slower", name, kind, 1, checkpoint, learning_rate=0.003)
        assert [slower.logs[step]["learning_rate"] for step in (2, 3)] == pytest.approx([0.002, 0.001])
    if kind == "a trained norm beside LoRA":
        with pytest.raises(ValueError, match=r"does not train, these of its tensors: \S*norm\.weight"):
            run(folder / "other", name, "lora", 1, checkpoint)


@pytest.mark.slow_except("ddp-lora", "fsdp2-full", "zero3-a trained norm*")
@pytest.mark.parametrize("kind", ["full", "lora", "a trained norm beside LoRA"])
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp2 sharded", "zero3"])
def test_resume_and_best_model(tmp_path, name, kind):
    if name == "zero3":
        pytest.importorskip("deepspeed")
    fork(resume_in_every_way, tmp_path, name, kind, ranks=2)


def resume_without_optimizer_state(folder):
    for name in ("fsdp2", "fsdp2 sharded"):
        unbroken, saved = run(folder / name, name, "full", 0, optim="sgd"), folder / name / "checkpoint-1"
        assert_continues(run(folder / name / "resumed", name, "full", 1, saved, optim="sgd"), unbroken, 1)
    slower = run(folder / "slower", name, "full", 1, saved, optim="sgd", learning_rate=0.003)
    assert [slower.logs[step]["learning_rate"] for step in (2, 3)] == pytest.approx([0.002, 0.001])


def test_fsdp_resumes_with_plain_sgd(tmp_path):
    fork(resume_without_optimizer_state, tmp_path, ranks=2)


def rates_of_deepspeeds_own(folder):
    rates = []
    for rate, resume in ((0.01, None), (0.002, folder / "checkpoint-2")):
        with engine("zero2") as options:
            options["deepspeed"]["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
            warmup = {"warmup_min_lr": 0, "warmup_max_lr": "auto", "warmup_num_steps": 2}
            options["deepspeed"]["scheduler"] = {"type": "WarmupLR", "params": warmup}
            trainer = axolotl_trainer(folder, max_steps=4, learning_rate=rate, warmup_steps=2, **options)

            class Rates(TrainerCallback):
                def on_step_begin(self, args, state, control, optimizer, **kwargs):
                    rates.append(optimizer.param_groups[0]["lr"])

            trainer.add_callback(Rates())
            trainer.train(resume)
    return rates


def test_a_new_rate_reaches_deepspeeds_own_optimizer_and_scheduler(tmp_path):
    pytest.importorskip("deepspeed")
    assert fork(rates_of_deepspeeds_own, tmp_path, ranks=2)[0][2:] == [0.01, 0.01, 0.002, 0.002]


def gradients_between_micro_batches(folder):
    held = []

    class Look(TrainerCallback):
        def on_substep_end(self, args, state, control, model, **kwargs):
            grad = model.model.layers[0].mlp.up_proj.weight.grad
            held.append(isinstance(grad, torch.distributed.tensor.DTensor) and grad.to_local().numel() / grad.numel())

    with engine("fsdp2") as options:
        axolotl_trainer(folder, callbacks=[Look()], max_steps=1, gradient_accumulation_steps=3, **options).train()
    return held


def test_fsdp_keeps_gradients_sharded_while_it_accumulates(tmp_path):
    assert fork(gradients_between_micro_batches, tmp_path, ranks=2) == [[0.5, 0.5]] * 2


def compilations_under_zero_3(folder):
    for packed in (True, False):
        with engine("zero3") as options:
            layout = {"sample_packing": packed, "torch_compile_backend": "eager", "max_steps": 2}
            with pytest.warns(UserWarning, match="torch_compile is off for this run"):
                trainer = axolotl_trainer(folder, **layout, **options)
            trainer.train()
    return torch._dynamo.utils.counters["frames"]["total"]


def test_torch_compile_steps_aside_under_zero_3(tmp_path):
    pytest.importorskip("deepspeed")
    assert fork(compilations_under_zero_3, tmp_path, ranks=2) == [0, 0]
