"""Real tokens a second and peak memory of AxolotlTrainer, the stock Trainer and TRL, on the same samples.

    python benchmarks/training_throughput.py --data gsm8k_train.jsonl
    python benchmarks/training_throughput.py --task orpo --data sharegpt_dpo_en_demo.json
    python benchmarks/training_throughput.py --task dpo --lora --data sharegpt_dpo_en_demo.json
    python benchmarks/training_throughput.py --task reward --lora --data sharegpt_dpo_en_demo.json
    python benchmarks/training_throughput.py --task kto --lora --data sharegpt_dpo_en_demo.json
    python benchmarks/training_throughput.py --task distill --data gsm8k_train.jsonl
    python benchmarks/training_throughput.py --model llama-1b     # random weights and tokens; nothing is downloaded

Each contender runs in a fresh process: a warm-up of at least one whole step, then one timed epoch over the same samples
in the same number of steps. The order reverses from round to round, and a ratio is the median of the rounds' ratios. Of
200 seeded draws of the samples, the one whose padding is closest to the whole dataset's is used. Memory is the
process's peak resident set on a CPU, and the peak reserved memory on CUDA.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from processes import in_fresh_process
from tokenizers import Tokenizer, models
from training_contenders import CONTENDERS, ON_REQUEST, PAIRED
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    TrainerCallback,
)

from axo_kernels.cpu_matmul import onednn_matmul

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LLAMA = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8}
_SMALL = {"vocab_size": 49152, "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
_DELTA = {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
# Random weights. With --data they use SmolLM2's tokenizer.
FROM_CONFIG = {
    "llama-1b": {
        **_LLAMA,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "vocab_size": 128256,
    },
    "llama-tiny": {**_LLAMA, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512},
    "hybrid-100m": {
        "model_type": "qwen3_5_text",
        **_SMALL,
        **_DELTA,
        "intermediate_size": 1536,
        "num_hidden_layers": 16,
    },
    "moe-100m": {"model_type": "qwen3_moe", **_SMALL, **_EXPERTS, "num_hidden_layers": 9},
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_tokenizer(name):
    if name not in FROM_CONFIG:
        return AutoTokenizer.from_pretrained(name)
    core = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def load_model(name, scores=False, frozen=False):
    """On a GPU, weights that stay frozen are held in bfloat16."""
    dtype = torch.bfloat16 if frozen and DEVICE == "cuda" else torch.float32
    auto, head = (AutoModelForSequenceClassification, {"num_labels": 1}) if scores else (AutoModelForCausalLM, {})
    if name not in FROM_CONFIG:
        return auto.from_pretrained(name, dtype=dtype, **head)
    config = AutoConfig.for_model(**FROM_CONFIG[name], tie_word_embeddings=True, **head)
    with torch.device(DEVICE):
        return auto.from_config(config, dtype=dtype)


def as_completions(rows):
    """For KTO: each response is a sample with a `label`."""
    from axo_core.data.unpaired import single_responses

    samples = []
    for single in (each for row in rows for each in single_responses(row)):
        prompt, (response,) = single["prompt_ids"], single["response_ids"]
        labels = [-100] * len(prompt) + response
        samples.append({"input_ids": prompt + response, "labels": labels, "label": single["scores"] == [1]})
    return samples


def read_rows(options):
    if options.data:
        from tree_packing import few_shot

        from axo_core import prepare_dataset

        tokenizer = load_tokenizer(SMOL if options.model in FROM_CONFIG else options.model)
        source = options.data
        if options.shots:
            source = few_shot([json.loads(line) for line in Path(source).read_text().splitlines()], options.shots)
        data = prepare_dataset(source, tokenizer, max_seq_length=options.max_seq_length, unpaired=options.task == "kto")
        return data.remove_columns("length").to_list()
    rng, rows = np.random.default_rng(0), []
    for sizes in np.clip(rng.lognormal(4.6, 0.45, (4000, 3)), 4, options.max_seq_length // 2).astype(int):
        prompt, *responses = (rng.integers(2, 512, size).tolist() for size in sizes)
        sides = dict(zip(("", "rejected_") if options.task in (*PAIRED, "kto") else ("",), responses, strict=False))
        rows.append({f"{side}input_ids": prompt + response for side, response in sides.items()})
        rows[-1] |= {f"{side}labels": [-100] * len(prompt) + response for side, response in sides.items()}
    return rows


def real_tokens(row):
    """A pair's prompt counts once."""
    return len(row["input_ids"]) + sum(label != -100 for label in row.get("rejected_labels", ()))


