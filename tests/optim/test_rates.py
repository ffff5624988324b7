from types import SimpleNamespace

import pytest
import yaml

from axo_core.optim.groups import RateGroup, Rates

GROUP = {"name": "attention", "modules": ["q_proj", "v_proj"], "lr": 1e-5}


@pytest.mark.parametrize(
    "written",
    [
        [GROUP],
        GROUP,
        '[{"name": "attention", "modules": ["q_proj", "v_proj"], "lr": 1e-5}]',
        yaml.safe_load("- name: attention\n  modules: q_proj, v_proj\n  lr: 1e-5"),
    ],
)
def test_groups_as_people_write_them(written):
    assert Rates(SimpleNamespace(lr_groups=written)).lr_groups == (RateGroup("attention", ("q_proj", "v_proj"), 1e-5),)


def test_a_rate_of_zero_is_on_and_an_empty_list_is_off():
    assert Rates(SimpleNamespace(embedding_lr=0, lr_groups=[])).in_use() == ["embedding_lr"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embedding_lr": 1e-3, "embedding_lr_scale": 2}, "embedding_lr and embedding_lr_scale"),
        ({"embedding_lr": -1}, "embedding_lr must be a number of at least 0, not -1"),
        ({"embedding_lr_scale": float("inf")}, "embedding_lr_scale must be a number"),
        ({"loraplus_lr_ratio": 0}, "loraplus_lr_ratio must be a number above 0"),
        ({"loraplus_lr_ratio": True}, "loraplus_lr_ratio must be a number"),
        ({"loraplus_lr_embedding": 1e-4}, "no effect without loraplus_lr_ratio"),
        ({"lr_groups": "[{"}, "neither JSON nor YAML"),
        ({"lr_groups": ["q_proj"]}, r"lr_groups\[0\] must have exactly the keys"),
        ({"lr_groups": [GROUP | {"weight_decay": 0}]}, "exactly the keys"),
        ({"lr_groups": [GROUP | {"lr": "0,001"}]}, r"lr of lr_groups\[0\] must be a number"),
        ({"lr_groups": [GROUP | {"lr": None}]}, "is empty"),
        ({"lr_groups": [GROUP | {"modules": []}]}, "list of module names"),
        ({"lr_groups": [GROUP | {"name": "\x1b[2J"}]}, "printable text"),
        ({"lr_groups": [GROUP, GROUP]}, "'attention' in lr_groups is taken"),
        ({"lr_groups": [GROUP | {"name": "default"}]}, "is taken"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Rates(SimpleNamespace(**options))
