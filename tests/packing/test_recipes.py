"""The examples and the benchmark, run as they are."""

import json
import re
import runpy

import pytest

from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.packing.recipes_job import both_recipes, check, example
from tests.paths import ROOT


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    return ["--model", str(save_model(tmp_path / "model")), "--learning_rate", "1e-2"]


def losses_in(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", output)]


def test_the_plain_loop(flags, capsys):
    plain = example("torch")
    check(plain["train"], 1)
    plain["main"](flags)
    losses = losses_in(capsys.readouterr().out)
    assert losses[-1] < losses[0] - 0.5


def test_ddp_and_accelerate(flags):
    losses = losses_in("".join(fork(both_recipes, flags, ranks=2)))
    ddp, accelerated = losses[: len(losses) // 2], losses[len(losses) // 2 :]
    assert ddp == pytest.approx(accelerated, abs=2e-3)
    assert ddp[-1] < ddp[0] - 0.5


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return runpy.run_path(str(ROOT / "benchmarks" / "packing_efficiency.py"))


def test_the_benchmark_compares_real_packers(benchmark, tmp_path):
    (tmp_path / "lengths.json").write_text(json.dumps([3, 3, 3, 3, 4, 4] * 10))
    words = ["--lengths", tmp_path / "lengths.json", "--capacity", 10, "--ranks", 2]
    words += ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    assert benchmark["main"](list(map(str, words))) == 0
    (workload,) = json.loads((tmp_path / "out.json").read_text())
    bins = {name: result["bins"] for name, result in workload["results"].items()}
    best_fit = dict.fromkeys(["length grouping", "TRL", "LightBinPack", "axo fast"], 24)
    assert bins == {"padding": 30, "first fit": 21, **best_fit, "axo tight": 20}
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "content",
    [
        b'{"counts": [0, 1, 2]}',
        "[2, 3, 3]".encode("utf-16"),
        b"2\r\n\r\n3\r\n3",
        b"\xef\xbb\xbfMy run\n\nid; Length \na;2\n;\nb;3E+00\nc;3.0\n",
        b"when,ContextTokens,GeneratedTokens\n9:00,1,1\n9:01,2,1\n9:02,0,3\n",
    ],
)
def test_the_benchmark_reads_lengths_as_people_save_them(benchmark, tmp_path, content):
    (tmp_path / "lengths").write_bytes(content)
    assert list(benchmark["peers"].read_lengths(tmp_path / "lengths")) == [2, 3, 3]


@pytest.mark.parametrize(
    "content", ["length\n5\n1,024\n", "length\n5\n1.024\n", "5\n\nmany\n", "2.5\n3.5\n4\n", "id,length\na,5\nTotal,5\n"]
)
def test_the_benchmark_names_a_line_that_it_cannot_read(benchmark, tmp_path, content):
    (tmp_path / "lengths").write_text(content)
    with pytest.raises(ValueError, match=r"line \d"):
        benchmark["peers"].read_lengths(tmp_path / "lengths")
