"""Reward models, classifiers and KTO in every layout, against each sequence alone in float64."""

import os
import signal

import pytest
import torch
from datasets import Dataset

from axo_core import HeadKind, Objective, Unit, newest_checkpoint
from axo_core.model.patches import fused_layers
from tests import reference
from tests.checkpoint.jobs import attempt, fork
from tests.checkpoint.runs import At, assert_continues, train
from tests.heads import cases
from tests.heads.cases import PACKED, classifier, error, model_for, task
from tests.parallel.steps import step_error
from tests.tiny import group_rows
from tests.training import make_trainer, with_lora

OBJECTIVES = ["reward", "classify", "kto"]
LAYOUTS = {
    "default": {"per_device_train_batch_size": 8},
    "accumulated": {"per_device_train_batch_size": 2},
    "padded": {"per_device_train_batch_size": 3, "padding_free": False},
    "packed": PACKED,
    "rows": {**PACKED, "per_device_train_batch_size": 2, "multipack_real_batches": True},
    "tree": {**PACKED, "tree_packing": True},
    "passes": {"per_device_train_batch_size": 8, "max_tokens_per_pass": 16},
    "unfused": {"per_device_train_batch_size": 4, "fused_loss": False},
}


def adapted(objective):
    return with_lora(model_for(objective), task_type="CAUSAL_LM" if objective == "kto" else "SEQ_CLS")


@pytest.mark.slow_except(
    "reward-default",
    "reward-padded",
    "reward-tree",
    "reward-passes",
    "classify-accumulated",
    "classify-rows",
    "kto-packed",
    "kto-passes",
    "kto-unfused",
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_step_equals_each_sequence_alone(tmp_path, objective, layout):
    assert error(tmp_path, objective, **LAYOUTS[layout]) < 1e-5


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_with_lora_fused_layers_and_recomputation(tmp_path, objective):
    options = {"activation_checkpointing": True, "fused_layers": True, **PACKED}
    assert error(tmp_path, objective, adapted(objective), **options) < 1e-5


@pytest.mark.slow_except("reward-qwen3_next", "reward-bloom", "classify-gpt2", "kto-qwen3_moe")
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_moe", "gpt2", "bloom"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_hybrid_and_other_families(tmp_path, objective, family):
    layout = LAYOUTS["accumulated"] if family == "bloom" else PACKED  # it cannot be packed
    assert error(tmp_path, objective, model_for(objective, family), **layout) < 1e-5


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("pad_token_id", [None, 2])
def test_the_head_is_read_where_the_model_reads_it(tmp_path, pad_token_id, layout):
    """Each text ends with token 2, which the model passes over if it is the padding token."""
    rows = [{name: [*ids, 2] for name, ids in row.items() if name != "margin"} for row in cases.PAIRS]
    model = classifier(pad_token_id=pad_token_id)
    options = {"objective": "reward", **LAYOUTS[layout]}
    assert step_error(tmp_path, model, rows, lambda alone: cases.reward_loss(alone, rows), **options) < 1e-5


@pytest.mark.parametrize(
    ("labels", "problem", "label_of"),
    [(1, None, lambda n: n / 4), (2, "regression", lambda n: [n / 4, -1.0]), (3, None, lambda n: [n % 2, 1.0, 0.0])],
    ids=["regression", "two numbers", "several labels"],
)
def test_a_classifier_has_the_models_own_loss(tmp_path, labels, problem, label_of):
    rows = [row | {"label": label_of(n)} for n, row in enumerate(cases.TEXTS)]
    model, options = classifier(labels=labels, problem_type=problem), {"objective": "classify", **PACKED}
    assert step_error(tmp_path, model, rows, lambda alone: cases.own_loss(alone, rows), **options) < 1e-5


def test_an_objective_of_the_users_gets_every_responses_score(tmp_path):
    class Pointwise(Objective):
        unit, head = Unit.RESPONSE, HeadKind.SCALAR

        def loss(self, batch, scores):
            groups = zip(scores.values, batch.response_scores, strict=True)
            errors = [found[: len(given)].T - torch.tensor(given) for found, given in groups]
            return torch.cat(errors, 1).square().sum(), {}

    rows = group_rows([(9, 7, 3, 2), (1, 2), (12, 1, 5)])
    texts = [row["prompt_ids"] + ids for row in rows for ids in row["response_ids"]]
    wanted = [score for row in rows for score in row["scores"]]

    def loss(alone):
        errors = (cases.logits(alone, ids) - score for ids, score in zip(texts, wanted, strict=True))
        return sum(each.square().sum() for each in errors) / len(texts)

    assert step_error(tmp_path, classifier(labels=2), rows, loss, trainer_options={"objective": Pointwise()}) < 1e-5


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_step_computes_a_prompt_once_and_no_mismatch_with_a_gradient(tmp_path, objective):
    rows, _, options, keywords = task(objective)
    model, sizes = model_for(objective), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: sizes.append(ids[0].numel()) if torch.is_grad_enabled() else None
    )
    make_trainer(tmp_path, model, rows, trainer_options=keywords, per_device_train_batch_size=8, **options).train()
    # The distinct tokens. A pair repeats its prompt's last token, and KTO needs no completion's last token.
    assert sizes == [{"reward": 29 + 54 + 5, "classify": 49 + 12, "kto": 45 + 33 - 7}[objective]]


