"""The cases that `make test` leaves out are those that are named, and a name that has gone stale is an error."""

import subprocess
import sys

import pytest

from tests.paths import ROOT

TEST = """
import pytest
from tests.slow import selected

@pytest.fixture(scope="module")
def ran(request):
    print("ran", *selected(request, "case"), end=".")

@pytest.mark.{mark}
@pytest.mark.parametrize("case", ["a", "ab", "b"])
def test_it(ran, case):
    pass
"""


@pytest.mark.parametrize(
    ("mark", "status", "said"),
    [
        ("slow_cases('a*')", 0, "ran b."),
        ("slow_except('a', 'b')", 0, "ran a b."),
        ("slow_except('a', 'c')", 2, "'c' in slow_except matches none of ['a', 'ab', 'b']"),
        ("slow_cases('*')", 2, "leaves no case"),
    ],
)
def test_what_runs(tmp_path, mark, status, said):
    (tmp_path / "test_it.py").write_text(TEST.format(mark=mark))
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-s",
        "-m",
        "not slow",
        "-p",
        "tests.slow",
        "--noconftest",
        "-c",
        "setup.cfg",
    ]
    done = subprocess.run([*words, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, said in done.stdout) == (status, True), done.stdout + done.stderr
