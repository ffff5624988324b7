import json

import pytest
import yaml

from axo_core.cli.entry import run
from tests.cli.converting import lost_keys, written
from tests.tiny import CHATML, tiny_model, tiny_tokenizer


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


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 32768}
    marked = CHATML.replace("{{ m['content'] }}", "{% generation %}{{ m['content'] }}{% endgeneration %}")
    return save_model(tmp_path_factory.mktemp("model"), tokenizer=tiny_tokenizer(marked), **sizes)


@pytest.fixture
def convert(chat_model, tmp_path, capsys):
    """Converts a short config with more lines. Gives the result and the lost keys, and checks the status."""

    def convert(more, tool="axolotl", model=chat_model):
        start = {"base_model": str(model), "datasets": [{"path": "c/d"}]}
        if tool != "axolotl":
            start = {"model_name_or_path": str(model), "dataset_name": "c/d"}
        capsys.readouterr()
        path = written(tmp_path, yaml.safe_dump(start | (yaml.safe_load(more) or {})))
        status = run(["convert", str(path), *(["--objective", tool] if tool not in ("axolotl", "trl") else [])])
        text, notes = capsys.readouterr()
        assert text, notes
        assert status == (2 if lost_keys(notes) else 0)
        return yaml.safe_load(text), lost_keys(notes)

    return convert


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def eval_losses(trainer):
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
