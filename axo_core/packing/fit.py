"""Best-fit and worst-fit decreasing on the histogram.

Equal bins move as one group, so the cost follows the number of distinct lengths, not of samples or tokens.
A group's content is a chain of nodes, each some copies of one length on top of a parent node.
"""

from collections.abc import Callable

import numpy as np

from axo_core.packing.compiled import Ints, compiled, helper, int64
from axo_core.packing.plan import Plan, Problem

_ROOM, _BINS, _ITEMS, _NODE = range(4)  # the columns of a group
_PARENT, _SIZE, _COPIES = range(3)  # the columns of a node


def best_fit(problem: Problem) -> Plan:
    """Each sample, longest first, goes to the fullest bin that can take it."""
    return _run(_best_fit, problem, 1 << 62)


def worst_fit(problem: Problem, bins: int) -> Plan:
    """Each sample, longest first, goes to the emptiest of `bins` bins, so all get a like mix of long and short.

    Samples that find no room are left out.
    """
    return _run(_worst_fit, problem, bins)


def complete(problem: Problem, plan: Plan) -> Plan:
    """`plan`, and further bins for the samples that it leaves out."""
    return plan + best_fit(problem.without(plan))


def _run(method: Callable[..., int], problem: Problem, bins: int) -> Plan:
    groups = np.empty((2 * len(problem.sizes) + 1, 4), np.int64)  # a length splits at most two groups
    heap, stack = np.empty((2, len(groups)), np.int64)
    nodes = 4 * len(groups)
    while True:
        groups[0] = problem.capacity, bins, 0, -1
        chains = np.empty((nodes, 3), np.int64)
        used = method(problem.sizes, problem.counts, problem.max_items, groups, chains, heap, stack)
        if used >= 0:
            return _as_plan(groups[:used], chains)
        nodes *= 4


def _as_plan(groups: Ints, chains: Ints) -> Plan:
    groups = groups[(groups[:, _BINS] > 0) & (groups[:, _ITEMS] > 0)]
    starts = np.zeros(len(groups) + 1, np.int64)
    np.cumsum(groups[:, _ITEMS], out=starts[1:])
    slots = np.empty(starts[-1], np.int64)
    _unroll(groups, chains, starts, slots)
    return Plan(groups[:, _BINS].copy(), starts, slots)


@compiled
def _unroll(groups: Ints, chains: Ints, starts: Ints, slots: Ints) -> None:
    for group in range(len(groups)):
        node, place = groups[group, _NODE], starts[group + 1]
        while node >= 0:
            for _ in range(chains[node, _COPIES]):
                place -= 1
                slots[place] = chains[node, _SIZE]
            node = chains[node, _PARENT]


@helper
def _push(heap: Ints, size: int, room: int, group: int) -> int:
    """Add a group to a heap that has the most room on top, and return the heap's new size."""
    key, place = room << 32 | group, size
    while place > 0 and heap[(place - 1) >> 1] < key:
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = key
    return size + 1


@helper
def _pop(heap: Ints, size: int) -> int:
    """Remove the top of a heap, which then has `size` entries, and return its group."""
    top, key, place = heap[0], heap[size], 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and heap[child + 1] > heap[child]:
            child += 1
        if heap[child] < key:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = key
    return int(top & 0xFFFFFFFF)


@helper
def _split(groups: Ints, group: int, new: int, bins: int) -> None:
    for column in range(4):
        groups[new, column] = groups[group, column]
    groups[new, _BINS] = bins
    groups[group, _BINS] -= bins


@helper
def _add(groups: Ints, group: int, chains: Ints, node: int, size: int, copies: int) -> None:
    chains[node, _PARENT], chains[node, _SIZE], chains[node, _COPIES] = groups[group, _NODE], size, copies
    groups[group, _NODE] = node
    groups[group, _ROOM] -= size * copies
    groups[group, _ITEMS] += copies


@compiled
def _best_fit(sizes: Ints, counts: Ints, max_items: int, groups: Ints, chains: Ints, heap: Ints, stack: Ints) -> int:
    """Returns the number of groups, or -1 if `chains` is too short.

    Groups too full for the current length wait in the heap. As lengths fall they come out roomiest first, so
    the stack they join always has the best fit on top. At its bottom is an endless group of empty bins.
    """
    stack[0] = 0
    used = depth = int64(1)
    waiting = nodes = int64(0)
    for kind in range(len(sizes) - 1, -1, -1):
        size, left = sizes[kind], counts[kind]
        while waiting > 0 and heap[0] >> 32 >= size:
            waiting -= 1
            stack[depth] = _pop(heap, waiting)
            depth += 1
        while left > 0:
            if nodes == len(chains):
                return -1
            group = stack[depth - 1]
            copies = min(groups[group, _ROOM] // size, max_items - groups[group, _ITEMS], left)
            if left // copies < groups[group, _BINS]:
                _split(groups, group, used, left // copies)
                group = used
                used += 1
            else:
                depth -= 1
            _add(groups, group, chains, nodes, size, copies)
            nodes += 1
            left -= copies * groups[group, _BINS]
            if groups[group, _ITEMS] == max_items:
                continue
            if groups[group, _ROOM] >= size:
                stack[depth] = group
                depth += 1
            else:
                waiting = _push(heap, waiting, groups[group, _ROOM], group)
    return int(used)


@compiled
def _worst_fit(sizes: Ints, counts: Ints, max_items: int, groups: Ints, chains: Ints, heap: Ints, _: Ints) -> int:
    """Returns the number of groups, or -1 if `chains` is too short."""
    heap[0] = groups[0, _ROOM] << 32
    used = waiting = one = int64(1)
    nodes = int64(0)
    for kind in range(len(sizes) - 1, -1, -1):
        size, left = sizes[kind], counts[kind]
        while left > 0 and waiting > 0 and heap[0] >> 32 >= size:
            if nodes == len(chains):
                return -1
            group = heap[0] & 0xFFFFFFFF
            if left < groups[group, _BINS]:
                _split(groups, group, used, left)
                group = used
                used += 1
            else:
                waiting -= 1
                _pop(heap, waiting)
            _add(groups, group, chains, nodes, size, one)
            nodes += 1
            left -= groups[group, _BINS]
            if groups[group, _ITEMS] < max_items:
                waiting = _push(heap, waiting, groups[group, _ROOM], group)
    return int(used)
