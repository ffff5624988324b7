from types import SimpleNamespace

import pytest
import torch

from axo_core.optim.schedules import Schedule

COSINE = {"lr_scheduler_type": "cosine"}
# Ten updates, four of them warm-up.
LISTED = {
    "quadratic": (
        COSINE | {"lr_quadratic_warmup": True},
        [0, 0.0625, 0.25, 0.5625, 1, 0.933013, 0.75, 0.5, 0.25, 0.066987, 0],
    ),
    "floor": (
        COSINE | {"cosine_min_lr_ratio": 0.1},
        [0, 0.25, 0.5, 0.75, 1, 0.939711, 0.775, 0.55, 0.325, 0.160289, 0.1],
    ),
    "constant": (
        COSINE | {"cosine_min_lr_ratio": 0.1, "cosine_constant_lr_ratio": 0.8},
        [0, 0.25, 0.5, 0.75, 1, 0.868198, 0.55, 0.231802, 0.1, 0.1, 0.1],
    ),
    "rex": (
        {"alternate_lr_scheduler_type": "rex", "cosine_min_lr_ratio": 0.1},
        [0, 0.25, 0.5, 0.75, 1, 0.982353, 0.957143, 0.918182, 0.85, 0.7, 0.1],
    ),
    "one_cycle": (
        {"alternate_lr_scheduler_type": "one_cycle"},
        [0.04, 0.28, 0.76, 1, 0.933013, 0.750001, 0.500002, 0.250003, 0.066991, 0.000004],
    ),
}


def factors(options, warmup, total, steps):
    return list(map(Schedule(SimpleNamespace(**options)).factor(warmup, total), range(steps)))


@pytest.mark.parametrize("name", LISTED)
def test_listed_values_and_the_last_one_stays(name):
    options, values = LISTED[name]
    assert factors(options, 4, 10, len(values) + 3) == pytest.approx(values + values[-1:] * 3, abs=1e-6)


def test_cosine_options_combine():
    options = LISTED["constant"][0] | {"lr_quadratic_warmup": True}
    assert factors(options, 4, 10, 11) == pytest.approx(
        LISTED["quadratic"][1][:4] + LISTED["constant"][1][4:], abs=1e-6
    )


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("warmup", "total"), [(0, 7), (2, 3), (30, 100), (13, 47)])
def test_one_cycle_is_torchs(warmup, total):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total, pct_start=warmup / total)
    for factor in factors(LISTED["one_cycle"][0], warmup, total, total):
        assert factor == pytest.approx(scheduler.get_last_lr()[0], abs=1e-12)
        scheduler.step()


@pytest.mark.parametrize("name", ["quadratic", "floor", "rex", "one_cycle"])
@pytest.mark.parametrize(("warmup", "total"), [(0, 1), (1, 1), (1, 5), (5, 5), (9, 5)])
def test_degenerate_runs_stay_between_zero_and_one(name, warmup, total):
    values = factors(LISTED[name][0], warmup, total, total + 2)
    assert min(values) >= 0
    assert 0 < max(values) <= 1


def test_the_constant_part_starts_on_the_decimal_step():
    values = factors(COSINE | {"cosine_constant_lr_ratio": 0.29}, 0, 100, 30)
    assert values[28] > values[29] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scheduler_type": "linear", "cosine_min_lr_ratio": 0.0}, "no effect with lr_scheduler_type='linear'"),
        (LISTED["rex"][0] | COSINE | {"lr_quadratic_warmup": True}, "lr_quadratic_warmup has no effect with alternate"),
        (LISTED["one_cycle"][0] | {"cosine_min_lr_ratio": 0.1}, "cosine_min_lr_ratio has no effect"),
        ({"alternate_lr_scheduler_type": "cosine"}, "Use rex or one_cycle"),
        ({"cosine_min_lr_ratio": 10}, "at most 1, not 10"),
        ({"cosine_constant_lr_ratio": 0}, "above 0"),
        ({"cosine_constant_lr_ratio": 0.4}, "ends the decay at step 4 of 10"),
        ({"lr_quadratic_warmup": True, "warmup_steps": 0}, "without a warm-up"),
        ({"cosine_min_lr_ratio": 0.1, "lr_scheduler_kwargs": {"num_cycles": 2}}, "lr_scheduler_kwargs has no effect"),
    ],
)
def test_ineffective_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        factors(options, 4, 10, 1)
