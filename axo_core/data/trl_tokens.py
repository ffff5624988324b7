"""Tokenises a record as one of TRL's trainers does, so that a config converted from TRL trains the same tokens.

Which tokens TRL trains depends on the data's shape and on the tokenizer, so no choice among our own options gives
them. For example, it trains the line break after a response's last turn, and ORPO then appends a second end token.
"""

import json
from collections.abc import Mapping
from copy import copy, deepcopy
from importlib.metadata import version
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from axo_core.data.axolotl_chats import NOTE
from axo_core.data.axolotl_types import NAMED_COLUMNS, rewriter
from axo_core.data.chat.template import TODAY, on_day
from axo_core.data.columns import Columns, plain_name
from axo_core.data.example import NewRow, Row
from axo_core.data.layouts import common_length
from axo_core.data.length_limit import NO_LIMIT
from axo_core.data.marks import has_prompt
from axo_core.data.record_checks import refuse_bad_answer
from axo_core.data.summary import Summary, UnusableRow, excerpt
from axo_core.data.tokenised import read_tokens
from axo_core.labels import IGNORE

_TRAINERS = ("sft", "dpo", "orpo", "cpo", "kto", "reward", "grpo")
# The options of `SFTConfig` that decide its tokens.
_OF_SFT = {"dataset_text_field": "text", "completion_only_loss": None, "assistant_only_loss": False}
_DEFAULTS = {"trainer": "", "axolotl_type": None, "axolotl_options": None, **_OF_SFT}


