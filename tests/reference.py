"""What training should compute, from each sequence alone in float64. It shares no code with the package."""

import copy
from contextlib import contextmanager

import torch


def reference_copy(model):
    """The model in float64 under eager attention. Take it before a trainer has seen the model."""
    model = copy.deepcopy(model).double()
    model.config._attn_implementation = "eager"
    model.config._experts_implementation = "eager"  # the grouped matmul has no float64
    return model


@contextmanager
def only_float64():
    """For models that ask for float32 by name, and then mix it with their weights."""
    torch.set_default_dtype(torch.float64)
    try:
        with _Float32AsFloat64():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


class _Float32AsFloat64(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})


def next_token_logprobs(model, ids):
    ids = torch.tensor(ids)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.double().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def trained(labels):
    return torch.tensor(labels[1:]) != -100


def token_loss(model, rows, weigh=lambda row, logprobs: logprobs):
    """The mean loss over all targets of `rows`."""
    total = sum(-weigh(row, next_token_logprobs(model, row["input_ids"])[trained(row["labels"])]).sum() for row in rows)
    return total / sum(trained(row["labels"]).sum() for row in rows)


def orpo_terms(model, rows, alpha, nll_on_prompt=True):
    """The means over pairs of the loss and of each logged metric."""
    terms = []
    for row in rows:
        chosen = next_token_logprobs(model, row["input_ids"])
        a = chosen[trained(row["labels"])].mean()
        b = next_token_logprobs(model, row["rejected_input_ids"])[trained(row["rejected_labels"])].mean()
        nll = -(chosen.mean() if nll_on_prompt else a)
        odds = torch.log(a.exp() / (1 - a.exp())) - torch.log(b.exp() / (1 - b.exp()))
        ratio = torch.log(torch.sigmoid(odds))
        terms.append(
            {
                "loss": nll - alpha * ratio,
                "chosen_geometric_mean": a,
                "rejected_geometric_mean": b,
                "log_odds": odds,
                "log_odds_ratio": ratio,
                "nll_loss": nll,
                "rewards/accuracies": (a > b).double(),
                "rewards/margins": alpha * (a - b),
            }
        )
    return {name: sum(term[name] for term in terms) / len(terms) for name in terms[0]}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def relative_error(found, expected):
    """The distance between two sets of named tensors, over the size of the expected ones."""
    assert set(expected) <= set(found)
    difference = sum((found[name].double().cpu() - expected.get(name, 0)).square().sum() for name in found)
    return (difference / sum(x.square().sum() for x in expected.values())).sqrt().item()
