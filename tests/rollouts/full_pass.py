"""The reference for `generate`: each completion scored alone, by one plain forward pass."""

import random

import torch

from axo_core import generate
from axo_core.model.probes.tools import untouched
from axo_core.parallel.ranks import Ranks
from axo_core.rollouts.decoding.decoders import attention_hooked
from axo_core.rollouts.decoding.probe import choose_decoder


def tokens(count, seed):
    rng = random.Random(seed)
    return [rng.randrange(3, 250) for _ in range(count)]


SHOTS = tokens(9, 0)
# Nested shared prefixes, a prompt that is another's prefix, a single token, and one that shares nothing.
PROMPTS = [SHOTS + tokens(6, 1), tokens(1, 2), SHOTS + tokens(4, 1) + tokens(3, 3), SHOTS, tokens(7, 4)]
STOPS = list(range(3, 33))  # so that completions end at different times


def sample(model, prompts=PROMPTS, **options):
    return generate(model, prompts, **{"num_generations": 3, "max_new_tokens": 12, "stop_token_ids": STOPS, **options})


def logits_alone(model, prompt, token_ids):
    """The logits from which each of `token_ids` is predicted."""
    ids = torch.tensor([prompt + token_ids], device=model.device)
    with torch.no_grad():
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits[0, -len(token_ids) - 1 : -1].double().cpu()


def worst_error(model, prompts, groups, temperature=1.0):
    """The largest difference of any log-probability from that of the model in eval mode."""
    errors = []
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            logprobs = (logits_alone(model.eval(), prompt, completion.token_ids) / temperature).log_softmax(-1)
            expected = logprobs[range(len(logprobs)), completion.token_ids]
            errors.append((torch.tensor(completion.logprobs) - expected).abs().max())
    return float(torch.stack(errors).max())


def token_ids_of(groups):
    return [[completion.token_ids for completion in group] for group in groups]


def decoder_of(model, longest=32):
    with untouched(model), attention_hooked(model):
        return choose_decoder(model, longest, Ranks()).__name__
