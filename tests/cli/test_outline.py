"""What a run says as it starts is what it then does."""

import json
import re

import pytest
from transformers import LlamaConfig, MambaConfig

from axo_core import AxolotlTrainer, main
from axo_core.model.structure import context_length
from tests.cli.conftest import save_model


@pytest.fixture
def train(base, chat, tmp_path, capsys):
    """Runs one epoch. Gives the trainer, and the lines of its start by their first word."""

    def train(*more, model=base, **keywords):
        words = ["--model_name_or_path", model, "--dataset", chat, "--output_dir", tmp_path / "out"]
        trainer = main(argv=[*words, "--num_train_epochs", 1, *more], **keywords)
        lines = re.findall(r"^(Layout|Steps|Fused): (.*)\.$", capsys.readouterr().err, re.MULTILINE)
        assert len(lines) == 3
        return trainer, dict(lines)

    return train


def test_a_packed_run(train, caplog):
    sizes = ["--max_seq_length", 64, "--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2]
    trainer, lines = train("--sample_packing", *sizes)
    tokens = sum(map(len, trainer.train_dataset["input_ids"]))
    assert trainer.state.global_step == 2
    assert lines == {
        "Layout": "packed, in rows of up to 128 tokens",
        "Steps": f"2, each of about 6 samples and {tokens / 2:.0f} tokens",
        "Fused": "the loss; all layers",
    }
    assert "Packing leaves only 2 optimizer steps" in caplog.text
    assert "model's context" not in caplog.text


@pytest.mark.parametrize("more", [("--num_train_epochs", 20), ("--max_steps", 1)])
def test_enough_steps_or_a_chosen_number_get_no_warning(train, caplog, more):
    train("--sample_packing", *more)
    assert "Packing leaves" not in caplog.text


class OwnLoss(AxolotlTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


def test_the_default_run(train):
    _, lines = train()
    assert (lines["Layout"], lines["Fused"]) == ("each micro-batch in one row, with no padding", "the loss; all layers")


def test_a_run_that_must_stay_padded_says_why(train, tmp_path):
    _, lines = train(model=save_model(tmp_path / "model", family="bloom"))
    assert lines["Layout"].startswith("padded (its attention does not go through")
    assert lines["Fused"].startswith("the loss; ")


def test_a_padded_run(train, caplog):
    trainer, lines = train("--per_device_train_batch_size", 4, "--padding_free", "false", trainer_cls=OwnLoss)
    tokens = sum(map(len, trainer.train_dataset["input_ids"]))
    assert lines["Layout"] == "padded (padding_free is false)"
    assert lines["Steps"] == f"3, each of about 4 samples and {tokens / 3:.0f} tokens"
    assert lines["Fused"].startswith("not the loss (")
    assert "Packing leaves" not in caplog.text


@pytest.mark.parametrize(
    ("more", "fused"),
    [
        (["--fused_loss", "--padding_free", "false"], "the loss; all layers"),
        (["--sample_packing", "--fused_loss", "false"], "not the loss (fused_loss is false); no layers (they were"),
        (["--sample_packing", "--label_smoothing_factor", 0.1], "not the loss (label_smoothing_factor needs logits)"),
    ],
)
def test_what_is_fused_or_why_not(train, more, fused):
    assert train(*more)[1]["Fused"].startswith(fused)


def test_a_stream(train):
    _, lines = train("--streaming", "--sample_packing", "--max_steps", 1, "--max_seq_length", 64)
    assert (lines["Layout"], lines["Steps"]) == ("packed as the data is read", "1, each of about 512 tokens")


def test_a_pair_is_measured_by_its_longer_side(train, tmp_path, caplog):
    pairs = tmp_path / "pairs.jsonl"
    rows = [{"prompt": "?", "chosen": "a" * 20, "rejected": "b" * size} for size in (20, 60)]
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = save_model(tmp_path / "model", max_position_embeddings=48)
    _, lines = train("--dataset", pairs, "--objective", "simpo", model=model)
    assert lines["Layout"] == "each micro-batch in one row, with no padding"
    assert "context of 48 tokens is too short for 1 sample;" in caplog.text
    assert "Set max_seq_length: 48" in caplog.text


def test_the_context_follows_rope_scaling():
    def context(**rope):
        return context_length(LlamaConfig(max_position_embeddings=100, rope_parameters=rope))

    assert context(rope_type="default") == 100
    assert context(rope_type="yarn", factor=4.0) == context(rope_type="linear", factor=4.0) == 400
    assert context(rope_type="yarn", factor=4.0, original_max_position_embeddings=25) == 100
    assert context_length(MambaConfig()) is None


def test_the_attention_kernel_is_named_or_why_there_is_none(base, chat, tmp_path, capsys):
    capped = save_model(tmp_path / "capped", "gemma2")
    for model, line in ((base, "torch's flash kernel for CPUs"), (capped, r"plain operations.* has no soft-cap\)")):
        words = ["--model_name_or_path", model, "--dataset", chat, "--output_dir", tmp_path / f"from {model.name}"]
        main(argv=[*words, "--sample_packing", "--max_steps", 2])
        assert len(re.findall(rf"Attention: {line}\.$", capsys.readouterr().err, re.MULTILINE)) == 1
