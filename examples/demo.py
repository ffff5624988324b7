"""Fine-tunes SmolLM2-135M-Instruct with demo.yaml, and shows what changed. Flags are those of `axo train`."""

import sys
from itertools import count
from pathlib import Path

# This comes first, since it keeps quiet the optional libraries that transformers imports.
from axo_core import main  # isort: skip
from transformers import TrainerCallback

HERE = Path(__file__).parent
QUESTION = "What is the capital of Germany?"  # not in the data


class BeforeAndAfter(TrainerCallback):
    def __init__(self):
        self.replies = []

    def on_train_begin(self, args, state, control, model, processing_class, **kwargs):
        self.replies.append(reply(model, processing_class))

    on_train_end = on_train_begin


def reply(model, tokenizer):
    turns = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").to(model.device)
    training = model.training
    tokens = model.eval().generate(**prompt, max_new_tokens=48, do_sample=False, use_cache=True)
    model.train(training)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def unused_folder():
    names = (Path("outputs", "demo" if n == 1 else f"demo-{n}") for n in count(1))
    return next(name for name in names if not name.exists())


if __name__ == "__main__":
    watcher = BeforeAndAfter()
    flags = ["--dataset", HERE / "data" / "chat.jsonl", "--output_dir", unused_folder(), *sys.argv[1:]]
    trainer = main(callbacks=[watcher], argv=[HERE / "demo.yaml", *flags])

    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    print(f"\nQuestion: {QUESTION}")
    for title, loss, text in zip(("Before", "After"), (losses[0], losses[-1]), watcher.replies, strict=True):
        print(f"\n{title} training, evaluation loss {loss:.2f}:")
        print("\n".join(f"    {line}" for line in text.splitlines()))
    folder = trainer.args.output_dir
    print(f"\nThe trained adapter is in {folder}. For a plain model: axo merge {folder} {folder}-merged")
