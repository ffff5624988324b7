"""The trainer stays an adapter: few classes, and each private hook of Hugging Face's in one place."""

from collections import defaultdict

from transformers import Trainer

import axo_core
from axo_core import AxolotlTrainer

OURS = [cls for cls in AxolotlTrainer.__mro__ if cls.__module__.startswith("axo_core.")]


def test_it_has_few_classes():
    assert len(OURS) <= 12


def test_only_public_mixins_share_a_private_hook():
    owners = defaultdict(list)
    for cls in OURS:
        for name in vars(cls):
            if name.startswith("_") and not name.startswith("__") and callable(getattr(Trainer, name, None)):
                owners[name].append(cls.__name__)
    mixins = {name for name in axo_core.__all__ if name.endswith("Mixin")}
    assert len(owners) > 10
    assert {name: each for name, each in owners.items() if len(each) > 2 or (len(each) == 2 and {*each} - mixins)} == {}
