"""Records with images, and what the processor and the model make of each alone. It shares no code with the package."""

import torch

from tests import reference
from tests.sweep.image_families import picture

WIDE, TALL, SQUARE, OTHER = picture(64, 32), picture(32, 48), picture(32, 32), picture(64, 32, seed=1)


def user(*parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": "user", "content": content}


def said(text):
    return {"role": "assistant", "content": text}


CHATS = [
    [user(WIDE, "and", TALL, "Which?"), said("The first."), user("And this?", SQUARE), said("No.")],
    [user("No picture here."), said("Right.")],
    [user(WIDE, "What is it?"), said("Noise.")],
    [user(WIDE, "What is in it?"), said("Dots.")],
    [user(OTHER, "What is it?"), said("Noise.")],
]
RECORDS = [{"messages": chat} for chat in CHATS]


def images_in(chat):
    parts = (part for turn in chat if not isinstance(turn["content"], str) for part in turn["content"])
    return [part["image"] for part in parts if part["type"] == "image"]


def inputs_of(processor, chat, asks=False):
    text = processor.tokenizer.apply_chat_template(
        chat, chat_template=processor.chat_template, tokenize=False, add_generation_prompt=asks
    )
    images, options = images_in(chat), {"add_special_tokens": False, "return_tensors": "pt"}
    if not images:  # which some processors refuse
        return dict(processor.tokenizer([text], return_token_type_ids=False, **options))
    return dict(processor(text=[text], images=[images] if len(images) > 1 else images, **options))


def is_answer(processor, ids):
    """For each token: whether it follows an assistant's header, up to the end of that turn."""
    tokenizer = processor.tokenizer
    header, found, is_inside = tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False), [], False
    for at, token in enumerate(ids):
        is_inside = is_inside or ids[max(0, at - len(header)) : at] == header
        found.append(is_inside)
        is_inside = is_inside and token != tokenizer.eos_token_id
    return torch.tensor(found)


def logprobs(model, inputs):
    """Of each token but the first."""
    wide = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    logits = model(**wide, use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]


def answer_logprobs(processor, chats):
    """A function from a model to each chat's answers' log-probabilities. The processor runs now, in float32."""
    inputs = [inputs_of(processor, chat) for chat in chats]
    masks = [is_answer(processor, each["input_ids"][0].tolist())[1:] for each in inputs]
    return lambda model: [logprobs(model, each)[mask] for each, mask in zip(inputs, masks, strict=True)]


def mean_loss(processor, chats):
    of_model = answer_logprobs(processor, chats)
    return lambda model: -torch.cat(of_model(model)).mean()


def expected_gradients(model, loss_of):
    alone = reference.reference_copy(model).train()
    with reference.only_float64():
        return reference.gradients(alone, loss_of(alone))
