import hashlib
import importlib.util
import inspect
import os
import shutil
import subprocess
import sys
import tracemalloc

import numba
import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from axo_core import MultipackBatchSampler, pack
from tests.packing.oracles import best_fit_loads, check_packing
from tests.paths import ROOT

LENGTHS = [6, 3, 2, 5, 4, 4, 1]


def test_a_packing_reads_as_bins_or_as_arrays():
    packing = check_packing(pack(LENGTHS, 9), LENGTHS, 9)
    assert (len(packing), packing.lower_bound, packing.efficiency) == (3, 3, 25 / 27)
    bins = [packing.indices[a:b].tolist() for a, b in zip(packing.offsets, packing.offsets[1:], strict=False)]
    assert list(packing) == bins == [packing[0], packing[1], packing[-1]]
    many = pack([2] * 1500, 4)
    assert [index for indices in many for index in indices] == many.indices.tolist()


def test_no_samples_make_no_bins():
    packing = pack([], 8)
    assert (len(packing), list(packing), packing.lower_bound, packing.efficiency) == (0, [], 0, 0)


def test_fast_is_best_fit_decreasing():
    rng = np.random.default_rng(0)
    for _ in range(200):
        capacity = int(rng.choice([7, 40, 300, 2**20]))
        lengths = rng.integers(1, rng.integers(1, capacity) + 2, rng.integers(1, 120))
        packing = check_packing(pack(lengths, capacity, effort="fast"), lengths, capacity)
        assert sorted(lengths[indices].sum() for indices in packing) == best_fit_loads(lengths.tolist(), capacity)


def test_the_seed_changes_the_deal_and_not_the_count():
    lengths = np.random.default_rng(0).integers(1, 30, 500)
    first, again, other = (list(pack(lengths, 64, seed=seed)) for seed in (1, 1, -2))
    assert first == again != other
    assert len(first) == len(other)


def test_every_deal_is_about_equally_likely():
    _, counts = np.unique(
        [pack([2, 2, 2, 1], 2, seed=seed).indices for seed in range(1200)], axis=0, return_counts=True
    )
    assert len(counts) == 24
    assert 25 < counts.min() < counts.max() < 80


def test_every_machine_deals_the_same_bins():
    """These reach the search and the simplex. If a change moves them on purpose, saved states stop loading."""
    found = hashlib.sha256()
    for low, span, capacity in [(200, 301, 1024), (250, 249, 1000), (20, 900, 16384)]:
        lengths = [low + i * i * 7919 % 10007 % span for i in range(1500)]
        batches = list(MultipackBatchSampler(lengths=lengths, batch_max_len=capacity, num_replicas=4, rank=1))
        found.update(repr(batches).encode())
    assert found.hexdigest()[:16] == "5f2af6952aca5552"


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        iter,
        lambda x: [float(n) for n in x],
        lambda x: list(np.array(x)),
        lambda x: list(torch.tensor(x)),
        lambda x: list(pa.array(x)),
        lambda x: np.array(x, np.uint8),
        lambda x: np.array(x, np.uint64),
        lambda x: np.array(x, ">i4"),
        lambda x: np.array(x, np.float16),
        lambda x: np.array(x, object),
        lambda x: np.repeat(x, 2)[::2],
        torch.tensor,
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
        pa.array,
        lambda x: pa.chunked_array([x[:3], x[3:]]),
        lambda x: Dataset.from_dict({"length": x})["length"],
        lambda x: Dataset.from_dict({"length": x[::-1]}).select(range(len(x))[::-1])["length"],
        lambda x: Dataset.from_dict({"length": x}).to_pandas()["length"],
    ],
)
def test_lengths_come_in_any_container(form):
    assert list(pack(form(LENGTHS), 300)) == list(pack(LENGTHS, 300))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, 2.5], r"lengths\[1\] is 2.5"),
        (np.array([3, 4, np.nan]), r"lengths\[2\] is nan"),
        (torch.tensor([float("inf")]), r"lengths\[0\] is inf"),
        ([1] * 70_000 + [0.5], r"lengths\[70000\] is 0.5"),
        (pa.array([3, None]), r"lengths\[1\] is nan"),
        (np.ma.array([3, 4], mask=[0, 1]), r"lengths\[1\] is None"),
        ([3, "4"], r"lengths\[1\] is '4'"),
        ([3, True], r"lengths\[1\] is True"),
        (np.array([True]), r"lengths\[0\] is"),
        ([[1, 2], [3]], r"lengths\[0\] is \[1, 2\]"),
        ([3, -1], "sample 1 has length -1"),
        ([3, 4, 0], "sample 2 has length 0"),
        ([3, 9, 10], r"sample 1 has 9 tokens, more than capacity=8 \(2 samples are too long\)"),
        ([3, 2**32 + 1], "sample 1 has 4,294,967,297 tokens"),
        ([3, 2**70], "sample 1 has 1,180"),
        (np.array([2**64 - 1], np.uint64), "sample 0 has 18,446"),
        (np.ones((2, 2), int), r"one dimension, not shape \(2, 2\)"),
        (7, "not int"),
        ("34", "not str"),
        ({3: 1}, "not dict"),
        ({3, 4}, "a set"),
        (range(1, 2**31 + 1), "the limit is 2,147,483,647"),
        (np.broadcast_to(1, 2**31), "the limit is 2,147,483,647"),
    ],
)
def test_bad_lengths_are_refused_with_their_index(lengths, message):
    with pytest.raises(ValueError, match=message):
        pack(lengths, 8)


