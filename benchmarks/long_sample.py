"""Time and peak memory of one LoRA step on one long sample, with the MLP and the norms tiled and whole.

    python benchmarks/long_sample.py --tokens 16384

Each runs once in a fresh process, on seeded random tokens that are all targets. Memory is the peak resident set.
"""

import argparse
import resource
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from processes import in_fresh_process
from training_throughput import SMOL, load_model

from axo_core import AxolotlTrainer, AxolotlTrainingArguments


def measure(name, tokens, tiled):
    if not tiled:
        from axo_kernels import tiles

        tiles._ON_CPU = tokens, tokens
    torch.manual_seed(0)
    model = get_peft_model(load_model(name), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    ids = torch.randint(2, model.config.vocab_size, (tokens,)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        layout = {"sample_packing": True, "max_seq_length": tokens, "per_device_train_batch_size": 1}
        args = AxolotlTrainingArguments(
            folder, use_cpu=True, max_steps=1, save_strategy="no", progress="none", **layout
        )
        data = Dataset.from_list([{"input_ids": ids, "labels": ids}])
        metrics = AxolotlTrainer(model, args, train_dataset=data).train().metrics
    return metrics["train_runtime"], resource.getrusage(resource.RUSAGE_SELF)[2] / 2**20, metrics["train_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--only", choices=["tiled", "whole"])
    options = parser.parse_args()
    for kind in [options.only] if options.only else ["tiled", "whole"]:
        seconds, peak, loss = in_fresh_process(measure, options.model, options.tokens, kind == "tiled")
        print(f"{kind}: {seconds:.1f} s, {peak:.2f} GiB, loss {loss:.6f}", flush=True)


if __name__ == "__main__":
    main()
