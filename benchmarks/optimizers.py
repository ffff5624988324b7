"""Held-out loss of Muon and AdamW on a small Llama trained from scratch, each at several learning rates.

    python benchmarks/optimizers.py --data gsm8k_train.jsonl

Tokens are bytes. Every run has the same start, samples and cosine schedule, and the last 200 rows are held out.
"""

import argparse
import json
import tempfile
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, set_seed

from axo_core import AxolotlTrainer, AxolotlTrainingArguments


def held_out_loss(rows, optim, rate, steps):
    set_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=256, hidden_size=96, intermediate_size=256, num_hidden_layers=3, num_attention_heads=3)
    )
    with tempfile.TemporaryDirectory() as folder:
        layout = {"sample_packing": True, "max_seq_length": 2048, "per_device_train_batch_size": 1}
        schedule = {"max_steps": steps, "warmup_steps": 0.1, "lr_scheduler_type": "cosine", "weight_decay": 0.1}
        quiet = {"save_strategy": "no", "progress": "none"}
        args = AxolotlTrainingArguments(folder, optim=optim, learning_rate=rate, **layout, **schedule, **quiet)
        trainer = AxolotlTrainer(model, args, train_dataset=rows[:-200], eval_dataset=rows[-200:])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return trainer.evaluate()["eval_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines; a row's values are joined into its text")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2, 3e-2, 1e-1])
    options = parser.parse_args()
    texts = ("\n".join(json.loads(line).values()) for line in options.data.read_text().splitlines())
    rows = [{"input_ids": list(text.encode())} for text in texts]
    for optim in ("adamw_torch", "muon"):
        losses = (f"{rate:g}: {held_out_loss(rows, optim, rate, options.steps):.3f}" for rate in options.rates)
        print(optim, *losses, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
