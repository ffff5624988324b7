"""Launches the worker, and compares what it left with one process."""

import json
from functools import cache

import pytest
from safetensors.torch import load_file

from tests import reference
from tests.checkpoint.jobs import attempt
from tests.launch import launch
from tests.parallel import cases, worker

TIMES = ("runtime", "per_second", "time", "tgs", "speed", "memory", "flos", "packing_efficiency")


class Launch:
    """A job is (engine, case, sequence-parallel degree, scheme, whether to resume too)."""

    def __init__(self, folder, ranks, jobs, forked=True):
        self.folder = folder
        if forked:
            outcomes = attempt(worker.main, folder, jobs, ranks=ranks)
            self.failed, self.output = any(status for status, _ in outcomes), str(outcomes)
        else:
            (folder / "jobs.json").write_text(json.dumps(jobs))
            result = launch(ranks, "-m", worker.__name__, folder, folder / "jobs.json", timeout=2300, check=False)
            self.failed, self.output = result.returncode != 0, result.stdout
        self._facts = json.loads((folder / "facts.json").read_text()) if (folder / "facts.json").exists() else {}

    def facts(self, job):
        assert name_of(job) in self._facts, self.output[-9000:]
        return self._facts[name_of(job)]

    def check(self, job):
        engine, case, degree, scheme, resume = job
        facts, folder = self.facts(job), self.folder / name_of(job)
        assert facts["engine"] == engine
        assert degree == 1 or scheme == "auto" or facts["scheme"] == scheme
        alone = _one_process(self.folder.parent, case)
        for stage in ("checkpoint-1", "final"):
            assert reference.relative_error(_update(folder / stage, alone), _update(alone / stage, alone)) < 1e-5
        _check_logs(folder, alone)
        if resume:
            found, expected = _weights(folder / "resumed" / "final"), _weights(folder / "final")
            assert found.keys() == expected.keys()
            assert all(found[name].equal(expected[name]) for name in expected)
            _check_logs(folder / "resumed", alone)

    def check_failure_ended_it(self):
        assert self.failed
        assert "the failure that ends this job" in self.output, self.output[-9000:]


def name_of(job):
    return "-".join(map(str, job))


@cache
def _one_process(base, case):
    folder = base / f"alone-{case}"
    cases.build(case, folder).save_model(str(folder / "start"))
    cases.run(case, folder)
    return folder


def _weights(folder):
    (path,) = folder.glob("*model.safetensors")
    return load_file(path)


def _update(folder, alone):
    """After one step this is the gradient times the rate."""
    weights = _weights(folder)
    return {name: start.double() - weights[name] for name, start in _weights(alone / "start").items()}


def _check_logs(folder, alone):
    found, expected = (json.loads((path / "history.json").read_text()) for path in (folder, alone))
    assert [log["step"] for log in found] == [log["step"] for log in expected] == [1, 1, 2, 2, 2]
    assert {"loss", "grad_norm", "num_consume_token"} <= expected[0].keys()
    assert "eval_loss" in expected[1]
    for mine, theirs in zip(found[:4], expected, strict=False):
        wanted = {key: value for key, value in theirs.items() if not any(word in key for word in TIMES)}
        assert {key: mine.get(key) for key in wanted} == pytest.approx(wanted, rel=5e-5, abs=1e-6)