def typical_draw(rows, batch_size, steps):
    real = np.array([real_tokens(row) for row in rows])
    longest = np.array([max(len(row["input_ids"]), len(row.get("rejected_input_ids", ()))) for row in rows])
    rng = np.random.default_rng(0)
    draws = [rng.choice(len(rows), (steps, batch_size), replace=False) for _ in range(200)]
    sizes = np.array([(longest[draw].max(1).sum(), real[draw].sum()) for draw in draws])
    return [rows[index] for index in draws[np.abs(sizes / sizes.mean(0) - 1).sum(1).argmin()].flatten()]


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib():
    peak = torch.cuda.max_memory_reserved() if DEVICE == "cuda" else resource.getrusage(resource.RUSAGE_SELF)[2] * 1024
    return peak / 2**30


class Stopwatch(TrainerCallback):
    """Times the second epoch. On CUDA compilation needs all of the first, and on a CPU one step touches the memory."""

    def __init__(self, *counters):
        self.counters, self.epochs = counters, 0

    def on_epoch_begin(self, *_, **__):
        for counter in self.counters:
            counter.clear()
        self.epochs, self.steps, self.start = self.epochs + 1, 0, now()

    def on_step_end(self, args, state, control, **_):
        self.steps, self.end = self.steps + 1, now()
        control.should_epoch_stop = DEVICE == "cpu" and self.epochs == 1


def timed(function, seconds):
    def call(*args, **kwargs):
        start = now()
        result = function(*args, **kwargs)
        seconds.append(now() - start)
        return result

    return call


def count_positions(weight, positions):
    """Not by a hook on the model, for which our trainer would keep the padded layout."""
    embed = torch.nn.functional.embedding

    def counting(ids, table, *args, **kwargs):
        if table is weight and not torch.compiler.is_compiling():
            positions.append(ids.numel())
        return embed(ids, table, *args, **kwargs)

    torch.nn.functional.embedding = counting


def active_weights(model, only_trainable):
    """Those that multiply each token: no embeddings, and of a MoE's experts only the chosen ones."""
    count = model.num_parameters(only_trainable, exclude_embeddings=True)
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.ndim == 3 and (weight.requires_grad or not only_trainable):
            chosen = getattr(model.config, "num_experts_per_tok", len(weight))
            count -= weight[chosen:].numel()
    return count


def measure(job, name):
    """Run one contender in this process."""
    build, settings = (CONTENDERS[job["task"]] | ON_REQUEST)[name]
    job["folder"] = tempfile.mkdtemp(dir=job["folder"])  # or a later round would reuse the reference's stored scores
    scores = job["task"] == "reward"
    model, tokenizer = load_model(job["model"], scores, job["lora"]), load_tokenizer(job["model"])
    if job["lora"]:
        task_type = "SEQ_CLS" if scores else "CAUSAL_LM"
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type=task_type))
    job["teacher"] = job["teacher"] and load_model(job["teacher"], frozen=True)
    trainer = build(model, tokenizer, Dataset.from_list(job["rows"]), job, **settings)
    positions, loading, scoring = [], [], []
    watch = Stopwatch(positions, loading)
    trainer.add_callback(watch)
    count_positions(model.get_input_embeddings().weight, positions)
    if DEVICE == "cpu":  # on CUDA the clock would wait for the step before
        trainer.get_batch_samples = timed(trainer.get_batch_samples, loading)
    if name.startswith("axo"):  # it scores a reference before its first step. A peer's memory has none of our imports
        from axo_core.loss.reference import Reference

        Reference.prepare = timed(Reference.prepare, scoring)
    trainer.train()
    head = 0 if scores else model.get_output_embeddings().weight.numel()
    body, trained_body = active_weights(model, only_trainable=False), active_weights(model, only_trainable=True)
    targets = sum(label != -100 for row in job["rows"] for key in row if key.endswith("labels") for label in row[key])
    return {
        "seconds": watch.end - watch.start + sum(scoring),
        "scoring": sum(scoring),
        "steps": watch.steps,
        "weights": model.num_parameters(),
        "GiB": peak_gib(),
        "positions": sum(positions),
        "loading": sum(loading),
        "operations": 2 * ((2 * body + trained_body) * job["tokens"] + (2 + (not job["lora"])) * head * targets),
    }


def matrix_rate(bf16):
    """The most floating-point operations a second that a large matmul reaches here, by any library or dtype in use."""
    size, best = 8192 if DEVICE == "cuda" else 1024, 0.0
    routes = [(torch.matmul, torch.bfloat16)] if bf16 or DEVICE == "cuda" else []
    if DEVICE == "cpu":
        routes += [(torch.matmul, torch.float32), (onednn_matmul, torch.float32)]
    for multiply, dtype in routes:
        matrix, seconds = torch.randn(size, size, dtype=dtype, device=DEVICE), []
        for _ in range(10):
            timed(multiply, seconds)(matrix, matrix.T)
        best = max(best, 2 * size**3 / min(seconds))
    return best


