"""`save_model` leaves a whole model, and nothing of an earlier one that would be read as its part."""

import json
import os
import signal

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from axo_core import AxolotlTrainer
from tests.checkpoint.jobs import attempt, fork
from tests.checkpoint.runs import axolotl_trainer, numbered, small_model
from tests.parallel.engines import engine
from tests.tiny import tiny_tokenizer
from tests.training import arguments, with_lora


def save(folder, model, tokenizer=None):
    AxolotlTrainer(model, arguments(folder), processing_class=tokenizer).save_model()


def assert_loads_as(folder, model):
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), model.state_dict())


def test_a_model_replaces_an_adapter_its_trained_parts_and_its_template(tmp_path, caplog):
    adapter = with_lora(small_model())
    adapter.get_base_model().model.norm.weight.requires_grad_()
    save(tmp_path, adapter, tiny_tokenizer())
    earlier = {"adapter_config.json", "adapter_model.safetensors", "trained_parts.safetensors", "chat_template.jinja"}
    earlier |= {"base_model.json", "run_config.json"}
    for name in ("base_model.json", "run_config.json", "notes.txt"):
        (tmp_path / name).write_text("{}")
    save(tmp_path, model := small_model(seed=1), tiny_tokenizer(None))
    assert not earlier & set(os.listdir(tmp_path))
    assert {path.name for path in tmp_path.glob("_earlier-*/*")} == earlier
    assert "files of an earlier model" in caplog.text
    assert (tmp_path / "notes.txt").exists()
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template is None
    assert_loads_as(tmp_path, model)


def test_shards_replace_a_single_file(tmp_path):
    save(tmp_path, small_model())
    model = small_model(seed=1)
    save_whole = model.save_pretrained
    model.save_pretrained = lambda *args, **kwargs: save_whole(*args, max_shard_size="20KB", **kwargs)
    save(tmp_path, model)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("is_its_base", [True, False])
def test_an_adapter_sets_an_earlier_model_aside_unless_that_is_its_base(tmp_path, is_its_base):
    for name in ("base", "other"):
        small_model().save_pretrained(tmp_path / name)
    folder = tmp_path / ("base" if is_its_base else "other")
    (folder / "README.md").write_text("My own words.")
    save(folder, with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "base")))
    assert (folder / "model.safetensors").exists() == is_its_base
    assert len(list(folder.rglob("model.safetensors"))) == 1
    assert "My own words." in (folder / "README.md").read_text()
    PeftModel.from_pretrained(small_model(), folder)


@pytest.mark.parametrize("use_cache", [True, False])
def test_models_and_checkpoints_have_the_use_cache_of_the_base(tmp_path, use_cache):
    model = small_model(use_cache=use_cache)
    for run in ("first", "second"):  # the second trainer finds the model as the first has left it
        trainer = axolotl_trainer(tmp_path / run, model=model, max_steps=1)
        trainer.train()
        trainer.save_model()
    configs = list(tmp_path.rglob("config.json"))
    assert [json.loads(path.read_text())["use_cache"] for path in configs] == [use_cache] * 4


def save_through_sigterm(folder):
    tokenizer = tiny_tokenizer()
    save_tokenizer = tokenizer.save_pretrained
    tokenizer.save_pretrained = lambda place: (os.kill(os.getpid(), signal.SIGTERM), save_tokenizer(place))
    save(folder, small_model(), tokenizer)


def test_sigterm_waits_for_the_save(tmp_path):
    assert attempt(save_through_sigterm, tmp_path)[0][0] == -signal.SIGTERM
    assert_loads_as(tmp_path, small_model())
    assert (tmp_path / "tokenizer.json").exists()


def save_on_two_ranks(folder):
    trainer = axolotl_trainer(folder / "ddp", save_strategy="no")
    if trainer.is_world_process_zero():
        trainer.save_model()
    with engine("fsdp2") as options:
        options["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"
        trainer = axolotl_trainer(folder / "fsdp", numbered([4] * 8), max_steps=1, save_strategy="no", **options)
        trainer.train()
        trainer.save_model()
        return trainer.model.lm_head.weight.full_tensor().tolist()


def test_one_rank_may_save_alone_and_sharded_fsdp_saves_a_model(tmp_path):
    head, _ = fork(save_on_two_ranks, tmp_path, ranks=2)
    assert_loads_as(tmp_path / "ddp", small_model())
    assert load_file(tmp_path / "fsdp" / "model.safetensors")["lm_head.weight"].tolist() == head
