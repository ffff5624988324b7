import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from axo_core import main
from axo_core.checkpoint.model_files import BASE_RECORD
from axo_core.cli.entry import run
from axo_core.loading.base_record import check_record
from tests.checkpoint.jobs import attempt
from tests.cli.conftest import files_of, save_model

IDS = torch.arange(3, 40)[None]


def merge(*words):
    return run(["merge", *map(str, words)])


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trainer = main(argv=flags(folder, "--use_peft", "--run_store", "none"))
    return folder, trainer.model.eval()(input_ids=IDS).logits.detach()


@pytest.mark.parametrize(("part", "out"), [(".", "new/folder"), ("checkpoint-4", ".")])
def test_the_merged_model_is_the_trained_one(trained, base, tmp_path, part, out):
    folder, logits = trained
    assert merge(folder / part, tmp_path / out) == 0
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / out)(IDS).logits, logits, atol=1e-4, rtol=0
    )
    assert (AutoModelForCausalLM.from_pretrained(base)(IDS).logits - logits).abs().max() > 0.1
    assert not list(tmp_path.rglob(".*"))


def test_a_folder_that_is_not_empty_is_left_alone(trained, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt", trained[0]):
        before = files_of(tmp_path) | files_of(trained[0])
        assert merge(trained[0], out) == 2
        assert "not an empty folder" in capsys.readouterr().err
        assert files_of(tmp_path) | files_of(trained[0]) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (".", None, "no adapter folder"),
        ("adapter_config.json", None, "the last checkpoint is"),
        ("adapter_config.json", "{", "not an adapter's config"),
        ("adapter_config.json", "{}", "not an adapter's config"),
        ("adapter_model.safetensors", None, "lacks adapter_model.safetensors"),
        ("adapter_model.safetensors", "cut short", "damaged"),
        (BASE_RECORD, "[]", "Cannot read"),
        (BASE_RECORD, '{"format": 2}', "format 2"),
    ],
)
def test_a_missing_or_damaged_adapter(trained, tmp_path, capsys, name, content, message):
    path = shutil.copytree(trained[0], tmp_path / "adapter") / name
    if content is not None:
        path.write_text(content)
    else:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert merge(tmp_path / "adapter", tmp_path / "out") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_damaged_checkpoint_does_not_keep_its_run_from_merging(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "run")
    (folder / "checkpoint-4" / "adapter_model.safetensors").write_bytes(b"cut")
    assert merge(folder, tmp_path / "merged") == 0


def test_other_weights_of_the_same_shape_are_the_wrong_base(trained, base, tmp_path, capsys):
    folder, _ = trained
    assert merge(folder, tmp_path / "merged") == 0
    for wrong in (save_model(tmp_path / "other", seed=1), tmp_path / "merged"):
        for adapter in (folder, folder / "checkpoint-4"):
            assert merge(adapter, tmp_path / "out", "--model_name_or_path", wrong) == 2
            assert "wrong base model" in capsys.readouterr().err
    AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(tmp_path / "copy", max_shard_size="20KB")
    assert merge(folder, tmp_path / "out", "--model_name_or_path", tmp_path / "copy") == 0


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"hidden_size": 16}, {"family": "gpt2"}])
def test_without_a_record_another_shape_is_the_wrong_base(trained, tmp_path, capsys, other):
    adapter = shutil.copytree(trained[0], tmp_path / "adapter", ignore=shutil.ignore_patterns(BASE_RECORD))
    assert merge(adapter, tmp_path / "out", "--model_name_or_path", save_model(tmp_path / "other", **other)) == 2
    assert "wrong base model" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_base_that_is_stored_quantised_is_refused(trained, base, tmp_path, capsys):
    config = shutil.copytree(base, tmp_path / "4bit") / "config.json"
    quantised = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantised))
    assert merge(trained[0], tmp_path / "out", "--model_name_or_path", config.parent) == 2
    assert "stored quantised" in capsys.readouterr().err


def test_a_failed_write_leaves_nothing(trained, tmp_path, monkeypatch, capsys):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.save_pretrained", full)
    assert merge(trained[0], tmp_path / "out") == 2
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_record_of_format_1_still_tells_bases_apart(base, tmp_path):
    fixture = Path(__file__).parent / "fixtures"
    shutil.copy(base / "config.json", tmp_path)
    weight = torch.arange(40.0).reshape(10, 4)
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    check_record(fixture, str(tmp_path), None)
    save_file({"weight": weight + 1}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="wrong base model"):
        check_record(fixture, str(tmp_path), None)


def merge_until_killed(adapter, out, renames):
    """Dies once the weights are staged, or at one of the renames that follow."""
    rename, done = Path.rename, []

    def fatal(*args):
        if len(done) == renames:
            os.kill(os.getpid(), signal.SIGKILL)
        done.append(rename(*args))

    Path.rename = fatal
    merge(adapter, out)


@pytest.mark.parametrize(("out", "renames"), [("new", 0), (".", 0), (".", 3)])
def test_a_merge_that_was_killed_can_be_repeated(trained, tmp_path, out, renames):
    assert attempt(merge_until_killed, trained[0], tmp_path / out, renames) == [(-signal.SIGKILL, None)]
    assert list(tmp_path.rglob(".*"))
    assert merge(trained[0], tmp_path / out) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / out)
    torch.testing.assert_close(merged(IDS).logits, trained[1], atol=1e-4, rtol=0)
    assert not list(tmp_path.rglob(".*"))


def test_what_a_user_adds_after_a_killed_merge_is_left_alone(trained, tmp_path):
    attempt(merge_until_killed, trained[0], tmp_path, 3)
    (tmp_path / "notes.txt").write_text("mine")
    before = files_of(tmp_path)
    assert (merge(trained[0], tmp_path), files_of(tmp_path)) == (2, before)
