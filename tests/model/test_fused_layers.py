"""Fused layers keep less for the backward pass, change no result, and step aside for what they do not know."""

import copy
import pickle
import traceback
from functools import partial
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from axo_core import AxolotlTrainer
from axo_core.batch.host import _COPY, on_host, remember_host_copies
from axo_core.model.patches import fused_layers
from tests import reference
from tests.checkpoint.jobs import fork
from tests.parallel.engines import engine
from tests.parallel.steps import step_error
from tests.sweep.families import family_model
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.training import make_trainer, one_step, with_lora

ROWS = token_rows([31, 3, 9, 20, 2, 7])
PACKED = {"sample_packing": True, "max_seq_length": 80}
LOSS = partial(reference.token_loss, rows=ROWS)


def loaded(folder, family, **sizes):
    """`from_pretrained` turns Hub kernels on, and those reset a norm's `forward`."""
    tiny_model(family, **sizes).save_pretrained(folder / "model")
    return AutoModelForCausalLM.from_pretrained(folder / "model")


def kept_bytes(trainer):
    model, kept = trainer.model.train(), {}
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = trainer.compute_loss(model, next(iter(trainer.get_train_dataloader())))
    assert loss.requires_grad
    return sum(size for address, size in kept.items() if address not in weights)


@pytest.mark.slow_except("llama-False", "gemma3_text-True")
@pytest.mark.parametrize(
    ("family", "lora"), [("llama", False), ("llama", True), ("qwen3", True), ("gemma3_text", True)]
)
def test_a_third_less_is_kept(tmp_path, family, lora):
    model = loaded(tmp_path, family, intermediate_size=96, num_hidden_layers=6, head_dim=8)
    model = with_lora(model) if lora else model
    fused, own = (kept_bytes(make_trainer(tmp_path, model, ROWS, **PACKED, fused_layers=on)) for on in (None, False))
    assert fused <= 0.65 * own


@pytest.mark.slow_except(
    "kept-llama", "kept-phi3", "reentrant-qwen2", "reentrant-olmo2", "recomputed-gemma3_text", "recomputed-qwen3_moe"
)
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "phi3", "olmo2", "qwen3_moe"])
@pytest.mark.parametrize("recomputed", [None, True, False], ids=["kept", "reentrant", "recomputed"])
def test_a_step_is_exact(tmp_path, family, recomputed):
    model = family_model(family) if recomputed else with_lora(family_model(family))
    if recomputed:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    options = {"fused_layers": True, "activation_checkpointing": recomputed is False, **PACKED}
    assert step_error(tmp_path, model, ROWS, LOSS, **options) < 1e-5


def gradients(folder, make, **options):
    return [
        one_step(make_trainer(folder, make(), ROWS, **PACKED, fused_layers=on, **options))[0] for on in (True, False)
    ]


@pytest.mark.parametrize("recomputed", [False, True])
def test_lora_dropout_draws_what_peft_draws(tmp_path, recomputed):
    found = gradients(tmp_path, lambda: with_lora(tiny_model(), lora_dropout=0.3), activation_checkpointing=recomputed)
    assert reference.relative_error(*found) < 1e-5


def test_autocast_is_no_worse(tmp_path):
    alone = reference.reference_copy(with_lora(tiny_model("qwen3")))
    expected = reference.gradients(alone, LOSS(alone))
    found = gradients(tmp_path, lambda: with_lora(tiny_model("qwen3")), bf16=True)
    fused, own = (reference.relative_error(each, expected) for each in found)
    assert 1e-4 < fused < 1.1 * own


def test_a_4_bit_base(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # where a probe would repack it
    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "model")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def make():
        return with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "model", quantization_config=config))

    assert reference.relative_error(*gradients(tmp_path, make)) < 1e-4


