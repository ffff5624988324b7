import math
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from axo_core import RunStoreCallback
from axo_core.monitoring import recorder
from axo_core.monitoring.store import StoreError, default_store_path, open_store
from tests.monitoring.rig import At, make, stock
from tests.paths import ROOT

FIXTURE = Path(__file__).parent / "fixtures" / "runs-v1.sql"
SAVING = {"lengths": [10] * 6, "save_strategy": "steps", "save_steps": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my data?#%20" / "runs.db"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(recorder, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(recorder, "FLUSH_SECONDS", 0.01)


def runs_in(path):
    with open_store(path) as store:
        return store.runs()[::-1]


def curve(path, run, key="num_consume_token"):
    with open_store(path) as store:
        return store.curve(run.id, key)


def test_a_run_is_recorded(tmp_path, path):
    name = "'); DROP TABLE runs; -- [red]\x1b[2J\0"
    trainer = make(tmp_path, run_store=path, run_name=name, eval_strategy="epoch")
    trainer.evaluate()
    trainer.train()
    (run,) = runs_in(path)
    assert (run.name, run.status, run.error, run.step, run.max_steps) == (name, "completed", None, 4, 4)
    assert (run.settings["learning_rate"], run.settings["eval_strategy"]) == (0.01, "epoch")
    for key in ("loss", "eval_loss", "avg_tgs"):
        assert dict(curve(path, run, key)) == {h["step"]: h[key] for h in trainer.state.log_history if key in h}


def test_a_later_evaluation_joins_the_run_and_overwrites_nothing(tmp_path, path):
    trainer = make(tmp_path, run_store=path)
    trainer.train()
    first = trainer.evaluate()["eval_loss"]
    trainer.model.weight.data += 1
    trainer.evaluate()
    assert curve(path, runs_in(path)[0], "eval_loss") == [(4, first)]


@pytest.mark.parametrize("with_mixin", [True, False])
@pytest.mark.parametrize(
    ("error", "status", "reason"),
    [
        (RuntimeError("no memory"), "failed", "RuntimeError: no memory"),
        (KeyboardInterrupt(), "killed", "KeyboardInterrupt"),
    ],
)
def test_an_error_marks_the_run_and_train_works_again(with_mixin, error, status, reason, tmp_path, path):
    callback = RunStoreCallback(path)
    callbacks = [callback, At(3, error, "on_step_begin")]
    trainer = make(tmp_path, callbacks=callbacks, run_store="unused") if with_mixin else stock(tmp_path, *callbacks)
    with pytest.raises(type(error)), nullcontext() if with_mixin else callback:
        trainer.train()
    assert [(run.status, run.error, run.step) for run in runs_in(path)] == [(status, reason, 3)]
    trainer.train()
    assert [(run.status, curve(path, run)[-1]) for run in runs_in(path)] == [(status, (3, 30)), ("completed", (4, 40))]


def test_on_the_stock_trainer_the_next_train_marks_an_abandoned_run(tmp_path, path):
    trainer = stock(tmp_path, RunStoreCallback(path), At(1, OSError()))
    with pytest.raises(OSError):
        trainer.train()
    trainer.train()
    assert [run.status for run in runs_in(path)] == ["failed", "completed"]


def test_a_resume_continues_its_run_also_in_a_moved_folder(tmp_path, path):
    with pytest.raises(RuntimeError):
        make(tmp_path / "a", run_store=path, callbacks=[At(6, RuntimeError())], **SAVING).train()
    (tmp_path / "a").rename(tmp_path / "b")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE runs SET started = started - 86400, updated = updated - 80000, seconds = 6400")
    (before,) = runs_in(path)
    make(tmp_path / "b", run_store=path, max_steps=3, **SAVING).train(str(tmp_path / "b" / "checkpoint-2"))
    (run,) = runs_in(path)
    assert (run.id, run.started, run.status, run.error) == (before.id, before.started, "completed", None)
    assert curve(path, run) == [(1, 10), (2, 20), (3, 30)]
    assert 6400 <= run.seconds < 80000


def test_a_resume_into_another_folder_leaves_the_first_run_alone(tmp_path, path):
    make(tmp_path / "a", run_store=path, **SAVING).train()
    make(tmp_path / "b", run_store=path, max_steps=3, **SAVING).train(str(tmp_path / "a" / "checkpoint-2"))
    assert [[step for step, _ in curve(path, run)] for run in runs_in(path)] == [[1, 2, 3, 4, 5, 6], [1, 2, 3]]


def test_a_locked_store_warns_once_and_catches_up(tmp_path, path, caplog, impatient):
    with open_store(path, write=True):
        pass
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        trainer = make(tmp_path, run_store=path)
        assert trainer.train().global_step == 4
        trainer.evaluate()
    for thread in threading.enumerate():
        if thread.name == "axo-run-store":
            thread.join()
    (warning,) = caplog.messages
    assert "is locked" in warning
    (run,) = runs_in(path)
    assert (run.status, len(curve(path, run))) == ("completed", 4)


@pytest.mark.parametrize("kind", ["folder", "under a file", "text", "foreign", "newer"])
def test_an_unusable_store_warns_once_and_is_left_as_it_is(kind, tmp_path, caplog):
    file = path = tmp_path / "store"
    if kind in ("foreign", "newer"):
        with closing(sqlite3.connect(file)) as db:
            db.executescript(FIXTURE.read_text() + "PRAGMA user_version=2" if kind == "newer" else "CREATE TABLE t(x)")
    else:
        file.write_text("my notes " * 50)
        path = {"folder": tmp_path, "under a file": file / "runs.db", "text": file}[kind]
    content = file.read_bytes()
    assert make(tmp_path / "out", run_store=path).train().global_step == 4
    (warning,) = caplog.messages
    assert str(path) in warning
    assert file.read_bytes() == content
    with pytest.raises(StoreError), open_store(path):
        pass


WRITER = """
import sys, pathlib
from axo_core.monitoring.store import open_store
path, name = pathlib.Path(sys.argv[1]), sys.argv[2]
input()
with open_store(path, write=True, timeout=60) as store:
    store.begin(name, name, ".", 0, 25, {})
for step in range(25):
    with open_store(path, write=True, timeout=60) as store:
        store.add(name, [(step, {"loss": int(name) + step})])
print(flush=True)
input()
"""


def test_runs_write_at_once_and_one_whose_process_has_vanished_is_killed(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    jobs = [subprocess.Popen([sys.executable, "-c", WRITER, path, str(n)], cwd=ROOT, **pipes) for n in range(4)]
    try:
        for job in jobs:
            job.stdin.write(b"\n")
        assert [job.stdout.readline() for job in jobs] == [b"\n"] * 4
        for run in runs_in(path):
            assert curve(path, run, "loss") == [(step, int(run.id) + step) for step in range(25)]
        jobs[2].kill()
        jobs[2].wait()
        statuses = {run.id: run.status for run in runs_in(path)}
        assert statuses == {"0": "running", "1": "running", "2": "killed", "3": "running"}
    finally:
        for job in jobs:
            job.kill()
            job.communicate()


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ("host = 'elsewhere', updated = updated - 60", "running"),
        ("host = 'elsewhere', updated = updated - 700", "killed"),
        ("updated = 1000", "killed"),  # the process id has been given out again
    ],
)
def test_a_silent_run(change, status, path):
    with open_store(path, write=True) as store:
        store.begin("a", "a", ".", 0, 1, {})
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(f"UPDATE runs SET {change}")
    assert runs_in(path)[0].status == status


