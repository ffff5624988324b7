"""Tries a tiny model of every family in transformers' causal mapping, and writes the table in docs/reference/models.md.

    python -m tests.sweep.run [FAMILY ...]

With names, only those rows are tried and replaced. The status is 1 if a result is worse than the table's.
"""

import argparse
import gc
import logging
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

from tests.sweep import table
from tests.sweep.checks import COLUMNS, CRASHED, EXACT, WRONG
from tests.sweep.families import FAMILIES


def try_family(family):
    gc.freeze()  # or each train() would spend most of its time collecting garbage
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        return {name: check(family, Path(folder, name)) for name, check in COLUMNS.items()}


def be_quiet():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="model types, such as qwen3_moe")
    parser.add_argument("--jobs", type=int, default=2)
    flags = parser.parse_args()
    if unknown := sorted(set(flags.families) - set(FAMILIES)):
        parser.error(f"transformers' causal mapping has no {', '.join(unknown)}")
    families, before, results = flags.families or FAMILIES, table.read(), {}
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn"), be_quiet) as pool:
        for family, row in zip(families, pool.map(try_family, families), strict=True):
            results[family] = row
            print(table.line(family, row), flush=True)
    table.write((before if flags.families else {}) | results)
    worse = [
        f"{family} {name}: {result.status}"
        for family, row in results.items()
        for name, result in row.items()
        if result.status != (was := before.get(family, {}).get(name, (None,))[0])
        and (was == EXACT or result.status in (WRONG, CRASHED))
    ]
    print(table.summary(results), *(f"worse than the table: {each}" for each in worse), sep="\n")
    return 1 if worse else 0


if __name__ == "__main__":
    sys.exit(main())
