"""`generate` on a GPU, against the same model on the CPU."""

import warnings

import pytest

from tests.gpu.device import DEVICE, REHEARSES, host_syncs
from tests.rollouts import on_device
from tests.rollouts.full_pass import sample
from tests.tiny import tiny_model

pytestmark = pytest.mark.cuda


def place(model):
    return model.to(DEVICE)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_shared_prefixes(family):
    on_device.generates_as_on_the_cpu(place, family, attn_implementation="eager")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_turns_go_on_from_cached_keys(family):
    on_device.goes_on_from_cached_keys(place, family)


def test_a_hybrid():
    on_device.generates_as_on_the_cpu(place, "lfm2", layer_types=["conv", "full_attention"])


def test_bfloat16():
    on_device.generates_in_bfloat16(place)


def test_one_host_sync_in_16_tokens():
    model, counts = place(tiny_model("mistral")), []
    for limit in (2, 2, 34):  # the first call probes
        with warnings.catch_warnings(record=True) as caught, host_syncs("warn"):
            warnings.simplefilter("always")
            sample(model, max_new_tokens=limit, top_k=200, top_p=0.9, stop_token_ids=[])
        counts.append(sum("synchroniz" in str(each.message) for each in caught))
    assert counts[2] - counts[1] == (0 if REHEARSES else 2)
