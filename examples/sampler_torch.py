"""The packer alone, in a plain torch loop.

python examples/sampler_torch.py
"""

import argparse
from pathlib import Path

import torch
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
    """Yields each step's loss."""
    sampler = MultipackBatchSampler(lengths=get_dataset_lengths(dataset), batch_max_len=tokens)
    loader = DataLoader(PackedDataset(dataset), batch_sampler=sampler, collate_fn=PackedCollator())
    enable_packing(model).train()
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            batch = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()}
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(Path(__file__).parent / "data" / "chat.jsonl"))
    parser.add_argument("--tokens", type=int, default=1024, help="tokens in a row")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    flags = parser.parse_args(argv)

    dataset = prepare_dataset(flags.data, AutoTokenizer.from_pretrained(flags.model), max_seq_length=flags.tokens)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.learning_rate)
    for step, loss in enumerate(train(model, optimizer, dataset, flags.tokens, flags.epochs), 1):
        print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
