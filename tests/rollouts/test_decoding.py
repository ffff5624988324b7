"""`generate` against a full forward pass of each completion alone."""

import copy
import random
import re
from itertools import chain

import numpy as np
import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig, TrainerCallback

from axo_core.rollouts.decoding import prefix_cache
from axo_core.rollouts.decoding.decoders import SharedPrefixDecoder
from tests.rollouts.full_pass import PROMPTS, SHOTS, STOPS, decoder_of, logits_alone, sample, token_ids_of, worst_error
from tests.sweep.families import family_model
from tests.tiny import tiny_config, tiny_model, token_rows
from tests.training import make_trainer, with_lora

SHARED, PADDED, OWN = "SharedPrefixDecoder", "LeftPaddedDecoder", "OwnCacheDecoder"
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def hybrid():
    return tiny_model("lfm2", layer_types=["conv", "full_attention"])


MODELS = {
    "dense": (tiny_model, SHARED),
    "LoRA with dropout": (lambda: with_lora(tiny_model(), lora_dropout=0.5, lora_alpha=6).train(), SHARED),
    "LoRA on the head": (lambda: with_lora(tiny_model(), target_modules=["q_proj", "lm_head"]), SHARED),
    "DoRA": (lambda: with_lora(tiny_model(), use_dora=True), SHARED),
    "LoRA beside biases": (lambda: with_lora(family_model("qwen2")), SHARED),
    "a window that the probe does not reach": (lambda: tiny_model("mistral", sliding_window=20), SHARED),
    "windows and soft-caps": (lambda: tiny_model("gemma2", attn_implementation="eager"), SHARED),
    "chunks": (lambda: family_model("llama4_text", attention_chunk_size=5), SHARED),
    "sinks": (lambda: family_model("gpt_oss"), SHARED),
    "latent attention and experts": (lambda: family_model("deepseek_v3"), SHARED),
    "learned positions": (lambda: tiny_model("gpt2"), SHARED),
    "beside a vision tower": (lambda: family_model("gemma3"), SHARED),
    "a hybrid": (hybrid, PADDED),
    "a cache whose rows are fixed": (lambda: family_model("minimax"), "FixedBatchDecoder"),
    "attention scaled by the place": (lambda: family_model("llama4_text", floor_scale=20), OWN),
}


@pytest.mark.parametrize("name", MODELS)
def test_log_probabilities_are_those_of_a_full_pass(name):
    build, decoder = MODELS[name]
    model = build()
    groups = sample(model, temperature=0.7, top_p=0.9)
    assert decoder_of(model) == decoder
    assert worst_error(model, PROMPTS, groups, temperature=0.7) < 1e-4
    assert len({len(completion.token_ids) for group in groups for completion in group}) > 3


@pytest.mark.parametrize("name", ["windows and soft-caps", "chunks", "dense"])
def test_the_tree_may_be_read_in_many_pieces(name, monkeypatch):
    monkeypatch.setitem(prefix_cache._CALL_IN_PAIRS, "cpu", 0)
    model = MODELS[name][0]()
    assert worst_error(model, PROMPTS, sample(model)) < 1e-4
    assert decoder_of(model) == SHARED


def test_models_that_no_cache_serves_are_right_and_warn():
    rope = {**LONGROPE, "original_max_position_embeddings": 22}  # beyond the probe, and within the completions
    long_rope = tiny_model(rope_parameters=rope).eval()
    tuned = get_peft_model(tiny_model(), PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")).eval()
    for model in (long_rope, tuned):
        with pytest.warns(UserWarning, match="generates without a cache"):
            ((completion,), _) = sample(model, PROMPTS[:2], num_generations=1, stop_token_ids=[])
        for at, token in enumerate(completion.token_ids):
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([PROMPTS[0] + completion.token_ids[:at]])).logits[0, -1]
            assert completion.logprobs[at] == pytest.approx(float(logits.log_softmax(-1)[token]), abs=1e-4)


