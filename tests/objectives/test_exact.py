"""Every objective's loss and gradient, in every layout, against each sequence alone in float64."""

import pytest
import torch

from axo_core import sequence_objective
from tests import reference
from tests.checkpoint.jobs import fork
from tests.objectives import formulas
from tests.parallel.steps import step_error
from tests.sweep.families import family_model
from tests.tiny import VOCAB, group_rows, pair_rows, tiny_model, token_rows
from tests.training import make_trainer, with_lora

PAIRS = pair_rows([(5, 7, 3), (1, 2, 9), (12, 1, 1), (3, 10, 11), (8, 4, 6)])
GROUPS = group_rows([(5, 7, 3, 2, 9), (1, 2, 9), (12, 1), (9, 10, 11, 20), (8, 4, 6)])
ROWS = token_rows([31, 3, 9, 20, 2, 7])
_RANDOM = torch.Generator().manual_seed(0)
TOP_K = [
    row
    | {
        "teacher_token_ids": torch.rand(len(row["labels"]), VOCAB, generator=_RANDOM).topk(5).indices.tolist(),
        "teacher_logprobs": (-5 * torch.rand(len(row["labels"]), 5, generator=_RANDOM)).tolist(),
    }
    for row in ROWS
]


@sequence_objective(reference=True)
def listwise(r):
    rewards = ((r.logp - r.ref_logp) / r.num_tokens.clamp(min=1)).masked_fill(~r.mask, -1e9)
    return -(r.score.masked_fill(~r.mask, -1e9).softmax(1) * rewards.log_softmax(1)).sum(1), {"k": r.mask.sum(1)}


# name: the objective, its rows, the keyword of its second model, and its arguments
TASKS = {
    "dpo": ("dpo", PAIRS, "ref_model", {"dpo_label_smoothing": 0.1, "dpo_nll_weight": 0.2}),
    "hinge": ("dpo", PAIRS, "ref_model", {"dpo_loss_type": "hinge", "dpo_beta": 1.0}),
    "ipo": ("dpo", PAIRS, "ref_model", {"dpo_loss_type": "ipo", "dpo_beta": 0.5}),
    "simpo": ("simpo", PAIRS, None, {"simpo_gamma": 0.3}),
    "listwise": ("listwise", GROUPS, "ref_model", {}),
    "forward": ("distill", ROWS, "teacher_model", {}),
    "reverse": ("distill", ROWS, "teacher_model", {"distill_divergence": "reverse_kl", "distill_alpha": 1.0}),
    "jsd": ("distill", ROWS, "teacher_model", {"distill_divergence": "jsd", "distill_temperature": 2.0}),
    "top k": ("distill", TOP_K, None, {"distill_temperature": 1.5, "distill_alpha": 0.8}),
}
MAIN = ["dpo", "simpo", "listwise", "jsd", "top k"]
PACKED = {"sample_packing": True, "max_seq_length": 32}


def error(folder, task, model=None, other=None, engine="ddp", **layout):
    name, rows, keyword, options = TASKS[task]
    model = model or tiny_model()
    other = keyword and (other or tiny_model("gemma2", seed=1, hidden_size=24, attn_implementation="eager"))
    wide = other and reference.reference_copy(other).requires_grad_(False).eval()
    keywords = {keyword: other} if keyword else {}
    (keywords if name == "listwise" else layout)["objective"] = listwise if name == "listwise" else name

    def loss(alone):
        return getattr(formulas, name)(alone, wide, rows, **options)

    return step_error(folder, model, rows, loss, engine, keywords, **options, **layout)


@pytest.mark.slow_except(
    "packed-*", "default-dpo", "default-forward", "padded-simpo", "padded-top k", "on logits-listwise", "on logits-jsd"
)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "layout",
    [
        {"per_device_train_batch_size": 2},
        {"per_device_train_batch_size": 2, "padding_free": False},
        PACKED,
        {"per_device_train_batch_size": 4, "fused_loss": False},
    ],
    ids=["default", "padded", "packed", "on logits"],
)
def test_a_step_equals_each_sequence_alone(tmp_path, task, layout):
    assert error(tmp_path, task, **layout) < 1e-5


@pytest.mark.slow_except("dpo", "jsd")
@pytest.mark.parametrize("task", MAIN)
def test_with_lora_on_the_head_and_recomputation(tmp_path, task):
    model = with_lora(tiny_model(), target_modules=["q_proj", "up_proj", "lm_head"])
    assert error(tmp_path, task, model, activation_checkpointing=True, **PACKED) < 1e-5


@pytest.mark.slow_except("qwen3_next-dpo", "qwen3_moe-jsd", "gpt2-top k")
@pytest.mark.parametrize("task", MAIN)
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_moe", "gpt2"])
def test_other_families(tmp_path, task, family):
    assert error(tmp_path, task, family_model(family), family_model("bamba", 1), **PACKED) < 1e-5


@pytest.mark.slow_except("dpo", "jsd")
@pytest.mark.parametrize("task", MAIN)
def test_models_that_cannot_be_packed(tmp_path, task):
    assert error(tmp_path, task, family_model("bloom"), family_model("bloom", 1), per_device_train_batch_size=3) < 1e-5


@pytest.mark.parametrize("task", ["dpo", "forward"])
def test_a_second_model_that_cannot_be_packed_beside_one_that_is(tmp_path, task):
    assert error(tmp_path, task, other=family_model("bloom"), **PACKED) < 1e-5


def errors_on_ranks(folder, engine, task):
    layouts = {"packed": PACKED, "default": {}, "split": {**PACKED, "sequence_parallel_degree": 2}}
    chosen = layouts if engine == "ddp" else ["packed"]
    return {name: error(folder, task, engine=engine, **layouts[name]) for name in chosen}


@pytest.mark.slow_except("ddp-listwise", "fsdp2-dpo")
@pytest.mark.parametrize("task", MAIN)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
def test_two_ranks(tmp_path, engine, task):
    if engine == "zero3":
        pytest.importorskip("deepspeed")
    for errors in fork(errors_on_ranks, tmp_path, engine, task, ranks=2):
        assert max(errors.values()) < 1e-5, errors


@pytest.mark.slow_except("default-dpo", "packed-simpo", "packed-listwise", "default-jsd", "packed-top k")
@pytest.mark.parametrize("task", MAIN)
@pytest.mark.parametrize("layout", [{"per_device_eval_batch_size": 4}, PACKED], ids=["default", "packed"])
def test_the_evaluation_loss(tmp_path, task, layout):
    name, rows, keyword, options = TASKS[task]
    model, other = tiny_model(), keyword and tiny_model(seed=1)
    wide = [each and reference.reference_copy(each) for each in (model, other)]
    with reference.only_float64():
        expected = getattr(formulas, name)(*wide, rows, **options).item()
    keywords, layout = {keyword: other} if keyword else {}, dict(layout)
    (keywords if name == "listwise" else layout)["objective"] = listwise if name == "listwise" else name
    trainer = make_trainer(tmp_path, model, trainer_options=keywords, **options, **layout)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-5)
