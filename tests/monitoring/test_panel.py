import fcntl
import logging
import os
import re
import signal
import struct
import sys
import termios
import threading
import time
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from types import SimpleNamespace

import pyte
import pytest
from rich.console import Console

from axo_core import CheckpointMixin, LivePanelCallback, MonitoringMixin
from axo_core.monitoring.charts import sparkline
from axo_core.monitoring.panel import PanelDisplay
from axo_core.monitoring.store import open_store
from tests.monitoring.rig import At, make, rows, stock


@contextmanager
def terminal(columns=80):
    """Puts the standard streams on a real pseudo-terminal. Afterwards `lines` is what an emulator shows of it."""
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 60, columns, 0, 0))
    screen = pyte.Screen(columns, 60)
    emulator, seen = pyte.ByteStream(screen), SimpleNamespace(screen=screen, fd=slave)

    def read():
        with suppress(OSError):  # the other end has closed
            while data := os.read(master, 65536):
                emulator.feed(data)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        with open(slave, "w", encoding="utf-8") as out, redirect_stdout(out), redirect_stderr(out):
            yield seen
            assert (sys.stdout, sys.stderr) == (out, out)
    finally:
        reader.join()
        os.close(master)
    seen.lines = "\n".join(line.rstrip() for line in screen.display).rstrip().splitlines()
    seen.text = "\n".join(seen.lines)


