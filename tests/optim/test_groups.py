from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from axo_core.optim.groups import Rates, assign_rates
from tests.tiny import tiny_model


def rates_of(model, **options):
    """The rate of each trainable parameter by name, where the base rate is 1."""
    assigned = assign_rates(model, Rates(SimpleNamespace(**options)), 1.0)
    return {name: assigned[p] for name, p in model.named_parameters() if p.requires_grad}


def named(rates, group):
    return {name for name, rate in rates.items() if rate.name == group}


def group(name, *modules, lr=0.5):
    return {"name": name, "modules": list(modules), "lr": lr}


def lora(**config):
    return get_peft_model(tiny_model(), LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"], **config}))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (tiny_model, {"model.embed_tokens.weight", "lm_head.weight"}),
        (lambda: tiny_model(tie_word_embeddings=True), {"model.embed_tokens.weight"}),
        (lambda: tiny_model("gpt2"), {"transformer.wte.weight"}),
        (
            lambda: lora(modules_to_save=["embed_tokens", "lm_head", "model.norm"]),
            {f"base_model.model.{name}.modules_to_save.default.weight" for name in ("model.embed_tokens", "lm_head")},
        ),
    ],
)
def test_embeddings_are_found_by_role_and_not_decayed(model, expected):
    rates = rates_of(model(), embedding_lr_scale=0.25)
    assert named(rates, "embeddings") == expected
    assert all((rate.lr, rate.decays) == ((0.25, False) if n in expected else (1, True)) for n, rate in rates.items())


def test_modules_match_whole_parts():
    rates = rates_of(tiny_model(num_hidden_layers=12), lr_groups=[group("one", "layers.1")])
    assert {name.split(".")[2] for name in named(rates, "one")} == {"1"}
    assert len(named(rates, "one")) == 9


def test_a_tied_weight_answers_to_both_names():
    rates = rates_of(tiny_model(tie_word_embeddings=True), lr_groups=[group("head", "lm_head")])
    assert named(rates, "head") == {"model.embed_tokens.weight"}


def test_wrappers_do_not_hide_a_name():
    model = tiny_model()
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    assert len(named(rates_of(model, lr_groups=[group("mlp", "layers.1.mlp")]), "mlp")) == 3


def test_all_options_together():
    model = lora(target_modules=["q_proj", "up_proj", "embed_tokens"], modules_to_save=["lm_head"])
    groups = [group("first", "layers.0.mlp", lr=0.1), group("mlp", "mlp", "lm_head")]
    rates = rates_of(model, embedding_lr=0.3, lr_groups=groups, loraplus_lr_ratio=16, loraplus_lr_embedding=0.02)
    expected = {
        "model.embed_tokens.lora_embedding_A.default": ("lora_embeddings", 0.02),
        "model.embed_tokens.lora_embedding_B.default": ("lora_embeddings", 0.02),
        "lm_head.modules_to_save.default.weight": ("embeddings", 0.3),
        "model.layers.0.self_attn.q_proj.lora_A.default.weight": ("default", 1),
        "model.layers.0.self_attn.q_proj.lora_B.default.weight": ("lora_B", 16),
        "model.layers.0.mlp.up_proj.lora_A.default.weight": ("first", 0.1),
        "model.layers.0.mlp.up_proj.lora_B.default.weight": ("first/lora_B", 1.6),
        "model.layers.1.mlp.up_proj.lora_B.default.weight": ("mlp/lora_B", 8),
    }
    found = {name.removeprefix("base_model.model."): (rate.name, rate.lr) for name, rate in rates.items()}
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (tiny_model, {"lr_groups": [group("a", "q_proj", "proj")]}, "'proj' in the lr_groups entry 'a'.*q_proj"),
        (lora, {"lr_groups": [group("frozen", "k_proj")]}, "matches no trainable parameter"),
        (tiny_model, {"lr_groups": [group("a", "mlp"), group("b", "up_proj")]}, "entry 'b' has no effect"),
        (tiny_model, {"lr_groups": [group("a", "lm_head")], "embedding_lr": 1}, "entry 'a' has no effect"),
        (lora, {"embedding_lr_scale": 2}, "embedding_lr_scale has no effect.*modules_to_save"),
        (lambda: torch.nn.Linear(2, 2), {"embedding_lr": 2}, "embedding_lr has no effect"),
        (tiny_model, {"loraplus_lr_ratio": 16}, "no trainable LoRA B matrix"),
    ],
)
def test_an_option_that_reaches_nothing_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        rates_of(model(), **options)
