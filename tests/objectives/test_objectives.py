"""Objectives on a model's plain logits, with no Trainer."""

from dataclasses import dataclass

import pytest

from axo_core import AxolotlTrainingArguments, PackedCollator
from axo_core.batch.batch import target_logprobs
from axo_core.objectives import objective_of
from axo_core.objectives.base import Scores
from axo_core.objectives.distill import Distill
from axo_core.objectives.orpo import Orpo
from axo_core.objectives.sft import Sft
from tests import reference
from tests.attention import dense
from tests.tiny import pair_rows, tiny_model, token_rows

PAIRS = pair_rows([(9, 7, 3), (1, 2, 9), (12, 1, 1)])


def mean_loss(objective, model, batch):
    """The model sees the row through a dense mask, so nothing of the package's attention is involved."""
    mask = dense.visible(batch["segments"].lengths, batch["segments"].parents)[None, None]
    logits = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], attention_mask=mask).logits
    targets = batch["shift_labels"]
    scores = Scores(targets, target_logprobs(logits, targets), (logits.argmax(-1) == targets).sum())
    total, metrics = objective.loss(batch, scores)
    return total / objective.count(batch), metrics


def test_sft():
    rows, model, alone = token_rows([14, 5, 9]), tiny_model(), reference.reference_copy(tiny_model())
    loss, metrics = mean_loss(Sft(), model, PackedCollator()(rows))
    expected = reference.token_loss(alone, rows)
    assert metrics["log_perplexity"].item() == pytest.approx(expected.item(), rel=1e-5)
    assert reference.relative_error(reference.gradients(model, loss), reference.gradients(alone, expected)) < 1e-5


@pytest.mark.parametrize("on_prompt", [True, False])
def test_orpo(on_prompt):
    model, alone = tiny_model(), reference.reference_copy(tiny_model())
    loss, metrics = mean_loss(Orpo(0.7, on_prompt), model, PackedCollator()(PAIRS))
    expected = reference.orpo_terms(alone, PAIRS, 0.7, on_prompt)
    for name, values in metrics.items():
        assert values.mean().item() == pytest.approx(expected[name].item(), abs=1e-5)
    found = reference.gradients(model, loss)
    assert reference.relative_error(found, reference.gradients(alone, expected["loss"])) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "ppo"}, "objective must be one of sft, orpo"),
        ({"objective": "orpo"}, "needs orpo_alpha"),
        ({"objective": "sft", "orpo_alpha": 0.1}, "orpo_alpha would have no effect"),
    ],
)
def test_a_wrong_choice_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        AxolotlTrainingArguments(use_cpu=True, **options)


def test_a_field_that_a_subclass_declares_again_takes_effect():
    @dataclass
    class Distilling(AxolotlTrainingArguments):
        objective: str = "distill"

    @dataclass
    class Preferring(AxolotlTrainingArguments):
        dpo_beta: float = 0.2

    assert objective_of(Distilling(use_cpu=True)) == Distill()
    for given, expected in (({}, 0.2), ({"dpo_beta": 0.3}, 0.3)):
        assert objective_of(Preferring(use_cpu=True, objective="dpo", **given)).dpo_beta == expected
