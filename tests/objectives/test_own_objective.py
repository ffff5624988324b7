"""An objective with columns of its own, or one that must see the whole step, needs nothing but this file."""

import random

import pytest
import torch

from axo_core import ColumnKind, Objective, Unit
from axo_core.batch.sums import response_sums
from tests import reference
from tests.checkpoint.jobs import fork
from tests.objectives import formulas
from tests.parallel.steps import step_error
from tests.tiny import group_rows, tiny_model, token_rows
from tests.training import make_trainer

rng = random.Random(0)
ROWS = [{**row, "advantage": [rng.uniform(-1, 1) for _ in row["labels"]]} for row in token_rows([9, 14, 5, 11, 7])]
GROUPS = [
    {**row, "gain": [rng.random() for _ in row["scores"]]} for row in group_rows([(3, 2, 4), (5, 1, 3, 2), (2, 6, 2)])
]
PACKED = {"sample_packing": True, "max_seq_length": 20}
LAYOUTS = {"default": {"per_device_train_batch_size": 2}, "packed": PACKED, "tree": {**PACKED, "tree_packing": True}}


class WeightedTargets(Objective):
    columns = {"advantage": ColumnKind.TARGET}  # noqa: RUF012

    def loss(self, batch, scores):
        return -(scores.values * batch["shift_advantage"]).sum(), {}


def weighted_targets(model):
    def weigh(row, logprobs):
        return logprobs * torch.tensor(row["advantage"][1:])[reference.trained(row["labels"])]

    return reference.token_loss(model, ROWS, weigh)


class AgainstTheStepsMean(Objective):
    """Each response's loss depends on the mean log-probability of all the step's responses."""

    unit = Unit.RESPONSE
    columns = {"gain": ColumnKind.RESPONSE}  # noqa: RUF012

    def annotate_step(self, batches, logprobs, ranks):
        totals = torch.stack(
            [torch.stack([logprobs(batch).sum(), torch.tensor(self.count(batch))]) for batch in batches]
        )
        total, count = ranks.sum(totals.sum(0))
        return [batch.with_column("baseline", (total / count).float(), ColumnKind.SAMPLE) for batch in batches]

    def loss(self, batch, scores):
        logp = response_sums(scores.values, batch)[:, 1:]
        losses = batch["gain"] * (0.1 * (logp - batch["baseline"])).sigmoid() if batch.segments.samples else logp * 0
        return losses.sum(), {}


def against_the_steps_mean(model):
    logp = torch.stack([each.sum() for row in GROUPS for each in formulas.responses(model, row)])
    gains = torch.tensor([gain for row in GROUPS for gain in row["gain"]])
    return (gains * (0.1 * (logp - logp.mean().detach())).sigmoid()).mean()


CASES = {
    "a column for each target": (ROWS, WeightedTargets(), weighted_targets),
    "a baseline of the whole step": (GROUPS, AgainstTheStepsMean(), against_the_steps_mean),
}


def error(folder, case, **options):
    rows, objective, loss_of = CASES[case]
    return step_error(folder, tiny_model(), rows, loss_of, trainer_options={"objective": objective}, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_it_is_exact_in_every_layout(tmp_path, case, layout):
    assert error(tmp_path, case, **LAYOUTS[layout]) < 1e-5


def errors_on_ranks(folder):
    return [error(folder, case, **options) for case in CASES for options in (PACKED, {"sequence_parallel_degree": 2})]


def test_it_is_exact_on_two_ranks_and_under_sequence_parallelism(tmp_path):
    assert max(fork(errors_on_ranks, tmp_path, ranks=2)[0]) < 1e-5


def test_a_column_that_is_missing_or_too_short_is_named(tmp_path):
    parts = {"objective": WeightedTargets()}
    with pytest.raises(ValueError, match="needs in train_dataset the columns advantage"):
        make_trainer(tmp_path, tiny_model(), token_rows([5, 6]), trainer_options=parts).train()
    short = [{**row, "advantage": [1.0, 2.0]} for row in ROWS]
    with pytest.raises(ValueError, match="a value for each target in the column 'advantage'"):
        make_trainer(tmp_path, tiny_model(), short, trainer_options=parts, **PACKED).train()
