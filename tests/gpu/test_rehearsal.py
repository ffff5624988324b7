"""gpu/check.py on the CPU. That also runs every Triton kernel's tests in Triton's interpreter."""

import json
import re
import runpy
import tomllib
from importlib.util import find_spec

import pytest
import torch

from tests.launch import launch
from tests.paths import ROOT

SCRIPT = ROOT / "gpu" / "check.py"
STAGES = runpy.run_path(str(SCRIPT))["STAGES"]
CHECKS = {name: check for stage in STAGES.values() for name, check in stage.items()}

NOT_REHEARSED = {"running out of memory", "vLLM in the training process"}


def results(folder):
    return {line["path"]: line for line in map(json.loads, (folder / "results.jsonl").read_text().splitlines())}


@pytest.mark.slow_cases("all stages")
@pytest.mark.parametrize("stages", [["kernels"], []], ids=["kernels", "all stages"])
def test_every_path_passes_or_names_what_it_lacks(tmp_path, stages):
    checks = {name: check for stage in stages or STAGES for name, check in STAGES[stage].items()}
    output = launch(1, SCRIPT, *stages, "--rehearse", "--out", tmp_path, check=False)
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*.log")}
    assert output.returncode == 0, output.stdout + "".join(log[-3000:] for log in logs.values())
    found = results(tmp_path)
    assert list(found) == list(checks)
    for name, check in checks.items():
        missing = ", ".join(library for library in check.needs.split() if find_spec(library) is None)
        why = f"missing: {missing}" if missing else "its tests are not for this device" * (name in NOT_REHEARSED)
        assert (found[name]["result"], found[name]["why"]) == ("not run" if why else "passed", why)
    if find_spec("triton"):
        assert min(map(int, re.findall(r"(\d+) passed", logs["kernels"]))) >= 12
    if not stages:
        assert len(re.findall(r"^trl-grouped +\d", logs["speed"], re.MULTILINE)) == 3


def test_every_cuda_test_is_on_a_path():
    selected = [word for check in CHECKS.values() for word in check.command.split()]
    for path in (path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.cuda\b", path.read_text())):
        name = path.relative_to(ROOT).as_posix()
        functions = re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
        assert name in selected or {f"{name}::{function}" for function in functions} <= set(selected), name


def test_the_wheels_have_each_dependency_that_such_a_machine_lacks():
    def names(lines):
        return {re.match(r"[\w.-]*", line).group().lower() for line in lines}

    usual = {"llvmlite", "numba", "numpy", "psutil", "pyarrow", "pyyaml", "rich", "safetensors", "torch", "tqdm"}
    needed = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert needed - usual <= names((ROOT / "gpu" / "wheels.txt").read_text().splitlines())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_passes(tmp_path):
    output = launch(1, SCRIPT, "kernels", "--out", tmp_path, check=False)
    assert (output.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "no torch that sees a CUDA device" in output.stdout
