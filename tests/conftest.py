import gc
import os
import platform
import signal
import tempfile

# Set before torch and transformers load: tests run two at a time, and need no network.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_DATASETS_CACHE"] = (_datasets_cache := tempfile.TemporaryDirectory(prefix="axo-tests-")).name
if platform.machine() == "x86_64":  # the command would compute in bf16 on some CPUs, and the tests expect float32
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

import pytest

from tests.slow import pytest_pycollect_makeitem  # noqa: F401

# Also in the processes that tests start. Otherwise gloo's thread preempts the rank that holds its lock and spins, and a
# collective takes four times as long.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.set_threshold(50_000)  # imports and tiny models make many objects and little garbage

# A shell's background job inherits an ignored SIGINT, and tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A worker takes a whole file. These take longest, and one that started last would leave the other workers idle.
FIRST = ("gpu/", "parallel/", "checkpoint/", "cli/", "objectives/", "sweep/")


def pytest_collection_modifyitems(items):
    import torch

    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(FIRST))
    for item in (item for item in items if item.get_closest_marker("cuda")):
        item.add_marker(pytest.mark.filterwarnings("error:.*(falls back|full logits|failed its check)"), append=False)
        if "AXO_GPU_CHECK" not in os.environ and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _private_data_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "xdg-data"))


@pytest.fixture(autouse=True)
def _cheap_collections():
    """Each `train()` collects garbage, which outlasts a tiny training unless the imported objects are exempt."""
    gc.freeze()
