"""gpu/check.py on the CPU. That also runs every Triton kernel's tests in Triton's interpreter."""

import json
import re
import runpy
from importlib.util import find_spec

import pytest
import torch

from tests.launch import launch
from tests.paths import ROOT

SCRIPT = ROOT / "gpu" / "check.py"
CHECKS = {name: check for stage in runpy.run_path(str(SCRIPT))["STAGES"].values() for name, check in stage.items()}


def results(folder):
    return {line["path"]: line for line in map(json.loads, (folder / "results.jsonl").read_text().splitlines())}


def test_every_path_passes_or_names_what_it_lacks(tmp_path):
    output = launch(1, SCRIPT, "--rehearse", "--out", tmp_path, check=False)
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*.log")}
    assert output.returncode == 0, output.stdout + "".join(log[-3000:] for log in logs.values())
    found = results(tmp_path)
    assert list(found) == list(CHECKS)
    for name, check in CHECKS.items():
        missing = ", ".join(library for library in check.needs.split() if find_spec(library) is None)
        assert (found[name]["result"], found[name]["why"]) == (
            ("not run", f"missing: {missing}") if missing else ("passed", "")
        )
    if find_spec("triton"):
        assert min(map(int, re.findall(r"(\d+) passed", logs["kernels"]))) >= 12
    assert len(re.findall(r"^trl-grouped +\d", logs["speed"], re.MULTILINE)) == 3


def test_every_cuda_test_is_on_a_path():
    selected = [word for check in CHECKS.values() for word in check.command.split()]
    for path in (path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.cuda\b", path.read_text())):
        name = path.relative_to(ROOT).as_posix()
        functions = re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
        assert name in selected or {f"{name}::{function}" for function in functions} <= set(selected), name


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_passes(tmp_path):
    output = launch(1, SCRIPT, "kernels", "--out", tmp_path, check=False)
    assert (output.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "no torch that sees a CUDA device" in output.stdout
