"""Sampling with `axo_core.generate` against transformers' `generate`, each in fresh processes that take turns.

python benchmarks/sampling.py gsm8k_train.jsonl
python benchmarks/sampling.py gsm8k_train.jsonl --shots 4

Both stop at the model's own stop token. Their random numbers differ, so the comparison is of tokens a second.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from processes import in_fresh_process
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase


def load_model(options: argparse.Namespace) -> PeftModel:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, adapter).to(options.device).eval()


def read_prompts(tokenizer: PreTrainedTokenizerBase, options: argparse.Namespace) -> list[list[int]]:
    """The file's first problems are the questions, and its last ones are the shots before each."""
    rows = [json.loads(line) for line in options.dataset.read_text().splitlines()]
    shots = []
    for row in rows[len(rows) - options.shots :]:
        shots += [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    chats = [[*shots, {"role": "user", "content": row["question"]}] for row in rows[: options.prompts]]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def with_axo(model: PeftModel, prompts: list[list[int]], copies: int, limit: int) -> int:
    from axo_core import generate  # here, so that the other contender's process has none of our code

    groups = generate(model, prompts, num_generations=copies, max_new_tokens=limit)
    return sum(len(completion.token_ids) for group in groups for completion in group)


def with_transformers(model: PeftModel, prompts: list[list[int]], copies: int, limit: int) -> int:
    width = max(map(len, prompts))
    token_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    sampling = {"do_sample": True, "temperature": 1.0, "top_p": 1.0, "top_k": 0, "num_return_sequences": copies}
    output = model.generate(input_ids=token_ids, attention_mask=mask, max_new_tokens=limit, **sampling)
    is_stop = torch.isin(output[:, width:].cpu(), torch.tensor(model.generation_config.eos_token_id)).long()
    stops_before = is_stop.cumsum(1) - is_stop
    return int((stops_before == 0).sum())


CONTENDERS = {"axo_core": with_axo, "transformers": with_transformers}


def measure(name: str, options: argparse.Namespace) -> tuple[int, float]:
    """Tokens and seconds. A short call goes first, so that neither pays for what it does only once."""
    model = load_model(options)
    prompts = read_prompts(AutoTokenizer.from_pretrained(options.model), options)
    CONTENDERS[name](model, [prompts[0][-8:]], 2, 2)
    start = time.perf_counter()
    tokens = CONTENDERS[name](model, prompts, options.generations, options.tokens)
    return tokens, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path, help="JSON lines with `question` and `answer`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(options.rounds):
        for name in CONTENDERS:
            tokens, seconds = in_fresh_process(measure, name, options)
            rates[name].append(tokens / seconds)
            print(f"{name}: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:.1f} a second", flush=True)
    ours, theirs = (statistics.median(each) for each in rates.values())
    print(f"axo_core samples {ours / theirs:.2f} times as fast, by the medians of {options.rounds} rounds")


if __name__ == "__main__":
    main()
