"""What `axo train` does about a NaN, a second run, a damaged checkpoint and an evaluation without training."""

import pytest
from transformers import TrainerCallback

from axo_core import main
from axo_core.checkpoint.checkpointer import Checkpointer
from axo_core.cli.entry import run
from tests.checkpoint.test_checksums import zero_the_end
from tests.cli.conftest import eval_losses, files_of
from tests.trainer.test_non_finite import failing


def test_a_nan_gives_one_message_and_status_1(flags, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(failing(range(4, 13)), argv=flags(tmp_path, "--max_steps", 12, "--save_steps", 3, "--save_total_limit", 1))
    errors = capsys.readouterr().err
    assert (stop.value.code, errors.count("axo: error"), "Traceback" in errors) == (1, 1, False)
    assert f"at step 4, and for 3 steps in a row. The newest checkpoint is {tmp_path / 'checkpoint-3'}" in errors
    assert not (tmp_path / "model.safetensors").exists()


def test_a_second_run_is_refused_before_it_reads_a_model(flags, tmp_path, capsys):
    with Checkpointer().holding(tmp_path, saves_here=True):
        assert run(["train", *flags(tmp_path, "--resume_from_checkpoint", "auto", model="./never-read")]) == 2
    assert f"Another run is training in {tmp_path}" in capsys.readouterr().err


def test_auto_passes_over_a_zeroed_optimizer_with_one_warning(flags, tmp_path, caplog):
    class First(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            self.step = state.global_step

    command = flags(tmp_path, "--save_steps", 2, "--resume_from_checkpoint", "auto")
    main(argv=command)
    zero_the_end(tmp_path / "checkpoint-4" / "optimizer.pt")
    main(callbacks=[first := First()], argv=command)
    assert (first.step, caplog.text.count("Skipping the damaged checkpoint-4")) == (2, 1)


@pytest.mark.parametrize("more", [[], ["--use_peft"]])
def test_do_train_false_only_evaluates(flags, chat, tmp_path, capsys, more):
    command = flags(tmp_path, "--eval_dataset", chat, *more)
    losses = eval_losses(main(argv=[*command, "--eval_on_start"]))
    before = {path: content for path, content in files_of(tmp_path).items() if path.name != "logging.jsonl"}
    for resume, expected in (([], losses[0]), (["--resume_from_checkpoint", "auto"], losses[-1])):
        capsys.readouterr()
        trainer = main(argv=[*command, "--do_eval", "--do_train", "false", *resume])
        assert (trainer.state.global_step, eval_losses(trainer)) == (0, [pytest.approx(expected)])
        assert f"eval_loss: {expected:.6g}" in capsys.readouterr().out
    assert {path: content for path, content in files_of(tmp_path).items() if path.name != "logging.jsonl"} == before


def test_do_train_false_needs_something_to_evaluate(flags, tmp_path, capsys):
    assert run(["train", *flags(tmp_path, "--do_train", "false")]) == 2
    assert "do_train is false" in capsys.readouterr().err


def test_do_eval_false_does_not_evaluate(flags, chat, tmp_path):
    assert eval_losses(main(argv=flags(tmp_path, "--eval_dataset", chat, "--do_eval", "false"))) == []
