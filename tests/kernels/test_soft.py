"""Entropy, selected tokens and divergences against float64. The Triton form needs CUDA, or Triton's interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from axo_kernels.soft import Head, Terms, soft_project, soft_reference
from tests.gpu.device import DEVICE

TRITON = pytest.param("triton", marks=pytest.mark.cuda)
each_backend = pytest.mark.parametrize("backend", ["torch", "reference", TRITON])
pytestmark = pytest.mark.filterwarnings("error:The Triton loss kernel")


class Case:
    def __init__(self, backend, vocab_size=701, positions=9):
        self.backend, self.device = backend, DEVICE if backend == "triton" else "cpu"
        generator = torch.Generator().manual_seed(0)
        shapes = [(positions, 12), (vocab_size, 12), (vocab_size,), (positions, 20), (vocab_size, 20), (positions, 7)]
        *self.student, hidden, weight, self.weights = (
            (0.7 * torch.randn(shape, generator=generator)).to(self.device) for shape in shapes
        )
        self.teacher = Head(hidden, weight, None, 0.8, 6.0)
        self.targets = torch.randint(vocab_size, (positions,), generator=generator).to(self.device)
        self.token_ids = torch.randint(vocab_size, (positions, 4), generator=generator).to(self.device)
        self.token_ids[:, 1], self.token_ids[:, 2] = self.token_ids[:, 0], self.targets  # repeats must add up

    def expected(self, terms, scale, cap):
        def logits_of(hidden, weight, bias, scale, cap):
            z = (hidden.double() @ weight.double().T + (0 if bias is None else bias)) * (scale or 1)
            return cap * torch.tanh(z / cap) if cap else z

        leaves = [x.double().requires_grad_() for x in self.student]
        z = logits_of(*leaves, scale, cap)
        q = (z / terms.temperature).softmax(1)
        plain = q if terms.tempers_all else z.softmax(1)
        p = (logits_of(*self.teacher) / terms.temperature).softmax(1)
        pairs = {"forward_kl": [(p, q)], "reverse_kl": [(q, p)], "jsd": [(p, (p + q) / 2), (q, (p + q) / 2)]}
        divergences = [(a * (a / b).log()).sum(1) for a, b in pairs[terms.divergence]]
        columns = [
            plain.gather(1, self.targets[:, None])[:, 0].log(),
            -(plain * plain.log()).sum(1),
            sum(divergences) / len(divergences) * (terms.teacher is not None),
            *q.gather(1, self.token_ids).log().T,
        ]
        values = torch.stack(columns, 1)
        return values, *torch.autograd.grad((values * self.weights).sum(), leaves)

    def found(self, terms, scale, cap, backend=None):
        leaves, backend = [x.clone().requires_grad_() for x in self.student], backend or self.backend
        if backend == "reference":
            z = torch.nn.functional.linear(*leaves) * (scale or 1)
            values, total, _ = soft_reference(cap * torch.tanh(z / cap) if cap else z, self.targets, terms)
        else:
            values, total, _ = soft_project(Head(*leaves, scale, cap), self.targets, terms, backend)
        loss = (values * self.weights).sum() if terms.weights is None else total
        return values, *(each / 1024 for each in torch.autograd.grad(1024 * loss, leaves))

    def errors(self, terms, scale=None, cap=None, backend=None):
        found = self.found(terms, scale, cap, backend)
        with torch.autocast(self.device, enabled=False):
            pairs = zip(found, self.expected(terms, scale, cap), strict=True)
            return [((a.double() - b).norm() / b.norm()).item() for a, b in pairs]


@each_backend
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize(("temperature", "known", "cap"), [(1.0, True, None), (2.0, False, 4.0), (0.6, True, 4.0)])
def test_divergences(small_chunks, backend, divergence, temperature, known, cap):
    case = Case(backend)
    terms = Terms(temperature, True, case.token_ids, case.teacher, divergence, case.weights if known else None)
    assert max(case.errors(terms, cap and 1.5, cap)) < 1e-5


@each_backend
@pytest.mark.parametrize("vocab_size", [701, 9000])
def test_everything_at_one_temperature_with_no_teacher(small_chunks, backend, vocab_size):
    case = Case(backend, vocab_size)
    assert max(case.errors(Terms(0.7, True, case.token_ids, tempers_all=True), 1.5, 4.0)) < 1e-5


@pytest.mark.parametrize("backend", ["torch", TRITON])
def test_a_frozen_head_projects_once_if_only_the_log_probability_is_trained(small_chunks, backend):
    case = Case(backend)
    case.weights[:, 1:] = 0
    terms = Terms(0.7, True, case.token_ids, tempers_all=True, trains_logprob_only=True)
    hidden = case.student[0].clone().requires_grad_()
    values, _, _ = soft_project(Head(hidden, *case.student[1:], 1.5, 4.0), case.targets, terms, backend)
    assert values.grad_fn.formed is not None
    (gradient,) = torch.autograd.grad((values * case.weights).sum(), hidden)
    for found, expected in zip((values, gradient), case.expected(terms, 1.5, 4.0), strict=False):
        assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("backend", [TRITON])
def test_float16_is_as_good_as_plain_torch(backend):
    case = Case(backend, 9000)
    case.weights *= 1e-3
    terms = Terms(2.0, True, case.token_ids, case.teacher, "jsd", case.weights)
    with torch.autocast(case.device, torch.float16):
        ours, plain = case.errors(terms), case.errors(terms, backend="reference")
    assert all(a <= max(2 * b, 1e-3) for a, b in zip(ours, plain, strict=True)), (ours, plain)


def test_no_tensor_is_as_large_as_either_models_logits(small_chunks):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    case = Case("torch", positions=200)
    with Sizes() as sizes:
        case.found(Terms(2.0, True, case.token_ids, case.teacher, "jsd"), None, None)
    assert sizes.largest <= case.teacher.weight.numel()
