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
