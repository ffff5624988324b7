"""Inputs for the fused head, and a float64 oracle with hand-derived gradients that shares no code with it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from axo_kernels.api import project

OPTIONS = [{}, {"logit_scale": 0.3}, {"softcap": 3.0}, {"softcap": 30.0, "logit_scale": 1.7}]


@dataclass
class Case:
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    targets: torch.Tensor
    token_weights: torch.Tensor

    def to(self, dtype=None, device=None):
        moved = {name: value.to(device) for name, value in vars(self).items()}
        return Case(**moved | {name: moved[name].to(dtype=dtype) for name in ("hidden", "weight", "bias")})

    def leaves(self, trained=(True, True, True)):
        tensors = (self.hidden, self.weight, self.bias)
        return [t.detach().clone().requires_grad_(flag) for t, flag in zip(tensors, trained, strict=True)]

    def unweighted(self):
        return replace(self, token_weights=torch.ones_like(self.token_weights))

    def for_form(self, reduce):
        """A sum can be weighted only as a whole."""
        return replace(self, token_weights=torch.full_like(self.token_weights, self.one_weight)) if reduce else self

    @property
    def one_weight(self):
        return float(self.token_weights.flatten()[:1].sum())


def make_case(shape=(2, 19), width=24, words=701, spread=2.0, seed=0):
    """Logits with a deviation of about `spread`. A quarter of the targets are the argmax, a quarter -100."""
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(*shape, width, generator=generator)
    weight = torch.randn(words, width, generator=generator) * spread / width**0.5
    bias = torch.randn(words, generator=generator) * spread / 4
    kind = torch.randint(4, shape, generator=generator)
    targets = torch.randint(words, shape, generator=generator)
    targets = torch.where(kind == 0, (hidden @ weight.T + bias).argmax(-1), targets).masked_fill(kind == 1, -100)
    return Case(hidden, weight, bias, targets, torch.randn(shape, generator=generator))


def oracle(case, softcap=None, logit_scale=1.0):
    """Log-probabilities, the hit count, and the gradients of -sum(token_weights * logprobs)."""
    h, w, b, share = (t.double().cpu().numpy() for t in (case.hidden, case.weight, case.bias, case.token_weights))
    h, targets = h.reshape(-1, h.shape[-1]), case.targets.cpu().numpy().ravel()
    live, rows = targets != -100, np.arange(len(targets))
    targets = np.where(live, targets, 0)
    z, slope = (h @ w.T + b) * logit_scale, logit_scale
    if softcap:
        z, slope = softcap * np.tanh(z / softcap), logit_scale / np.cosh(z / softcap) ** 2
    logp = z - z.max(1, keepdims=True)
    logp -= np.log(np.exp(logp).sum(1, keepdims=True))
    dz = np.exp(logp)
    dz[rows, targets] -= 1
    dz *= slope * (share.ravel() * live)[:, None]
    gradients = [(dz @ w).reshape(case.hidden.shape), dz.T @ h, dz.sum(0)]
    logprobs = np.where(live, logp[rows, targets], 0).reshape(case.targets.shape)
    return torch.tensor(logprobs), int((live & (z.argmax(1) == targets)).sum()), [torch.tensor(g) for g in gradients]


def run(case, reduce, trained=(True, True, True), loss_scale=1.0, **options):
    """`project` and its backward pass: the values, the hit count and the unscaled gradients."""
    hidden, weight, bias = leaves = case.leaves(trained)
    values, correct = project(hidden, weight, case.targets, bias=bias, reduce=reduce, **options)
    loss = values * case.one_weight if reduce else -(values * case.token_weights).sum()
    (loss * loss_scale).backward()
    return values.detach(), int(correct), [t.grad if t.grad is None else t.grad.double() / loss_scale for t in leaves]


def error(found, expected):
    """The largest error, relative to the largest expected entry."""
    return float((found.double().cpu() - expected).abs().max() / expected.abs().max())


def rms_error(found, expected):
    return float((found.double().cpu() - expected).norm() / expected.norm())


def assert_exact(case, reduce, trained=(True, True, True), backend="torch", **options):
    logprobs, correct, gradients = oracle(case.for_form(reduce), **options)
    values, found_correct, found = run(case, reduce, trained, loss_scale=0.37, backend=backend, **options)
    assert values.dtype == torch.float32
    if reduce:
        assert abs(float(values) + logprobs.sum()) <= 1e-6 * logprobs.abs().sum()
    else:
        torch.testing.assert_close(values.double().cpu(), logprobs, atol=1e-5, rtol=1e-6)
    assert found_correct == correct
    for flag, got, expected in zip(trained, found, gradients, strict=True):
        assert error(got, expected) < 1e-5 if flag else got is None
