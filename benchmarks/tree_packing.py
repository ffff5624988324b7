"""Prefix sharing, as real tokens over computed tokens: the sampler beside a sorted fill and the limit.

The limit computes each distinct prefix of the whole dataset once. The conversations are generated: random tokens, a
system prompt of 1,500, and one sample for each of about 15 assistant turns, whose reasoning later turns leave out.
"""

import json
import statistics
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from axo_core import MultipackBatchSampler

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations(count, seed=0):
    rng = np.random.default_rng(seed)

    def tokens(median):
        return rng.integers(10, 49152, min(int(rng.lognormal(np.log(median), 0.6)) + 1, 8 * median)).tolist()

    system, samples = rng.integers(10, 49152, 1500).tolist(), []
    for _ in range(count):
        history = list(system)
        for _ in range(rng.integers(8, 23)):
            history += tokens(60)
            answer = tokens(35)
            samples.append([*history, *tokens(30), *answer])
            history += answer
    return samples


def few_shot(records, shots=8):
    examples = "".join(f"Q: {row['question']}\nA: {row['answer']}\n\n" for row in records[:shots])
    return [{"prompt": f"{examples}Q: {row['question']}", "completion": row["answer"]} for row in records[shots:]]


def sorted_fill(sequences, capacity):
    """The computed tokens and the rows, when samples are sorted by their tokens and rows are filled in that order."""
    total, rows, room, before = 0, 0, 0, []
    for ids in sorted(sequences):
        cost = len(ids) - next((at for at, (a, b) in enumerate(zip(before, ids, strict=False)) if a != b), len(before))
        if cost > room:
            rows, room, cost = rows + 1, capacity, len(ids)
        total, room, before = total + cost, room - cost, ids
    return total, rows


def report(name, sequences, capacity):
    sampler = MultipackBatchSampler(sequences=sequences, batch_max_len=capacity)
    ours = sum(sorted_fill([sequences[index] for index in members], capacity)[0] for (members,) in sampler)
    real, (in_order, rows) = sum(map(len, sequences)), sorted_fill(sequences, capacity)
    cells = [f"{real / computed:.2f}" for computed in (ours, in_order, sorted_fill(sequences, real)[0])]
    fill = f"{ours / len(sampler) / capacity:.1%} | {in_order / rows / capacity:.1%}"
    print(f"| {name} | {len(sequences):,} | {capacity:,} | {' | '.join(cells)} | {fill} |", flush=True)


def planning_seconds(samples):
    """Sets of four share 300 of about 500 tokens, and all share 50."""
    rng, chunks = np.random.default_rng(0), []
    for _ in range(samples // 10_000):
        tokens = rng.integers(0, 49152, (2500, 4, 600), np.int32)
        tokens[:, :, :50], tokens[:, 1:, 50:300] = 7, tokens[:, :1, 50:300]
        sizes = rng.integers(400, 601, 10_000)
        flat = tokens.reshape(-1, 600)[rng.permutation(10_000)][np.arange(600) < sizes[:, None]]
        chunks.append(pa.ListArray.from_arrays(np.append(0, sizes.cumsum()).astype(np.int32), flat))
    start = time.perf_counter()
    next(iter(MultipackBatchSampler(sequences=pa.chunked_array(chunks), batch_max_len=4096)))
    return time.perf_counter() - start


def check_trees(solutions=None, questions=None):
    def tokenised(path, records_of):
        from transformers import AutoTokenizer

        from axo_core import prepare_dataset

        records = records_of([json.loads(line) for line in Path(path).read_text().splitlines()])
        return list(prepare_dataset(records, AutoTokenizer.from_pretrained(SMOL), max_seq_length=4096)["input_ids"])

    def apart(rows):
        return [{"prompt": row["prompt"], "completion": each} for row in rows for each in row["responses"]]

    print("| data | samples | row | ours | sorted fill | limit | our rows are full | the sorted fill's |")
    if solutions:
        report("four solutions a question", tokenised(solutions, apart), 4096)
    if questions:
        report("eight shots", tokenised(questions, few_shot), 4096)
    report("conversations", conversations(300), 8192)
    for samples in (100_000, 1_000_000):
        print(f"planning {samples:,} samples: {statistics.median(planning_seconds(samples) for _ in range(3)):.2f} s")