def test_lora_on_a_4_bit_base(tmp_path):
    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantised, device_map="cpu"))
    assert worst_error(model, PROMPTS, sample(model)) < 1e-4
    assert decoder_of(model) == SHARED


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(autocast):
    model = with_lora(tiny_model() if autocast else tiny_model().bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        groups = sample(model)
        assert decoder_of(model) == SHARED
    assert 1e-4 < worst_error(model.float(), PROMPTS, groups) < 0.06


def test_completions_end_at_the_models_own_stop_tokens_or_the_limit():
    model = tiny_model()
    model.generation_config.eos_token_id = STOPS
    unstopped, stopped = (list(chain(*sample(model, stop_token_ids=stops))) for stops in ([], None))
    for whole, completion in zip(unstopped, stopped, strict=True):
        ends = [at + 1 for at, token in enumerate(whole.token_ids) if token in STOPS]
        assert (len(whole.token_ids), whole.finished) == (12, False)
        assert (completion.token_ids, completion.finished) == (whole.token_ids[: min(ends, default=12)], bool(ends))
    assert {completion.finished for completion in stopped} == {True, False}


def test_greedy():
    model = tiny_model()
    groups = sample(model, temperature=0)
    for prompt, (first, *others) in zip(PROMPTS, groups, strict=True):
        assert logits_alone(model, prompt, first.token_ids).argmax(-1).tolist() == first.token_ids
        assert others == [first, first]
    assert worst_error(model, PROMPTS, groups) < 1e-4


@pytest.mark.parametrize("build", [tiny_model, hybrid])
def test_a_completion_does_not_depend_on_the_batch(build):
    model = build()
    expected = token_ids_of(sample(model))
    assert token_ids_of(sample(model, PROMPTS[::-1])) == expected[::-1]
    assert token_ids_of(sample(model, [PROMPTS[2], [*SHOTS, 7], PROMPTS[2]]))[::2] == [expected[2]] * 2
    assert token_ids_of(sample(model, num_generations=2)) == [group[:2] for group in expected]
    assert token_ids_of(sample(model, max_cached_tokens=1)) == expected
    reseeded = token_ids_of(sample(model, seed=[0, 1, 0, 2**70, -1]))
    assert [a == b for a, b in zip(reseeded, expected, strict=True)] == [True, False, True, False, False]
    assert len({tuple(tokens) for group in expected for tokens in group}) == 15


def test_each_prefix_is_computed_once_and_finished_sequences_leave():
    model, shapes = tiny_model(), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    decoder_of(model)
    shapes.clear()
    lengths = [len(completion.token_ids) for group in sample(model) for completion in group]
    prefixes = {tuple(prompt[: end + 1]) for prompt in PROMPTS for end in range(len(prompt))}
    assert shapes == [(1, len(prefixes)), *((sum(n > step for n in lengths), 1) for step in range(1, max(lengths)))]


@pytest.mark.parametrize("bound", [45, 100])
def test_the_cache_keeps_to_its_bound(monkeypatch, bound):
    model, held, prefill = tiny_model(), [], SharedPrefixDecoder.prefill
    expected = token_ids_of(sample(model))

    def measured(decoder):
        logits = prefill(decoder)
        layer = decoder.cache.layers[0]
        held.append(layer.tree_keys.shape[2] + layer.own_keys[:, 0, :, 0].numel())
        return logits

    monkeypatch.setattr(SharedPrefixDecoder, "prefill", measured)
    assert token_ids_of(sample(model, max_cached_tokens=bound)) == expected
    assert bound * 0.7 < max(held) <= bound


def test_it_is_probed_again_after_a_change():
    model = tiny_model()
    assert decoder_of(model) == SHARED
    assert decoder_of(copy.deepcopy(model)) == SHARED
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output.cumsum(1))
    with pytest.warns(UserWarning, match="without a cache.*differ from those of a full forward pass"):
        assert worst_error(model, PROMPTS, sample(model)) < 1e-4
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, output: output.flip(1))
    with pytest.raises(ValueError, match="cannot generate, even without a cache"):
        sample(model)