class TrlTokenizer:
    """Follows `trl_tokenization`, as `given`. `template` replaces the tokenizer's own, and may read `variables`."""

    def __init__(
        self, given: Row, tokenizer: PreTrainedTokenizerBase, template: str | None, variables: Mapping[str, object]
    ) -> None:
        if given.get("trainer") not in _TRAINERS or given.keys() - _DEFAULTS:
            raise ValueError(
                f"trl_tokenization is {excerpt(dict(given), 200)}. It needs a trainer ({', '.join(_TRAINERS)}), and "
                f"takes no keys but {', '.join(_DEFAULTS)}."
            )
        if given["trainer"] != "sft" and given.keys() & _OF_SFT:
            raise ValueError(f"trl_tokenization takes no further keys with trainer: {given['trainer']}. Remove them.")
        for key in ("completion_only_loss", "assistant_only_loss"):
            if not isinstance(given.get(key), bool | None):
                raise ValueError(f"{key} in trl_tokenization must be true or false, but is {excerpt(given[key])}.")
        from trl.chat_template_utils import get_training_chat_template

        self.options: Row = {**_DEFAULTS, **given}
        self.variables = {name: value for name, value in variables.items() if name != TODAY}
        kind, options = given.get("axolotl_type"), given.get("axolotl_options") or {}
        if options and (kind is None or not isinstance(options, Mapping)):
            raise ValueError("axolotl_options in trl_tokenization must be a mapping, and needs an axolotl_type.")
        try:
            self._rewrite = None if kind is None else rewriter(kind, given["trainer"], options, self.variables)
        except ValueError as error:
            raise ValueError(f"In trl_tokenization, {error}.") from None
        self.tokenizer = copy(tokenizer)
        self.tokenizer.chat_template = template or tokenizer.chat_template
        if self.options["assistant_only_loss"]:
            marked = get_training_chat_template(self.tokenizer, require_prefix_preservation=False)
            self.tokenizer.chat_template = marked or self.tokenizer.chat_template
        if TODAY in variables and isinstance(self.tokenizer.chat_template, str):
            self.tokenizer.chat_template = on_day(self.tokenizer.chat_template, str(variables[TODAY]))

    def cache_key(self) -> list[object]:
        """What the tokens depend on, beside the vocabulary and the template."""
        return [repr(self.options), version("trl"), self.tokenizer.encode("a"), self.tokenizer.name_or_path]

    def tokenize(self, record: Row, columns: Columns, summary: Summary, where: str, limit: int = NO_LIMIT) -> NewRow:
        """The row that the trainer's objective takes, with the kept `columns`. It may be cut to `limit` later."""
        record, trainer = self._renamed(record, columns.mapping), self.options["trainer"]
        summary.has_chats |= self._uses_template(record)
        if trainer == "sft" and "text" not in record:
            named = {*map(plain_name, columns.keep), *columns.ignore}
            unnamed = [column for column in record if plain_name(column) not in named]
            refuse_bad_answer(record, unnamed, "input_ids" not in record or has_prompt(record))
        if any(record.get(name) not in (None, []) for name in ("image", "images")):
            raise ValueError(
                "it has images, which trl_tokenization does not read. Convert the config where its data is, or with "
                "max_length: null. Or remove trl_tokenization, and set train_vision."
            )
        present = deepcopy({key: value for key, value in record.items() if value is not None})
        try:
            kept = {name: record[name] for name in columns.keep}
            rewritten = self._rewrite(present, self.tokenizer) if self._rewrite else present
            if NOTE in rewritten:
                summary.note(rewritten[NOTE], where)
            return kept | self._row(rewritten, trainer, limit)
        except UnusableRow:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(
                f"TRL's {trainer.upper()} trainer cannot read a record with the columns "
                f"{excerpt(list(record), 200)}: {problem}. Remove trl_tokenization to have the data's shape detected."
            ) from error

    def _renamed(self, record: Row, columns: Mapping[str, str]) -> Row:
        """With the fields that an Axolotl type reads, from a source's `columns`."""
        usual = NAMED_COLUMNS.get(str(self.options["axolotl_type"]), {})
        named = {field: columns.get(field, column) for field, column in usual.items()}
        for column in set(named.values()) - record.keys():
            raise ValueError(f"it has no column {column!r}. Its columns are {excerpt(list(record), 200)}.")
        return {**record, **{field: record[column] for field, column in named.items()}}

    def _uses_template(self, record: Row) -> bool:
        if self.options["axolotl_type"] not in (None, "passthrough"):
            return "chat_template" in str(self.options["axolotl_type"])
        return any(isinstance(record.get(name), list) for name in ("messages", "conversations", "prompt", "chosen"))

    def _row(self, record: NewRow, trainer: str, limit: int) -> NewRow:
        if trainer == "sft":
            return read_tokens(self._sample(record), False)[0]
        if trainer == "grpo":
            options = {"chat_template_kwargs": self.variables}
            ids = _encode(record["prompt"], options, self.tokenizer, add_generation_prompt=True)["input_ids"]
            return record | {"prompt_ids": np.array(ids, np.int32)}
        if trainer == "kto" and "chosen" not in record:
            ((prompt, response),) = _responses(record, ["completion"], self.tokenizer)
            sample = {"input_ids": prompt + response, "labels": [IGNORE] * len(prompt) + response}
            return read_tokens(sample, False)[0] | {"label": record["label"]}
        if trainer == "reward":
            return _reward_pair(record, self.tokenizer, limit)
        if trainer in ("orpo", "cpo"):
            return _orpo_pair(record, self.tokenizer)
        return _dpo_pair(record, self.tokenizer, are_apart=trainer == "kto")

    def _sample(self, record: NewRow) -> NewRow:
        tokens = record if "input_ids" in record else self._sample_tokens(record)
        sample = {"input_ids": tokens["input_ids"], "seq_lengths": tokens.get("seq_lengths")}
        if "labels" in record:
            return sample | {"labels": record["labels"]}
        completion_only = self.options["completion_only_loss"]
        if completion_only is None:
            completion_only = "prompt" in record and "completion" in record
        mask_names = ("completion_mask", "assistant_masks") if completion_only else ("assistant_masks",)
        return sample | {name: tokens.get(name) for name in mask_names}

    def _sample_tokens(self, record: NewRow) -> NewRow:
        """`input_ids`, with the masks that the record's shape gives."""
        from trl.data_utils import is_conversational, is_conversational_from_value, maybe_convert_to_chatml

        options, tokenizer = self.options, self.tokenizer
        if is_conversational_from_value(record):
            record = maybe_convert_to_chatml(record)
        is_chat = is_conversational(record)
        if options["assistant_only_loss"] and not is_chat:
            raise ValueError("assistant_only_loss needs turns, and this is text")
        if not is_chat:
            ended = options["dataset_text_field"] if options["dataset_text_field"] in record else "completion"
            if ended in record:
                record[ended] = _with_eos(record[ended], tokenizer)
        if "prompt" not in record:
            whole = record["messages" if is_chat else options["dataset_text_field"]]
            return _encode(whole, record, tokenizer, return_assistant_tokens_mask=options["assistant_only_loss"])
        whole = record["prompt"] + record["completion"]
        tokens = _encode(whole, record, tokenizer, return_assistant_tokens_mask=options["assistant_only_loss"])
        prompt_ids = _encode(record["prompt"], record, tokenizer, add_generation_prompt=True)["input_ids"]
        prompt_length = common_length(prompt_ids, tokens["input_ids"])
        return tokens | {"completion_mask": [at >= prompt_length for at in range(len(tokens["input_ids"]))]}