def test_kto_scores_without_a_gradient_through_the_fused_layers(tmp_path, monkeypatch):
    """The reference's pass and the baseline's. Outside them, a model in evaluation mode runs its own code."""
    modes, fused = [], fused_layers.gated_mlp
    monkeypatch.setattr(fused_layers, "gated_mlp", lambda *x: modes.append(torch.is_grad_enabled()) or fused(*x))
    model, options = adapted("kto"), {"objective": "kto", "per_device_train_batch_size": 8, "max_steps": 1}
    trainer = make_trainer(tmp_path, model, cases.COMPLETIONS, **options)
    assert trainer.train().training_loss == pytest.approx(0.5, abs=1e-5)
    model.eval()(input_ids=torch.tensor([[5, 6]]))
    assert modes == [False] * 4 + [True] * 2  # for each of its two layers


def errors_on_ranks(folder, engine):
    split = {"sequence_parallel_degree": 2}
    layouts = {"packed": PACKED}
    if engine == "ddp":
        layouts |= {name: LAYOUTS[name] for name in ("accumulated", "passes")}
        layouts |= {"split": PACKED | split, "split tree": LAYOUTS["tree"] | split}
    errors = {
        (each, name): error(folder, each, engine=engine, **layouts[name]) for each in OBJECTIVES for name in layouts
    }
    if engine != "zero3":  # which leaves no frozen weight to read
        errors["lora"] = error(folder, "reward", adapted("reward"), engine, **PACKED)
    return errors


@pytest.mark.slow_except("fsdp2")
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
def test_two_ranks(tmp_path, engine):
    if engine == "zero3":
        pytest.importorskip("deepspeed")
    for errors in fork(errors_on_ranks, tmp_path, engine, ranks=2):
        assert all(error < 1e-5 for error in errors.values()), errors


def evaluation_error(folder, objective, **layout):
    rows, loss, options, keywords = task(objective)
    model = model_for(objective)
    with reference.only_float64():
        expected = loss(reference.reference_copy(model)).item()
    trainer = make_trainer(folder, model, trainer_options=keywords, **options, **layout)
    return abs(trainer.evaluate(rows)["eval_loss"] / expected - 1)


def evaluation_errors(folder):
    layouts = [{"per_device_eval_batch_size": 2}, PACKED]
    return [evaluation_error(folder, objective, **layout) for objective in OBJECTIVES for layout in layouts]


def test_the_evaluation_loss_depends_on_neither_batch_size_nor_ranks(tmp_path):
    errors = evaluation_errors(tmp_path) + fork(evaluation_errors, tmp_path, ranks=2)[0]
    assert all(error < 1e-5 for error in errors), errors


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_check_exactness_passes(tmp_path, objective):
    rows, _, options, keywords = task(objective)
    assert make_trainer(tmp_path, model_for(objective), rows, trainer_options=keywords, **options).check_exactness()


def run(folder, objective, killed_at=None):
    """KTO's reference is the starting model, which a resumed run has only the stored scores of."""
    rows, _, options, _ = task(objective)
    model = adapted(objective) if objective == "reward" else model_for(objective)
    steps = {"max_steps": 5, "save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 2}
    trainer = make_trainer(folder, model, Dataset.from_list(rows), learning_rate=1e-2, **steps, **options)
    trainer.add_callback(At(killed_at, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    return train(trainer, resume=newest_checkpoint(folder) is not None)


@pytest.mark.slow_except("kto")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, objective):
    (unbroken,) = fork(run, tmp_path / "unbroken", objective)
    assert attempt(run, tmp_path / "killed", objective, killed_at=3)[0][0] == -signal.SIGKILL
    assert_continues(fork(run, tmp_path / "killed", objective)[0], unbroken, after=2)
