"""What `axo train` leaves in its folder, also when its final save is signalled, killed or out of room."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, TrainerCallback

from axo_core import main
from axo_core.cli.entry import run
from tests.checkpoint.jobs import attempt, fork
from tests.cli.conftest import eval_losses, files_of, save_model
from tests.paths import ROOT
from tests.tiny import tiny_model, tiny_tokenizer

AUTO = ("--resume_from_checkpoint", "auto", "--run_store", "none")
NO_CHECKPOINTS = ("--save_strategy", "no", *AUTO)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    main(argv=flags(folder, *NO_CHECKPOINTS))
    return folder


def assert_is_whole(folder, unbroken):
    assert set(os.listdir(folder)) - {"logging.1.jsonl"} == set(os.listdir(unbroken))
    weights = [load_file(each / "model.safetensors") for each in (folder, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def signalled_while_saving(words, number, moment):
    owner, name = (PreTrainedTokenizerBase, "save_pretrained") if moment == "writing" else (Path, "replace")
    original = getattr(owner, name)

    def signalling(self, *args, **kwargs):
        if moment == "writing" or self.name == "tokenizer.json":
            os.kill(os.getpid(), number)
        return original(self, *args, **kwargs)

    setattr(owner, name, signalling)
    return run(["train", *words])


@pytest.mark.parametrize("moment", ["writing", "moving"])
def test_sigterm_lets_the_final_save_finish(flags, unbroken, tmp_path, moment):
    assert fork(signalled_while_saving, flags(tmp_path, *NO_CHECKPOINTS), signal.SIGTERM, moment) == [0]
    assert_is_whole(tmp_path, unbroken)


@pytest.mark.parametrize("moment", ["writing", "moving"])
def test_after_a_kill_in_the_final_save_the_same_command_ends_with_the_model(flags, unbroken, tmp_path, capsys, moment):
    words = flags(tmp_path, *NO_CHECKPOINTS)
    assert attempt(signalled_while_saving, words, signal.SIGKILL, moment)[0][0] == -signal.SIGKILL
    assert not (tmp_path / "config.json").exists()
    assert run(["train", *words]) == 0
    assert ("Nothing was trained" in capsys.readouterr().out) == (moment == "moving")
    assert_is_whole(tmp_path, unbroken)


def test_a_finished_run_is_not_taken_for_one_with_other_settings_or_data(flags, chat, tmp_path, capsys):
    data = Path(shutil.copy(chat, tmp_path))
    words = ["train", *flags(tmp_path / "run", *NO_CHECKPOINTS)]
    words[words.index(str(chat))] = str(data)
    assert run(words) == 0
    before = files_of(tmp_path / "run")
    assert run(words) == 0
    assert run([*words, "--seed", "1"]) == 2
    data.write_text(data.read_text().replace("ok", "no"))
    assert run(words) == 2
    assert capsys.readouterr().err.count("already holds a model") == 2
    assert files_of(tmp_path / "run") == before


class FillTheDisk(TrainerCallback):
    def on_train_end(self, *args, **kwargs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def without_room_at_the_end(words, log):
    with log.open("w") as stream, pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:  # noqa: PT012
        patch.setattr("sys.stderr", stream)
        main(callbacks=[FillTheDisk], argv=words)
    return stop.value.code


def test_a_full_disk_in_the_final_save_is_one_message(flags, unbroken, tmp_path):
    out = tmp_path / "run"
    assert fork(without_room_at_the_end, flags(out, *AUTO), tmp_path / "log") == [2]
    assert f"axo: error: Could not write {out}: the disk is full" in (tmp_path / "log").read_text().splitlines()[-1]
    assert [path.name for path in out.iterdir() if path.is_dir() or "model" in path.name] == ["checkpoint-4"]
    assert run(["train", *flags(out, *AUTO)]) == 0
    shutil.rmtree(out / "checkpoint-4")
    assert_is_whole(out, unbroken)


class Die(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        raise KeyboardInterrupt


def test_dpo_that_was_killed_before_its_first_checkpoint_starts_again(flags, tmp_path):
    pairs = ["--dataset", ROOT / "examples" / "data" / "preferences.jsonl", "--max_seq_length", 512]
    words = flags(tmp_path, *pairs, "--objective", "dpo", "--max_steps", 2, *AUTO)
    with pytest.raises(SystemExit):
        main(callbacks=[Die], argv=words)
    assert (tmp_path / "reference_scores.safetensors").exists()
    assert main(argv=words).state.global_step == 2


def files_written_by_each_node(words):
    written = []
    for owner, name in ((shutil, "copyfile"), (Path, "write_text"), (json, "dump")):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, _f=original, **kwargs: written.append(str(args)) or _f(*args, **kwargs))
    configs = type(tiny_model().generation_config)
    save = configs.save_pretrained
    configs.save_pretrained = lambda self, folder: written.append(str(folder)) or save(self, folder)
    output_dir = main(argv=words).args.output_dir
    return [each for each in written if output_dir in each]


def test_one_node_of_a_shared_disk_writes_the_result(flags, tmp_path):
    words = flags(tmp_path, "--use_peft", "--save_on_each_node", "--max_steps", 1, *AUTO)
    by_first, by_second = fork(files_written_by_each_node, words, ranks=2, nodes=2)
    assert by_first
    assert not by_second
    assert (tmp_path / "generation_config.json").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_an_end_of_turn_of_the_run_is_the_eos_of_its_tokenizer_and_config(flags, chat, tmp_path, capsys, lora):
    template = TEMPLATE + "{% if not add_generation_prompt %}\n.{{ eos_token }}{% endif %}"
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"text": "A document ends with the earlier token."}))
    more = ["--chat_template", template, "--added_tokens", "<eot>", "--use_peft", lora, "--eval_dataset", text]
    trainer = main(argv=flags(tmp_path / "run", *more))
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    as_trained = trainer.processing_class.apply_chat_template(turns, tokenize=False)
    models = [tmp_path / "run", tmp_path / "run" / "checkpoint-4"]
    if lora:
        assert run(["merge", str(tmp_path / "run"), str(tmp_path / "merged")]) == 0
        models = [tmp_path / "merged"]
    for folder in models:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.eos_token == "<eot>"
        assert AutoConfig.from_pretrained(folder).eos_token_id == tokenizer.eos_token_id
        assert AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id == [
            tokenizer.eos_token_id,
            2,
        ]
        assert tokenizer.apply_chat_template(turns, tokenize=False) == as_trained
    capsys.readouterr()
    assert run(["eval", str(tmp_path / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(eval_losses(trainer)[-1], abs=1e-5)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("has_chats", [False, True])
def test_a_model_gains_a_template_only_if_it_was_trained_on_it(flags, chat, tmp_path, streaming, has_chats):
    base = save_model(tmp_path / "base", tokenizer=tiny_tokenizer(None))
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"text": "Plain words."}))
    for name in ("prepared", "cached"):
        more = ["--dataset", text, *[chat] * has_chats, "--streaming", streaming, "--max_steps", 1]
        main(argv=flags(tmp_path / name, *more, model=base))
        for folder in (tmp_path / name, tmp_path / name / "checkpoint-1"):
            assert bool(AutoTokenizer.from_pretrained(folder).chat_template) == has_chats


def test_text_leaves_the_eos_of_a_base_whose_template_ends_otherwise(flags, tmp_path):
    tokenizer = tiny_tokenizer(TEMPLATE)
    tokenizer.add_tokens("<eot>")
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "Plain words."}))
    base = save_model(tmp_path / "base", tokenizer=tokenizer)
    main(argv=flags(tmp_path / "run", "--dataset", tmp_path / "text.jsonl", "--max_steps", 1, model=base))
    assert AutoTokenizer.from_pretrained(tmp_path / "run").eos_token == "<|im_end|>"


def test_a_change_in_any_matrix_of_the_base_is_noticed(flags, tmp_path, capsys):
    base = save_model(tmp_path / "base", num_hidden_layers=16)
    main(argv=flags(tmp_path / "run", "--use_peft", "--max_steps", 1, model=base))
    model = AutoModelForCausalLM.from_pretrained(base)
    for layer in model.model.layers:  # as if an adapter on this projection had been merged
        layer.self_attn.v_proj.weight.data += 0.01
    model.save_pretrained(base)
    assert run(["merge", str(tmp_path / "run"), str(tmp_path / "merged")]) == 2
    assert "wrong base model" in capsys.readouterr().err
