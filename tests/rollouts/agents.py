"""A tiny model that thinks and calls tools, a scripted environment, and a record of every turn that is sampled."""

from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import torch
from trl.chat_template_utils import qwen3_template

from axo_core.rollouts.engines import OwnEngine
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import make_trainer

_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and KEEPS %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
KEEPING, DROPPING = (_TEMPLATE.replace("KEEPS", rule) for rule in ("true", "loop.last"))
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
ROWS = [{"prompt": [{"role": "user", "content": "Count" + "!" * n}], "start": n} for n in range(4)]
GROUP = 3
SETTINGS = {
    "objective": "grpo",
    "num_generations": GROUP,
    "max_completion_length": 400,
    "max_tool_calling_iterations": 3,
    "per_device_train_batch_size": 2,
    "optim": "sgd",
    "learning_rate": 0.02,
    "lr_scheduler_type": "constant",
    "curriculum_sampling": True,
}


def call(name, arguments="{}"):
    """One token. A template spells it with spaces, so a text that is tokenised again has other tokens."""
    return f'{{"name":"{name}","arguments":{arguments}}}'


ADDITIONS = [call("add", f'{{"n":{n}}}') for n in (1, 2, 30)]


def talker(calls=ADDITIONS, template=KEEPING, family="llama", answers=True, **overrides):
    """A model and its tokenizer. The last token decides which tokens may follow, and the context which of them does."""
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens([*TAGS, *calls])
    if template in (KEEPING, DROPPING):
        tokenizer.response_template = qwen3_template
    letters = list("abc")
    grammar = [
        (["\n"], ["<think>"]),
        (["<think>"], letters),
        (letters, [*letters, "</think>"]),
        (["</think>"], ["<tool_call>", *"?" * answers]),
        (["<tool_call>"], calls),
        (calls, ["</tool_call>"]),
        (["</tool_call>", "?"], ["<|im_end|>"]),
    ]
    model = tiny_model(family, vocab_size=len(tokenizer), max_position_embeddings=2048, **overrides)
    embeddings, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    for weights in (embeddings.T, head.T):
        weights[: len(grammar)] = 0
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data[: len(grammar)] = 0
    for state, sides in enumerate(grammar):
        before, after = ([tokenizer.encode(text)[0] for text in side] for side in sides)
        embeddings[before, state], head[after, state] = 3.0, 3.5
    head[tokenizer.encode("?")[0], 3] *= 0.9
    return model, tokenizer


class Tally:
    def reset(self, start, **_):
        self.total = start
        return f" from {start}"

    def add(self, n: int) -> int:
        """Add to the total.

        Args:
            n: How much.
        """
        if n > 9:
            raise ValueError("too much")
        self.total += n
        return self.total

    def get_reward(self):
        return self.total / 4


def by_tokens(completion_ids, **_):
    return [sum(ids) % 17 / 4 for ids in completion_ids]


def agent_trainer(folder, pair=None, rows=ROWS, parts=None, **options):
    model, tokenizer = pair or talker()
    parts = {"processing_class": tokenizer, "reward_funcs": by_tokens, "environment_factory": Tally, **(parts or {})}
    return make_trainer(folder, model, rows, trainer_options=parts, **SETTINGS | options)


@contextmanager
def recorded_turns():
    """For each prompt's seed and each of its episodes: every turn's context and completion."""
    groups, complete = defaultdict(lambda: defaultdict(list)), OwnEngine.complete

    def recording(engine, requests):
        turns = complete(engine, requests)
        for request, turn in zip(requests, turns, strict=True):
            groups[request.seed][request.number].append((list(request.context), turn.completion))
        return turns

    with mock.patch.object(OwnEngine, "complete", recording):
        yield groups


class Seen:
    """A reward function that keeps its keywords."""

    __name__ = "by_tokens"

    def __init__(self):
        self.calls = []

    def __call__(self, **keywords):
        self.calls.append(keywords)
        return by_tokens(**keywords)


def logprobs(model, context, token_ids):
    logits = model(input_ids=torch.tensor([context + token_ids]), use_cache=False).logits[0, len(context) - 1 : -1]
    return logits.log_softmax(-1)[range(len(token_ids)), token_ids]