def sharded_4_bit_gradients(folder):
    """With and without fused layers, and with and without checkpointing."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32)
    found = []
    for fused, checkpointing in ((False, False), (True, False), (True, True)):
        with engine("fsdp2") as options:
            model = with_lora(AutoModelForCausalLM.from_pretrained(folder / "model", quantization_config=config))
            options |= {"fused_layers": fused, "activation_checkpointing": checkpointing}
            trainer = make_trainer(folder, model, ROWS, **PACKED, **options)
            with mock.patch.object(fused_layers, "_dequantised", wraps=fused_layers._dequantised) as dequantise:
                shards, _ = one_step(trainer)
            assert dequantise.called == fused
            found.append({name: shard.full_tensor() for name, shard in shards.items()})
    return [reference.relative_error(each, found[0]) for each in found[1:]]


def test_a_4_bit_base_is_fused_under_fsdp2(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "model")
    assert max(fork(sharded_4_bit_gradients, tmp_path, ranks=2)[0]) < 1e-4


def errors_on_ranks(folder, engine):
    options = {"fused_layers": True, "sample_packing": True, "max_seq_length": 32}
    return [
        step_error(folder, model, ROWS, LOSS, engine, **options) for model in (tiny_model(), with_lora(tiny_model()))
    ]


@pytest.mark.slow_except("fsdp2")
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_two_ranks(tmp_path, engine):
    assert max(fork(errors_on_ranks, tmp_path, engine, ranks=2)[0]) < 1e-5


def hooked():
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, output: 2 * output)
    return model


def clamped():
    model = tiny_model()
    model.model.layers[0].mlp.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-7, 7))
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (hooked, "its Linear has a hook"),
        (clamped, "its LlamaMLP is not a plain gated MLP"),
        (partial(tiny_model, hidden_act="relu"), "its LlamaMLP is not a plain gated MLP"),
        (lambda: with_lora(tiny_model(), use_dora=True), "not plain LoRA"),
    ],
)
def test_anything_else_keeps_its_own_code(tmp_path, make, reason, caplog):
    assert step_error(tmp_path, make(), ROWS, LOSS, **PACKED) < 1e-5
    assert reason in caplog.text
    with pytest.raises(ValueError, match=f"fused_layers=True.*{reason}"):
        make_trainer(tmp_path, make(), ROWS, fused_layers=True)


def test_a_hook_that_comes_later_is_honoured(tmp_path):
    trainer = make_trainer(tmp_path, model := tiny_model(), ROWS, **PACKED)
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, output: 2 * output)
    model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, x: 2 * x[0])
    alone = reference.reference_copy(hooked())
    alone.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, x: 2 * x[0])
    assert reference.relative_error(one_step(trainer)[0], reference.gradients(alone, LOSS(alone))) < 1e-5


def test_names_stay_and_a_copy_uses_its_own_weights(tmp_path):
    make_trainer(tmp_path, model := tiny_model(), ROWS, **PACKED).train()
    assert list(model.state_dict()) == list(tiny_model().state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.train()(input_ids=torch.tensor([[3, 4, 5]])).logits.sum().backward()
        assert all(weight.grad is not None for weight in other.parameters())
        assert all(weight.grad is None for weight in model.parameters())


def test_a_model_that_is_left_in_training_mode_runs_in_inference_mode(tmp_path):
    make_trainer(tmp_path, model := with_lora(tiny_model()), ROWS).train()
    plain, ids = with_lora(tiny_model()), torch.tensor([ROWS[0]["input_ids"]])
    plain.load_state_dict(model.state_dict())
    assert model.training
    with torch.inference_mode():
        torch.testing.assert_close(model(input_ids=ids).logits, plain(input_ids=ids).logits)


def test_an_evaluation_in_inference_mode_leaves_the_layers_fused(tmp_path):
    trainer = make_trainer(tmp_path, model := tiny_model(), ROWS)
    with torch.inference_mode():
        loss = trainer.evaluate(ROWS)["eval_loss"]
    assert loss == pytest.approx(LOSS(tiny_model()).item(), rel=1e-5)
    trainer.train()
    assert trainer._runner.scorer(model).capabilities.fused_layers.reason is None


def test_recomputation_stops_before_the_last_matmul(tmp_path):
    def operations(**options):
        trainer = make_trainer(tmp_path, with_lora(tiny_model()), ROWS, **PACKED, **options)
        calls = []

        class Count(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                calls.extend(x for x in args if "mm" in str(function) and getattr(x, "shape", 0) == (48, 32))
                return function(*args, **(kwargs or {}))

        with Count():
            trainer.train()
        return len(calls)

    assert operations(activation_checkpointing=True) == operations() > 0


class Syncs(TorchFunctionMode, TrainerCallback):
    """Counts our reads of tensors in step 2. On a CPU, a tensor's numpy view stands for a host copy that it has."""

    READS = ("item", "tolist", "cpu", "nonzero", "allclose", "equal", "unique")
    READS += ("__bool__", "__int__", "__float__", "__index__")

    def __init__(self):
        super().__init__()
        self.places, self.counts = [], False

    def on_step_end(self, args, state, control, **kwargs):
        self.counts = state.global_step == 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.counts and getattr(function, "__name__", "") in self.READS:
            caller = traceback.extract_stack(limit=2)[0]
            is_loading = "/batch/" in caller.filename and caller.name != "on_host"
            self.places += [f"{caller.filename}:{caller.lineno}"] * ("/axo_" in caller.filename and not is_loading)
        return function(*args, **(kwargs or {}))


