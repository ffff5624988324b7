"""A source that makes each step's rows from the current weights needs nothing but this file."""

import copy

import pytest
import torch

from axo_core.batch.sources import BatchSource
from tests import reference
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import assert_continues, train
from tests.tiny import tiny_model
from tests.training import make_trainer

PROMPTS = [[3 + n, 40 + n, 90 + 2 * n] for n in range(16)]
A_STEP, RATE = 4, 0.5


def continued(model, prompt):
    """A prompt with the model's three least likely next tokens, which change as it learns them."""
    ids = list(prompt)
    with torch.no_grad():
        for _ in range(3):
            ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmin()))
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


class OwnContinuations(BatchSource):
    def __init__(self, model):
        self.model, self.done = model, 0

    def loader(self, plan):
        while True:
            prompts = PROMPTS[self.done : self.done + A_STEP][plan.ranks.dp_rank :: plan.ranks.dp_size]
            self.done += A_STEP
            rows = [continued(self.model, prompt) for prompt in prompts]
            for part in range(plan.micro_batches):
                yield plan.collate([rows[part :: plan.micro_batches]])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def trainer_on_its_own_rows(folder, **options):
    model = tiny_model()
    settings = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_steps": 3, **options}
    return make_trainer(folder, model, OwnContinuations(model), **settings)


def error_after_three_steps(folder, **options):
    start = reference.reference_copy(tiny_model())
    alone = copy.deepcopy(start)
    for step in range(3):
        rows = [continued(alone, prompt) for prompt in PROMPTS[step * A_STEP : (step + 1) * A_STEP]]
        for name, gradient in reference.gradients(alone, reference.token_loss(alone, rows)).items():
            alone.get_parameter(name).data -= RATE * gradient
    trainer = trainer_on_its_own_rows(folder, **options)
    trainer.train()
    found, expected = (
        {name: (weight - start.get_parameter(name)).detach() for name, weight in model.named_parameters()}
        for model in (trainer.model, alone)
    )
    return reference.relative_error(found, expected)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_each_step_trains_what_the_current_weights_give(tmp_path, accumulation):
    assert error_after_three_steps(tmp_path, gradient_accumulation_steps=accumulation) < 1e-5


def errors_on_ranks(folder):
    return [error_after_three_steps(folder, **options) for options in ({}, {"sequence_parallel_degree": 2})]


def test_the_same_on_two_ranks(tmp_path):
    assert max(fork(errors_on_ranks, tmp_path, ranks=2)[0]) < 1e-5


def test_it_resumes_bit_for_bit(tmp_path):
    options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    unbroken = train(trainer_on_its_own_rows(tmp_path, **options))
    resumed = train(trainer_on_its_own_rows(tmp_path / "again", **options), tmp_path / "checkpoint-1")
    assert_continues(resumed, unbroken, 1)
