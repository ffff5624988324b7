"""Hybrids: state-space, gated-delta and convolution layers keep packed samples apart."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers.models.lfm2 import modeling_lfm2

from axo_core import PackedCollator, enable_packing
from axo_core.attention.segments import Segments
from axo_core.model.gradient_checkpointing import use_non_reentrant_checkpointing
from axo_core.model.patches.mixers import Mixer, plan_buckets
from tests import reference
from tests.checkpoint.jobs import fork
from tests.parallel.steps import step_error
from tests.sweep.checks import with_default_lora
from tests.sweep.families import family_model
from tests.tiny import pair_rows, token_rows
from tests.training import make_trainer

HYBRIDS = ["bamba", "qwen3_next", "lfm2"]
PREFIX = list(range(20, 32))
# Lengths far enough apart to need several calls, and a prefix for two of them to share.
ROWS = token_rows([130, 5, 9, 70, 2]) + [
    {"input_ids": PREFIX + row["input_ids"], "labels": [-100] * 12 + row["labels"]} for row in token_rows([4, 11], 1)
]
PAIRS = pair_rows([(40, 90, 3), (1, 2, 9), (12, 1, 1)])
TASKS = {
    "sft": (ROWS, partial(reference.token_loss, rows=ROWS), {}),
    "orpo": (PAIRS, lambda model: reference.orpo_terms(model, PAIRS, 0.7)["loss"], {"orpo_alpha": 0.7}),
}
RECOMPUTED = {"activation_checkpointing": True}


def error(folder, family, task, lora=False, engine="ddp", **options):
    rows, loss, own = TASKS[task]
    model = (with_default_lora if lora else family_model)(family)
    return step_error(folder, model, rows, loss, engine, sample_packing=True, max_seq_length=160, **own, **options)


@pytest.mark.slow_except("accumulated-qwen3_next-sft", "LoRA, recomputed-bamba-orpo", "two rows, recomputed-lfm2-*")
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora": True, **RECOMPUTED},
        {"per_device_train_batch_size": 2, "multipack_real_batches": True, **RECOMPUTED},
    ],
    ids=["accumulated", "LoRA, recomputed", "two rows, recomputed"],
)
def test_a_step_equals_each_sequence_alone(tmp_path, family, task, options):
    assert error(tmp_path, family, task, **options) < 1e-5


@pytest.mark.parametrize("family", ["mamba", "falcon", "deepseek_v32"])
def test_reentrant_checkpointing_of_layers_that_get_no_keywords_or_use_their_own_attention(tmp_path, family):
    model = family_model(family)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert step_error(tmp_path, model, ROWS, TASKS["sft"][1], sample_packing=True, max_seq_length=160) < 1e-5


def errors_on_ranks(folder, family, engine):
    if engine == "ddp":
        return [error(folder, family, task, task == "orpo", **RECOMPUTED) for task in TASKS]
    return [error(folder, family, "orpo", engine=engine)]


@pytest.mark.slow_except("lfm2-ddp")
@pytest.mark.parametrize(
    ("family", "engine"), [*product(HYBRIDS, ["ddp"]), *product(["lfm2", "deepseek_v32"], ["fsdp2", "zero3"])]
)
def test_two_ranks(tmp_path, family, engine):
    for found in fork(errors_on_ranks, tmp_path, family, engine, ranks=2):
        assert all(value < 1e-5 for value in found), found


def split_a_mixer(folder):
    with pytest.raises(ValueError, match="split by sequence parallelism: its MambaMixer layers need each sample whole"):
        make_trainer(folder, family_model("mamba"), ROWS, sequence_parallel_degree=2)


def test_sequence_parallelism_is_refused(tmp_path):
    fork(split_a_mixer, tmp_path, ranks=2)


@pytest.mark.slow_except("lfm2")
@pytest.mark.parametrize("family", HYBRIDS)
def test_generate_is_unchanged_after_packed_training(tmp_path, family):
    model, stock = family_model(family), family_model(family)
    make_trainer(tmp_path, model, ROWS, sample_packing=True, max_seq_length=160, **RECOMPUTED).train()
    stock.load_state_dict(model.state_dict())
    ids = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]])
    options = {"attention_mask": (ids != 0).long(), "max_new_tokens": 6, "do_sample": False, "use_cache": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    assert torch.equal(*(torch.stack(each.eval().generate(ids, **options).logits) for each in (model, stock)))


def test_two_batches_before_one_backward_pass_are_each_recomputed_with_their_own_layout():
    model, parts = family_model("mamba").train(), (token_rows([9, 4]), token_rows([4, 9], 1))
    alone = reference.reference_copy(model)
    expected = reference.gradients(alone, sum(reference.token_loss(alone, rows) for rows in parts))
    enable_packing(model).gradient_checkpointing_enable()
    loss = sum(model(**PackedCollator()(rows)).loss for rows in parts)
    assert reference.relative_error(reference.gradients(model, loss), expected) < 1e-5


def test_checkpointing_that_a_packed_call_has_wrapped_serves_padded_calls_copies_and_a_change_of_kind():
    model, rows = family_model("mamba").train(), token_rows([9, 4])
    alone = reference.reference_copy(model)
    expected = [reference.gradients(alone, reference.token_loss(alone, each)) for each in (rows, rows[:1])]
    enable_packing(model).gradient_checkpointing_enable({"use_reentrant": True})
    layer, functions = model.backbone.layers[0], []
    for _ in range(2):
        model(**PackedCollator()(rows))
        functions.append(layer._gradient_checkpointing_func)
    assert functions[0] is functions[1]
    assert functions[0].keywords["use_reentrant"] is True

    use_non_reentrant_checkpointing(model)
    assert layer._gradient_checkpointing_func.keywords["use_reentrant"] is False
    model(**PackedCollator()(rows))
    plain = {name: torch.tensor([rows[0][name]]) for name in ("input_ids", "labels")}
    for each in (model, copy.deepcopy(model)):
        for batch, gradient in zip((PackedCollator()(rows), plain), expected, strict=True):
            each.zero_grad()
            assert reference.relative_error(reference.gradients(each, each(**batch).loss), gradient) < 1e-5


def test_recomputation_that_would_lose_the_layout_is_an_error():
    model = enable_packing(family_model("mamba").train())
    layer = model.backbone.layers[0]
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    with pytest.raises(ValueError, match="MambaMixer is recomputed without its packed batch's layout"):
        model(**PackedCollator()(ROWS)).loss.backward()


@pytest.mark.parametrize(("lengths", "trains"), [([7, 9], False), ([16], True)], ids=["evaluated", "one sample"])
def test_a_plain_row_that_is_as_long_as_the_last_packed_one_is_recomputed(lengths, trains):
    model, rows = family_model("lfm2").train(), token_rows([16])
    alone = reference.reference_copy(model)
    enable_packing(model).gradient_checkpointing_enable()
    with torch.set_grad_enabled(trains):
        assert model(**PackedCollator()(token_rows(lengths))).logits.shape[:2] == (1, 16)
    loss = model(**{name: torch.tensor([values]) for name, values in rows[0].items()}).loss
    expected = reference.gradients(alone, reference.token_loss(alone, rows))
    assert reference.relative_error(reference.gradients(model, loss), expected) < 1e-5


def test_a_batch_trains_after_a_call_in_inference_mode():
    rows, alone = ROWS[1:3], reference.reference_copy(family_model("lfm2"))
    model, batch = enable_packing(family_model("lfm2")), PackedCollator()(rows)
    with torch.inference_mode():
        model(**batch)
    expected = reference.gradients(alone, reference.token_loss(alone, rows))
    assert reference.relative_error(reference.gradients(model, model(**batch).loss), expected) < 1e-5


def assert_isolated(model, **more):
    with torch.no_grad():
        expected = torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits[0] for row in ROWS])
        assert torch.allclose(model(**PackedCollator()(ROWS) | more).logits[0], expected, atol=2e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_isolated_too_and_a_cache_does_not_leak(clone):
    assert_isolated(clone(enable_packing(family_model("lfm2").eval())), use_cache=True)


def test_a_convolution_that_starts_at_zero_is_isolated_once_it_has_learnt():
    model = family_model("lfm2").eval()
    weights = copy.deepcopy(model.state_dict())
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):
            torch.nn.init.zeros_(module.weight)
    enable_packing(model)(**PackedCollator()(ROWS))
    model.load_state_dict(weights)
    assert_isolated(model)


@pytest.mark.parametrize("honours", [True, False])
def test_a_variable_length_kernel_is_used_only_if_it_isolates(monkeypatch, honours):
    plain, rows_seen = modeling_lfm2.causal_conv1d_forward, []

    def kernel(convolution, states, *args, seq_idx=None, **kwargs):
        rows_seen.append((len(states), seq_idx is not None))
        sizes = seq_idx[0].bincount().tolist() if honours and seq_idx is not None else states.shape[-1]
        return torch.cat([plain(convolution, part, *args) for part in states.split(sizes, -1)], -1)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_forward", kernel)
    model = enable_packing(family_model("lfm2").eval())
    assert_isolated(model)
    rows_seen.clear()
    model(**PackedCollator()(ROWS))
    assert (rows_seen == [(1, True)] * 2) == honours


def test_samples_of_similar_length_share_a_call():
    buckets = plan_buckets(Segments([10, 500, 12, 480, 1]).blocks, 96, torch.device("cpu"))
    assert [tuple(rows.shape) for rows in buckets.rows] == [(2, 500), (3, 12)]
    assert torch.cat([rows.flatten() for rows in buckets.rows])[buckets.back].tolist() == list(range(1003))


@pytest.mark.parametrize("samples", [200, 2000])
def test_on_an_accelerator_a_mixer_is_called_at_most_eight_times(samples):
    lengths = torch.empty(samples).log_normal_(5.5, 0.8, generator=torch.Generator().manual_seed(0)).ceil().long()
    segments, shapes = Segments(lengths.tolist()), []
    module = torch.nn.Identity()
    module.forward = lambda hidden: shapes.append(hidden.shape[:2]) or hidden
    Mixer(module, SimpleNamespace(call=SimpleNamespace(segments=segments), is_unpacked=False, unpacked=nullcontext))
    module(torch.empty(1, segments.tokens, 4, device="meta"))
    assert len(shapes) <= 8
    assert sum(rows for rows, _ in shapes) == samples
    assert sum(shape.numel() for shape in shapes) < 1.3 * segments.tokens


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_mixers_stay_isolated_when_hub_kernels_reset_their_forward(tmp_path, family, monkeypatch):
    """As after `from_pretrained`, where each change of mode does so."""
    model = family_model(family).eval()
    mixer = next(each for each in model.modules() if hasattr(each, "conv1d"))
    monkeypatch.setattr(type(mixer), "kernel_layer_name", "Mixer", raising=False)
    model.set_use_kernels(True)
    options = {"sample_packing": True, "max_seq_length": 160, **RECOMPUTED}
    assert step_error(tmp_path, model, ROWS, TASKS["sft"][1], **options) < 1e-5
