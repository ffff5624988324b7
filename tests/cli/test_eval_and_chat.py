"""`axo eval` and `axo chat` on what `axo train` leaves."""

import contextlib
import io
import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from axo_core import main, prepare_dataset
from axo_core.cli import chat as chat_command
from axo_core.cli.entry import run
from axo_core.cli.run_config import read_run_config
from tests import reference
from tests.checkpoint.jobs import fork
from tests.cli.conftest import eval_losses, files_of
from tests.paths import ROOT
from tests.tiny import VOCAB, tiny_tokenizer

PAIRS = ["--dataset", ROOT / "examples" / "data" / "preferences.jsonl", "--max_seq_length", 512]
KINDS = {
    "full": [],
    "lora": ["--use_peft", "--added_tokens", "ok"],
    "dpo": [*PAIRS, "--objective", "dpo"],
    "dpo-lora": [*PAIRS, "--objective", "dpo", "--use_peft"],
    "orpo": [*PAIRS, "--orpo_alpha", 0.3],
}
FORMAT_1 = ROOT / "tests" / "checkpoint" / "format_1"


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    runs = {}

    def trained(kind):
        if kind not in runs:
            folder = tmp_path_factory.mktemp(kind)
            more = ["--eval_fraction", 0.25, "--seed", 3, "--eval_steps", 2, "--save_steps", 2, *KINDS[kind]]
            runs[kind] = folder, eval_losses(main(argv=flags(folder, *more)))
        return runs[kind]

    return trained


