"""Lower bounds on the number of bins, in integers."""

import numpy as np

from axo_core.packing.plan import Problem, running_total


def quick_bound(problem: Problem) -> int:
    """The best of the token count, the sample count, and Martello and Toth's L2."""
    sizes, counts, capacity = problem.sizes, problem.counts, problem.capacity
    if not len(sizes):
        return 0
    samples, tokens = running_total(counts), running_total(sizes * counts)
    # Of the samples from each length up, no more than capacity // length share a bin.
    by_count = -((samples[:-1] - samples[-1]) // np.minimum(capacity // sizes, problem.max_items))
    # Ignore samples under a length: then those too long to sit beside it take a whole bin.
    short = int(np.searchsorted(sizes, capacity // 2, "right"))
    alone = np.searchsorted(sizes, capacity - sizes[:short], "right")
    by_tokens = samples[-1] - samples[alone] - (tokens[:short] - tokens[alone]) // capacity
    return int(max(by_count.max(), by_tokens.max(initial=0)))


def rounding_bound(problem: Problem) -> int:
    """The best of Carlier, Clautiaux and Moukrim's dual feasible functions, which count whole steps of a bin.

    They see, for instance, that samples just over a quarter of the capacity waste nearly a quarter.
    """
    sizes, capacity = problem.sizes, problem.capacity
    half, over = np.searchsorted(2 * sizes, [capacity, capacity + 1])
    steps = {capacity // parts + 1 for parts in range(2, 33)} | set(sizes[:: len(sizes) // 16 + 1].tolist())
    best = 0
    for step in steps:
        if 2 * step <= capacity:
            whole = capacity // step
            values = 2 * (sizes // step)
            values[half:over] = whole
            values[over:] = 2 * (whole - (capacity - sizes[over:]) // step)
            best = max(best, -(-int(values @ problem.counts) // (2 * whole)))
    return best