def report(job, results, rate):
    def median(name, value):
        return statistics.median(map(value, results[name], results["axo"]))

    columns = {
        "steps": lambda run, _: run["steps"],
        "tokens/s": lambda run, _: job["tokens"] / run["seconds"],
        "samples/s": lambda run, _: len(job["rows"]) / run["seconds"],
        "axo is ×": lambda run, ours: run["seconds"] / ours["seconds"],
        "peak GiB": lambda run, _: run["GiB"],
        "axo takes ×": lambda run, ours: ours["GiB"] / run["GiB"],
        "% matrix rate": lambda run, _: 100 * run["operations"] / run["seconds"] / rate,
        "positions/token": lambda run, _: run["positions"] / job["tokens"],
        "% loading": lambda run, _: 100 * run["loading"] / run["seconds"],
    }
    table = {name: {title: median(name, value) for title, value in columns.items()} for name in results}
    print(f"\n{len(job['rows'])} samples, {job['tokens']:,} real tokens, {rate / 1e9:,.0f} GFLOP/s matrix rate")
    print(f"{'':17}" + "".join(f"{title:>{len(title) + 3}}" for title in columns))
    for name, row in table.items():
        print(f"{name:17}" + "".join(f"{value:>{len(title) + 3}.2f}" for title, value in row.items()))
    return table


def with_fastest_peer(results):
    """Our contenders, and the peer that took the least time in the first round."""
    ours = [name for name in results if name.startswith("axo")]
    peers = sorted(results.keys() - ours, key=lambda name: results[name][0]["seconds"])
    return ours + peers[:1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=CONTENDERS, default="sft")
    parser.add_argument("--model", default=SMOL, help=f"or one of {[*FROM_CONFIG]}")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for distill")
    parser.add_argument("--lora", action="store_true", help="train LoRA of rank 16 on every linear layer")
    parser.add_argument("--bf16", action="store_true", help="mixed precision on a CPU too, for every contender")
    parser.add_argument("--checkpointing", action="store_true", help="gradient checkpointing, for every contender")
    parser.add_argument("--shots", type=int, default=0, help="put this many rows before each question, and pack trees")
    parser.add_argument("--data", help="anything that prepare_dataset reads; by default, seeded random tokens")
    parser.add_argument("--max-seq-length", type=int, default=768, help="longer samples are left out")
    parser.add_argument(
        "--batch-size", type=int, help="samples a step (default: 9, about 2,000 tokens; 4 pairs; 8 for KTO)"
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeat-fastest", action="store_true", help="after round 1, keep only the fastest peer")
    parser.add_argument("--against", nargs="+", help=f"contenders besides axo; also {', '.join(ON_REQUEST)}")
    parser.add_argument("--json", type=Path, help="write the table and every run here")
    options = parser.parse_args()
    names = list(dict.fromkeys(["axo", *(options.against or CONTENDERS[options.task])]))
    if unknown := set(names) - {*CONTENDERS[options.task], *ON_REQUEST}:
        parser.error(f"unknown contenders {sorted(unknown)}; choose from {[*CONTENDERS[options.task], *ON_REQUEST]}")

    batch_size = options.batch_size or (4 if options.task in PAIRED else 8 if options.task == "kto" else 9)
    rows = read_rows(options)
    rows = typical_draw(as_completions(rows) if options.task == "kto" else rows, batch_size, options.steps)
    tokens = sum(map(real_tokens, rows))
    results = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        job = {"task": options.task, "model": options.model, "rows": rows, "tokens": tokens, "folder": folder}
        # The slack lets every packer fit the samples into as many steps as the padded trainers take.
        job |= {"batch_size": batch_size, "step_tokens": int(tokens / options.steps * 1.05)}
        job |= {"lora": options.lora, "teacher": options.teacher if options.task == "distill" else None}
        job |= {"checkpointing": options.checkpointing, "shots": options.shots, "bf16": options.bf16}
        job["longest"] = max(len(row["input_ids"]) for row in rows)
        for number in range(options.rounds):
            running = with_fastest_peer(results) if number and options.repeat_fastest else list(results)
            for name in running[:: -1 if number % 2 else 1]:
                try:
                    results[name].append(in_fresh_process(measure, job, name))
                except Exception:  # such as fp8 on an older GPU, or a peer that runs out of memory
                    if name == "axo":
                        raise
                    print(f"{name} failed, and is left out:\n{traceback.format_exc()}", file=sys.stderr)
                    del results[name]
                    continue
                print(f"round {number + 1}, {name}: {results[name][-1]}", flush=True)
    table = report(job, results, matrix_rate(options.bf16))
    if options.json:
        options.json.write_text(json.dumps({"table": table, "runs": results}, indent=1))
    sys.exit(len(results) < len(names))


if __name__ == "__main__":
    main()
