"""Every later version must resume the checkpoints in `format_1`. `make_fixture` wrote them; they never change."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from axo_core.checkpoint.manifest import seal
from tests.checkpoint.runs import LENGTHS, At, Stream, axolotl_trainer, numbered, samples_of, small_model, train

FIXTURE = Path(__file__).with_name("format_1")
SHAPE = {"vocab_size": 24, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2}
KINDS = {
    "packed": {},
    "padded": {"sample_packing": False},
    "stream": {"data": Stream(numbered(LENGTHS * 2)), "sample_packing_group_size": 6, "max_steps": 9},
}


def build(output_dir, kind, seed=0):
    trainer = axolotl_trainer(output_dir, model=small_model(**SHAPE), **{"num_train_epochs": 1, **KINDS[kind]})
    trainer.register_generator("noise", noise := torch.Generator().manual_seed(seed))
    return trainer, noise


def make_fixture(scratch, target):
    """The checkpoint of the packed run, and of the others only the files that say where they stand."""
    expected = {}
    for kind in KINDS:
        trainer, _ = build(scratch / kind, kind, seed=7)
        record, folder = train(trainer), scratch / kind / "checkpoint-2"
        record.batches = {step: record.batches[step] for step in (1, 2)}
        expected[kind] = samples_of([record])
        (folder / "training_args.bin").unlink()  # It holds paths, and a resume does not read it.
        state = folder / "trainer_state.json"
        state.write_text(state.read_text().replace(str(scratch), "outputs"))
        seal(folder)
        others = shutil.ignore_patterns("[!d]*") if kind != "packed" else None
        shutil.copytree(folder, target / kind, ignore=others)
    (target / "done.json").write_text(json.dumps(expected) + "\n")


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_resumes(tmp_path, caplog, kind):
    folder = shutil.copytree(FIXTURE / "packed", tmp_path / "checkpoint-2")
    if kind != "packed":
        os.remove(folder / "data_position.safetensors")
        shutil.copytree(FIXTURE / kind, folder, dirs_exist_ok=True)
        seal(folder)
    trainer, noise = build(tmp_path, kind)

    def check_what_was_restored():
        saved = load_file(folder / "model.safetensors")
        assert all(torch.equal(weight, saved[name]) for name, weight in trainer.model.named_parameters())
        assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2}
        assert torch.equal(noise.get_state(), torch.Generator().manual_seed(7).get_state())
        assert random.getstate() == random.Random(42).getstate()

    trainer.add_callback(At(3, check_what_was_restored))
    record = train(trainer, True)
    assert min(record.batches) == 3
    done = json.loads((FIXTURE / "done.json").read_text())[kind]
    assert sorted((done + samples_of([record]))[:20]) == list(range(20))
    assert "random state" not in caplog.text


def test_format_1_is_an_ordinary_model_folder():
    assert AutoModelForCausalLM.from_pretrained(FIXTURE / "packed").config.hidden_size == 4


@pytest.mark.slow_except("manifest.json-*", '*-{"format": 1}')
@pytest.mark.parametrize("content", ["", "[]", "{}", '{"format": 1}', '{"format": 1, "files": 3, "epoch": "1"}'])
@pytest.mark.parametrize(
    "name", ["manifest.json", "data_position.json", "data_position.safetensors", "generators_0.json"]
)
def test_a_garbled_record_is_named(tmp_path, name, content):
    folder = shutil.copytree(FIXTURE / "packed", tmp_path / "checkpoint-2")
    (folder / name).write_text(content)
    if name != "manifest.json":
        seal(folder)
    with pytest.raises(ValueError, match=name):
        build(tmp_path, "packed")[0].train(folder)
