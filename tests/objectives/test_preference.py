"""DPO beside TRL, scored groups, a user's own function, and bad input."""

import pytest
import torch
from datasets import Dataset

from axo_core import sequence_objective
from tests import reference
from tests.checkpoint.runs import Stream
from tests.objectives import formulas
from tests.objectives.test_exact import GROUPS, PAIRS, ROWS, TOP_K, listwise
from tests.parallel.steps import step_error
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import QUIET, make_trainer, one_step

KEYS = ["loss", "grad_norm", "logps/chosen", "logps/rejected"]
KEYS += [f"rewards/{name}" for name in ("chosen", "rejected", "accuracies", "margins")]


@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo"])
def test_dpo_logs_what_trl_logs(tmp_path, loss_type):
    trl = pytest.importorskip("trl")

    class OnTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *args):
            return dataset

    def as_trl(row):
        prompt = row["labels"].count(-100)
        sides = {"chosen_ids": row["input_ids"][prompt:], "rejected_ids": row["rejected_input_ids"][prompt:]}
        return {"prompt_ids": row["input_ids"][:prompt], **sides}

    shared = {"per_device_train_batch_size": 5, "num_train_epochs": 3, "learning_rate": 1e-2, "max_grad_norm": 1.0}
    config = trl.DPOConfig(str(tmp_path), **QUIET, **shared, beta=0.3, loss_type=[loss_type], bf16=False)
    data = Dataset.from_list([as_trl(row) for row in PAIRS])
    theirs = OnTokens(tiny_model(), tiny_model(seed=1), config, train_dataset=data, processing_class=tiny_tokenizer())
    options = {"objective": "dpo", "dpo_beta": 0.3, "dpo_loss_type": loss_type, **shared}
    ours = make_trainer(tmp_path, tiny_model(), PAIRS, trainer_options={"ref_model": tiny_model(seed=1)}, **options)
    for trainer in (theirs, ours):
        trainer.train()
    for found, expected in zip(ours.state.log_history[:3], theirs.state.log_history[:3], strict=True):
        assert [found[key] for key in KEYS] == pytest.approx([expected[key] for key in KEYS], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("wrap", [Dataset.from_list, Stream, tuple])
def test_a_scored_group_is_cut_to_its_best_and_worst_response(tmp_path, wrap, capsys):
    responses = [[5, 6], [7], [8, 9, 10], [11, 12]]
    scores = ([0.0, 1.0, 1.0, 0.0], [2.0] * 4, [3.0, 1.0, -1.0, 2.0])
    groups = [{"prompt_ids": [3, 4], "response_ids": responses, "scores": each} for each in scores]
    pairs = [{"prompt_ids": [3, 4], "response_ids": [responses[i], responses[j]]} for i, j in ((1, 0), (0, 2))]
    model = tiny_model()
    alone = reference.reference_copy(model)
    expected = reference.gradients(alone, formulas.simpo(alone, None, pairs))
    options = {"objective": "simpo", "per_device_train_batch_size": 2, "max_steps": 1}
    found, _ = one_step(make_trainer(tmp_path, model, wrap(groups), **options))
    assert reference.relative_error(found, expected) < 1e-5
    assert "all its scores are equal" in capsys.readouterr().err


def test_what_a_function_is_given(tmp_path):
    seen = []

    def record(r):
        seen.append(r)
        return r.logp.sum(1), {"responses": r.mask.sum(1)}

    trainer = make_trainer(tmp_path, tiny_model(), trainer_options={"objective": record}, per_device_eval_batch_size=2)
    assert trainer.evaluate(GROUPS[1:3])["eval_responses"] == 1.5
    r, logp = seen[-1], [[x.sum().item() for x in formulas.responses(tiny_model(), row)] for row in GROUPS[1:3]]
    assert r.mask.tolist() == [[True, True], [True, False]]
    assert r.num_tokens.tolist() == [[2, 9], [1, 0]]
    assert r.score.flatten().tolist() == pytest.approx([*GROUPS[1]["scores"], *GROUPS[2]["scores"], 0])
    assert r.logp.flatten().tolist() == pytest.approx([*logp[0], *logp[1], 0], rel=1e-5)


def test_a_function_that_couples_its_groups_still_gets_its_own_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr("axo_kernels.chunked._CPU_ROWS", 8)

    def spread(margins):
        return (margins - margins.mean()).square() / 100

    def loss(model):
        return spread(torch.stack([a.sum() - b.sum() for a, b in (formulas.responses(model, r) for r in PAIRS)])).mean()

    parts = {"objective": lambda r: spread(r.logp[:, 0] - r.logp[:, 1])}
    assert step_error(tmp_path, tiny_model(), PAIRS, loss, "ddp", parts, per_device_train_batch_size=5) < 1e-5


WIDER = {"vocab_size": 300}
BAD = {
    "no chosen and rejected": (ROWS, {}, {"objective": "dpo"}),
    "holds preference pairs": (PAIRS, {"teacher_model": {}}, {"objective": "distill"}),
    "holds scored groups": (GROUPS, {}, {"sample_packing": True}),
    "holds scored group": (GROUPS, {}, {}),
    "has 4 responses and needs a number for each": ([GROUPS[0] | {"scores": [1.0]}], {"objective": listwise}, {}),
    "needs a number for each": ([GROUPS[1], GROUPS[1] | {"scores": [1, float("nan")]}], {}, {"objective": "simpo"}),
    "none empty": ([GROUPS[1] | {"response_ids": [[3], []]}], {"objective": listwise}, {}),
    "ref_model has a vocabulary of 300": (PAIRS, {"ref_model": WIDER}, {"objective": "dpo"}),
    "teacher_model has a vocabulary of 300": (ROWS, {"teacher_model": WIDER}, {"objective": "distill"}),
    "ref_model would have no effect": (PAIRS, {"ref_model": {}}, {"objective": "simpo"}),
    "teacher_model would have no effect": (ROWS, {"teacher_model": {}}, {}),
    r"returns shape \(\) as its loss": (PAIRS, {"objective": lambda r: r.logp.mean()}, {}),
    r"shape \(3, 2\) as the metric 'm'": (PAIRS, {"objective": lambda r: (r.logp[:, 0], {"m": r.logp})}, {}),
    r"sequence_objective\(reference=True\)": (PAIRS, {"objective": sequence_objective(lambda r: r.ref_logp)}, {}),
    "takes a function": (PAIRS, {"objective": "dpo"}, {}),
    "each defines the loss": (PAIRS, {"objective": listwise}, {"objective": "simpo"}),
    "simpo_beta would have no effect": (PAIRS, {}, {"objective": "dpo", "simpo_beta": 1.0}),
    "dpo_beta would have no effect": (ROWS, {}, {"dpo_beta": 0.2}),
    "orpo_alpha would have no effect": (PAIRS, {}, {"objective": "dpo", "orpo_alpha": 0.1}),
    "dpo_label_smoothing would": (PAIRS, {}, {"objective": "dpo", "dpo_loss_type": "ipo", "dpo_label_smoothing": 0.1}),
    "dpo_beta must": (PAIRS, {}, {"objective": "dpo", "dpo_beta": 0}),
    "distill_alpha must": (TOP_K, {}, {"objective": "distill", "distill_alpha": 2}),
    "needs teacher_model": (ROWS, {}, {"objective": "distill"}),
    "and not its top k": (TOP_K, {}, {"objective": "distill", "distill_divergence": "jsd"}),
    r"both be \[tokens, k\]": ([TOP_K[0] | {"teacher_logprobs": [[0.0] * 5]}], {}, {"objective": "distill"}),
    r"Sample 6 .* \[tokens, k\]": (
        [*TOP_K, TOP_K[0] | {"teacher_logprobs": [[0.0] * 5]}],
        {},
        {"objective": "distill"},
    ),
    "Sample 6 .* `teacher_token_ids` is 999": (
        [*TOP_K, TOP_K[4] | {"teacher_token_ids": [[999] * 5] * 2}],
        {},
        {"objective": "distill"},
    ),
    "`response_ids` is 999": ([*GROUPS, GROUPS[1] | {"response_ids": [[3], [999]]}], {"objective": listwise}, {}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_the_first_step(tmp_path, message):
    rows, parts, options = BAD[message]
    parts = {name: tiny_model(**value) if name.endswith("model") else value for name, value in parts.items()}
    model, options = tiny_model(), {"train_sampling_strategy": "sequential", **options}
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, model, rows, trainer_options=parts, **options).train()
    assert all(a.equal(b) for a, b in zip(model.parameters(), tiny_model().parameters(), strict=True))


def test_the_model_itself_is_refused_as_its_reference(tmp_path):
    model = tiny_model()
    with pytest.raises(ValueError, match="shares weights that are trained"):
        make_trainer(tmp_path, model, PAIRS, trainer_options={"ref_model": model}, objective="dpo")


@pytest.mark.parametrize("strategy", ["truncate", "split"])
def test_a_stored_teacher_is_cut_with_its_labels(tmp_path, strategy):
    starts = range(0, 32, 8) if strategy == "split" else [0]
    pieces = [{name: value[at : at + 8] for name, value in row.items()} for row in TOP_K for at in starts]
    pieces = [row for row in pieces if reference.trained(row["labels"]).any()]
    options = {"objective": "distill", "sample_packing": True, "max_seq_length": 8, "excess_length_strategy": strategy}
    assert step_error(tmp_path, tiny_model(), TOP_K, lambda m: formulas.distill(m, None, pieces), **options) < 1e-5