@pytest.mark.parametrize(
    "option",
    [{"capacity": c} for c in (0, -1, 8.5, "8", None, True, 2**31)]
    + [{"max_items": 0}, {"effort": "x"}, {"seed": 0.5}],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must"):
        pack([1], **{"capacity": 8, **option})


def test_the_largest_capacity_does_not_overflow():
    lengths = [2**31 - 1, 2**30, 2**30 - 1, 2**30, 2**30, 5]
    assert len(check_packing(pack(lengths, 2**31 - 1), lengths, 2**31 - 1)) == 4


@pytest.mark.parametrize("shortest", [200, 600])  # from 600, every sample has a bin to itself
def test_a_sample_costs_under_sixteen_bytes(shortest):
    lengths = np.random.default_rng(0).integers(shortest, shortest + 300, 2 * 10**6)
    options = {"batch_max_len": 1024, "effort": "fast", "num_replicas": 7}
    next(iter(MultipackBatchSampler(lengths=lengths[:5000], **options)))
    tracemalloc.start()
    try:
        sampler = MultipackBatchSampler(lengths=lengths, **options)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            next(iter(sampler))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 4 < peak / len(lengths) < 16


def test_the_private_parts_of_numba_that_the_cache_uses():
    assert list(inspect.signature(FunctionCache.load_overload).parameters) == ["self", "sig", "target_context"]
    assert list(inspect.signature(FunctionCache._load_overload).parameters) == ["self", "sig", "target_context"]
    assert list(inspect.signature(rtsys.initialize).parameters) == ["ctx"]
    assert hasattr(numba.njit(lambda: 0), "_cache")


def test_a_warm_process_runs_every_method_without_the_compiler():
    code = """
from axo_core import MultipackBatchSampler
lengths = [250 + i * i * 7919 % 10007 % 249 for i in range(1500)]
batches = [list(MultipackBatchSampler(lengths=lengths, batch_max_len=n, num_replicas=4)) for n in (1000, 16384)]
"""
    exec(code, here := {})
    code += "import sys; assert 'numba.np.arraymath' not in sys.modules; print(batches)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, repr(here["batches"])), done.stderr


def test_an_install_with_nowhere_to_cache_packs_without_torch(tmp_path):
    package = tmp_path / "axo_core"
    shutil.copytree(ROOT / "axo_core" / "packing", package / "packing", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("__init__.py", "import_notices.py"):
        shutil.copy(ROOT / "axo_core" / name, package)
    # Files stand where the folders would go, because permissions do not stop root.
    blocker = package / "packing" / "__pycache__"
    blocker.touch()
    env = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
    env |= {"HOME": str(blocker), "XDG_CACHE_HOME": str(blocker), "PYTHONPATH": str(tmp_path)}
    code = """
import sys, axo_core
sampler = axo_core.MultipackBatchSampler(range(3), lengths=[5, 3, 1], batch_max_len=8, sequential=True)
print(axo_core.__file__, list(sampler))
assert not {"torch", "transformers"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, f"{package / '__init__.py'} [[[0, 1]], [[2]]]"), done.stderr
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize(("suffix", "kept"), [("nbi", 0), ("nbc", 0), ("nbi", 40), ("nbc", 40)])
def test_a_damaged_cache_file_is_compiled_again(tmp_path, monkeypatch, suffix, kept):
    source = tmp_path / "kernel.py"
    source.write_text("from axo_core.packing.compiled import compiled\n@compiled\ndef twice(x):\n    return 2 * x\n")

    def call():
        spec = importlib.util.spec_from_file_location("damaged_kernel", source)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.twice(21), len(module.twice.stats.cache_hits)

    assert call() == (42, 0)
    [path] = tmp_path.rglob(f"*.{suffix}")
    os.truncate(path, kept)
    assert [call(), call()] == [(42, 0), (42, 1)]
