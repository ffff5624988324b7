"""Seconds and peak memory of a GRPO step on episodes with tools, against TRL's GRPOTrainer with the same tool.

    python benchmarks/agents.py

The model is a random Llama whose weights force the form of each turn: a thought of --thought tokens, which differs
between episodes, and then a call. So both contenders play --turns turns after the same system prompt, and sample
equally many tokens. A reply with its headers has --reply-tokens tokens. Each contender runs in a fresh process, and its
first step warms up on a short prompt and is not timed.
"""

import argparse
import statistics

import torch
from datasets import Dataset
from online_rl import StepEnds, common, compare, varied
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from training_throughput import DEVICE, peak_gib
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl.chat_template_utils import qwen2_5_chat_template

CHOICES = 8  # at each token of a thought, and of calls
SHORT_REPLY, HEADERS = 21, 24  # in tokens: a reply's text, and what the template puts around it
CALLS = [f'{{"name":"look_up","arguments":{{"page":{page}}}}}' for page in range(CHOICES)]


def look_up(page: int) -> str:
    """Read a page of the handbook.

    Args:
        page: Its number.
    """
    return (f"Not on page {page}. Go on. " * look_up.characters)[: look_up.characters]


look_up.characters = SHORT_REPLY


def forced_model(job):
    """The first dimensions of the residual stream say where in a turn a token stands, and allow only the next ones."""
    thought = [[f"<{at}.{choice}>" for choice in range(CHOICES)] for at in range(job.thought)]
    stages = [["\n"], *thought, ["<tool_call>"], CALLS, ["</tool_call>"], ["<|im_end|>"]]
    specials = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    core = Tokenizer(
        models.BPE({x: at for at, x in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(specials)
    core.add_tokens([token for stage in stages[1:-1] for token in stage] + ["<tool_response>", "</tool_response>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|pad|>", eos_token="<|im_end|>")
    tokenizer.chat_template = qwen2_5_chat_template

    heads = {"num_attention_heads": job.hidden // 64, "num_key_value_heads": max(1, job.hidden // 192)}
    shape = {"hidden_size": job.hidden, "intermediate_size": job.hidden * 8 // 3, "num_hidden_layers": job.layers}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**heads, **shape, **tokens, max_position_embeddings=8192))
    embeddings, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    embeddings[:, : len(stages)] = head[:, : len(stages)] = 0
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data[: len(stages)] = 0
    ids = [[tokenizer.encode(token)[0] for token in stage] for stage in stages]
    for at in range(len(stages) - 1):
        embeddings[ids[at], at], head[ids[at + 1], at] = 100.0, 30 / job.hidden**0.5
    return model.to(DEVICE), tokenizer


def prompts(job, tokenizer):
    """With the template's description of the tool, the system prompt has --system-tokens tokens."""

    def chat(system, number):
        return [{"role": "system", "content": system}, {"role": "user", "content": f"{number}: which page has it?"}]

    bare = tokenizer.apply_chat_template(chat("", 0)[:1], tools=[look_up])["input_ids"]
    system = ("Follow the handbook. " * job.system_tokens)[: max(0, job.system_tokens - len(bare))]
    rows = [chat("", 0)] * job.prompts + [chat(system, number) for number in range(job.prompts * job.steps)]
    return Dataset.from_dict({"prompt": rows})


def axo(model, tokenizer, data, job):
    from axo_core import AxolotlTrainer, AxolotlTrainingArguments

    order = {"num_train_epochs": 1, "curriculum_sampling": True, "progress": "none"}
    layout = {"per_device_train_batch_size": job.prompts, "max_tool_calling_iterations": job.turns - 1}
    args = AxolotlTrainingArguments(**common(job), **order, **layout, objective="grpo")
    return AxolotlTrainer(
        model, args, train_dataset=data, processing_class=tokenizer, reward_funcs=varied, tools=[look_up]
    )


def trl(model, tokenizer, data, job, micro_batch=None):
    from trl import GRPOConfig, GRPOTrainer

    size = micro_batch or job.generations
    batches = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": job.prompts * job.generations // size,
    }
    plain = {"num_train_epochs": 1, "shuffle_dataset": False, "activation_checkpointing": False}
    args = GRPOConfig(**common(job), **batches, **plain, max_tool_calling_iterations=job.turns - 1)
    return GRPOTrainer(model, varied, args, data, processing_class=tokenizer, tools=[look_up])


CONTENDERS = {"axo": (axo, {}), "trl-groups": (trl, {}), "trl-pairs": (trl, {"micro_batch": 2})}


def measure(job, name):
    build, settings = CONTENDERS[name]
    torch.manual_seed(0)
    look_up.characters = job.reply_tokens - HEADERS
    model, tokenizer = forced_model(job)
    trainer, ends = build(model, tokenizer, prompts(job, tokenizer), job, **settings), StepEnds()
    trainer.add_callback(ends)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "reward" in entry][1:]
    assert all((log["tools/call_frequency"], log["tools/failure_frequency"]) == (job.turns - 1, 0) for log in logs)
    return {
        "seconds": (ends.times[-1] - ends.times[0]) / job.steps,
        "tokens": statistics.mean(log["completions/mean_length"] for log in logs) * job.prompts * job.generations,
        "GiB": peak_gib(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hidden", type=int, default=384, help="a multiple of 192, or 64 or 128")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--system-tokens", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--thought", type=int, default=24)
    parser.add_argument("--reply-tokens", type=int, default=SHORT_REPLY + HEADERS)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--max-completion-length", type=int, default=1024)
    parser.add_argument("--bf16", action="store_true", help="also on a CPU")
    parser.add_argument("--steps", type=int, default=1, help="timed ones")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=CONTENDERS, default=["trl-groups", "trl-pairs"])
    compare(measure, parser.parse_args())


if __name__ == "__main__":
    main()
