"""Tiny classifiers, their data, and the three losses from each sequence alone in float64."""

import copy

import torch
from transformers import AutoModelForSequenceClassification

from tests import reference
from tests.parallel.steps import step_error
from tests.sweep.families import family_config, family_model
from tests.tiny import group_rows, pair_rows, tiny_config, tiny_model, token_rows

_PAIRS = pair_rows([(5, 7, 3), (1, 2, 9), (12, 1, 1), (3, 10, 11), (8, 4, 6)])
PAIRS = [row | {"margin": 0.3 * number} for number, row in enumerate(_PAIRS)]
# Some share a prefix, one is the start of the others, and one is a single token.
_START = list(range(10, 22))
_IDS = [_START * (n % 2) + row["input_ids"] for n, row in enumerate(token_rows([14, 3, 1, 9, 20, 2]))] + [_START]
TEXTS = [{"input_ids": ids, "label": n % 3} for n, ids in enumerate(_IDS)]
_SINGLES = group_rows([(9, 7), (1, 2), (12, 1), (3, 10), (8, 4), (2, 6), (10, 3)])
COMPLETIONS = [row | {"scores": [float(n % 3 > 0)]} for n, row in enumerate(_SINGLES)]
KTO = {"kto_beta": 0.3, "kto_desirable_weight": 0.8, "kto_undesirable_weight": 1.5}
PACKED = {"sample_packing": True, "max_seq_length": 40}
ENDS_WITH_EOS = "{% for m in messages %}<|im_start|>{{ m['content'] }}<|im_end|>{% endfor %}"
NO_STOP = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def classifier(family="llama", labels=1, seed=0, **overrides):
    is_tiny = family in ("llama", "gpt2")
    config = (tiny_config if is_tiny else family_config)(family, num_labels=labels, **overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForSequenceClassification.from_config(config)
        for weight in model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    return model


def logits(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def reward_loss(model, rows, centering=0.0):
    total = 0
    for row in rows:
        chosen, rejected = logits(model, row["input_ids"])[0], logits(model, row["rejected_input_ids"])[0]
        total = total - torch.sigmoid(chosen - rejected - row.get("margin", 0)).log()
        total = total + centering * (chosen + rejected) ** 2
    return total / len(rows)


def own_loss(model, rows):
    """The model's own, on each sample alone."""
    inputs = ({"input_ids": torch.tensor([row["input_ids"]]), "labels": torch.tensor([row["label"]])} for row in rows)
    return sum(model(**each, use_cache=False).loss for each in inputs) / len(rows)


def log_ratio(model, other, prompt, completion):
    new, old = (reference.next_token_logprobs(each, prompt + completion)[-len(completion) :] for each in (model, other))
    return (new - old).sum()


def kto_baseline(model, other, rows):
    ratios = [
        log_ratio(model, other, row["prompt_ids"], rows[at - 1]["response_ids"][0]) for at, row in enumerate(rows)
    ]
    return torch.stack(ratios).mean().detach().clamp(min=0)


def kto_loss(model, other, rows, kto_beta=0.1, kto_desirable_weight=1.0, kto_undesirable_weight=1.0):
    z, total = kto_baseline(model, other, rows), 0
    assert z > 0.1
    for row in rows:
        h = log_ratio(model, other, row["prompt_ids"], row["response_ids"][0])
        if row["scores"][0]:
            total = total + kto_desirable_weight * (1 - torch.sigmoid(kto_beta * (h - z)))
        else:
            total = total + kto_undesirable_weight * (1 - torch.sigmoid(kto_beta * (z - h)))
    return total / len(rows)


def worse_model():
    """Sharper logits find random tokens less likely, so against this reference the baseline is positive."""
    model = tiny_model(seed=1)
    model.lm_head.weight.data *= 3.5
    return model


def wide(model):
    return reference.reference_copy(model).requires_grad_(False).eval()


def model_for(objective, family="llama", **overrides):
    if objective == "kto":
        return tiny_model(family, **overrides) if family == "llama" else family_model(family, **overrides)
    return classifier(family, 1 if objective == "reward" else 3, **overrides)


def task(objective):
    """Its rows, its loss from a float64 model, its arguments and the trainer's keywords."""
    if objective == "reward":
        options = {"objective": "reward", "center_rewards_coefficient": 0.05}
        return PAIRS, lambda model: reward_loss(model, PAIRS, 0.05), options, {}
    if objective == "classify":
        return TEXTS, lambda model: own_loss(model, TEXTS), {"objective": "classify"}, {}
    other = worse_model()
    alone = wide(copy.deepcopy(other))
    options = {"objective": "kto", **KTO}
    return COMPLETIONS, lambda model: kto_loss(model, alone, COMPLETIONS, **KTO), options, {"ref_model": other}


def error(folder, objective, model=None, engine="ddp", **layout):
    rows, loss, options, keywords = task(objective)
    return step_error(folder, model or model_for(objective), rows, loss, engine, keywords, **options, **layout)
