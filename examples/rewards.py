"""A reward function for `reward_funcs: examples/rewards.py:share_of_digits`."""


def share_of_digits(completions, **_):
    """Partial credit for a reply that is mostly a number, so that a model can learn before it is ever exactly right."""
    texts = [completion[-1]["content"].strip() for completion in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]
