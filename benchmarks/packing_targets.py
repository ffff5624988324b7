"""The packer's published figures, each beside its target: `packing_efficiency.py --targets [FOLDER]`."""

import statistics
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
from packing_contenders import balance, cut_bins, read_lengths, sampler_costs, timed, triplets

from axo_core import MultipackBatchSampler, pack
from axo_core.extras import require_extra

rng = np.random.default_rng
WARM_START = """
import sys
from axo_core import MultipackBatchSampler
list(MultipackBatchSampler(lengths=range(1, 2001), batch_max_len=2048))
assert not {"torch", "transformers"} & set(sys.modules)
"""


def check_targets(folder):
    """Print and return each figure. Those on public lengths need `folder`."""
    require_extra("lightbinpack", "bench", "--targets")
    if folder and not Path(folder).is_dir():
        raise FileNotFoundError(f"{folder} is not a folder.")
    if not folder:
        print("No folder of public lengths is named, so GSM8K, OpenChat and Wikipedia are left out.")
    figures = []
    for part in (tightness(folder), classic(), speed(), scale(), ranks(folder)):
        for name, value, relation, target, remark in part:
            met = target is None or (value <= target if relation == "<=" else value >= target)
            goal = "" if target is None else f"{relation} {target:,} {'met' if met else 'MISSED'}"
            shown = f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"
            print(f"{name:<58}{shown:>12}  {goal:<18}{remark}", flush=True)
            figures.append({"name": name, "value": value, "target": target, "met": met, "remark": remark})
    return figures


def uniform(samples=10**6):
    return rng(0).integers(200, 501, samples)


def tightness(folder):
    from lightbinpack import obfd

    public = [("gsm8k_smollm2", 1024, 1585), ("openchat_v1", 2048, 4673), ("wikipedia_bert_512", 512, 8_136_000)]
    rows = [(name, np.array(read_lengths(Path(folder, f"{name}.json"))), *rest) for name, *rest in public if folder]
    rows += [("uniform million", uniform(), 1024, 343_404)]
    rows += [("normal million", rng(0).normal(600, 120, 10**6).clip(1, 2048).astype(int), 2048, 293_662)]
    for name, lengths, capacity, target in rows:
        pack(lengths, capacity)
        packing, seconds = timed(pack, lengths, capacity)
        assert np.add.reduceat(lengths[packing.indices], packing.offsets[:-1]).max() <= capacity
        assert (np.bincount(packing.indices, minlength=len(lengths)) == 1).all()
        remark = f"bound {packing.lower_bound:,}; LightBinPack {len(obfd(lengths.tolist(), capacity)):,}"
        yield f"{name} at {capacity}: bins", len(packing), "<=", target, remark
        yield f"{name} at {capacity}: seconds", seconds, "<=", 10, ""
    for name, lengths, capacity in [
        ("cut in 3 to 7 at 2048", cut_bins(rng(0), 3000, 2048), 2048),
        ("cut in 3 to 7 at 1M", cut_bins(rng(0), 3000, 2**20), 2**20),
        ("triplets at 8192", triplets(rng(0), 3000, 8192), 8192),
        ("triplets at 1M", triplets(rng(0), 3000, 2**20), 2**20),
    ]:
        packing, seconds = timed(pack, lengths, capacity)
        remark = f"best fit {len(pack(lengths, capacity, effort='fast')):,}; {seconds:.1f} s"
        yield f"3,000 full bins, {name}: bins", len(packing), "<=", 3015, remark


def classic():
    """Instances drawn as the well-known sets were; these are not the sets' own files."""
    families = {
        "Falkenauer triplets, 501": lambda r: (triplets(r, 167), 1000),
        "Falkenauer uniform, 1,000": lambda r: (r.integers(20, 101, 1000), 150),
        "Scholl 1, 500": lambda r: (r.integers(r.choice([1, 20, 30]), 101, 500), int(r.choice([100, 120, 150]))),
        "Scholl 2, 500": lambda r: ((r.uniform(0.5, 1.5, 500) * 1000 / r.choice([3, 5, 7, 9])).astype(int), 1000),
        "Scholl 3, 200": lambda r: (r.integers(20_000, 35_001, 200), 100_000),
        "Schwerin, 120": lambda r: (r.integers(150, 201, 120), 1000),
    }
    for name, draw in families.items():
        packings = [pack(*draw(rng(seed))) for seed in range(20)]
        gaps = [len(packing) - packing.lower_bound for packing in packings]
        yield f"{name} samples: proved optimal, of 20", gaps.count(0), ">=", None, f"largest gap {max(gaps)}"


