"""Time a save and a resume beside the stock Trainer, and stream packing beside TRL's.

    python benchmarks/checkpoints_and_streams.py --lengths azure_llm_2023_conv.csv

The lengths file is the Azure LLM inference trace. Contenders alternate, and the median is shown. The stock Trainer
does not flush a checkpoint to the disk, so it is also timed with a flush, which is what surviving a power cut costs.
"""

import argparse
import os
import platform
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import logging
from trl import pack_dataset

from axo_core import CheckpointMixin, DataPositionMixin, RngLoaderMixin
from axo_core.batch.stream import PackedStream, StreamSettings


class Ours(CheckpointMixin, RngLoaderMixin, DataPositionMixin, Trainer):
    pass


class Clock(TrainerCallback):
    """Notes when the first step begins, and how long the save of the last takes."""

    def __init__(self) -> None:
        self.times: dict[str, float] = {}

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times.setdefault("first step", time.perf_counter())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times["save begins"] = time.perf_counter()

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.times["save ends"] = time.perf_counter()


def table(lengths: Any) -> Dataset:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32) % 1000)
    return Dataset(pa.table({"input_ids": tokens, "labels": tokens}), fingerprint="benchmark")


def save_and_resume(cls: type[Trainer], data: Dataset, hidden: int) -> dict[str, float]:
    config = LlamaConfig(vocab_size=8192, hidden_size=hidden, intermediate_size=3 * hidden, num_hidden_layers=4)
    with tempfile.TemporaryDirectory(dir=".") as folder:

        def run(steps: int, resume: bool) -> dict[str, float]:
            options: dict[str, Any] = {"per_device_train_batch_size": 1, "dataloader_pin_memory": False}
            args = TrainingArguments(
                folder, max_steps=steps, save_steps=1, report_to="none", disable_tqdm=True, **options
            )
            trainer = cls(LlamaForCausalLM(config), args, train_dataset=data, callbacks=[clock := Clock()])
            trainer.log = lambda *args, **kwargs: None
            os.sync()
            clock.times["start"] = time.perf_counter()
            trainer.train(resume)
            start = time.perf_counter()
            os.sync()
            return clock.times | {"flush": time.perf_counter() - start}

        run(1, resume=False)
        times = run(2, resume=True)
        size = sum(path.stat().st_size for path in Path(folder, "checkpoint-2").iterdir())
    save = times["save ends"] - times["save begins"]
    resume = times["first step"] - times["start"]
    return {"MiB": size / 2**20, "save, s": save, "save and flush, s": save + times["flush"], "resume, s": resume}


def stream(contender: str, data: Dataset, capacity: int) -> dict[str, float]:
    start, rows = time.process_time(), data.to_iterable_dataset()
    if contender == "axo-core":
        batches = PackedStream(rows, StreamSettings(capacity, capacity))
        sizes = [sum(len(row["input_ids"]) for row in bins[0]) for bins in batches]
    else:
        sizes = [len(row["input_ids"]) for row in pack_dataset(rows, capacity, "bfd")]
    seconds = time.process_time() - start
    return {"rows": len(sizes), "efficiency, %": 100 * sum(sizes) / len(sizes) / capacity, "CPU s": seconds}


def compare(title: str, contenders: dict[str, Any], repeats: int) -> None:
    runs = defaultdict(list)
    for _ in range(repeats):
        for name, measure in contenders.items():
            runs[name].append(measure())
    ours, peer = ({key: statistics.median(run[key] for run in own) for key in own[0]} for own in runs.values())
    print(f"\n| {title} | {' | '.join(runs)} | ratio |\n|---|---|---|---|")
    for key in ours:
        print(f"| {key} | {ours[key]:.6g} | {peer[key]:.6g} | {ours[key] / peer[key]:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=Path, required=True)
    parser.add_argument("--capacity", type=int, default=16384)
    parser.add_argument("--hidden", type=int, default=512, help="the width of the model that is saved")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    logging.disable_progress_bar()
    print(f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores")
    data = table(np.full(200_000, 16))
    trainers = {"axo-core": Ours, "stock Trainer": Trainer}
    saves = {name: lambda cls=cls: save_and_resume(cls, data, args.hidden) for name, cls in trainers.items()}
    compare("checkpoint", saves, args.repeats)
    rows = table(np.loadtxt(args.lengths, int, delimiter=",", skiprows=1, usecols=(1, 2)).sum(axis=1))
    packers = {name: lambda name=name: stream(name, rows, args.capacity) for name in ("axo-core", "TRL")}
    compare(f"stream at {args.capacity:,}", packers, args.repeats)


if __name__ == "__main__":
    main()
