"""Bins, gap to the lower bound, time and balance of the packer, beside padding, grouping and other packers.

    python benchmarks/packing_efficiency.py [--lengths FILE] [--capacity N] [--ranks 8] [--json OUT] [--plot OUT]
    python benchmarks/packing_efficiency.py --targets [FOLDER]
    python benchmarks/packing_efficiency.py --trees [gsm8k_scored_solutions.jsonl [gsm8k_train.jsonl]]

A bin is one row of `capacity` tokens; under padding and grouping, one batch that fits in as many. A step's lag is
√(max − min over ranks of Σ length²), and `slowest` is the slowest rank's Σ length² over the mean. Contenders
without a sampler of their own are shuffled and dealt to the ranks. Times are warm: compilation is not counted.
TRL's time includes moving the tokens, which its interface cannot leave out.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import packing_contenders as peers

from axo_core import pack
from axo_core.cli.errors import exit_status, printable
from axo_core.extras import require_extra
from axo_core.packing.checks import MAX_CAPACITY, checked_lengths, whole_number

BALANCED_STEPS = 200
FIRST_FIT_SAMPLES = 2_000_000  # it loops in Python
TRL_TOKENS = 400_000_000  # it makes an index of 8 bytes for every token


def compare(name, lengths, capacity, ranks, contenders):
    bound = pack(lengths, capacity).lower_bound  # which also compiles whatever these lengths need
    print(f"\n{printable(name)}: {len(lengths):,} samples, capacity {capacity:,}, at least {bound:,} bins")
    print(f"  {'':<16}{'bins':>12}{'gap':>10}{'efficiency':>12}{'seconds':>10}{'lag':>9}{'slowest':>9}")
    results = {}
    for contender, run in contenders.items():
        if contender == "first fit" and len(lengths) > FIRST_FIT_SAMPLES:
            print(f"  {contender:<16}left out above {FIRST_FIT_SAMPLES:,} samples")
            continue
        if contender == "TRL" and lengths.sum() > TRL_TOKENS:
            print(f"  {contender:<16}left out above {TRL_TOKENS:,} tokens")
            continue
        rows = run(lengths, capacity)
        loads = np.add.reduceat(rows.lengths, np.cumsum(rows.samples) - rows.samples)
        assert loads.max() <= capacity, f"{contender} overfills a bin"
        assert loads.sum() == lengths.sum(), f"{contender} loses tokens"
        bins = len(loads)
        steps = min(bins // ranks, BALANCED_STEPS)
        if contender.startswith("axo"):
            costs = peers.sampler_costs(lengths, capacity, ranks, steps, effort=contender.split()[1])
        else:
            costs = peers.shuffled_costs(rows, ranks, steps)
        lag, slowest = peers.balance(costs)
        gap, efficiency = bins / bound - 1, float(lengths.sum() / (bins * capacity))
        results[contender] = {"bins": bins, "gap": gap, "efficiency": efficiency, "seconds": rows.seconds}
        results[contender] |= {"lag": lag, "slowest": slowest}
        evenness = "" if lag is None else f"{lag:>9,.0f}{slowest:>9.3f}"
        print(f"  {contender:<16}{bins:>12,}{gap:>10.3%}{efficiency:>12.2%}{rows.seconds:>10.3f}{evenness}", flush=True)
    facts = {"workload": name, "samples": len(lengths), "capacity": capacity, "ranks": ranks, "lower_bound": bound}
    return facts | {"results": results}


def plot(workloads, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    measures = {"gap": "bins over the bound (%)", "seconds": "seconds", "lag": "lag"}
    figure, axes = pyplot.subplots(
        len(workloads), 3, figsize=(13, 2.4 * len(workloads)), squeeze=False, sharey="row", layout="constrained"
    )
    for row, workload in zip(axes, workloads, strict=True):
        names = list(workload["results"])
        colours = ["tab:green" if name.startswith("axo") else "tab:gray" for name in names]
        for axis, (key, label) in zip(row, measures.items(), strict=True):
            values = [(result[key] or 0) * (100 if key == "gap" else 1) for result in workload["results"].values()]
            axis.bar_label(axis.barh(names, values, color=colours), fmt="{:,.0f}" if key == "lag" else "{:.3f}")
            axis.set_xlabel(label)
            axis.margins(x=0.2)
        row[0].invert_yaxis()
        row[0].set_title(f"{workload['workload']}, capacity {workload['capacity']:,}", loc="left", parse_math=False)
    figure.savefig(path)


def workloads(flags):
    if flags.lengths:
        lengths = checked_lengths(peers.read_lengths(flags.lengths), flags.capacity or MAX_CAPACITY, "--capacity")
        if not len(lengths):
            raise ValueError(f"{flags.lengths} has no lengths.")
        capacity = flags.capacity or min(1 << (int(lengths.max()) - 1).bit_length(), MAX_CAPACITY)
        return [(Path(flags.lengths).name, lengths.astype(np.int64), capacity)]
    return [
        (name, lengths.clip(max=flags.capacity or capacity), flags.capacity or capacity)
        for name, lengths, capacity in peers.seeded_workloads()
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", metavar="FILE", help=peers.read_lengths.__doc__)
    parser.add_argument("--capacity", type=int, help="tokens in a bin (for a file: the power of two that holds all)")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--json", metavar="OUT", nargs="?", const="packing_efficiency.json", help="write the figures")
    parser.add_argument("--plot", metavar="OUT", nargs="?", const="packing_efficiency.png", help="draw the figures")
    parser.add_argument(
        "--targets",
        metavar="FOLDER",
        nargs="?",
        const="",
        help="check the published figures: tightness, speed, memory, and 1,024 ranks. FOLDER holds the public lengths",
    )
    parser.add_argument(
        "--trees", metavar="FILE", nargs="*", help="tree packing: on generated data, then scored groups, then few-shot"
    )
    flags = parser.parse_args(argv)
    if flags.trees is not None:
        from tree_packing import check_trees

        check_trees(*flags.trees[:2])
        return 0
    whole_number("--ranks", flags.ranks)
    if flags.capacity is not None:
        whole_number("--capacity", flags.capacity, most=MAX_CAPACITY)
    for path in filter(None, (flags.json, flags.plot)):
        if not Path(path).parent.is_dir():
            raise FileNotFoundError(f"The folder of {path} does not exist.")
    if flags.plot:
        require_extra("matplotlib", "bench", "--plot")

    status = 0
    if flags.targets is not None:
        if flags.lengths or flags.capacity or flags.plot:
            raise ValueError("--targets has its own workloads. Of the other options it takes only --json.")
        from packing_targets import check_targets

        figures = check_targets(flags.targets)
        status = int(not all(figure["met"] for figure in figures))
    else:
        chosen, contenders = workloads(flags), peers.contenders()
        figures = [compare(*workload, flags.ranks, contenders) for workload in chosen]
    if flags.json:
        Path(flags.json).write_text(json.dumps(figures, indent=1) + "\n")
    if flags.plot:
        plot(figures, flags.plot)
    return status


if __name__ == "__main__":
    sys.exit(exit_status(main))