@pytest.fixture(autouse=True)
def _terminal_settings(monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.delenv("LINES", raising=False)
    monkeypatch.setattr("axo_core.monitoring.screen.REDRAW_SECONDS", 60)


@pytest.mark.parametrize("columns", [40, 60, 120])
def test_the_panel_shows_the_run(columns, tmp_path, clock):
    with terminal(columns) as seen:
        sets = {"eval_dataset": {"a": rows([4]), "b": rows([4])}}
        options = {"eval_strategy": "steps", "eval_steps": 100, "disable_tqdm": False, "parts": sets}
        make(tmp_path, [10] * 8, clock=clock, run_name="[red]'x'\x1b[2J", **options).train()
    panel = seen.lines[next(i for i, line in enumerate(seen.lines) if line.startswith("╭")) :]
    assert {len(line) for line in panel} == {columns}
    assert "[red]'x'\\x1b[2J" in panel[0]
    assert seen.text.count("╭") == 1
    assert len(re.findall(r"\] Val ", seen.text)) == 2
    fields = ["100% 8/8", "█▆▅▄▃▂▁▁", "epoch 1.00", "learning rate 1.25e-03", "tokens/s/device 10", "time left 0s"]
    text = re.sub(" +", " ", "\n".join(panel))
    assert [field for field in fields if field not in text] == []
    assert re.search(r"eval a 0\.9.*grad norm 1\.9.*memory \d+\.\d/\d+\.\d GiB.*eval b 0\.9", text, re.DOTALL)


def test_what_is_not_measured_is_blank():
    display, console = PanelDisplay(), Console(width=60, color_system=None)
    display.show(step=0, total_steps=9)
    display.update(step=1, epoch=None, loss=None, lr=None, grad_norm=None, speed=None, gpu_mem=None)
    with console.capture() as captured:
        console.print(display.render(60))
    assert re.findall(r"\d+", captured.get()) == ["11", "1", "9"]


def test_the_trend():
    assert sparkline([8, 1, float("nan"), 4, float("inf")]) == "█▁!▄!"
    assert sparkline([2, 2]) == "▄▄"


def test_other_output_stays_whole_above_the_panel(tmp_path):
    def talk():
        print("[/not markup]", end="", flush=True)
        print(" and more")
        sys.stderr.write("\rbar 1%\rbar 100%\n")
        logging.getLogger("held").warning("a warning")

    with terminal() as seen:
        handler = logging.StreamHandler(sys.stderr)
        logging.getLogger("held").addHandler(handler)
        try:
            trainer = make(tmp_path, progress="panel", callbacks=[At(2, lambda control: talk())])
            trainer.train()
        finally:
            logging.getLogger("held").removeHandler(handler)
        assert handler.stream is sys.stderr
    assert seen.lines[:3] == ["[/not markup] and more", "bar 100%", "a warning"]
    assert seen.text.count("╭") == 1


def test_the_panel_is_redrawn_while_the_training_thread_is_busy(monkeypatch):
    monkeypatch.setattr("axo_core.monitoring.screen.REDRAW_SECONDS", 0.002)
    with terminal() as seen:
        display = PanelDisplay()
        display.start(5)
        display.show(step=3)
        while "3/5" not in "".join(seen.screen.display):
            time.sleep(0.01)
        assert not seen.screen.cursor.hidden
        display.stop()
    assert seen.text.count("╭") == 1


def test_on_a_shared_terminal_another_ranks_lines_are_not_erased():
    with terminal() as seen:
        display = PanelDisplay(shared=True)
        display.start(5)
        os.write(seen.fd, b"rank 1 failed\nbecause\n")
        display.stop()
    assert [line[:7] for line in seen.lines[:3]] == ["rank 1 ", "because", "╭──────"]


@pytest.mark.parametrize("with_mixin", [True, False])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_terminal_is_restored_after_an_error_and_everything_works_again(with_mixin, error, tmp_path):
    callback = LivePanelCallback()
    fail = At(2, RuntimeError() if error is RuntimeError else lambda control: signal.raise_signal(signal.SIGINT))
    with terminal(200) as seen:
        trainer = make(tmp_path, progress="panel", callbacks=[fail]) if with_mixin else stock(tmp_path, fail, callback)
        with pytest.raises(error), nullcontext() if with_mixin else callback:
            trainer.train()
        assert not hasattr(sys.stdout, "write_later")
        print("prompt>")
        trainer.train()
        trainer.evaluate()
    assert seen.lines[seen.lines.index("prompt>") - 1].startswith("╰")
    assert (seen.text.count("╭"), seen.screen.cursor.hidden) == (2, False)
    assert "eval_loss" in seen.lines[-1]


def test_a_signal_leaves_its_note_above_the_panel_and_the_run_killed(tmp_path):
    class Stoppable(MonitoringMixin, CheckpointMixin):
        pass

    options = {"cls": Stoppable, "enable_jit_checkpoint": True, "run_store": tmp_path / "runs.db", "progress": "panel"}
    options |= {"eval_strategy": "epoch", "logging_steps": 4}
    with terminal() as seen:
        make(tmp_path, callbacks=[At(3, lambda control: signal.raise_signal(signal.SIGTERM))], **options).train()
    assert "SIGTERM: finishing this step" in seen.text
    assert seen.text.count("╭") == 1
    with open_store(tmp_path / "runs.db") as store:
        assert [(run.status, run.step) for run in store.runs()] == [("killed", 3)]
    assert make(tmp_path, **options).train(True).metrics["num_consume_token"] == 40
    with open_store(tmp_path / "runs.db") as store:
        assert [(run.status, run.step) for run in store.runs()] == [("completed", 4)]


def test_away_from_a_terminal_there_are_no_control_codes(tmp_path, capsys):
    make(tmp_path, disable_tqdm=False).train()
    assert "╭" not in capsys.readouterr().out
    make(tmp_path, progress="panel").train()
    out = capsys.readouterr().out
    assert (out.count("] Train"), out.count("╭"), out.count("\x1b")) == (4, 1, 0)


class Recorder:
    def __init__(self):
        self.calls = []

    def start(self, total_steps):
        self.calls.append(("start", total_steps))

    def update(self, *, step, epoch, loss, lr, grad_norm, speed, gpu_mem):
        self.calls.append((step, epoch, loss, lr, grad_norm, speed, re.sub(r"[\d.]+", "#", gpu_mem)))

    def log_metrics(self, run_id, **values):
        self.calls.append(run_id)
        self.update(**values)

    def stop(self):
        self.calls.append("stop")


def test_any_display_and_tracker_get_the_same_keywords(tmp_path, clock):
    display, tracker = Recorder(), Recorder()
    callback = LivePanelCallback(display, tracker, run_id="r1")
    stock(tmp_path, callback, lengths=[10, 10], clock=clock, eval_strategy="steps", eval_steps=1).train()
    first = (1, 0.5, 1, 0.01, 2, 10, "#/# GiB")
    assert (display.calls[:2], display.calls[3:]) == ([("start", 2), first], ["stop"])
    assert tracker.calls == ["r1", first, "r1", display.calls[2]]


def test_a_tracker_that_fails_warns_once(tmp_path, caplog):
    display = Recorder()
    stock(tmp_path, LivePanelCallback(display, SimpleNamespace(log_metrics=lambda *args, **values: 1 / 0))).train()
    (warning,) = caplog.messages
    assert "ZeroDivisionError" in warning
    assert len(display.calls) == 6
