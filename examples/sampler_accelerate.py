"""The packer alone, under accelerate.

accelerate launch examples/sampler_accelerate.py
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from axo_core import (
    MultipackBatchSampler,
    PackedCollator,
    PackedDataset,
    enable_packing,
    get_dataset_lengths,
    prepare_dataset,
)


def train(accelerator, model, optimizer, dataset, tokens, epochs):
    """Yields each step's loss over all ranks."""
    ranks, rank = accelerator.num_processes, accelerator.process_index
    sampler = MultipackBatchSampler(
        lengths=get_dataset_lengths(dataset), batch_max_len=tokens, num_replicas=ranks, rank=rank
    )
    loader = DataLoader(PackedDataset(dataset), batch_sampler=sampler, collate_fn=PackedCollator())
    # The loader is left out: it is sharded already, and `prepare` would shard it again.
    model, optimizer = accelerator.prepare(enable_packing(model).train(), optimizer)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            batch = send_to_device(batch, accelerator.device)
            targets = accelerator.reduce((batch["shift_labels"] != -100).sum(), "sum")
            loss = model(**batch, num_items_in_batch=targets.clamp(min=1)).loss  # this rank's sum over the global count
            accelerator.backward(loss * ranks)  # the ranks' gradients are averaged, and they must add up
            optimizer.step()
            optimizer.zero_grad()
            yield accelerator.reduce(loss.detach(), "sum").item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(Path(__file__).parent / "data" / "chat.jsonl"))
    parser.add_argument("--tokens", type=int, default=1024, help="tokens in a row")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    flags = parser.parse_args(argv)

    accelerator = Accelerator(cpu=not torch.accelerator.is_available())
    dataset = prepare_dataset(flags.data, AutoTokenizer.from_pretrained(flags.model), max_seq_length=flags.tokens)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32).to(accelerator.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.learning_rate)
    for step, loss in enumerate(train(accelerator, model, optimizer, dataset, flags.tokens, flags.epochs), 1):
        accelerator.print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