def test_a_run_that_was_deleted_is_not_brought_back(tmp_path, path, caplog):
    trainer = make(tmp_path, run_store=path)
    trainer.train()
    shutil.rmtree(path.parent)
    trainer.evaluate()
    assert (runs_in(path), caplog.messages) == ([], [])


def test_numbers_keep_their_value(path):
    values = {"int": 2**62 + 1, "huge": 10**30, "inf": -math.inf, "nan": math.nan, "small": 1e-300}
    with open_store(path, write=True) as store:
        store.begin("a", "a", ".", 0, 1, {})
        store.add("a", [(1, values)])
        found = {key: store.latest("a", key) for key in store.keys("a")}
    assert math.isnan(found.pop("nan"))
    assert found == {"int": 2**62 + 1, "huge": 1e30, "inf": -math.inf, "small": 1e-300}


def test_version_1_is_what_is_written(tmp_path, path):
    with open_store(path, write=True):
        pass
    with closing(sqlite3.connect(path)) as new, closing(sqlite3.connect(":memory:")) as old:
        old.executescript(FIXTURE.read_text())
        for pragma in ("table_info(runs)", "table_info(metrics)", "user_version", "application_id"):
            assert new.execute(f"PRAGMA {pragma}").fetchall() == old.execute(f"PRAGMA {pragma}").fetchall()


def test_the_default_path_follows_the_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert default_store_path() == RunStoreCallback().path == tmp_path / "axo" / "runs.db"
