import os

import pytest
from accelerate import PartialState

from tests.training import arguments


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "FSDP" not in name})


def test_a_config_without_fsdp_is_an_error_unless_it_was_switched_off(tmp_path):
    with pytest.raises(ValueError, match="fsdp_config would have no effect"):
        arguments(tmp_path, fsdp_config={"version": 2})
    assert not arguments(tmp_path, fsdp=False, fsdp_config={"version": 2}).fsdp


def test_a_key_that_nothing_reads_is_named(tmp_path):
    with pytest.warns(UserWarning, match="no effect: sharding_strategy"):
        arguments(tmp_path, fsdp=True, fsdp_config={"fsdp_version": 2, "sharding_strategy": "NO_SHARD"})


@pytest.mark.parametrize("key", ["cpu_offload", "offload_params", "fsdp_offload_params", "activation_checkpointing"])
def test_offloading_asks_accelerate_for_a_cpu_back_end_as_its_launcher_does(tmp_path, monkeypatch, key):
    seen, start = [], PartialState.__init__

    def watched(self, *args, **kwargs):
        seen.append((os.environ.get("ACCELERATE_USE_FSDP"), os.environ.get("FSDP_OFFLOAD_PARAMS")))
        start(self, *args, **kwargs)

    monkeypatch.setattr(PartialState, "__init__", watched)
    args, offloads = arguments(tmp_path, fsdp=True, fsdp_config={key: True}), "offload" in key
    assert args.fsdp_plugin_args.get("cpu_offload", False) == offloads
    assert seen[0] == (("true", "true") if offloads else (None, None))
    assert "FSDP_OFFLOAD_PARAMS" not in os.environ
