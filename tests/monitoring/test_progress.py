import io
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from axo_core import ProgressLogCallback
from axo_core.monitoring import logfile
from tests.monitoring.rig import At, logged, make, rows, stock

FIXTURE = Path(__file__).parent / "fixtures" / "logging-v1.jsonl"
SAVING = {"lengths": [10] * 6, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


def steps_of(folder, key):
    return [line["step"] for line in logged(folder) if key in line]


def test_plain_lines(tmp_path, clock, capsys):
    make(tmp_path, clock=clock, eval_strategy="steps", eval_steps=2).train()
    lines = capsys.readouterr().out.splitlines()
    assert all(re.match(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] ", line) for line in lines)
    assert [line[22:].split(" | ")[0] for line in lines] == [
        "Train  25% 1/4 1s of 4s",
        "Train  50% 2/4 2s of 4s",
        "Val    50% 2/4 52s of 1m 44s",
        "Train  75% 3/4 53s of 1m 11s",
        "Train 100% 4/4 54s of 54s",
        "Val   100% 4/4 1m 44s of 1m 44s",
        "End   100% 4/4 1m 44s of 1m 44s",
    ]
    assert "loss=1 " in lines[0]
    assert "num_consume_token=10 " in lines[0]


def test_bars_start_where_a_resume_does_and_close_after_an_error(tmp_path, capsys):
    make(tmp_path, progress="none", **SAVING).train()
    assert capsys.readouterr().out == ""
    trainer = make(tmp_path, progress="bar", callbacks=[At(6, RuntimeError(), "on_log")], **SAVING)
    with pytest.raises(RuntimeError):
        trainer.train(str(tmp_path / "checkpoint-2"))
    drawn = capsys.readouterr().err
    assert re.findall(r"Train:.*?(\d/6)", drawn)[0] == "2/6"
    assert "Val:" in drawn
    assert re.search(r"Train: 100%.*\n$", drawn)


@pytest.mark.parametrize("eval_on_start", [False, True])
@pytest.mark.parametrize("where", ["same", "deleted", "another"])
def test_after_a_resume_each_step_is_there_once(where, eval_on_start, tmp_path):
    make(tmp_path / "a", **SAVING).train()
    with open(tmp_path / "a" / "logging.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    if where == "deleted":
        (tmp_path / "a" / "logging.jsonl").unlink()
    folder = tmp_path / ("b" if where == "another" else "a")
    make(folder, eval_on_start=eval_on_start, **SAVING).train(str(tmp_path / "a" / "checkpoint-2"))
    assert steps_of(folder, "loss") == [1, 2, 3, 4, 5, 6]
    assert steps_of(folder, "eval_loss") == [2, 4, 6]
    assert steps_of(folder, "train_loss") == [6]


def test_a_second_train_moves_the_first_log_aside(tmp_path):
    trainer = stock(tmp_path, ProgressLogCallback("none"))
    trainer.evaluate()
    trainer.train()
    assert [line["step"] for line in logged(tmp_path)] == [0, 1, 2, 3, 4, 4]
    first = logged(tmp_path)
    trainer.train(), trainer.train()
    assert logged(tmp_path, "logging.1.jsonl") == first
    assert len(logged(tmp_path, "logging.2.jsonl")) == len(logged(tmp_path)) == 5


def test_any_value_becomes_strict_json_and_harmless_text(tmp_path, capsys):
    odd = {"nan": float("nan"), "inf": np.float32("inf"), "one": torch.tensor(2), "many": torch.tensor([1.0, np.nan])}
    make(tmp_path).log(odd | {"step": "five", "text\x1b[2J": "a\nb\udc80", "path": Path("p")})
    assert logged(tmp_path) == [
        {"step": 0, "nan": None, "inf": None, "one": 2, "many": [1.0, None], "text\x1b[2J": "a\nb\udc80", "path": "p"}
        | {"epoch": 0, "format_version": 1}
    ]
    (line,) = capsys.readouterr().out.splitlines()
    assert line.isprintable()


def test_an_unwritable_file_or_a_closed_pipe_warns_once(tmp_path, caplog, monkeypatch):
    (tmp_path / "a" / "logging.jsonl").mkdir(parents=True)
    assert make(tmp_path / "a").train().global_step == 4

    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", Closed())
    make(tmp_path / "b").train()
    assert [message.split()[0] for message in caplog.messages] == ["Cannot", "Progress"]
    assert steps_of(tmp_path / "b", "loss") == [1, 2, 3, 4]


def test_version_1_is_what_is_written_and_can_be_resumed(tmp_path):
    make(tmp_path, **SAVING).train()
    old = [json.loads(line) for line in FIXTURE.read_text().splitlines()]
    assert [{key: type(value) for key, value in line.items()} for line in logged(tmp_path)] == [
        {key: type(value) for key, value in line.items()} for line in old
    ]
    shutil.copy(FIXTURE, tmp_path / "logging.jsonl")
    make(tmp_path, **SAVING).train(str(tmp_path / "checkpoint-4"))
    assert logged(tmp_path)[:6] == old[:6]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_log_that_an_editor_saved_again_is_read(encoding, newline, tmp_path):
    (tmp_path / "log").write_text(FIXTURE.read_text() + "\n\n", encoding, newline=newline)
    assert logfile.read(tmp_path / "log") == (logged(FIXTURE.parent, FIXTURE.name), False)


@pytest.mark.parametrize("content", ['[{"step": 1}]', '{"step": "1"}\n', '{"step": 1},\n{"step": 2}'])
def test_a_resume_keeps_a_log_that_it_cannot_read(content, tmp_path, caplog):
    (tmp_path / "logging.jsonl").write_text(content)
    logfile.resume(tmp_path / "logging.jsonl", 1, [{"step": 1, "loss": 2.0}], False)
    assert (tmp_path / "logging.1.jsonl").read_text() == content
    assert steps_of(tmp_path, "loss") == [1]
    assert "kept as logging.1.jsonl" in caplog.text


def test_tensorboard_gets_the_numbers_and_no_text(tmp_path, clock):
    make(tmp_path, report_to="tensorboard", clock=clock, parts={"train_dataset": rows([7, 7])}).train()
    (path,) = tmp_path.rglob("events.out.*")
    events = EventAccumulator(str(path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/num_consume_token")][:2] == [(1, 7), (2, 14)]
    assert events.Scalars("train/avg_tgs")[0].value == 7
    assert {"train/train_speed(s/it)", "train/memory(GiB)"} <= set(events.Tags()["scalars"])
    assert not [tag for tag in events.Tags()["tensors"] if tag.startswith("train/")]
