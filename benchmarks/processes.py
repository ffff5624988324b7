"""Gives each contender a fresh process, so that its peak memory is its own."""

import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout


def in_fresh_process(function, *args):
    """Spawned, unless the caller has chosen another start method. An error there is raised here."""
    context = multiprocessing.get_context(multiprocessing.get_start_method(allow_none=True) or "spawn")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_strictly, function, *args).result()


def _strictly(function, *args):
    warnings.filterwarnings("error", ".*(falls back|full logits|failed its check)")  # its time would mislead
    with redirect_stdout(sys.stderr):
        return function(*args)
