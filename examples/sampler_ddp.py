"""The packer alone, under torch's DistributedDataParallel.

torchrun --nproc-per-node 2 examples/sampler_ddp.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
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


def train(model, optimizer, dataset, tokens, epochs):
    """Yields each step's loss over all ranks."""
    ranks, device = dist.get_world_size(), model.device
    sampler = MultipackBatchSampler(
        lengths=get_dataset_lengths(dataset), batch_max_len=tokens, num_replicas=ranks, rank=dist.get_rank()
    )
    loader = DataLoader(PackedDataset(dataset), batch_sampler=sampler, collate_fn=PackedCollator())
    model = DistributedDataParallel(enable_packing(model)).train()
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            batch = {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
            targets = (batch["shift_labels"] != -100).sum()
            dist.all_reduce(targets)
            loss = model(**batch, num_items_in_batch=targets.clamp(min=1)).loss  # this rank's sum over the global count
            (loss * ranks).backward()  # DDP averages the ranks' gradients, and they must add up
            optimizer.step()
            optimizer.zero_grad()
            loss = loss.detach()
            dist.all_reduce(loss)
            yield loss.item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(Path(__file__).parent / "data" / "chat.jsonl"))
    parser.add_argument("--tokens", type=int, default=1024, help="tokens in a row")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    flags = parser.parse_args(argv)

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    dataset = prepare_dataset(flags.data, AutoTokenizer.from_pretrained(flags.model), max_seq_length=flags.tokens)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.learning_rate)
    for step, loss in enumerate(train(model, optimizer, dataset, flags.tokens, flags.epochs), 1):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
