"""A dozen of the sweep's families, which differ in kind, give the results that the manual states."""

import inspect

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING
from transformers.models.mllama.configuration_mllama import MllamaTextConfig

from axo_core.loading.adapters import load_adapter
from tests.sweep import checks, table
from tests.sweep.families import FAMILIES, family_config, family_model
from tests.sweep.released import RELEASED, VARIANTS

DOZEN = {
    "llama": "dense",
    "gpt2": "learned positions, Conv1D and tied embeddings",
    "gpt_neox": "a renamed output layer",
    "qwen3_moe": "experts that are stored one by one and fused in memory",
    "mixtral": "the same, renamed",
    "gpt_oss": "attention sinks, and experts stored fused",
    "deepseek_v3": "latent attention, shared experts and a router's buffer",
    "qwen3_next": "a gated-delta hybrid with experts",
    "nemotron_h": "a Mamba hybrid with a renamed backbone",
    "lfm2": "a convolution hybrid",
    "gemma3": "a vision tower, and renamed keys",
    "gemma4_text": "keys and values that layers share, and inputs for each layer",
    "qwen3_5": "a hybrid's text model, from a config with a vision tower",
}


@pytest.mark.slow_except("llama-padded", "gpt2-fused layers", "qwen3_moe-resume", "gpt_oss-packed")
@pytest.mark.parametrize("name", checks.COLUMNS)
@pytest.mark.parametrize("family", DOZEN)
def test_as_documented(tmp_path, family, name):
    result = checks.COLUMNS[name](family, tmp_path)
    assert result.status == table.read()[family][name].status, result.reason
    nothing_to_fuse = (family, name) == ("gpt2", "fused layers")  # LayerNorm and Conv1D
    assert result.status == (checks.REFUSED if nothing_to_fuse else checks.EXACT)


@pytest.mark.slow_except("mixtral", "gemma3")
@pytest.mark.parametrize("family", DOZEN)
def test_lora_resumes_and_loads_the_best_model(tmp_path, family):
    assert checks.resumed_with_lora(family, tmp_path) == checks.Result(checks.EXACT)


@pytest.mark.slow_except("laguna")
@pytest.mark.parametrize("family", ["laguna", "inkling2_text"])
def test_adapters_whose_keys_peft_would_garble(tmp_path, family):
    assert checks.resumed_with_lora(family, tmp_path) == checks.Result(checks.EXACT)
    saved = tmp_path / "0" / "checkpoint-1"
    loaded = load_adapter(family_model(family), str(saved), trainable=False).state_dict()
    for key, value in load_file(saved / "adapter_model.safetensors").items():
        assert torch.equal(loaded[key.removesuffix("weight") + "default.weight"], value)


@pytest.mark.parametrize("family", ["gemma4", "gemma4_text"])
def test_released_features_reach_the_text_model(family):
    assert family_config(family).get_text_config().num_kv_shared_layers == 2


def test_released_features_are_settings_that_their_family_reads():
    """A config keeps any keyword that it is given, so a misspelt feature would be off without a word."""
    for family, features in (RELEASED | VARIANTS).items():
        config_class = CONFIG_MAPPING[family.partition("/")[0]] if family in FAMILIES else MllamaTextConfig
        source = inspect.getsource(config_class)
        assert [name for name in features if name.removeprefix("swa_") not in source] == [], family


def test_the_sweep_catches_the_stock_trainers_loading(tmp_path, monkeypatch):
    monkeypatch.setattr("axo_core.CheckpointMixin._engine_loads", lambda *_: True)
    assert checks.resumed("qwen3_moe", tmp_path).status == checks.WRONG


def test_the_table_has_only_real_families_and_every_one_that_trains_resumes():
    results = table.read()
    assert len(results.keys() & set(FAMILIES)) > 190
    assert all(row["resume"].status == checks.EXACT for row in results.values() if row["padded"].status == checks.EXACT)
    tried = [row for row in results.values() if row["padded"].status == checks.EXACT and "defaults" in row]
    assert all(row["defaults"].status == checks.EXACT for row in tried)
    bad = (checks.WRONG, checks.CRASHED)
    faults = [(family, name) for family, row in results.items() for name in row if row[name].status in bad]
    assert faults == []