@pytest.mark.slow_except("sft-default", "dpo-packed", "distill-default")
@pytest.mark.parametrize("layout", [PACKED, {"per_device_train_batch_size": 3}], ids=["packed", "default"])
@pytest.mark.parametrize("objective", ["sft", "dpo", "distill"])
def test_a_step_that_does_not_log_has_at_most_two_host_syncs(tmp_path, objective, layout):
    rows = pair_rows([(9, 7, 3)] * 40) if objective == "dpo" else ROWS * 9
    parts = {"callbacks": [syncs := Syncs()], "teacher_model": tiny_model() if objective == "distill" else None}
    options = {"objective": objective, "max_steps": 3, "gradient_accumulation_steps": 3, "logging_steps": 50}
    trainer = make_trainer(tmp_path, with_lora(tiny_model()), rows, trainer_options=parts, **layout, **options)
    with syncs:
        trainer.train()
    assert len(syncs.places) <= 2, syncs.places


@pytest.mark.slow_except("packed")
@pytest.mark.parametrize(
    "layout", [PACKED, {}, {"fused_loss": True, "padding_free": False}], ids=["packed", "default", "padded"]
)
def test_the_guards_around_a_subclass_add_no_host_sync(tmp_path, layout):
    class Own(AxolotlTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return -self.token_logprobs(model, inputs).sum() / num_items_in_batch

    def count(cls):
        options = {"max_steps": 3, "gradient_accumulation_steps": 3, "logging_steps": 50, **layout}
        trainer = make_trainer(tmp_path, tiny_model(), ROWS * 9, cls, {"callbacks": [syncs := Syncs()]}, **options)
        with syncs:
            trainer.train()
        return syncs.places

    assert count(Own) == count(AxolotlTrainer)


def test_a_host_copy_serves_until_its_tensor_is_written_to():
    ids = torch.empty(1, 3, dtype=torch.long, device="meta")
    setattr(ids, _COPY, (host := torch.tensor([[1, 2, 3]]), ids._version))
    assert on_host({"input_ids": ids})["input_ids"] is host
    ids[0, 0] = 5
    with pytest.raises(NotImplementedError, match="meta"):  # so it has tried to fetch the tensor
        on_host({"input_ids": ids})


@torch.inference_mode()
def test_inference_mode_keeps_no_host_copy():
    ids = torch.tensor([[1, 2, 3]])
    remember_host_copies({"input_ids": ids}, {"input_ids": (moved := ids.to("meta"))})
    assert not hasattr(moved, _COPY)