def evaluate(capsys, *words):
    capsys.readouterr()
    assert run(["eval", *map(str, words), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow_cases("dpo")
@pytest.mark.parametrize("kind", KINDS)
def test_eval_repeats_the_runs_loss_and_writes_nothing(trained, kind, capsys, monkeypatch, tmp_path):
    folder, (middle, last) = trained(kind)
    before = files_of(folder)
    monkeypatch.chdir(tmp_path)
    assert abs(middle - last) > 1e-3
    assert evaluate(capsys, folder)["eval_loss"] == pytest.approx(last, abs=1e-5)
    assert evaluate(capsys, folder / "checkpoint-2")["eval_loss"] == pytest.approx(middle, abs=1e-5)
    assert (files_of(folder), files_of(tmp_path)) == (before, {})


def test_a_base_model_on_a_file(base, chat, capsys):
    alone = reference.reference_copy(AutoModelForCausalLM.from_pretrained(base))
    expected = reference.token_loss(alone, list(prepare_dataset(chat, tiny_tokenizer())))
    assert evaluate(capsys, base, "--dataset", chat)["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_other_data_and_another_objective(trained, base, capsys):
    folder, _ = trained("dpo-lora")
    stored, whole = evaluate(capsys, folder), evaluate(capsys, folder, "--eval_dataset", PAIRS[1])
    named = evaluate(capsys, folder, "--eval_dataset", PAIRS[1], "--ref_model_name_or_path", base)
    assert stored["eval_loss"] != whole["eval_loss"] == pytest.approx(named["eval_loss"], abs=1e-6)
    assert "eval_log_odds" in evaluate(capsys, folder, "--orpo_alpha", 0.1)
    assert "eval_rewards/margins" in evaluate(capsys, trained("full")[0], *PAIRS, "--objective", "simpo")


def printed(words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return run(words), out.getvalue()


@pytest.mark.slow_except("dpo")
@pytest.mark.parametrize("kind", ["lora", "dpo"])
def test_eval_on_two_ranks(trained, kind):
    folder, (_, last) = trained(kind)
    (status, text), other = fork(printed, ["eval", str(folder), "--json"], ranks=2)
    assert (status, other) == (0, (0, ""))
    assert json.loads(text)["eval_loss"] == pytest.approx(last, abs=1e-5)
    assert "epoch" not in json.loads(text)


def test_a_run_without_a_saved_config_says_which_flags_to_give(trained, chat, tmp_path, capsys):
    folder, (_, last) = trained("full")
    shutil.copytree(folder, tmp_path / "run", ignore=shutil.ignore_patterns("run_config.json"))
    assert run(["eval", str(tmp_path / "run")]) == 2
    assert "--dataset and --eval_fraction" in capsys.readouterr().err
    found = evaluate(capsys, tmp_path / "run", "--dataset", chat, "--eval_fraction", 0.25, "--seed", 3)
    assert found["eval_loss"] == pytest.approx(last, abs=1e-5)


def test_format_1_of_the_saved_config(trained, tmp_path, capsys, monkeypatch):
    assert read_run_config(FORMAT_1 / "run_config")["settings"]["orpo_alpha"] == 0.3
    folder, (_, last) = trained("orpo")
    shutil.copytree(folder, tmp_path / "run")
    shutil.copy(FORMAT_1 / "run_config" / "run_config.json", tmp_path / "run")
    monkeypatch.chdir(ROOT)
    assert evaluate(capsys, tmp_path / "run")["eval_loss"] == pytest.approx(last, abs=1e-5)


def test_chat_takes_a_base_model_only_for_an_adapter(base, capsys):
    assert run(["chat", str(base), "--model_name_or_path", str(base), "--prompt", "Hi"]) == 2
    assert "is a whole model" in capsys.readouterr().err


@pytest.mark.parametrize("verb", ["eval", "chat"])
@pytest.mark.parametrize("name", ["gone", "./a/gone", "empty", "file.txt"])
def test_a_wrong_path_gets_one_line(verb, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "file.txt").touch()
    assert run([verb, name]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line


@pytest.fixture(scope="module")
def taught(flags, tmp_path_factory):
    """An adapter that has learned to answer "ok", and its merge."""
    folder = tmp_path_factory.mktemp("taught")
    more = ["--use_peft", "--lora_modules_to_save", "lm_head", "--max_steps", 25, "--learning_rate", 0.03]
    main(argv=flags(folder / "adapter", *more))
    assert run(["merge", str(folder / "adapter"), str(folder / "merged")]) == 0
    return folder


def test_an_adapter_and_its_merge_give_one_reply_and_stop(taught, capsys):
    for name in ("adapter", "merged"):
        capsys.readouterr()
        assert run(["chat", str(taught / name), "--prompt", "1+1?!", "--temperature", "0"]) == 0
        assert capsys.readouterr().out == "ok\n"


@pytest.mark.parametrize("ending", [EOFError, KeyboardInterrupt])
def test_the_conversation_is_kept(taught, monkeypatch, capsys, ending):
    lines, seen, reply = ["1+1?!", " ", "2+2?!!"], [], chat_command._Conversation.reply

    def typed(prompt):
        if not lines:
            raise ending
        return lines.pop(0)

    monkeypatch.setattr("builtins.input", typed)
    monkeypatch.setattr(chat_command._Conversation, "reply", lambda self, text: (reply(self, text), seen.append(self)))
    assert run(["chat", str(taught / "merged"), "--system", "Add.", "--temperature", "0", "--max_new_tokens", "9"]) == 0
    assert [message["role"] for message in seen[0].messages] == ["system", *["user", "assistant"] * 2]
    assert capsys.readouterr().out == "".join(message["content"] + "\n" for message in seen[0].messages[2::2])


def test_sampling_follows_the_seed_and_stays_text(base, capsys):
    replies = []
    for seed in "112":
        flags = f"--prompt Hi --temperature 5 --top_k 0 --max_new_tokens 200 --seed {seed}"
        assert run(["chat", str(base), *flags.split()]) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != replies[2]
    assert "\\x" in "".join(replies)
    assert not {*"".join(replies)} & {*map(chr, range(32))} - {*"\n\t"}


@pytest.mark.parametrize("kind", ["dpo", "dpo-lora"])
def test_evaluating_a_dpo_checkpoint_with_axo_train(trained, flags, tmp_path, capsys, kind):
    folder, (_, last) = trained(kind)
    shutil.copytree(folder, tmp_path / "run")
    more = ["--eval_fraction", 0.25, "--seed", 3, "--do_train", False, "--resume_from_checkpoint", "auto"]
    main(argv=flags(tmp_path / "run", *KINDS[kind], *more))
    assert f"eval_loss: {last:.6g}"[:-2] in capsys.readouterr().out


@pytest.mark.parametrize("lora", [False, True])
def test_other_data_after_dpo_with_added_tokens(flags, tmp_path, capsys, lora):
    tokens = ["--added_tokens", "the,and,you,The,is,of,to", "--use_peft", lora, "--eval_dataset", PAIRS[1]]
    last = eval_losses(main(argv=flags(tmp_path / "run", *KINDS["dpo"], *tokens)))[-1]
    copied = shutil.copy(PAIRS[1], tmp_path / "other.jsonl")
    assert evaluate(capsys, tmp_path / "run", "--eval_dataset", copied)["eval_loss"] == pytest.approx(last, abs=1e-5)


@pytest.mark.parametrize(
    "more",
    [
        "--save_strategy best --metric_for_best_model loss",
        "--use_peft --loraplus_lr_ratio 4 --loraplus_lr_embedding 1e-3",
    ],
)
def test_eval_passes_over_the_options_that_only_training_reads(flags, tmp_path, capsys, more):
    trainer = main(argv=flags(tmp_path, "--eval_fraction", 0.25, "--max_steps", 1, *more.split()))
    assert evaluate(capsys, tmp_path)["eval_loss"] == pytest.approx(eval_losses(trainer)[-1], abs=1e-5)


def test_offline_an_adapter_of_a_hub_model_is_saved_whole_and_without_a_warning(
    base, flags, tmp_path, monkeypatch, capsys, recwarn
):
    repository, commit = tmp_path / "hub" / "models--owner--tiny", "0" * 40
    shutil.copytree(base, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    more = ["--use_peft", "--eval_fraction", 0.25, "--added_tokens", *(f"<new{n}>" for n in range(7)), "ok"]
    trainer = main(argv=flags(tmp_path / "run", *more, model="owner/tiny"))
    assert trainer.model.config.vocab_size > VOCAB
    assert [str(warning.message) for warning in recwarn if "peft" in warning.filename] == []
    assert evaluate(capsys, tmp_path / "run")["eval_loss"] == pytest.approx(eval_losses(trainer)[-1], abs=1e-5)
