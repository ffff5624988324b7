"""Chat templates in the styles of the common model families, and tokenizers whose tokens span several characters.

Each template has generation markers around exactly what should be trained. transformers' own assistant mask, which
shares no code with this package, is then the reference for the same template without them.
"""

import re
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|body|>", "<|eot|>", "<|eom|>", "<|return|>"]
SPECIALS += ["<turn>", "<end_of_turn>", "[INST]", "[/INST]"]
WORDS = [
    "the",
    "cat",
    "sat",
    "assistant",
    "user",
    "model",
    "naïve",
    "日本語",
    "🙂",
    "42",
    "3.5",
    "\n",
    "\n\n",
    " ",
    ":",
]


def _trained(expression):
    return "{% generation %}{{ " + expression + " }}{% endgeneration %}"


def _turns(assistant, other, prompt, before=""):
    return (
        f"{before}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{other}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {prompt} }}}}{{% endif %}}"
    )


_IM_OPEN, _NEWLINE = r"{{ '<|im_start|>assistant\n' }}", r"{{ '\n' }}"
_IM_OTHER, _IM_PROMPT = (
    r"{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}",
    r"'<|im_start|>assistant\n'",
)
_HEAD = r"{{ '<|head|>' + m.role + '<|body|>\n\n' }}"
_SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
_LAST_USER = (
    "{% set ns = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.user = loop.index0 %}{% endif %}{% endfor %}"
)
_CALLS = r"{% for call in m.tool_calls or [] %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}"
_TOOLS = r"{% if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}"

MARKED = {
    # Adds a system prompt of its own where there is none.
    "chatml": _turns(
        _IM_OPEN + _trained("m.content + '<|im_end|>'") + _NEWLINE,
        _IM_OTHER,
        _IM_PROMPT,
        r"{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }}{% endif %}",
    ),
    # Writes the start token, trims, and ends turns with a token other than eos_token.
    "llama": _turns(
        _HEAD + _trained("m.content | trim + '<|eot|>'"),
        _HEAD + "{{ m.content | trim }}<|eot|>",
        r"'<|head|>assistant<|body|>\n\n'",
        "{{ bos_token }}",
    ),
    # Renames the assistant, and folds the system prompt into the first user turn.
    "gemma": _turns(
        r"{{ '<turn>model\n' }}" + _trained("m.content | trim + '<end_of_turn>'") + _NEWLINE,
        r"{% if m.role == 'user' %}{{ '<turn>user\n' + (system + '\n\n' if system and loop.index == 2 else '') }}"
        r"{{ m.content | trim + '<end_of_turn>\n' }}{% endif %}",
        r"'<turn>model\n'",
        "{{ bos_token }}" + _SYSTEM,
    ),
    # Has no generation prompt, and moves the system prompt to the last user turn: no prefix of it is stable.
    "mistral": _turns(
        _trained("' ' + m.content | trim + eos_token"),
        r"{% if m.role == 'user' %}{{ '[INST] ' + (system + '\n\n' if system and loop.index0 == ns.user else '') }}"
        "{{ m.content }}[/INST]{% endif %}",
        "''",
        "{{ bos_token }}" + _SYSTEM + _LAST_USER,
    ),
    # Puts an empty thought before the last answer, and ends it with a token of its own.
    "last turn differs": _turns(
        _IM_OPEN
        + _trained(
            r"('<think>\n\n</think>\n\n' if loop.last else '') + m.content"
            " + ('<|return|>' if loop.last else '<|im_end|>')"
        )
        + r"{{ '\n' if not loop.last }}",
        _IM_OTHER,
        _IM_PROMPT,
    ),
    # Ends a turn that calls a tool with a token of its own.
    "tools": _turns(
        _IM_OPEN
        + "{% generation %}{{ m.content }}"
        + _CALLS
        + "{{ '<|eom|>' if m.tool_calls else '<|im_end|>' }}{% endgeneration %}"
        + _NEWLINE,
        _IM_OTHER,
        _IM_PROMPT,
        _TOOLS,
    ),
}
BARE = {name: re.sub(r"{% (end)?generation %}", "", template) for name, template in MARKED.items()}

# Keeps the reasoning of the last turn only, and opens a thought in its generation prompt.
REASONING = _turns(
    r"{% set thought, _, answer = m.content.rpartition('</think>') %}"
    r"{% set thought = m.reasoning_content or thought.replace('<think>', '').strip() %}"
    + _IM_OPEN
    + r"{{ '<think>\n' + thought + '\n</think>\n\n' if loop.last }}{{ answer.strip() }}"
    + _CALLS
    + r"{{ '<|im_end|>\n' }}",
    _IM_OTHER,
    r"'<|im_start|>assistant\n<think>\n'",
    _TOOLS,
)


def merging_tokenizer(kind="bytes", chat_template=None):
    """Adds a start token to plain text. "bytes" is in the style of GPT-2, and "spaces" in that of SentencePiece."""
    core = Tokenizer.from_str(_core(kind))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


@cache
def _core(kind):
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(32, 127)]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([f"{a} {b}" for a in WORDS for b in WORDS], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return core.to_str()


def turns(*texts):
    """A user and the assistant, in turn."""
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def trained(tokenizer, row, side=""):
    """Each run of trained tokens, as text. Checks on the way that a label is its position's own token."""
    runs = [[]]
    for token, label in zip(row[f"{side}input_ids"], row[f"{side}labels"], strict=True):
        assert label in (token, -100)
        if label == token:
            runs[-1].append(token)
        elif runs[-1]:
            runs.append([])
    return [tokenizer.decode(run) for run in runs if run]
