"""Seconds and peak memory of a whole GRPO step with LoRA, against TRL's GRPOTrainer: sampling, scoring and training.

    python benchmarks/online_rl.py --data gsm8k_train.jsonl
    python benchmarks/online_rl.py --data gsm8k_train.jsonl --shots 4 --against trl-pairs --rounds 1
    python benchmarks/online_rl.py --data gsm8k_train.jsonl --reward math --against axo-unskipped

Each contender runs in a fresh process on the same prompts, and samples completions of its own, so the table also gives
their tokens. Its first step warms up on a short prompt and is not timed. The reward `varied` differs in every group,
so that nothing is skipped. With `math`, axo-unskipped shows what skipping zero advantages adds. Only the fastest peer
runs after the first round. The order reverses from round to round, and a ratio is the median of the rounds' ratios.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from processes import in_fresh_process
from training_throughput import DEVICE, SMOL, load_model, load_tokenizer, now, peak_gib, with_fastest_peer
from transformers import TrainerCallback

WARM_UP = {"prompt": "Say yes.", "completion": "#### 1"}


def varied(completions, **_):
    return [float(at) for at in range(len(completions))]


def reward_of(job):
    if job.reward == "varied":
        return varied
    from axo_core.rollouts.rewards.answers import math

    return math


def common(job):
    sizes = {"num_generations": job.generations, "max_completion_length": job.max_completion_length}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    device = {"use_cpu": DEVICE == "cpu", "bf16": DEVICE == "cuda" or job.bf16}
    return {"output_dir": job.folder, "learning_rate": 1e-5, **sizes, **quiet, **device}


def axo(model, tokenizer, data, job, skips=True):
    from axo_core import AxolotlTrainer, AxolotlTrainingArguments
    from axo_core.objectives.grpo import Grpo

    layout = {"per_device_train_batch_size": job.prompts, "max_tokens_per_pass": job.max_tokens_per_pass}
    args = AxolotlTrainingArguments(
        **common(job), **layout, num_train_epochs=1, curriculum_sampling=True, progress="none"
    )
    objective = Grpo()
    objective.skips_zero_advantages = skips
    parts = {"processing_class": tokenizer, "reward_funcs": reward_of(job), "objective": objective}
    return AxolotlTrainer(model, args, train_dataset=data, **parts)


def trl(model, tokenizer, data, job, micro_batch=None, checkpointing=False):
    """Whatever its micro-batch, it samples all of a step's completions at once."""
    from trl import GRPOConfig, GRPOTrainer

    size = micro_batch or job.generations
    batches = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": job.prompts * job.generations // size,
    }
    plain = {"num_train_epochs": 1, "shuffle_dataset": False, "activation_checkpointing": checkpointing}
    return GRPOTrainer(
        model, reward_of(job), GRPOConfig(**common(job), **batches, **plain), data, processing_class=tokenizer
    )


CONTENDERS = {
    "axo": (axo, {}),
    "axo-unskipped": (axo, {"skips": False}),
    "trl-groups": (trl, {}),  # a micro-batch for each prompt
    "trl-pairs": (trl, {"micro_batch": 2}),  # for less memory
    "trl-checkpointing": (trl, {"checkpointing": True}),  # as it is by default
}


class StepEnds(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(now())


def read_prompts(job):
    from tree_packing import few_shot  # it imports axo_core, which a peer's process does not need

    records = [json.loads(line) for line in Path(job.data).read_text().splitlines()]
    rows = [WARM_UP] * job.prompts + few_shot(records, job.shots)[: job.prompts * job.steps]
    return [{"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["completion"]} for row in rows]


def measure(job, name):
    """Run one contender in this process."""
    build, settings = CONTENDERS[name]
    torch.manual_seed(0)
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(load_model(job.model, frozen=True), adapter)
    trainer, ends = build(model, load_tokenizer(job.model), Dataset.from_list(job.rows), job, **settings), StepEnds()
    trainer.add_callback(ends)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "reward" in entry][1:]
    return {
        "seconds": (ends.times[-1] - ends.times[0]) / job.steps,
        "tokens": statistics.mean(log["completions/mean_length"] for log in logs) * job.prompts * job.generations,
        "equal groups": statistics.mean(log["frac_reward_zero_std"] for log in logs),
        "GiB": peak_gib(),
    }


def report(results):
    columns = {
        "seconds a step": lambda run, _: run["seconds"],
        "sampled tokens": lambda run, _: run["tokens"],
        "equal groups": lambda run, _: run["equal groups"],
        "axo is ×": lambda run, ours: run["seconds"] / ours["seconds"],
        "× by token": lambda run, ours: run["seconds"] / run["tokens"] / (ours["seconds"] / ours["tokens"]),
        "peak GiB": lambda run, _: run["GiB"],
        "axo takes ×": lambda run, ours: ours["GiB"] / run["GiB"],
    }
    if "equal groups" not in results["axo"][0]:
        del columns["equal groups"]
    print(f"\n{'':18}" + "".join(f"{title:>17}" for title in columns))
    for name, runs in results.items():
        medians = (statistics.median(map(value, runs, results["axo"])) for value in columns.values())
        print(f"{name:18}" + "".join(f"{median:>17.2f}" for median in medians))


def compare(measure, job):
    results = {name: [] for name in ["axo", *job.against]}
    for number in range(job.rounds):
        running = with_fastest_peer(results) if number else list(results)
        for name in running[:: -1 if number % 2 else 1]:
            with tempfile.TemporaryDirectory() as job.folder:
                results[name].append(in_fresh_process(measure, job, name))
            print(f"round {number + 1}, {name}: {results[name][-1]}", flush=True)
    report(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="JSON lines with question and answer")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--shots", type=int, default=0, help="put this many worked rows before each question")
    parser.add_argument("--reward", choices=["varied", "math"], default="varied")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--max-completion-length", type=int, default=128)
    parser.add_argument("--max-tokens-per-pass", type=int, help="for axo")
    parser.add_argument("--bf16", action="store_true", help="also on a CPU")
    parser.add_argument("--steps", type=int, default=1, help="timed ones")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=CONTENDERS, default=["trl-groups", "trl-pairs"])
    job = parser.parse_args()
    job.rows = read_prompts(job)
    compare(measure, job)


if __name__ == "__main__":
    main()
