"""Draws follow the distribution that transformers' own warpers define, and are independent of each other."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from axo_core import generate
from axo_core.rollouts.decoding.token_choice import Sampling, stream_key
from tests.rollouts.full_pass import SHOTS, logits_alone
from tests.tiny import tiny_model


def keys(count):
    return torch.tensor([stream_key(0, (1,), number) for number in range(count)])


def distribution(logits, temperature, top_p, top_k):
    scores = logits.double()[None] / temperature
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    return TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1)


def fits(draws, probabilities):
    """Pearson's chi-squared test at the level of 0.001. Outcomes that are expected under 5 times count as one."""
    observed = torch.bincount(draws, minlength=len(probabilities)).double()
    expected = probabilities * len(draws)
    if observed[expected == 0].any():
        return False
    is_common = expected >= 5
    observed, expected = (torch.cat([x[is_common], x[~is_common].sum()[None]]) for x in (observed, expected))
    statistic = ((observed - expected) ** 2 / expected)[expected > 0]
    return bool(torch.special.gammaincc(torch.tensor((len(statistic) - 1) / 2).double(), statistic.sum() / 2) > 1e-3)


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(1, 1, 0), (0.6, 1, 0), (1, 0.7, 0), (1, 1, 12), (1.5, 0.8, 40), (3, 0.97, 0)]
)
def test_draws_follow_the_distribution(temperature, top_p, top_k):
    logits = 1.5 * torch.randn(333, generator=torch.Generator().manual_seed(0))
    tokens, logprobs = Sampling(temperature, top_p, top_k).choose(logits.expand(12_000, -1), keys(12_000), step=3)
    expected = distribution(logits, temperature, top_p, top_k)
    assert fits(tokens, expected)
    assert not fits(tokens, distribution(logits, temperature * 1.25, top_p, top_k))
    assert expected.count_nonzero() > 100 or len(tokens.unique()) == expected.count_nonzero()
    assert torch.allclose(logprobs, (logits / temperature).log_softmax(-1)[tokens], atol=1e-5)


def test_steps_are_independent():
    first, second = (Sampling(1, 1, 0).choose(torch.zeros(8000, 16), keys(8000), step)[0] for step in (0, 1))
    assert fits(first * 16 + second, torch.full((256,), 1 / 256).double())


def test_rounding_does_not_change_a_draw_from_a_large_vocabulary():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 50_000, generator=generator)
    rounded = logits + 1e-4 * torch.linspace(-1, 1, 50_000)  # it moves a cumulative sum by about a token
    assert torch.equal(*(Sampling(1, 1, 0).choose(x, keys(200), 0)[0] for x in (logits, rounded)))


def test_a_models_pairs_of_tokens_follow_its_distribution():
    model, options = tiny_model().eval(), {"temperature": 0.4, "top_p": 0.8, "top_k": 6}
    (group,) = generate(model, [SHOTS], 3000, 2, stop_token_ids=[], **options)
    first = distribution(logits_alone(model, SHOTS, [0])[0], **options)
    joint = torch.zeros(len(first), len(first)).double()
    for token in first.nonzero()[:, 0].tolist():
        joint[token] = first[token] * distribution(logits_alone(model, SHOTS, [token, 0])[1], **options)
    assert fits(torch.tensor([a * len(first) + b for a, b in (each.token_ids for each in group)]), joint.flatten())
