from dataclasses import replace

import pytest
import torch

from axo_kernels import linear_cross_entropy, linear_logprobs
from axo_kernels.api import project
from tests.kernels.cases import OPTIONS, assert_exact, error, make_case, oracle, run

both_forms = pytest.mark.parametrize("reduce", [True, False])
cpu_backends = pytest.mark.parametrize("backend", ["torch", "reference"])


@both_forms
@cpu_backends
@pytest.mark.parametrize("options", OPTIONS)
def test_values_and_gradients_match_float64(small_chunks, reduce, backend, options):
    assert_exact(make_case(), reduce, backend=backend, **options)


@both_forms
@pytest.mark.parametrize("trained", [(True, False, False), (False, True, False), (True, False, True)])
def test_any_input_may_be_frozen(small_chunks, reduce, trained):
    assert_exact(make_case(), reduce, trained, softcap=5.0, logit_scale=0.5)


@both_forms
@pytest.mark.parametrize(("rows", "spread"), [(24, 0.1), (24, 5.0), (8, 4.0)])
def test_a_large_vocabulary_stays_within_1e_5(reduce, rows, spread):
    assert_exact(make_case((rows,), width=8, words=128_256, spread=spread), reduce)


@pytest.mark.parametrize(("shape", "words"), [((1,), 2), ((3, 2, 5), 256), ((1100,), 257), ((9,), 512)])
@both_forms
def test_odd_shapes(reduce, shape, words):
    assert_exact(make_case(shape, words=words, seed=3), reduce)


def test_public_functions_without_a_bias():
    case = make_case().unweighted()
    logprobs, _, gradients = oracle(replace(case, bias=case.bias * 0))
    for loss_of in (linear_cross_entropy, lambda *inputs: -linear_logprobs(*inputs).sum()):
        hidden, weight, _ = case.leaves()
        loss = loss_of(hidden, weight, case.targets.int())
        loss.backward()
        assert error(loss.detach(), -logprobs.sum()) < 1e-6
        assert error(hidden.grad, gradients[0]) < 1e-5
        assert error(weight.grad, gradients[1]) < 1e-5


@both_forms
def test_float64_stays_float64(reduce):
    case = make_case().to(torch.float64)
    for found, expected in zip(run(case, reduce)[2], oracle(case.for_form(reduce))[2], strict=True):
        assert error(found, expected) < 1e-13


@both_forms
def test_strided_inputs(reduce):
    case = make_case()
    flipped = {name: t.transpose(0, 1).contiguous().transpose(0, 1) for name, t in vars(case).items() if t.ndim > 1}
    assert_exact(replace(case, **flipped), reduce)


@both_forms
def test_a_given_index_in_any_order_changes_nothing(reduce):
    case = make_case()
    index = (case.targets.flatten() != -100).nonzero()[:, 0].flip(0)
    torch.testing.assert_close(run(case, reduce, index=index), run(case, reduce), atol=1e-5, rtol=1e-5)


@both_forms
@cpu_backends
@pytest.mark.parametrize("shape", [(2, 5), (0,)])
def test_no_target_gives_zero_and_zero_gradients(reduce, backend, shape):
    case = make_case(shape)
    values, correct, gradients = run(replace(case, targets=torch.full(shape, -100)), reduce, backend=backend)
    assert values.shape == (() if reduce else shape)
    assert not values.any()
    assert correct == 0
    assert not any(gradient.any() for gradient in gradients)


@both_forms
def test_unlabelled_positions_are_never_read(reduce):
    case = make_case()
    unlabelled = case.targets == -100
    spoiled = replace(case, hidden=case.hidden.masked_fill(unlabelled[..., None], torch.nan))
    torch.testing.assert_close(run(spoiled, reduce), run(case, reduce), atol=0, rtol=0)


@both_forms
def test_words_banned_by_the_bias(reduce):
    case = make_case()
    case.bias[:300] = -torch.inf
    assert_exact(replace(case, targets=torch.where(case.targets < 300, -100, case.targets)), reduce)


def test_a_hopeless_target_keeps_a_finite_logprob():
    logprobs = linear_logprobs(torch.ones(2, 1), torch.tensor([[1000.0], [-1000.0]]), torch.tensor([1, 0]))
    assert logprobs.tolist() == [-2000.0, 0.0]


def test_only_the_first_of_tied_words_is_the_argmax():
    weight = torch.zeros(700, 1)
    weight[[300, 301, 699]] = 1
    hits = [project(torch.ones(1, 1), weight, torch.tensor([word]), reduce=True)[1] for word in (300, 301, 699)]
    assert hits == [1, 0, 0]


@both_forms
@pytest.mark.parametrize("trained", [(True, True, True), (True, False, False)])
def test_a_second_backward_pass_gives_the_same_gradients(small_chunks, reduce, trained):
    case = make_case()
    hidden, weight, bias = leaves = case.leaves(trained)
    leaves = [t for t in leaves if t.requires_grad]
    loss = project(hidden, weight, case.targets, bias=bias, reduce=reduce, logit_scale=0.5)[0].sum() * 3
    first = [g.clone() for g in torch.autograd.grad(loss, leaves, retain_graph=True)]
    torch.testing.assert_close(list(torch.autograd.grad(loss, leaves)), first, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "cuda"}, "backend='cuda' is unknown"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"logit_scale": float("nan")}, "logit_scale must be finite"),
        ({"weight": torch.ones(4, 9)}, r"\[vocab_size, hidden_size\]"),
        ({"weight": torch.ones(9, 4, dtype=torch.int8)}, "weight is torch.int8"),
        ({"weight": torch.ones(9, 4, device="meta")}, "weight is on meta"),
        ({"bias": torch.ones(4)}, "weight has 9 rows"),
        ({"targets": torch.tensor([1, 2])}, "one target a position"),
        ({"targets": torch.ones(3)}, "integer token ids"),
        ({"targets": torch.tensor([-100, 2, 9])}, "position 2 is 9, but the head has 9 tokens"),
        ({"targets": torch.tensor([-1, 2, 3])}, "position 0 is -1"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"hidden": torch.ones(3, 4), "weight": torch.ones(9, 4), "targets": torch.tensor([1, 2, 3])}
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**arguments | change)
