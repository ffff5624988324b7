import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from axo_core.cli.entry import run
from axo_core.monitoring.store import default_store_path, open_store
from tests.paths import ROOT

SLOW, FAST, GONE = "ab12000000000001", "ab34000000000002", "cd56000000000003"
ODD_NAME = '[bold]x[/red] "q" \'; -- $a^$ :smile: \x1b[2J\x07\n'


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    path = default_store_path()
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as db:
        db.executescript((ROOT / "tests/monitoring/fixtures/runs-v1.sql").read_text())
    return path


@pytest.fixture
def axo(store, capsys):
    def axo(*words, status=0):
        assert run(["runs", *map(str, words)]) == status
        out, err = capsys.readouterr()
        if status:
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in words else out

    return axo


def test_list(axo):
    assert [(r["id"], r["status"]) for r in axo("list", "--json")] == [
        (GONE, "killed"),
        (FAST, "failed"),
        (SLOW, "completed"),
    ]
    assert axo() == axo("list")
    assert axo().splitlines()[3].split()[:6] == ["ab120000", "slow", "completed", "30/30", "1.5", "1.75"]
    assert "2 older" in axo("--limit", 1)


def test_show(axo):
    shown = axo("show", "AB3", "--json")
    assert shown["metrics"] == {"loss": [[10, 2.5], [20, 4.0], [30, None]]}
    assert (shown["settings"]["peft/r"], shown["error"]) == (8, "RuntimeError: out of memory")
    text = axo("show", "ab1")
    assert all(part in text for part in ("1h 2m 5s", "61,440", "* loss", "+ eval_loss", "0.0001"))
    assert "o eval_nll_loss" not in text
    assert "loss (1 not finite)" in axo("show", "ab3")
    assert "killed" in axo("show", "c")


def test_the_curve_runs_from_the_top_left_to_the_bottom_right(axo):
    rows = [line.split("┤") for line in axo("show", "ab1", "--metric", "loss").splitlines() if "┤" in line]
    assert [float(rows[at][0]) for at in (0, -1)] == [3, 1.5]
    top, bottom = (rows[at][1].rstrip("│") for at in (0, -1))
    assert (top[0] != " ", len(top.rstrip()) < 10, bottom[-1] != " ", len(bottom.lstrip()) < 20) == (True,) * 4


def test_a_run_of_rl_is_shown_by_its_rewards(axo, store):
    assert "reward" not in axo()
    with open_store(store, write=True) as runs:
        runs.add(
            SLOW, [(10, {"reward": 0.25, "frac_reward_zero_std": 0.5}), (30, {"reward": 0.5, "eval_reward": 0.75})]
        )
    titles, _, other, rl = axo().splitlines()
    assert "eval reward" in titles
    assert rl.split()[4:8] == ["1.5", "1.75", "0.5", "0.75"]
    assert "0.75" not in other
    assert all(part in axo("show", "ab1") for part in ("* reward", "+ eval_reward"))
    assert "* reward" not in axo("show", "ab1", "--metric", "loss")


def test_compare_shows_only_the_settings_that_differ(axo):
    assert axo("--json", "compare", "ab1", "ab3")["differences"] == {"learning_rate": [1e-4, 0.01], "peft/r": [None, 8]}
    text = axo("compare", "ab1", "ab3", "c")
    assert "ab340000 loss (fast)" in text
    assert "seed" in text
    assert "seed" not in axo("compare", "ab1", "ab3")


def test_delete_removes_a_run_with_its_metrics_or_nothing(axo, store):
    assert "No run's id" in axo("delete", "ab1", "ff", status=2)
    assert axo("delete", "ab1", "ab12", "--json") == {"deleted": [SLOW]}
    with closing(sqlite3.connect(store)) as db:
        assert db.execute("SELECT DISTINCT run_id FROM metrics").fetchall() == [(FAST,)]
    with open_store(store, write=True) as opened:
        opened.begin("ee", "live", ".", 0, 5, {})
    assert "still running" in axo("delete", "e", status=2)
    assert axo("delete", "e", "--force") == "Deleted ee (live)\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["show", "ab"], "2 runs have an id that starts with 'ab'"),
        *((["delete", prefix], "No run's id starts with") for prefix in ("", "%", "_", "' OR 1=1 --", "\udc80")),
        (["compare", "ab1", "ab12"], "two or more different runs"),
        (["show", "ab3", "--metric", "los"], "The recorded ones are: loss"),
        (["show", "c", "--plot"], "no loss to plot"),
        (["show", "ab1", "--plot", "config.yaml"], "does not end in .png"),
        (["list", "--store", "missing.db"], "no run store at missing.db"),
        (["list", "--store", ROOT / "LICENSE"], "not a database"),
        (["list", "--limit", 0], "would list nothing"),
    ],
)
def test_mistakes(axo, words, message):
    assert message in axo(*words, status=2)


def test_no_store_or_an_empty_file_lists_nothing_and_writes_nothing(axo, store):
    store.write_bytes(b"")
    assert axo("--json") == []
    assert store.read_bytes() == b""
    store.unlink()
    assert "No runs are recorded" in axo()
    assert not store.exists()


def test_a_name_stays_text_everywhere(axo, store, tmp_path):
    with closing(sqlite3.connect(store)) as db, db:
        settings = json.dumps({ODD_NAME: ODD_NAME})
        db.execute(
            "UPDATE runs SET name=?1, error=?1, output_dir=?1, settings=?2 WHERE id=?3", (ODD_NAME, settings, SLOW)
        )
    assert axo("show", "ab1", "--json")["name"] == ODD_NAME
    picture = tmp_path / "loss.png"
    for words in ([], ["show", "ab1", "--settings"], ["compare", "ab1", "ab3", "--plot", picture], ["delete", "ab1"]):
        text = axo(*words)
        assert '[bold]x[/red] "q" \'; -- $a^$ :smile: \\x1b[2J\\x07\\n' in text
        assert text.replace("\n", "").isprintable()
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_it_needs_neither_torch_nor_unicode(store):
    program = (
        "import sys; from axo_core.cli.entry import run; status = run(['runs', 'show', 'ab3']);"
        "assert not {'torch', 'transformers', 'numpy'} & sys.modules.keys(); sys.exit(status)"
    )
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, check=True).stdout
    assert b"* loss" in shown
    assert b"?" not in shown
