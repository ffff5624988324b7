"""Token sequences with shared prefixes, and what they cost by plain Python."""

import random


def random_forest(seed, samples=40, longest=24):
    """Each continues a prefix of an earlier one. Some are equal to it, or a prefix of it."""
    rng, made = random.Random(seed), [[]]
    while len(made) <= samples:
        parent = rng.choice(made)
        start = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        ids = (start + [rng.randrange(3, 8) for _ in range(rng.choice([0, 1, 3, 9]))])[:longest]
        made += [ids] if len(ids) > 1 else []
    return made[1:]


def distinct_prefixes(sequences):
    nodes = {}
    for ids in sequences:
        node = -1
        for token in ids:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)
