import json

import pytest

from tests.tiny import tiny_model, tiny_tokenizer


def save_model(folder, family="llama", tokenizer=None, **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    (tiny_tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "chat.jsonl"
    path.write_text("".join(json.dumps({"question": f"{n}+{n}?" + "!" * n, "answer": "ok"}) + "\n" for n in range(12)))
    return path


@pytest.fixture(scope="session")
def flags(base, chat):
    """The flags of a short packed run of the tiny model, and more."""

    def flags(output_dir, *more, model=base):
        words = ["--dataset", chat, "--output_dir", output_dir, "--learning_rate", "1e-2", "--max_steps", 4]
        words += ["--sample_packing", "--max_seq_length", 128, "--per_device_train_batch_size", 1]
        return [*map(str, [*words, *(["--model_name_or_path", model] if model else []), *more])]

    return flags


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def eval_losses(trainer):
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