def speed():
    from lightbinpack import obfd

    lengths = uniform()
    as_list = lengths.tolist()
    sampler = MultipackBatchSampler(lengths=lengths, batch_max_len=1024)

    def new_epoch(epoch):
        sampler.set_epoch(epoch)
        return next(iter(sampler))

    new_epoch(0)
    rounds = []
    for epoch in range(1, 10):
        theirs, their_seconds = timed(obfd, as_list, 1024)
        their_bins = len(theirs)
        del theirs
        ours, our_seconds = timed(pack, lengths, 1024, effort="fast")
        from_list = timed(pack, as_list, 1024, effort="fast")[1]
        rounds.append((their_seconds, our_seconds, from_list, timed(new_epoch, epoch)[1]))
    yield "uniform million, fast: bins", len(ours), "<=", their_bins, "the target is lightbinpack.obfd's"
    for column, name, target in [(1, "fast", 10), (2, "fast from a list", None), (3, "new epoch", 3)]:
        ratio = statistics.median(times[0] / times[column] for times in rounds)
        ours, theirs = (1000 * statistics.median(times[i] for times in rounds) for i in (column, 0))
        yield f"uniform million, {name}: times obfd's speed", ratio, ">=", target, f"{ours:.1f} ms against {theirs:.0f}"
    starts = [timed(subprocess.run, [sys.executable, "-c", WARM_START], check=True)[1] for _ in range(6)]
    yield "start Python, import the sampler and pack: seconds", statistics.median(starts[1:]), "<=", 1, ""


def scale():
    seconds = {}
    for samples in (10**7, 10**8):
        lengths = uniform(samples)
        seconds[samples] = min(timed(pack, lengths, 1024, effort="fast")[1] for _ in range(3))
    remark = f"{seconds[10**8]:.2f} s against {seconds[10**7]:.2f}"
    yield "100M samples over 10M: time", seconds[10**8] / seconds[10**7], "<=", 15, remark
    tracemalloc.start()  # numpy makes every large array, and reports each
    sampler = MultipackBatchSampler(lengths=lengths, batch_max_len=1024, num_replicas=8)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        next(iter(sampler))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield "100M samples, two epochs: peak bytes a sample", peak / len(lengths), "<=", 16, ""


def ranks(folder):
    if folder:
        costs = sampler_costs(np.array(read_lengths(Path(folder, "openchat_v1.json"))), 32768, 8)
        yield "OpenChat on 8 ranks of 32,768: steps", len(costs), "<=", 37, ""
        yield "OpenChat on 8 ranks of 32,768: mean lag", balance(costs)[0], "<=", 400, ""
    lengths = rng(0).lognormal(6.5, 0.8, 5 * 10**6).clip(1, 4096).astype(int)
    options = {"lengths": lengths, "batch_max_len": 32768, "num_replicas": 1024, "rank": 1023}
    next(iter(MultipackBatchSampler(**options)))
    sampler, building = timed(MultipackBatchSampler, **options)
    steps, planning = timed(len, sampler)
    name = "1,024 ranks of 32,768, 5M log-normal"
    yield f"{name}: seconds to plan", building + planning, "<=", None, f"{steps} steps"
    yield f"{name}: ms a step", 1000 * timed(list, sampler)[1] / steps, "<=", None, "on each rank"
    yield f"{name}: padding, %", 100 * (1 - sampler.efficiency()), "<=", None, "with the part-filled last step"
    lag, slowest = balance(sampler_costs(lengths, 32768, 1024))
    yield f"{name}: slowest over mean", slowest, "<=", None, f"mean lag {lag:.0f}"
