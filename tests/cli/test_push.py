"""What `push_to_hub` sends. A folder stands in for the Hub."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import HfApi
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from axo_core import main
from axo_core.cli.entry import run
from tests.cli.test_train import PAIRS, SignalAtStep2
from tests.loading.test_towers import save_whole

PUSH = ("--push_to_hub", "--hub_always_push", "--resume_from_checkpoint", "auto")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repository = tmp_path / "hub"

    def upload_folder(self, *, folder_path, path_in_repo="", ignore_patterns=(), delete_patterns=(), **options):
        place = repository / path_in_repo
        for path in [path for pattern in delete_patterns for path in place.glob(pattern)]:
            path.unlink()
        shutil.copytree(folder_path, place, ignore=shutil.ignore_patterns(*ignore_patterns), dirs_exist_ok=True)
        return SimpleNamespace(done=lambda: True)

    monkeypatch.setattr(HfApi, "create_repo", lambda self, name, **options: SimpleNamespace(repo_id=f"me/{name}"))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    return repository


@pytest.mark.parametrize(
    "task", [[], ["--use_peft", "--objective", "dpo", "--dataset", PAIRS, "--max_seq_length", 512]]
)
def test_nothing_that_is_pushed_has_a_local_path(flags, hub, tmp_path, tmp_path_factory, task):
    more = ["--hub_strategy", "checkpoint", "--report_to", "tensorboard", "--max_steps", 2, "--eval_fraction", 0.2]
    main(argv=flags(tmp_path / "run", *PUSH, *more, "--load_best_model_at_end", *task))
    pushed = [path for path in hub.rglob("*") if path.is_file()]
    local = [str(folder).encode() for folder in (tmp_path_factory.getbasetemp(), PAIRS.parent)]
    assert [path.name for path in pushed if any(each in path.read_bytes() for each in local)] == []
    weights = "adapter_model.safetensors" if task else "model.safetensors"
    torch.testing.assert_close(load_file(hub / weights), load_file(tmp_path / "run" / weights))
    assert "in progress" not in (hub / "README.md").read_text()
    assert not list((tmp_path / "run").glob("_push*"))

    again = flags(tmp_path / "again", "--eval_fraction", 0.2, *task, "--max_steps", 3)
    assert main(argv=[*again, "--resume_from_checkpoint", str(hub / "last-checkpoint")]).state.global_step == 3


def test_an_interrupted_run_does_not_look_finished(flags, hub, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(callbacks=[SignalAtStep2], argv=flags(tmp_path / "run", *PUSH))
    assert run(["chat", str(tmp_path / "run"), "--prompt", "Hi"]) == 2
    assert "has not finished" in capsys.readouterr().err
    assert "step 2 of 4. This is not the finished model" in (hub / "README.md").read_text()
    assert {"model.safetensors", "config.json", "tokenizer.json"} < {path.name for path in hub.iterdir()}
    assert not (hub / "optimizer.pt").exists()


def test_a_pushed_model_is_whole_and_outdates_an_adapter(flags, hub, tmp_path):
    base = tmp_path / "base"
    save_whole(base, "gemma3")
    hub.mkdir()
    earlier = [hub / "adapter_config.json", hub / "special_tokens_map.json"]
    for path in earlier:
        path.write_text("{}")
    main(argv=flags(tmp_path / "run", *PUSH, "--max_steps", 1, "--hub_strategy", "end", model=base))
    assert json.loads((hub / "preprocessor_config.json").read_text()) == {"size": 32}
    assert not any(path.exists() for path in earlier)
    AutoModelForImageTextToText.from_pretrained(hub)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (hub, base)]
    assert len({(config.get("use_cache"), config["text_config"]["use_cache"]) for config in configs}) == 1


def test_a_pushed_checkpoint_resumes_with_the_defaults_of_its_run(base, chat, hub, tmp_path):
    words = ["--model_name_or_path", base, "--dataset", chat, "--use_peft"]
    main(argv=[*words, "--output_dir", tmp_path / "run", "--max_steps", 1, *PUSH, "--hub_strategy", "checkpoint"])
    resume = ["--output_dir", tmp_path / "again", "--resume_from_checkpoint", hub / "last-checkpoint"]
    args = main(argv=[*words, *resume, "--max_steps", 2]).args
    assert (args.learning_rate, args.max_seq_length, args.padding_free) == (2e-4, None, None)


def test_a_pushed_checkpoint_keeps_no_file_of_an_earlier_one(flags, hub, tmp_path):
    last = hub / "last-checkpoint"
    last.mkdir(parents=True)
    (last / "non_finite.json").write_text('{"format": 1, "in_a_row": 2}')
    main(argv=flags(tmp_path / "run", *PUSH, "--max_steps", 1, "--hub_strategy", "checkpoint"))
    listed = json.loads((last / "manifest.json").read_text())["files"]
    assert {path.name for path in last.iterdir()} == {*listed, "manifest.json"}
