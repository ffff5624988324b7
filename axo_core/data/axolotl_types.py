"""Axolotl's dataset types that put a record in words of their own, before a trainer tokenises it."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from string import Formatter
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from axo_core.data.axolotl_chats import Chats
from axo_core.data.chat.template import start_ids
from axo_core.data.example import NewRow, Row
from axo_core.data.summary import UnusableRow, excerpt

Rewriter = Callable[[Row, PreTrainedTokenizerBase], NewRow]


class _Wording(NamedTuple):
    header: str
    end: str
    after_turn: str

    def prompt(self, record: Row, question: object) -> str:
        turns = [("system", record["system"])] if record.get("system") else []
        texts = (self.header.format(role) + f"{text}{self.end}" for role, text in (*turns, ("user", question)))
        return "".join(text + self.after_turn for text in texts) + self.header.format("assistant")


_WORDINGS = {
    "chatml": _Wording("<|im_start|>{}\n", "<|im_end|>", "\n"),
    "llama3": _Wording("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", ""),
}
# The columns that may hold the question, in each variant of a wording.
_QUESTIONS = {"intel": ["question"], "prompt_pairs": ["prompt"], "ultra": ["prompt"]}
_PAIR_QUESTIONS = _QUESTIONS | {"icr": ["input"], "default": ["prompt", "input", "question", "instruction"]}
_KTO_QUESTIONS = _QUESTIONS | {"argilla": ["instruction"]}
# Stanford Alpaca's prompt, which models that were trained on it expect letter for letter.
_ALPACA_TASK = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{{instruction}}\n\n{}### Response:\n"
)
_OWN_INSTRUCTIONS = {
    "system_prompt": "",
    "field_system": "system",
    "field_instruction": "instruction",
    "field_input": "input",
    "field_output": "output",
    "format": "{instruction} {input} ",
    "no_input_format": "{instruction} ",
    "system_format": "{system}",
}
_ALPACA = _OWN_INSTRUCTIONS | {
    "field_system": "",
    "format": _ALPACA_TASK.format(", paired with an input that provides further context", "### Input:\n{input}\n\n"),
    "no_input_format": _ALPACA_TASK.format("", ""),
}
_ANSWERS = {"dpo": ("chosen", "rejected"), "cpo": ("chosen", "rejected"), "kto": ("completion",)}
CHAT_OPTIONS = [each.name for each in fields(Chats)]
# The types whose columns a source may name, each with the fields that it reads and their usual columns.
NAMED_COLUMNS = {
    "chat_template": {"messages": "messages"},
    "completion": {"text": "text"},
    "chat_template.default": {"prompt": "messages", "chosen": "chosen", "rejected": "rejected"},
    "chat_template.argilla_chat": {"chosen": "chosen", "rejected": "rejected"},
}


def rewriter(kind: object, trainer: str, options: Row, variables: Mapping[str, object]) -> Rewriter:
    """What Axolotl does to a record of this `type` before `trainer` gets it. A mapping is a type of the user's own."""
    if trainer not in _ANSWERS:
        return _of_type(kind, trainer, options, variables)
    others = {name: value for name, value in options.items() if name != "max_text_tokens"}
    return partial(_preference, _of_type(kind, trainer, others, variables), trainer, options.get("max_text_tokens"))


def _of_type(kind: object, trainer: str, options: Row, variables: Mapping[str, object]) -> Rewriter:
    known = ["max_document_tokens"] if kind == "completion" else CHAT_OPTIONS if str(kind) in NAMED_COLUMNS else []
    for name in options.keys() - known:
        raise ValueError(f"the type {excerpt(kind)} has no option {excerpt(name)}")
    if trainer == "sft" and kind == "chat_template":
        return partial(Chats(**options).sample, variables)
    if trainer == "sft" and kind == "completion":
        return partial(_document, options.get("max_document_tokens"))
    if trainer in ("dpo", "cpo") and kind in ("chat_template.default", "chat_template.argilla_chat"):
        return partial(Chats(**options).pair, kind == "chat_template.argilla_chat")
    if trainer == "sft" and kind == "alpaca":
        return partial(_instruction, _ALPACA)
    if trainer == "sft" and isinstance(kind, Mapping):
        return partial(_instruction, _own_type(kind, _OWN_INSTRUCTIONS))
    if trainer == "reward" and kind == "bradley_terry.chat_template":
        return _compared_chats
    answers = _ANSWERS.get(trainer)
    if answers and isinstance(kind, Mapping):
        defaults = {f"field_{name}": name for name in ("prompt", "system", "label", *answers)}
        defaults |= {f"{name}_format": f"{{{name}}}" for name in ("prompt", *answers)}
        return partial(_own_preference, _own_type({key: x for key, x in kind.items() if x}, defaults), trainer)
    if answers and kind in ("passthrough", "passthrough.default"):
        return lambda record, _: dict(record)
    name, _, variant = str(kind).partition(".")
    questions = (_KTO_QUESTIONS if trainer == "kto" else _PAIR_QUESTIONS).get(variant or "default")
    if answers and questions and name in _WORDINGS:
        return partial(_worded, _WORDINGS[name], questions, answers, variant == "ultra" and trainer != "kto")
    raise ValueError(f"Axolotl's type {excerpt(kind)} is not known for {trainer}")