def test_it_follows_new_weights_and_disabled_adapters():
    model = with_lora(tiny_model())
    before = sample(model)
    with model.disable_adapter():
        assert token_ids_of(sample(model)) == token_ids_of(sample(tiny_model())) != token_ids_of(before)
    for weight in model.parameters():
        weight.data = weight.data * 1.5
    assert worst_error(model, PROMPTS, sample(model)) < 1e-4 < worst_error(model, PROMPTS, before)


def test_it_leaves_everything_as_it_was():
    model = with_lora(tiny_model(), lora_dropout=0.5).train()
    model.lm_head.eval()

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        modules = [(m.training, "forward" in vars(m), len(m._forward_pre_hooks)) for m in model.modules()]
        return generators, modules, [x.tolist() for x in model.parameters()], model.config._attn_implementation

    before = state()
    sample(model)
    assert state() == before


@pytest.mark.parametrize("build", [tiny_model, hybrid])
def test_between_the_steps_of_a_training_that_it_does_not_change(tmp_path, build):
    errors, plain = [], with_lora(build(), lora_dropout=0.1)

    class Sampling(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            plain.load_state_dict(model.state_dict())
            errors.append(worst_error(plain, PROMPTS, sample(model)))
            assert decoder_of(model) == decoder_of(plain)

    def train(*callbacks):
        model = with_lora(build(), lora_dropout=0.1)
        fast = {"sample_packing": True, "fused_loss": True, "fused_layers": True, "activation_checkpointing": True}
        parts = {"trainer_options": {"callbacks": list(callbacks)}, "max_seq_length": 16, "learning_rate": 0.01}
        make_trainer(tmp_path, model, token_rows([7, 9, 7, 9]), **fast, **parts).train()
        return [weight.tolist() for weight in model.parameters()]

    assert train(Sampling()) == train()
    assert len(errors) == 2
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["Hello"]}, "prompt 0 is 'Hello', and not a list of token ids"),
        ({"prompts": [5, 6]}, "prompt 0 is 5, and not a list"),
        ({"prompts": [[5], [1.5]]}, "prompt 1 is [1.5]"),
        ({"prompts": [[5], []]}, "prompt 1 is empty"),
        ({"prompts": [[5, -100]]}, "prompt 0 has the token id -100, but the model's ids are 0 to 263"),
        (
            {"prompts": [[5] * 1013]},
            "1,013 tokens, which leaves no room for 12 new ones in the model's context of 1,024",
        ),
        ({"stop_token_ids": [264]}, "stop_token_ids has the token id 264"),
        ({"num_generations": 0}, "num_generations is 0"),
        ({"max_new_tokens": 2.5}, "max_new_tokens is 2.5"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"temperature": None}, "temperature is None"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_k": -1}, "top_k is -1"),
        ({"seed": [1, 2]}, "seed has 2 entries for 5 prompts"),
        ({"seed": None}, "seed is None"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        sample(tiny_model(), **options)


def test_bad_models():
    with pytest.raises(ValueError, match="needs a causal language model"):
        sample(AutoModelForSequenceClassification.from_config(tiny_config()))
    for is_probed in (False, True):
        model = tiny_model()
        if is_probed:
            sample(model)
        model.model.norm.weight.data[0] = torch.nan
        with pytest.raises(ValueError, match="logits that are NaN"):
            sample(model)
        model.model.norm.weight.data[0] = 1
        assert decoder_of(model) == SHARED


def test_no_prompts_and_prompts_as_arrays():
    model = tiny_model()
    assert sample(model, []) == []
    assert sample(model, torch.tensor([SHOTS])) == sample(model, np.array([SHOTS])) == sample(model, [SHOTS])
