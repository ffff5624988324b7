import pytest

from tests.monitoring.rig import Clock, make


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    monkeypatch.setattr("axo_core.monitoring.meter.perf_counter", fake)
    return fake


@pytest.fixture(autouse=True)
def _no_full_collection(monkeypatch):
    # Each `train()` starts with a full garbage collection, which takes far longer than these runs.
    monkeypatch.setattr("gc.collect", lambda *args: 0)


@pytest.fixture(autouse=True)
def _patient_store(monkeypatch):
    monkeypatch.setattr("axo_core.monitoring.recorder.PATIENCE_SECONDS", 60)  # a busy disk must not fail a test


@pytest.fixture(scope="package", autouse=True)
def _first_use(tmp_path_factory):
    # Libraries print notices when they are first used, and these tests compare whole outputs.
    make(tmp_path_factory.mktemp("first-use"), [1], progress="none").train()
