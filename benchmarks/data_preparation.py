"""Time `prepare_dataset` beside TRL's SFTTrainer, and show how it scales with ten times the rows.

    python benchmarks/data_preparation.py --data gsm8k_train.jsonl

The file is JSON Lines with `question` and `answer`. Each contender runs in a fresh process with an empty cache, from a
file on disk to labelled tokens; imports and loading the tokenizer are not timed. TRL gets the file already converted
to each of its own formats, with one and with several processes, and its fastest setting is the one compared.
"""

import argparse
import hashlib
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TRL_FORMATS = ("messages", "prompt-completion")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--contender", nargs=2, metavar=("NAME", "PROCESSES"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        print(json.dumps(measure(args.contender[0], int(args.contender[1]), args.data, args.model)))
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(args.data, Path(folder))
        settings = {"axo-core": ("axo-core", 1, args.data)}
        for name in TRL_FORMATS:
            settings |= {f"TRL, {name}, num_proc={n}": (name, n, files[name]) for n in sorted({1, cores})}
        runs = {label: [launch(*setting, args.model)] for label, setting in settings.items()}
        peer = min((label for label in runs if label != "axo-core"), key=lambda label: runs[label][0]["seconds"])
        for _ in range(args.repeats - 1):
            for label in ("axo-core", peer):
                runs[label].append(launch(*settings[label], args.model))
        runs["axo-core, 10x the rows"] = [launch("axo-core", 1, files["tenfold"], args.model)]

    print(f"{args.data.name}, {args.model}, {cores} cores of {platform.machine()}\n")
    print("| contender | rows | tokens | trained | seconds | CPU seconds | added memory (MiB) |\n" + "|---" * 7 + "|")
    median = {
        label: {k: statistics.median(r[k] for r in rs) for k in rs[0] if k != "ids"} for label, rs in runs.items()
    }
    for label, m in median.items():
        counts = " | ".join(f"{m[key]:,.0f}" for key in ("rows", "tokens", "trained"))
        print(f"| {label} | {counts} | {m['seconds']:.2f} | {m['cpu']:.2f} | {m['memory']:.0f} |")
    if len({runs[label][0]["ids"] for label in settings}) > 1:
        raise SystemExit("The contenders' token ids differ, so their times cannot be compared.")
    ours, large = median["axo-core"], median["axo-core, 10x the rows"]
    ratios = {
        key: statistics.median(b[key] / a[key] for a, b in zip(runs["axo-core"], runs[peer], strict=True))
        for key in ("seconds", "cpu")
    }
    print(
        f"\nThe token ids are equal. Beside {peer}: {ratios['seconds']:.1f}x as fast, {ratios['cpu']:.1f}x in CPU time."
    )
    print(
        f"Ten times the rows: {large['seconds'] / ours['seconds']:.1f}x the time, "
        f"{large['cpu'] / ours['cpu']:.1f}x the CPU time, {large['memory'] - ours['memory']:+.0f} MiB."
    )


def write_files(data: Path, folder: Path) -> dict[str, Path]:
    records = [json.loads(line) for line in data.read_text(encoding="utf-8").split("\n") if line.strip()]
    chats = [
        [{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in records
    ]
    contents = {
        "messages": [{"messages": chat} for chat in chats],
        "prompt-completion": [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats],
        "tenfold": records * 10,
    }
    for name, rows in contents.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return {name: folder / f"{name}.jsonl" for name in contents}


def launch(name: str, processes: int, data: Path, model: str) -> dict[str, Any]:
    print(f"running {name} on {data.name}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as cache:
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, __file__, "--data", str(data), "--model", model, "--contender", name, str(processes)]
        done = subprocess.run(
            command, env={**os.environ, **quiet, "HF_DATASETS_CACHE": cache}, capture_output=True, text=True
        )
    if done.returncode:
        raise SystemExit(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def measure(name: str, processes: int, data: Path, model: str) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    if name == "axo-core":
        from axo_core import prepare_dataset

        dataset, figures = timed(lambda: prepare_dataset(data, tokenizer))
    else:
        dataset, figures = with_trl(name, processes, data, tokenizer)
    digest, tokens, trained = hashlib.sha256(), 0, 0
    for row in dataset:
        digest.update(json.dumps(row["input_ids"]).encode())
        tokens += len(row["labels"])
        trained += len(row["labels"]) - row["labels"].count(-100)
    return {**figures, "rows": len(dataset), "tokens": tokens, "trained": trained, "ids": digest.hexdigest()}


def with_trl(name: str, processes: int, data: Path, tokenizer: Any) -> tuple[Any, dict[str, float]]:
    """Times only the reading and the trainer's own preparation step, not the rest of its set-up."""
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    def read() -> Any:
        return load_dataset("json", data_files=str(data), split="train")

    dataset, figures = timed(read)

    class Timed(SFTTrainer):
        def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
            prepare = super()._prepare_dataset
            prepared, more = timed(lambda: prepare(*args, **kwargs))
            figures.update({key: figures[key] + more[key] for key in more})
            return prepared

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    with tempfile.TemporaryDirectory() as output:
        config = SFTConfig(
            output,
            use_cpu=True,
            bf16=False,
            max_length=None,  # saves TRL its truncation pass
            assistant_only_loss=name == "messages",
            dataset_num_proc=processes if processes > 1 else None,
        )
        return Timed(model, config, train_dataset=dataset, processing_class=tokenizer).train_dataset, figures


def timed(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """Wall time, CPU time with that of child processes, and this process's peak memory above where it started."""
    import psutil

    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.05):
            sizes.append(process.memory_info().rss)

    def cpu() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    threading.Thread(target=watch, daemon=True).start()
    start, used = time.perf_counter(), cpu()
    result = work()
    figures = {"seconds": time.perf_counter() - start, "cpu": cpu() - used}
    finished.set()
    return result, {**figures, "memory": (max(*sizes, process.memory_info().rss) - sizes[0]) / 2**20}


if __name__ == "__main__":
    main()
