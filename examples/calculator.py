"""Trains a model by GRPO to answer sums with the help of a calculator.

python examples/calculator.py --model Qwen/Qwen3-0.6B --output_dir outputs/calculator
"""

import argparse
import random
import re
from typing import Literal

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from axo_core import AxolotlTrainer, AxolotlTrainingArguments


def calculate(a: int, operator: Literal["+", "-", "*"], b: int) -> int:
    """Add, subtract or multiply two whole numbers.

    Args:
        a: The first number.
        operator: What to do with them.
        b: The second number.
    """
    a, b = int(a), int(b)  # the model may pass anything, and an exception becomes the reply
    return {"+": a + b, "-": a - b, "*": a * b}[operator]


def correct(completions, answer, **_):
    """1 if the episode ends with the assistant's turn, and the last number in that is the answer."""
    rewards = []
    for turns, expected in zip(completions, answer, strict=True):
        text = turns[-1]["content"] if turns[-1]["role"] == "assistant" else ""
        rewards.append(float(re.findall(r"\d+", text.replace(",", ""))[-1:] == [expected]))
    return rewards


def questions(count):
    rng, rows = random.Random(0), []
    for _ in range(count):
        a, b, c = (rng.randrange(100, 10_000) for _ in range(3))
        rows.append({"prompt": f"What is {a} * {b} + {c}? End your reply with the number.", "answer": str(a * b + c)})
    return Dataset.from_list(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="one whose chat template has tools")
    parser.add_argument("--output_dir", default="outputs/calculator")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model)
    args = AxolotlTrainingArguments(
        options.output_dir,
        objective="grpo",
        num_generations=8,
        max_completion_length=768,
        max_tool_calling_iterations=4,
        per_device_train_batch_size=2,
        max_tokens_per_pass=8192,
        learning_rate=1e-5,
        max_steps=options.steps,
        logging_steps=1,
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = AxolotlTrainer(
        get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")),
        args,
        train_dataset=questions(400),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        reward_funcs=correct,
        tools=[calculate],
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
