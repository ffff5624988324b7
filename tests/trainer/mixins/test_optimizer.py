import inspect

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import HfArgumentParser, Trainer
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from axo_core import OptimizerMixin, OptimizerOptions
from tests.optim.trainers import HOSTS, Arguments, build, logged, weights
from tests.tiny import tiny_model

OWN_RATES = {"embedding_lr_scale": 0.25, "lr_groups": [{"name": "top", "modules": ["layers.1"], "lr": 0.03}]}
EXPECTED = {"default": 0.01, "embeddings": 0.0025, "top": 0.03}


def group_of(name):
    return "top" if ".1." in name else "embeddings" if "embed" in name or "head" in name else "default"


def by_hand(model, optimizer_cls, weight_decay, **kwargs):
    """The optimizer that `OWN_RATES` describes, with a group for each parameter."""
    groups = [
        {
            "params": [parameter],
            "lr": EXPECTED[group_of(name)],
            "weight_decay": weight_decay if name.endswith("proj.weight") else 0.0,
        }
        for name, parameter in model.named_parameters()
    ]
    return optimizer_cls(groups, **kwargs)


def assert_trains_as(trainer, tmp_path, optimizer_cls, host="Trainer", **kwargs):
    model = tiny_model()
    optimizer = by_hand(model, optimizer_cls, trainer.args.weight_decay, **kwargs)
    stock = build(tmp_path, None, host=host, model=model, trainer_kwargs={"optimizers": (optimizer, None)})
    stock.train()
    trainer.train()
    torch.testing.assert_close(weights(trainer.model), weights(model), atol=1e-6, rtol=0)
    for name, rate in EXPECTED.items():
        assert logged(trainer, f"learning_rate/{name}") == pytest.approx([rate, rate / 2])
    assert logged(trainer, "learning_rate") == pytest.approx([0.01, 0.005])


@pytest.mark.parametrize("host", HOSTS)
def test_alone_on_each_trainer(tmp_path, host):
    trainer = build(tmp_path, OptimizerMixin, OptimizerOptions, host, optim="sgd", weight_decay=0.1, **OWN_RATES)
    assert_trains_as(trainer, tmp_path, torch.optim.SGD, host)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "adamw_bnb_8bit"])
def test_any_optim(tmp_path, optim):
    trainer = build(tmp_path, optim=optim, weight_decay=0.1, **OWN_RATES)
    optimizer_cls, kwargs = Trainer.get_optimizer_cls_and_kwargs(trainer.args)
    if "8bit" in optim:  # the Trainer keeps the embeddings' state in 32 bits, so only the rates can be compared
        trainer.train()
        assert {g["name"]: g["initial_lr"] for g in trainer.optimizer.param_groups} == EXPECTED
        assert trainer.optimizer.state[trainer.model.model.embed_tokens.weight]["state1"].dtype == torch.float32
        assert trainer.optimizer.state[trainer.model.lm_head.weight]["state1"].dtype == torch.uint8
    else:
        assert_trains_as(trainer, tmp_path, optimizer_cls, **kwargs)


def test_optimizer_cls_and_kwargs_gives_the_base_rate_and_is_left_as_it_was(tmp_path):
    given = (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9})
    trainer = build(tmp_path, trainer_kwargs={"optimizer_cls_and_kwargs": given}, learning_rate=7.0, **OWN_RATES)
    assert_trains_as(trainer, tmp_path, torch.optim.SGD, momentum=0.9)
    assert trainer.optimizer_cls_and_kwargs == (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9})


def test_an_optimizers_own_groups_keep_their_settings(tmp_path):
    """GaLore and APOLLO hand the Trainer their groups in this way."""
    model = tiny_model()
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    given = (torch.optim.Adagrad, {"params": [{"params": vectors}, {"params": matrices, "rank": 4}]})
    trainer = build(tmp_path, model=model, trainer_kwargs={"optimizer_cls_and_kwargs": given}, **OWN_RATES)
    assert_trains_as(trainer, tmp_path, torch.optim.Adagrad)
    assert all(("rank" in g) == (p.ndim == 2) for g in trainer.optimizer.param_groups for p in g["params"])


def test_a_layer_wise_optimizer_gets_the_rates(tmp_path):
    model = tiny_model()
    each = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}
    given = (LayerWiseDummyOptimizer, {"optimizer_dict": each, "lr": 0.01})
    trainer = build(tmp_path, model=model, trainer_kwargs={"optimizer_cls_and_kwargs": given}, **OWN_RATES)
    trainer.train()
    assert all(each[p].param_groups[0]["lr"] == EXPECTED[group_of(name)] for name, p in model.named_parameters())
    assert logged(trainer, "learning_rate/top")[0] == 0.03


def test_without_options_it_is_the_stock_trainer(tmp_path):
    ours, stock = build(tmp_path, weight_decay=0.1), build(tmp_path, None, weight_decay=0.1)
    ours.train()
    stock.train()
    torch.testing.assert_close(weights(ours.model), weights(stock.model), atol=0, rtol=0)
    assert ours.optimizer.state_dict()["param_groups"] == stock.optimizer.state_dict()["param_groups"]
    assert ours.state.log_history[0] == stock.state.log_history[0]


def test_loraplus_keeps_the_weight_decay(tmp_path):
    def one_step(**options):
        torch.manual_seed(0)
        model = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
        before = weights(model)
        build(tmp_path, model=model, optim="sgd", max_steps=1, **options).train()
        return before, {name: p.detach() - before[name] for name, p in model.named_parameters() if p.requires_grad}

    before, plain = one_step()
    _, moved = one_step(loraplus_lr_ratio=16, weight_decay=0.1)
    assert len(moved) == 4
    for name, change in moved.items():
        expected = (16 if "lora_B" in name else 1) * (plain[name] - 0.01 * 0.1 * before[name])
        torch.testing.assert_close(change, expected, atol=1e-6, rtol=0)


def test_an_optimizer_that_cannot_take_the_groups_is_refused(tmp_path):
    class Factory:
        def __call__(self, model):
            return torch.optim.SGD(model.parameters())

    model = tiny_model()
    with_rates = {"params": [{"params": list(model.parameters()), "lr": 1.0}]}
    for given, message in [
        ({"optimizers": (torch.optim.SGD(model.parameters()), None)}, "optimizer passed in `optimizers`"),
        ({"optimizer_cls_and_kwargs": (Factory, {})}, "embedding_lr would have no effect on Factory"),
        ({"optimizer_cls_and_kwargs": (torch.optim.SGD, with_rates)}, "Set the rates in one place"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(tmp_path, model=model, trainer_kwargs=given, embedding_lr=0.1).train()


def test_groups_from_a_command_line(tmp_path):
    argv = ["--output_dir", str(tmp_path), "--lr_groups", '[{"name": "top", "modules": ["layers.1"], "lr": 3e-2}]']
    (args,) = HfArgumentParser(Arguments).parse_args_into_dataclasses([*argv, "--use_cpu"])
    optimizer = OptimizerMixin(tiny_model(), args).create_optimizer()
    assert {g["name"]: g["lr"] for g in optimizer.param_groups} == {"default": args.learning_rate, "top": 0.03}


def test_upstream_hooks():
    assert list(inspect.signature(Trainer.create_optimizer).parameters) == ["self", "model"]
    assert list(inspect.signature(Trainer.log).parameters) == ["self", "logs", "start_time"]
