"""Two costs of a step that must stay small: many short groups in one row, and the checks that a model is unchanged.

python benchmarks/step_overheads.py groups
python benchmarks/step_overheads.py checks
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, TrainerCallback

from axo_core import AxolotlTrainer, AxolotlTrainingArguments
from axo_core.model.watch import ProbedState, Snapshot

_VOCABULARY = 264


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.ends.append(time.perf_counter())


def median_step(
    model: nn.Module,
    rows: list[dict[str, object]],
    steps: int,
    callbacks: Sequence[TrainerCallback] = (),
    **options: object,
) -> float:
    """Seconds, with all `rows` in each step. The first step is left out."""
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "progress": "none", "logging_steps": 1000}
        packed = {"sample_packing": True, "per_device_train_batch_size": 1, "max_seq_length": 65_536}
        args = AxolotlTrainingArguments(folder, max_steps=steps + 1, **quiet, **packed, **options)
        AxolotlTrainer(model, args, train_dataset=Dataset.from_list(rows), callbacks=[clock, *callbacks]).train()
    return statistics.median(end - start for start, end in pairwise(clock.ends))


def groups_of(count: int, responses: int, prompt: int, response: int) -> list[dict[str, object]]:
    rng = random.Random(0)

    def tokens(length: int) -> list[int]:
        return [rng.randrange(3, _VOCABULARY) for _ in range(length)]

    return [
        {
            "prompt_ids": tokens(prompt),
            "response_ids": [tokens(response) for _ in range(responses)],
            "scores": list(range(responses)),
        }
        for _ in range(count)
    ]


def many_groups(steps: int) -> None:
    def step(rows: list[dict[str, object]], **options: object) -> float:
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=_VOCABULARY, **sizes))
        return median_step(model, rows, steps, **options)

    for trees in (False, True):
        few, many = (step(groups_of(count, 2, 8, 8), objective="simpo", tree_packing=trees) for count in (200, 2000))
        print(f"SimPO, tree_packing={trees}: 200 pairs {few:.3f} s, 2,000 pairs {many:.3f} s, {many / few:.1f}×")


def checks(name: str, steps: int) -> None:
    spent: list[float] = []

    def timed(method: Callable[..., object]) -> Callable[..., object]:
        def run(*args: object) -> object:
            start, earlier = time.perf_counter(), len(spent)
            result = method(*args)
            spent[earlier:] = [time.perf_counter() - start]  # in place of the checks inside this one
            return result

        return run

    for owner, method in ((ProbedState, "change"), (ProbedState, "head_has_changed"), (Snapshot, "is_current")):
        setattr(owner, method, timed(getattr(owner, method)))

    class Restart(TrainerCallback):
        def on_step_end(self, args: object, state: object, *more: object, **kwargs: object) -> None:
            by_step.append(sum(spent))
            spent.clear()

    for objective in ("sft", "dpo"):
        by_step: list[float] = []
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), LoraConfig(target_modules="all-linear"))
        rows = groups_of(2, 2, 64, 96)
        if objective == "sft":
            rows = [
                {"input_ids": row["prompt_ids"] + [token for ids in row["response_ids"] for token in ids]}
                for row in rows
            ]
        step = median_step(model.float(), rows, steps, [Restart()], objective=objective)
        cost = statistics.median(by_step[1:])
        print(
            f"{objective} with LoRA: the checks take {cost * 1e3:.2f} ms of a step of {step:.2f} s, {cost / step:.3%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["groups", "checks"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    chosen = parser.parse_args()
    many_groups(chosen.steps) if chosen.what == "groups" else checks(chosen.model, chosen.steps)
