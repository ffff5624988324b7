import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

from axo_core import PackedCollator, enable_packing
from tests.tiny import tiny_model, token_rows
from tests.training import with_lora

ROWS = token_rows([14, 9, 3, 20])
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": {},
    "gemma3_text": {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"sliding_window": 12},
    "gpt_neox": {},
    "olmo2": {},
    "mixtral": EXPERTS,
    # These windows and this chunk are longer than the probe's samples, and reach attention only through the mask.
    "phimoe": {**EXPERTS, "sliding_window": 12},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        "use_sliding_window": True,
        "sliding_window": 12,
    },
    "llama4_text": {**EXPERTS, "head_dim": 8, "intermediate_size_mlp": 32, "attention_chunk_size": 12},
    "gpt_oss": {**EXPERTS, "head_dim": 8, "sliding_window": 12},
}


def logits_alone(model, rows=ROWS):
    with torch.no_grad():
        return torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits[0] for row in rows])


def assert_isolated(model, batch, expected):
    with torch.no_grad():
        logits = model(**batch).logits
    real = PackedCollator()([ROWS])["sample_ids"] >= 0 if "sample_ids" not in batch else batch["sample_ids"] >= 0
    assert torch.allclose(logits[:, : real.shape[1]][real], expected, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_logits_equal_each_sample_alone(family):
    model = tiny_model(family, **FAMILIES[family]).eval()
    expected = logits_alone(model)
    assert enable_packing(model) is model
    assert_isolated(model, PackedCollator()([ROWS]), expected)
    assert_isolated(model, PackedCollator()([ROWS[:1], ROWS[1:]]), expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_a_stock_model_isolates_a_packed_batch_too(family, attention):
    model = tiny_model(family, attn_implementation=attention).eval()
    assert_isolated(model, PackedCollator()([ROWS[:1], ROWS[1:]]), logits_alone(model))


@pytest.mark.parametrize("keys", [None, ("input_ids", "position_ids")], ids=["whole batch", "positions alone"])
@pytest.mark.parametrize("extra", ["nothing", "mask", "cache"])
def test_neither_a_mask_of_ones_nor_a_cache_leaks(keys, extra):
    model = enable_packing(tiny_model().eval())
    batch = PackedCollator()([ROWS])
    batch = {key: batch[key] for key in keys or batch}
    batch |= {"mask": {"attention_mask": torch.ones_like(batch["input_ids"])}, "cache": {"use_cache": True}}.get(
        extra, {}
    )
    assert_isolated(model, batch, logits_alone(model))


def test_restarting_positions_isolate_in_a_padded_row():
    model = enable_packing(tiny_model().eval())
    batch = PackedCollator()([ROWS])
    padded = {key: torch.nn.functional.pad(batch[key], (0, 5)) for key in ("input_ids", "position_ids")}
    assert_isolated(model, {**padded, "attention_mask": (torch.arange(51) < 46)[None].long()}, logits_alone(model))


def test_a_mask_that_hides_packed_tokens_is_refused():
    batch = PackedCollator()([ROWS])
    with pytest.raises(ValueError, match="attention_mask"):
        enable_packing(tiny_model())(**batch, attention_mask=batch["position_ids"].clamp(max=1))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_other_calls_are_bit_for_bit_as_before(family, attention):
    stock = tiny_model(family, attn_implementation=attention).eval()
    model = enable_packing(copy.deepcopy(stock))
    model(**PackedCollator()([ROWS]))
    ids = torch.tensor([[0, 0, 0, 5, 6, 7], [8, 9, 10, 11, 12, 13]])
    padded = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    assert torch.equal(model(**padded).logits, stock(**padded).logits)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert torch.equal(*(torch.stack(m.generate(**padded, **options).logits) for m in (model, stock)))
    assert model.config._attn_implementation == attention


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_a_packed_call_that_fails_leaves_the_model_usable(fault):
    def fail(*_):
        raise fault

    model = enable_packing(tiny_model().eval())
    expected = logits_alone(model)
    with model.model.layers[1].register_forward_hook(fail), torch.no_grad(), pytest.raises(fault):
        model(**PackedCollator()([ROWS]))
    assert torch.equal(logits_alone(model), expected)


def test_the_probe_leaves_weights_modes_and_random_state():
    model = tiny_model(attention_dropout=0.5).train()
    model.model.layers[0].eval()
    weights, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    state = torch.get_rng_state()
    enable_packing(enable_packing(model))
    assert torch.equal(state, torch.get_rng_state())
    assert modes == [module.training for module in model.modules()]
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), with_lora])
def test_a_copy_or_a_wrapper_still_packs(clone):
    model = clone(enable_packing(tiny_model())).eval()
    assert_isolated(model, {**PackedCollator()([ROWS]), "use_cache": True}, logits_alone(model))


def test_a_saved_model_knows_nothing_of_this_package(tmp_path):
    model = enable_packing(tiny_model())
    model(**PackedCollator()([ROWS]))
    model.save_pretrained(tmp_path / "packed")
    tiny_model().save_pretrained(tmp_path / "stock")
    assert {f.name: f.read_bytes() for f in (tmp_path / "packed").iterdir()} == {
        f.name: f.read_bytes() for f in (tmp_path / "stock").iterdir()
    }
    assert torch.equal(logits_alone(AutoModelForCausalLM.from_pretrained(tmp_path / "packed")), logits_alone(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_pass_the_probe(dtype):
    model = enable_packing(tiny_model().to(dtype))
    assert model(**PackedCollator()([ROWS])).logits.dtype == dtype


def with_hidden_convolution(dtype=torch.float32):
    model = tiny_model().to(dtype)
    model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden + hidden.cumsum(1))
    return model


def with_position_bias():
    model = tiny_model()
    add = lambda _, args, kwargs: (args, {**kwargs, "sparsity_pattern": torch.ones(1)})  # noqa: E731
    model.model.layers[1].self_attn.register_forward_pre_hook(add, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("build", "name", "cause"),
    [
        (lambda: tiny_model("bloom"), "BloomForCausalLM", "registry"),
        (with_hidden_convolution, "LlamaForCausalLM", "differ from its logits alone"),
        (lambda: with_hidden_convolution(torch.bfloat16), "LlamaForCausalLM", "differ from its logits alone"),
        (with_position_bias, "LlamaForCausalLM", "sparsity_pattern"),
    ],
)
def test_a_model_that_would_leak_is_refused_by_name_and_left_as_it_was(build, name, cause):
    model = build().eval()
    before = logits_alone(model)
    with pytest.raises(ValueError, match=f"{name} cannot take packed batches: .*{cause}.*sample_packing=False"):
        enable_packing(model)
    assert torch.equal(logits_alone(model), before)


def test_rules_that_start_past_the_probe_are_refused_when_a_batch_reaches_them():
    scaled = tiny_model("llama4_text", **FAMILIES["llama4_text"], floor_scale=40)
    with pytest.raises(ValueError, match="from 40 tokens on"):
        enable_packing(scaled)(**PackedCollator()([ROWS]))
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    stretched = enable_packing(tiny_model(rope_parameters=rope, max_position_embeddings=16).eval())
    assert_isolated(stretched, PackedCollator()([ROWS[:3]]), logits_alone(stretched, ROWS[:3]))
    with pytest.raises(ValueError, match="rotary frequencies"):
        stretched(**PackedCollator()([ROWS]))
