"""Tiny real models, a tokenizer and token data, all built without a download."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB = 264
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_COMMON = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_FAMILY = {
    "mistral": {"sliding_window": 4},
    "gemma2": {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "qwen3": {"head_dim": 8},
}


def tiny_config(family="llama", **overrides):
    shape = _GPT2 if family == "gpt2" else _DECODER
    return AutoConfig.for_model(family, **{**_COMMON, **shape, **_FAMILY.get(family, {}), **overrides})


def tiny_model(family="llama", seed=0, attn_implementation=None, **overrides):
    """A two-layer causal model of any `model_type`, with the same weights for the same seed."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = tiny_config(family, **overrides)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation)


def tiny_tokenizer(chat_template=CHATML):
    """One token a byte. Ids 0, 1 and 2 are <|pad|>, <|im_start|> and <|im_end|> (the end token)."""
    specials = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    vocab = {token: i for i, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|pad|>", eos_token="<|im_end|>")
    tokenizer.chat_template = chat_template
    return tokenizer


def token_rows(lengths, seed=0):
    """Random samples of these lengths, each with an untrained prompt of up to half its tokens."""
    rng = random.Random(seed)
    rows = []
    for length in lengths:
        ids = [rng.randrange(3, VOCAB) for _ in range(length)]
        prompt = rng.randint(0, length // 2)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def pair_rows(shapes, seed=0):
    """Random preference pairs, one for each (prompt, chosen, rejected) triple of lengths."""
    rng = random.Random(seed)
    rows = []
    for shape in shapes:
        prompt, chosen, rejected = ([rng.randrange(3, VOCAB) for _ in range(n)] for n in shape)
        rows.append(
            {
                "input_ids": prompt + chosen,
                "labels": [-100] * len(prompt) + chosen,
                "rejected_input_ids": prompt + rejected,
                "rejected_labels": [-100] * len(prompt) + rejected,
            }
        )
    return rows


def group_rows(shapes, seed=0):
    """Random scored groups, one for each (prompt, response, response, ...) tuple of lengths."""
    rng = random.Random(seed)
    rows = []
    for shape in shapes:
        prompt, *responses = ([rng.randrange(3, VOCAB) for _ in range(n)] for n in shape)
        rows.append({"prompt_ids": prompt, "response_ids": responses, "scores": [rng.random() for _ in responses]})
    return rows
