"""With `max_seq_length` unset, what fits the model's context is trained whole."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset

from axo_core import main, prepare_dataset
from axo_core.cli.entry import run
from axo_core.cli.job import Job
from tests.cli.conftest import save_model
from tests.tiny import tiny_model, tiny_tokenizer, token_rows
from tests.training import make_trainer

CONTEXT = 3000
RELEASED = Path(__file__).parents[1] / "checkpoint" / "format_1" / "length_0_2"


def batch_sizes(loader):
    return sorted(batch["input_ids"].numel() for batch in loader)


def write_rows(path, sizes):
    path.write_text("".join(json.dumps({"prompt": "?", "completion": "a" * size}) + "\n" for size in sizes))
    return str(path)


def test_prepare_dataset_keeps_samples_whole_and_splits_text():
    tokenizer = tiny_tokenizer()
    assert prepare_dataset([{"prompt": "?", "completion": "a" * 5000}], tokenizer)["length"][0] > 5000
    text = [{"text": "a" * 2999}]
    assert list(prepare_dataset(text, tokenizer)["length"]) == [2048, 952]
    assert list(prepare_dataset(text, tokenizer, excess_length_strategy="truncate")["length"]) == [3000]


@pytest.mark.parametrize(
    ("options", "capacity"),
    [
        ({}, 3000),
        ({"per_device_train_batch_size": 2}, 4096),
        ({"per_device_train_batch_size": 2, "multipack_real_batches": True}, 3000),
    ],
)
def test_a_row_holds_the_longest_sample_that_fits_the_context(tmp_path, options, capacity):
    model, rows = tiny_model(max_position_embeddings=CONTEXT), token_rows([10, 3000, 3001, 2500])
    trainer = make_trainer(tmp_path, model, rows, sample_packing=True, **options)
    sampler = trainer.get_train_dataloader().batch_sampler
    assert (sampler.batch_max_len, list(sampler.lengths)) == (capacity, [10, 3000, 2500])
    smaller = trainer._prepare_dataloader(trainer.train_dataset, sampler, custom_batch_size=1)
    assert smaller.batch_sampler.batch_max_len == 3000


def test_in_a_stream_a_long_sample_has_a_row_to_itself(tmp_path):
    stream = Dataset.from_list(token_rows([1000, 2500, 3001, 1000])).to_iterable_dataset()
    model = tiny_model(max_position_embeddings=CONTEXT)
    trainer = make_trainer(tmp_path, model, stream, sample_packing=True, max_steps=2)
    assert batch_sizes(trainer.get_train_dataloader()) == [2000, 2500]


def test_a_long_pair_is_kept(tmp_path):
    pairs = [{"prompt": "?", "chosen": "a" * size, "rejected": "b"} for size in (2500, 3500)]
    data, model = prepare_dataset(pairs, tiny_tokenizer()), tiny_model(max_position_embeddings=CONTEXT)
    trainer = make_trainer(tmp_path, model, data, objective="simpo", sample_packing=True)
    assert batch_sizes(trainer.get_train_dataloader()) == [data["length"][0]]


def test_the_command_follows_the_context_and_axo_pack_agrees(tmp_path, caplog, capsys):
    model = str(save_model(tmp_path / "model", max_position_embeddings=CONTEXT))
    data = write_rows(tmp_path / "data.jsonl", [5, 2500, 3500])
    words = ["--model_name_or_path", model, "--dataset", data, "--sample_packing", "--per_device_train_batch_size", "1"]
    trainer = main(argv=[*words, "--output_dir", tmp_path / "out", "--num_train_epochs", 1])
    assert (len(trainer.train_dataset), trainer.state.global_step) == (2, 2)
    assert "Dropped 1 sample of dataset for being longer than the model's context of 3000 tokens" in caplog.text
    assert run(["pack", *words]) == 0
    assert "With max_seq_length unset, training has 2 samples: 2 steps" in capsys.readouterr().out
    scaling = {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}
    given = {"model_name_or_path": model, "dataset": data, "output_dir": str(tmp_path), "model_init_kwargs": scaling}
    assert len(Job(given).trainer().train_dataset) == 3


def test_a_released_run_keeps_its_limit_and_a_script_is_told_what_to_pass(tmp_path, monkeypatch):
    """The run, of 0.2, is at step 2 of 4. One of its five samples is over 2,048 tokens, and fits the context."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "runs"))
    given = {"model_name_or_path": "base", "dataset": "data.jsonl", "output_dir": "run", "optim": "sgd", "max_steps": 4}
    script = Job(given | {"use_peft": True, "lora_r": 2}).trainer(checkpoint="run/checkpoint-2")
    assert len(script.train_dataset) == 5
    with pytest.raises(ValueError, match="pass max_seq_length=2048 to prepare_dataset"):
        script.train(resume_from_checkpoint="run/checkpoint-2")
    trainer = main(argv=["config.yaml", "--resume_from_checkpoint", "auto"])
    assert (len(trainer.train_dataset), trainer.state.global_step) == (4, 4)
