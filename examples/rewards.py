"""Reward functions, which a config names as in `reward_funcs: examples/rewards.py:starts_with_answer`."""


def starts_with_answer(completions, answer, **_):
    replies = (completion[-1]["content"].strip() for completion in completions)
    return [float(reply.startswith(right)) for reply, right in zip(replies, answer, strict=True)]


def starts_with_digit(completions, **_):
    """Partial credit, which gives a model something to learn from before it is ever right."""
    return [float(completion[-1]["content"].strip()[:1].isdigit()) for completion in completions]
