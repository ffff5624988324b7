"""Seconds and peak memory of a step of on-policy distillation with LoRA, against TRL's DistillationTrainer.

    python benchmarks/on_policy_distillation.py --data gsm8k_train.jsonl
    python benchmarks/on_policy_distillation.py --data gsm8k_train.jsonl --learn --steps 10

Both sample one completion of each prompt, as TRL does, and minimise the reverse KL divergence. The method is that of
online_rl.py. With --learn there is no race: it trains, and prints that divergence on held-out prompts before and after.
"""

import argparse
import statistics
import tempfile

import torch
from datasets import Dataset
from online_rl import StepEnds, common, compare, read_prompts
from peft import LoraConfig, get_peft_model
from training_throughput import SMOL, load_model, load_tokenizer, peak_gib


def settings(job):
    return common(job) | {"learning_rate": job.learning_rate, "num_train_epochs": 1}


def axo(student, teacher, data, job):
    from axo_core import AxolotlTrainer, AxolotlTrainingArguments

    layout = {"per_device_train_batch_size": job.prompts, "max_tokens_per_pass": job.max_tokens_per_pass}
    plain = {"curriculum_sampling": True, "progress": "none"}
    args = AxolotlTrainingArguments(**settings(job), **layout, **plain, objective="distill", distill_on_policy=True)
    return AxolotlTrainer(
        student, args, train_dataset=data, processing_class=load_tokenizer(job.model), teacher_model=teacher
    )


def trl(student, teacher, data, job, micro_batch=None):
    """Whatever its micro-batch, it samples all of a step's completions at once."""
    from trl import DistillationConfig, DistillationTrainer

    size, options = micro_batch or job.prompts, settings(job)
    del options["num_generations"]
    batches = {"per_device_train_batch_size": size, "gradient_accumulation_steps": job.prompts // size}
    args = DistillationConfig(**options, **batches, shuffle_dataset=False, activation_checkpointing=False)
    return DistillationTrainer(student, teacher, args, data, processing_class=load_tokenizer(job.model))


CONTENDERS = {"axo": (axo, {}), "trl": (trl, {}), "trl-fours": (trl, {"micro_batch": 4})}


def build(job, name, rows):
    make, options = CONTENDERS[name]
    torch.manual_seed(0)
    student = get_peft_model(
        load_model(job.model, frozen=True), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    return make(student, load_model(job.teacher, frozen=True), Dataset.from_list(rows), job, **options)


def measure(job, name):
    trainer, ends = build(job, name, job.rows), StepEnds()
    trainer.add_callback(ends)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry][1:]
    return {
        "seconds": (ends.times[-1] - ends.times[0]) / job.steps,
        "tokens": statistics.mean(log["completions/mean_length"] for log in logs) * job.prompts,
        "GiB": peak_gib(),
    }


def learn(job):
    job.steps += 2
    rows = read_prompts(job)[job.prompts :]
    held_out, training = rows[: 2 * job.prompts], rows[2 * job.prompts :]
    with tempfile.TemporaryDirectory() as job.folder:
        trainer = build(job, "axo", training)
        before = trainer.evaluate(held_out)["eval_distill_divergence"]
        trainer.train()
        after = trainer.evaluate(held_out)["eval_distill_divergence"]
    print(f"held-out reverse KL: {before:.4f} before, {after:.4f} after {trainer.state.global_step} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="JSON lines with question and answer")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--shots", type=int, default=0, help="put this many worked rows before each question")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max-completion-length", type=int, default=128)
    parser.add_argument("--max-tokens-per-pass", type=int, help="for axo")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--bf16", action="store_true", help="also on a CPU")
    parser.add_argument("--steps", type=int, default=1, help="timed ones")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=CONTENDERS, default=["trl", "trl-fours"])
    parser.add_argument("--learn", action="store_true")
    job = parser.parse_args(namespace=argparse.Namespace(generations=1))
    if job.learn:
        learn(job)
    else:
        job.rows = read_prompts(job)
        compare(measure, job)


if __name__ == "__main__":
    main()
