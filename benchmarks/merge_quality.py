"""How much of a LoRA and of a QLoRA run survives `axo merge`.

    python benchmarks/merge_quality.py

Each run trains on examples/data/chat.jsonl with `axo train` and is merged. A process that imports only torch and
transformers then measures the merged model on held-out conversations: its loss, and whether it ends its turn.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
RUNS = {"LoRA": "demo.yaml", "QLoRA": "qlora.yaml"}
HELD_OUT = 12
ASKED = 4


def measure(folder, data):
    """The mean loss of the last replies, and how many generated replies end by themselves."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = targets = stopped = 0
    for number, line in enumerate(data.read_text().splitlines()):
        *asked, reply = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        start = prompt["input_ids"].shape[1]
        ids = tokenizer.apply_chat_template([*asked, reply], return_tensors="pt")["input_ids"][0]
        ids = ids[: ids.tolist().index(tokenizer.eos_token_id, start) + 1]
        with torch.no_grad():
            logits = model(ids[None]).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits.double(), ids[start:], reduction="sum").item()
        targets += len(logits)
        if number < ASKED:
            generated = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0, start:]
            stopped += generated[-1].item() == tokenizer.eos_token_id
            print(f"{folder.name}: {asked[-1]['content']} {tokenizer.decode(generated)!r}", file=sys.stderr)
    assert not {"axo_core", "axo_kernels"} & set(sys.modules)
    return total / targets, stopped


def train_and_merge(name, work, flags):
    """The evaluation loss before and after training."""
    import axo_core
    from axo_core.cli.entry import run

    data = ["--dataset", work / "train.jsonl", "--eval_dataset", work / "test.jsonl", "--eval_fraction", "null"]
    output = ["--output_dir", work / name, "--run_store", "none", "--save_strategy", "no"]
    trainer = axo_core.main(argv=[EXAMPLES / RUNS[name], *data, "--train_on", "last", *output, *flags])
    if status := run(["merge", str(work / name), str(work / f"{name}-merged")]):
        raise SystemExit(status)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return losses[0], losses[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], epilog="Other flags go to `axo train`.")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options, flags = parser.parse_known_args()
    if work := options.measure:
        print(json.dumps({name: measure(work / f"{name}-merged", work / "test.jsonl") for name in RUNS}))
        return

    rows = (EXAMPLES / "data" / "chat.jsonl").read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        (work / "train.jsonl").write_text("".join(rows[HELD_OUT:]))
        (work / "test.jsonl").write_text("".join(rows[:HELD_OUT]))
        losses = {name: train_and_merge(name, work, flags) for name in RUNS}
        plain = subprocess.run([sys.executable, __file__, "--measure", work], check=True, stdout=subprocess.PIPE)

    print("\n| run | loss before | trained | merged | gain kept | replies that end |\n|---|---|---|---|---|---|")
    for name, (merged, stopped) in json.loads(plain.stdout.splitlines()[-1]).items():
        before, trained = losses[name]
        kept = (before - merged) / (before - trained)
        print(f"| {name} | {before:.4f} | {trained:.4f} | {merged:.4f} | {kept:.1%} | {stopped} of {ASKED} |")


if __name__ == "__main__":
    main()
