"""Samples a second and peak memory of LoRA on images with a frozen tower, against TRL and the stock Trainer.

    python benchmarks/vision.py --questions 1
    python benchmarks/vision.py --questions 4

The data is the charts of examples/charts.py, with one question or four for each. With four, axo packs trees. Each
contender runs in a fresh process over the same samples, and decodes its images as it trains. Its first step is not
timed. The order reverses from round to round, and a ratio is the median of the rounds' ratios.
"""

import argparse
import json
import runpy
import statistics
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from PIL import Image
from processes import in_fresh_process
from training_throughput import DEVICE, now, peak_gib
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainerCallback, TrainingArguments

LANGUAGE_MODEL = r".*(text_model|language_model)\..*_proj"


def common(job):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    device = {"use_cpu": DEVICE == "cpu", "bf16": DEVICE == "cuda" or job.bf16, "dataloader_num_workers": job.workers}
    return {"output_dir": job.folder, "num_train_epochs": 1, "activation_checkpointing": False, **quiet, **device}


def turns(row):
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
    return [question], [{"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}]


def axo(model, processor, job):
    """A tree's row has room for about as many samples as a batch of the others."""
    from axo_core import AxolotlTrainer, AxolotlTrainingArguments, prepare_dataset

    data, layout = prepare_dataset(job.rows, processor), {"per_device_train_batch_size": job.batch}
    if job.questions > 1:
        trees = {"sample_packing": True, "tree_packing": True, "sample_packing_bin_size": job.batch}
        layout |= {**trees, "max_seq_length": max(data["length"])}
    args = AxolotlTrainingArguments(**common(job), **layout, progress="none")
    return AxolotlTrainer(model, args, train_dataset=data, processing_class=processor)


def stock(model, processor, job, micro_batch=None):
    def collate(rows):
        texts = [processor.apply_chat_template([*prompt, *answer]) for prompt, answer in map(turns, rows)]
        asked = [processor.apply_chat_template(turns(row)[0], add_generation_prompt=True) for row in rows]
        images = [[Image.open(row["image"])] for row in rows]
        batch = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
        answers = [
            len(processor.tokenizer.tokenize(text[len(start) :])) for text, start in zip(texts, asked, strict=True)
        ]
        to_end = batch["attention_mask"].flip(1).cumsum(1).flip(1)
        is_answer = (to_end > 0) & (to_end <= torch.tensor(answers)[:, None])
        return {**batch, "labels": batch["input_ids"].where(is_answer, -100)}

    args = TrainingArguments(**common(job), **batches(job, micro_batch), remove_unused_columns=False)
    return Trainer(model, args, collate, job.rows)


def trl(model, processor, job, micro_batch=None):
    from datasets import Image as ImageFeature
    from trl import SFTConfig, SFTTrainer

    rows = [{"image": row["image"], **dict(zip(("prompt", "completion"), turns(row), strict=True))} for row in job.rows]
    data = Dataset.from_list(rows).cast_column("image", ImageFeature())
    args = SFTConfig(**common(job), **batches(job, micro_batch), max_length=None)
    return SFTTrainer(model, args, train_dataset=data, processing_class=processor)


def batches(job, micro_batch):
    size = micro_batch or job.batch
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": job.batch // size}


CONTENDERS = {
    "axo": (axo, {}),
    "trl": (trl, {}),
    "stock": (stock, {}),
    "trl-pairs": (trl, {"micro_batch": 2}),  # which may suit a CPU's caches, and takes less memory
    "stock-pairs": (stock, {"micro_batch": 2}),
}


class StepEnds(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(now())


def measure(job, name):
    """Run one contender in this process."""
    build, settings = CONTENDERS[name]
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, target_modules=LANGUAGE_MODEL, task_type="CAUSAL_LM"))
    processor = AutoProcessor.from_pretrained(job.model, **json.loads(job.processor_kwargs))
    trainer, ends = build(model, processor, job, **settings), StepEnds()
    trainer.add_callback(ends)
    trainer.train()
    if len(ends.times) != job.steps + 1:
        raise RuntimeError(
            f"{name} took {len(ends.times)} steps and not {job.steps + 1}, so its time is not comparable."
        )
    return {"samples": job.steps * job.batch / (ends.times[-1] - ends.times[0]), "GiB": peak_gib()}


def chart_rows(job, folder):
    """With one question for each chart, the four kinds take turns."""
    charts = (job.steps + 1) * job.batch // job.questions
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "charts.py"))["draw"](folder, "train", charts)
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    rows = rows if job.questions == 4 else [rows[4 * chart + chart % 4] for chart in range(charts)]
    return [row | {"image": str(folder / row["image"])} for row in rows]


def report(results):
    columns = {
        "samples a second": lambda run, _: run["samples"],
        "axo is ×": lambda run, ours: ours["samples"] / run["samples"],
        "peak GiB": lambda run, _: run["GiB"],
        "axo takes ×": lambda run, ours: ours["GiB"] / run["GiB"],
    }
    print(f"\n{'':14}" + "".join(f"{title:>18}" for title in columns))
    for name, runs in results.items():
        medians = (statistics.median(map(value, runs, results["axo"])) for value in columns.values())
        print(f"{name:14}" + "".join(f"{median:>18.2f}" for median in medians))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--processor-kwargs", default='{"do_image_splitting": false, "size": {"longest_edge": 512}}')
    parser.add_argument("--questions", type=int, choices=[1, 4], default=1, help="for each image")
    parser.add_argument("--batch", type=int, default=8, help="samples in a step, a multiple of 4")
    parser.add_argument("--bf16", action="store_true", help="also on a CPU")
    parser.add_argument("--workers", type=int, default=0, help="of each loader")
    parser.add_argument("--steps", type=int, default=2, help="timed ones")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=CONTENDERS, default=["trl", "stock"])
    job = parser.parse_args()
    results = {name: [] for name in ["axo", *job.against]}
    with tempfile.TemporaryDirectory() as charts:
        job.rows = chart_rows(job, Path(charts))
        for number in range(job.rounds):
            for name in list(results)[:: -1 if number % 2 else 1]:
                with tempfile.TemporaryDirectory() as job.folder:
                    results[name].append(in_fresh_process(measure, job, name))
                print(f"round {number + 1}, {name}: {results[name][-1]}", flush=True)
    report(results)


if __name__ == "__main__":
    main()