def _dpo_pair(record: NewRow, tokenizer: PreTrainedTokenizerBase, are_apart: bool) -> NewRow:
    """If the sides `are_apart`, the prompt's last token may merge into one response and not into the other."""
    from trl.data_utils import extract_prompt

    if "prompt" not in record:
        record |= extract_prompt(record)
    groups = [["chosen"], ["rejected"]] if are_apart else [["chosen", "rejected"]]
    return _pair([side for names in groups for side in _responses(record, names, tokenizer)])


def _responses(
    record: NewRow, names: list[str], tokenizer: PreTrainedTokenizerBase
) -> list[tuple[list[int], list[int]]]:
    """The tokens of the prompt, and those of the response, for each of these columns."""
    responses = [
        _with_eos(record[name], tokenizer) if isinstance(record[name], str) else record[name] for name in names
    ]
    sides = [_encode(record["prompt"] + response, record, tokenizer)["input_ids"] for response in responses]
    prompt_ids = _encode(record["prompt"], record, tokenizer, add_generation_prompt=True)["input_ids"]
    prompt_length = min(common_length(prompt_ids, side) for side in sides)
    return [(side[:prompt_length], side[prompt_length:]) for side in sides]


def _reward_pair(record: NewRow, tokenizer: PreTrainedTokenizerBase, limit: int) -> NewRow:
    """Each side is scored whole, so the prompt is what the two start with, short of the last token that is kept."""
    sides = []
    for name in ("chosen", "rejected"):
        ids = record.get(f"{name}_ids", record.get(f"{name}_input_ids"))
        if ids is None:
            whole = _with_eos(record[name], tokenizer) if isinstance(record[name], str) else record[name]
            ids = _encode(record["prompt"] + whole if "prompt" in record else whole, record, tokenizer)["input_ids"]
        sides.append(list(ids))
    shared = common_length(*(ids[:limit][:-1] for ids in sides))
    row = _pair([(ids[:shared], ids[shared:]) for ids in sides])
    return row | {"margin": record["margin"]} if "margin" in record else row


def _orpo_pair(record: NewRow, tokenizer: PreTrainedTokenizerBase) -> NewRow:
    """ORPO and CPO render turns to text first, and then add the start and end tokens that the text lacks."""
    from trl.data_utils import maybe_apply_chat_template, maybe_extract_prompt

    texts = maybe_apply_chat_template(record | maybe_extract_prompt(record), tokenizer)
    prompt_ids = tokenizer.encode(texts["prompt"], add_special_tokens=False)
    sides = []
    for name in ("chosen", "rejected"):
        ids = tokenizer.encode(texts["prompt"] + texts[name], add_special_tokens=False)
        last_token_merged = ids[: len(prompt_ids)] != prompt_ids
        prompt_length = len(prompt_ids) - last_token_merged
        prompt, response = ids[:prompt_length], ids[prompt_length:]
        if tokenizer.bos_token_id is not None and prompt[:1] != [tokenizer.bos_token_id]:
            prompt.insert(0, tokenizer.bos_token_id)
        if response[-1:] != [tokenizer.eos_token_id]:
            response.append(tokenizer.eos_token_id)
        sides.append((prompt, response))
    return _pair(sides)


def _pair(sides: list[tuple[list[int], list[int]]]) -> NewRow:
    """The row for the chosen and the rejected (prompt, response)."""
    row = {}
    for prefix, (prompt, response) in zip(("", "rejected_"), sides, strict=True):
        row[f"{prefix}input_ids"] = np.array(prompt + response, np.int32)
        row[f"{prefix}labels"] = np.array([IGNORE] * len(prompt) + response, np.int32)
    return row


def _with_eos(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    eos = str(tokenizer.eos_token)
    return text if text.endswith(eos) else text + eos


def _encode(
    content: str | list[dict[str, str]], record: NewRow, tokenizer: PreTrainedTokenizerBase, **chat_options: Any
) -> NewRow:
    """Text with the tokenizer's own special tokens, or turns through the template with the record's tools."""
    if isinstance(content, str):
        return {"input_ids": tokenizer.encode(content, verbose=False)}
    tools = record.get("tools")
    tools = json.loads(tools) if isinstance(tools, str) else tools
    variables = record.get("chat_template_kwargs", {})
    tokens: Any = tokenizer.apply_chat_template(content, tools or None, return_dict=True, **chat_options, **variables)
    return dict(tokens)
