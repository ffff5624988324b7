"""The peak activations on a device, for each token of one long sample, at Llama-8B's shape with LoRA in bfloat16.

The real trainer takes a step on an emulated device, which computes only the shapes of large tensors and counts every
storage. Attention takes CUDA's flash kernel, whose workspace is not counted. No weights and no GPU are needed.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, models
from transformers import LlamaConfig, PreTrainedTokenizerFast

from axo_core.cli.dry_run import DryRun, install_device

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "dtype": "bfloat16",
}
SETTINGS = ("activation_checkpointing", "activation_offloading")


def save_config(folder, layers):
    LlamaConfig(**LLAMA_8B, num_hidden_layers=layers).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=131_072)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--holders", type=int, default=0, help="also list this many of the largest tensors at the peak")
    args = parser.parse_args()
    hollow, memory = install_device()
    for setting in args.settings:
        with TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            save_config(folder, args.layers)
            given = {"model_name_or_path": folder, "dataset": ["unread"], "use_peft": True, "sample_packing": True}
            run = DryRun(given | {setting: True}, hollow, memory, Path(folder))
            footprint = run.footprint(args.tokens, args.tokens, accumulates=False)
            del run
        per_token, total = footprint.activations / args.tokens / 1e3, sum(footprint) / 2**30
        print(f"{setting:<26}{per_token:8.1f} KB a token{total:8.1f} GiB in all", flush=True)
        for maker, size in sorted(memory.peak_by_maker.items(), key=lambda item: -item[1])[: args.holders]:
            print(f"  {size / args.tokens / 1e3:8.1f} KB a token  {maker}")


if __name__ == "__main__":
    main()