def _own_type(given: Row, defaults: dict[str, str]) -> dict[str, str]:
    for key, value in given.items():
        if key not in defaults or not isinstance(value, str):
            raise ValueError(f"a type's keys are {', '.join(defaults)}, each with a text, and this has {excerpt(key)}")
        fields = [field for _, field, _, _ in Formatter().parse(value)] if key.endswith("format") else []
        if not all(field is None or field.isidentifier() for field in fields):  # a config must not reach attributes
            raise ValueError(f"a type's {key} may hold only plain names in braces, and is {excerpt(value)}")
    return defaults | dict(given)


def _instruction(kind: dict[str, str], record: Row, tokenizer: PreTrainedTokenizerBase) -> NewRow:
    """The prompt and the answer are tokenised apart."""
    system = record.get(kind["field_system"], kind["system_prompt"])
    values = {"instruction": record[kind["field_instruction"]], "input": record.get(kind["field_input"])}
    prompt = kind["system_format"].format(system=system) if system else ""
    prompt += kind["format" if values["input"] else "no_input_format"].format(**values)
    prompt_ids, text = tokenizer.encode(prompt, verbose=False), record[kind["field_output"]]
    answer = tokenizer.encode(text, verbose=False) if text else []
    if answer and answer[-1] != tokenizer.eos_token_id:
        answer.append(tokenizer.eos_token_id)
    if answer[:1] == [tokenizer.bos_token_id]:
        del answer[0]
    mask = [0] * len(prompt_ids) + [1] * len(answer)
    return {"input_ids": prompt_ids + answer, "completion_mask": mask, "prompt": prompt, "completion": text}


def _document(limit: int | None, record: Row, tokenizer: PreTrainedTokenizerBase) -> NewRow:
    ids = tokenizer.encode(record["text"], verbose=False) if record.get("text") else []
    if ids and ids[-1] != tokenizer.eos_token_id:
        ids.append(tokenizer.eos_token_id)
    return {"input_ids": ids[:limit]}


def _compared_chats(record: Row, tokenizer: PreTrainedTokenizerBase) -> NewRow:
    prompt = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    prompt.append({"role": "user", "content": record["input"]})
    return {side: [*prompt, {"role": "assistant", "content": record[side]}] for side in ("chosen", "rejected")}


def _own_preference(kind: dict[str, str], trainer: str, record: Row, tokenizer: PreTrainedTokenizerBase) -> NewRow:
    texts = {name: record[kind[f"field_{name}"]] for name in ("prompt", *_ANSWERS[trainer])}
    system = record.get(kind["field_system"], "")
    row = {name: kind[f"{name}_format"].format(**{name: text}, system=system) for name, text in texts.items()}
    return row | {"label": record[kind["field_label"]]} if trainer == "kto" else row


def _preference(
    rewrite: Rewriter, trainer: str, limit: int | None, record: Row, tokenizer: PreTrainedTokenizerBase
) -> NewRow:
    """`limit` does not count the tokens that the trainer adds. Under DPO, a prompt gets no second start token."""
    row = rewrite(record, tokenizer)
    if not isinstance(row.get("prompt"), str):
        return row
    if limit is not None:
        texts = [row[name] for name in ("prompt", *_ANSWERS[trainer])]
        prompt, *answers = map(len, tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        if prompt + max(answers) > limit:
            raise UnusableRow(f"longer than max_text_tokens={limit} of trl_tokenization")
    if trainer == "dpo" and start_ids(tokenizer):
        row["prompt"] = row["prompt"].removeprefix(str(tokenizer.bos_token))
    return row


def _worded(
    wording: _Wording,
    questions: list[str],
    answers: tuple[str, ...],
    are_chats: bool,
    record: Row,
    tokenizer: PreTrainedTokenizerBase,
) -> NewRow:
    question = next((name for name in questions if name in record), questions[0])
    record = {key.removesuffix("_response"): value for key, value in record.items()} | dict(record)
    texts = {name: record[name][1]["content"] if are_chats else record[name] for name in answers}
    row = {"prompt": wording.prompt(record, record[question]), "label": record.get("label")}
    return row | {name: f"{text}{wording.end}" for name, text in texts.items()}
