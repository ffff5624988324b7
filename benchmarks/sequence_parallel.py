"""Activation memory and attention work of each rank for one long row, against one process.

    python benchmarks/sequence_parallel.py [--tokens 4096] [--degrees 2 4]

It starts CPU processes itself, and counts instead of timing, so the figures do not depend on the machine. Activations
are the bytes that autograd holds after the forward pass, without weights and their gradients. Work is the
floating-point operations of the attention calls that a rank really makes, a causal call counting half. The layers are
SmolLM2-135M's (9 heads, 3 key heads); `ulysses` needs heads that divide, and gets 12 and 4 of the same total size.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig

from axo_core import PackedCollator, enable_packing
from axo_core.batch.sharding import shard_batch
from axo_core.parallel.ranks import Ranks

HEADS = {"allgather": (9, 3), "ulysses": (12, 4)}


class AttentionWork(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            query, key, causal = args[0], args[1], len(args) > 4 and args[4]
            self.operations += 4 * query.numel() * key.shape[2] / (2 if causal else 1)
        return function(*args, **(kwargs or {}))


def measure(model, batch):
    weights, held = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            held[address] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), AttentionWork() as work:
        model.model(**{key: batch[key] for key in ("input_ids", "position_ids", "use_cache", "segments")})
    return sum(held.values()), work.operations


def run_rank(rank, options, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=max(options.degrees), rank=rank)
    batch = PackedCollator()([{"input_ids": torch.arange(options.tokens) % 256}])
    for scheme, (heads, key_heads) in HEADS.items():
        shape = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 256, "num_hidden_layers": options.layers}
        config = LlamaConfig(**shape, num_attention_heads=heads, num_key_value_heads=key_heads)
        model = enable_packing(AutoModelForCausalLM.from_config(config))
        alone = measure(model, batch) if rank == 0 else None
        for degree in options.degrees:
            ranks = [None] * dist.get_world_size()
            dist.all_gather_object(
                ranks,
                measure(
                    model, shard_batch(batch, Ranks(dist.get_rank(), dist.get_world_size(), degree, scheme=scheme))
                ),
            )
            if alone:
                memory, work = zip(*ranks, strict=True)
                print(
                    f"{scheme:10} degree {degree}: activations {max(memory) / 2**20:5.0f} MiB a rank, "
                    f"{max(memory) / alone[0]:.3f}× one process; attention work {max(work) / alone[1]:.3f}× one "
                    f"process, and {max(work) / min(work) - 1:.1%} apart between ranks"
                )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--degrees", type=int, nargs="+", default=[2, 4], choices=[2, 4])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, Path(folder, "store")), nprocs=max(options.degrees))


if __name__ == "__main__":
    main()
