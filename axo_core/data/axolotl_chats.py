"""Conversations as Axolotl's `chat_template` types read and label them.

Axolotl trains the text that changes when a turn is replaced by a placeholder. That leaves out what a template adds to
every answer, such as an empty block of reasoning, and it includes the end of a turn only if it is told that token.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from transformers import PreTrainedTokenizerBase

from axo_core.data.arrow import without_nulls
from axo_core.data.chat.messages import Message, Tool
from axo_core.data.example import NewRow, Row
from axo_core.data.layouts import common_length
from axo_core.data.values import as_structure

ROLES = {"human": "user", "gpt": "assistant"}
NOTE = "axo_note"  # in a rewritten record: what the summary is to say of it
# They share neither their first nor their last character, so one of them differs from a turn's text at each end.
_PLACEHOLDERS = ("[[0]]", "zq0zq")
_END_WITHIN = 3  # tokens after a turn's text
_NEVER_STOPS = (
    "no turn ends with the EOS token or one of eot_tokens, so, as in Axolotl, the model does not learn to stop. Name "
    "the template's end of a turn in eot_tokens, and convert the config again"
)
_THOUGHTS = (("<think>", "</think>"), ("<reasoning>", "</reasoning>"), ("<|begin_of_thought|>", "<|end_of_thought|>"))
_SOLUTION = re.compile(r"<\|begin_of_solution\|>(.*?)<\|end_of_solution\|>", re.DOTALL)


@dataclass
class Chats:
    """The fields are Axolotl's keys of the same names."""

    roles: Mapping[str, Sequence[str]] | None = None
    message_property_mappings: Mapping[str, str] = field(default_factory=dict)
    roles_to_train: Sequence[str] = ("assistant",)
    message_field_training: str | None = None
    train_on_inputs: bool = False
    train_on_eos: str = "turn"
    train_on_eot: str | None = None
    eot_tokens: Sequence[str] | None = None
    split_thinking: bool = False
    template_thinking_key: str = "reasoning_content"
    drop_system_message: bool = False

    def __post_init__(self) -> None:
        for choice in (self.train_on_eos, self.train_on_eot or "turn"):
            if choice not in ("turn", "last", "all", "none"):
                raise ValueError(f"train_on_eos and train_on_eot take turn, last, all or none, and one is {choice!r}")
        self._roles = {name: role for role, names in self.roles.items() for name in names} if self.roles else ROLES

    def sample(self, variables: Mapping[str, object], record: Row, tokenizer: PreTrainedTokenizerBase) -> NewRow:
        turns, tools = self._conversation(record), _tools(record.get("tools"))

        def render(turns: list[Message]) -> str:
            return str(tokenizer.apply_chat_template(turns, tools, tokenize=False, **variables))  # type: ignore[arg-type]

        text = render(turns)
        tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, (starts, stops) = np.array(tokens["input_ids"]), np.array(tokens["offset_mapping"]).T
        mask, ends = np.zeros(len(ids), np.int32), []
        for at, turn in enumerate(turns):
            is_trained = self._is_trained(turn)
            is_merged = at == 0 and turn["role"] == "system" and "mistral" in tokenizer.name_or_path.lower()
            if is_merged or not (is_trained or "all" in (self.train_on_eos, self.train_on_eot)):
                continue
            others = [[*turns[:at], {"role": turn["role"], "content": x}, *turns[at + 1 :]] for x in _PLACEHOLDERS]
            start, stop = _differing(text, list(map(render, others)))
            if start < stop:
                first, end = int(np.searchsorted(stops, start, "right")), int(np.searchsorted(starts, stop))
                mask[first:end] |= is_trained
                ends.append((end, is_trained))
        named = [tokenizer.eos_token] if self.eot_tokens is None else self.eot_tokens
        has_ends = not ends
        for spellings, choice in ((named, self.train_on_eot), ([tokenizer.eos_token], None)):
            is_end = np.isin(ids, [_one_token(each, tokenizer) for each in spellings if each and each in text])
            mask[_trained_ends(is_end.tolist(), ends, choice or self.train_on_eos)] = 1
            has_ends = has_ends or bool(_trained_ends(is_end.tolist(), ends, "all"))
        row = {"input_ids": ids, "assistant_masks": mask}
        return row if has_ends else {**row, NOTE: _NEVER_STOPS}

    def pair(self, are_whole: bool, record: Row, tokenizer: PreTrainedTokenizerBase) -> NewRow:
        """The prompt and the two answers as text. If the sides `are_whole` conversations, the prompt starts them."""

        def render(turns: list[Message], asks: bool = False) -> str:
            return str(tokenizer.apply_chat_template(turns, add_generation_prompt=asks, tokenize=False))

        prompt = self._turns(record["chosen"], "user")[:-1] if are_whole else self._turns(record["prompt"], "user")
        question = {"role": "user", "content": _PLACEHOLDERS[0]}
        row, asking = {"prompt": render(prompt, asks=True)}, render([question], asks=True)
        for side in ("chosen", "rejected"):
            answer = self._turns(record[side], "assistant")[-1]
            text = render([question, answer])
            row[side] = text[len(asking) if text.startswith(asking) else text.find(answer["content"]) :].rstrip()
        return row

    def _turns(self, given: object, role: str) -> list[Message]:
        """Of a pair, with none of their further keys but those that are mapped."""
        if isinstance(given, str):
            return [{"role": role, "content": given}]
        turns = map(self._turn, given if isinstance(given, list) else [given])
        mapped = ("role", "content", *self.message_property_mappings)
        return [{key: turn[key] for key in mapped if key in turn} for turn in turns]

    def _conversation(self, record: Row) -> list[Message]:
        turns = [self._turn(turn) for turn in as_structure(record["messages"], "messages")]
        if "system" in record and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": record["system"]})
        if self.split_thinking:
            key = self.template_thinking_key
            turns = [_with_thought_apart(turn, key) if turn["role"] == "assistant" else turn for turn in turns]
        return turns[1:] if self.drop_system_message and turns[0]["role"] == "system" else turns

    def _turn(self, given: object) -> Message:
        turn = without_nulls(given)
        if not isinstance(turn, dict):
            raise ValueError("a turn must be an object with a role and a content")
        usual = {ours: theirs for ours, theirs in (("role", "from"), ("content", "value")) if ours not in turn}
        mappings = usual | dict(self.message_property_mappings)
        turn |= {ours: turn[theirs] for ours, theirs in mappings.items() if theirs in turn}
        turn["role"] = self._roles.get(turn["role"], turn["role"])
        texts = ("content", self.template_thinking_key)
        turn |= {key: _joined(turn[key]) for key in texts if isinstance(turn.get(key), list)}
        for call in turn.get("tool_calls", ()):
            _parse(call.get("function", {}), "arguments")
        return turn

    def _is_trained(self, turn: Message) -> bool:
        if self.message_field_training in turn:
            return bool(turn[self.message_field_training])
        return self.train_on_inputs or turn["role"] in (self._roles.get(role, role) for role in self.roles_to_train)


def _differing(text: str, others: list[str]) -> tuple[int, int]:
    """The span of `text` outside which each of the `others` equals it."""
    own, *rest = (np.frombuffer(each.encode("utf-32-le"), np.uint32) for each in (text, *others))
    starts = [common_length(own, other) for other in rest]
    tails = [common_length(own[start:][::-1], other[start:][::-1]) for start, other in zip(starts, rest, strict=True)]
    return min(starts), len(text) - min(tails)


def _trained_ends(is_end: list[bool], ends: list[tuple[int, bool]], choice: str) -> list[int]:
    """`ends` has the position after each turn's text, and whether that turn is trained."""
    found = [
        (is_end.index(True, end), is_trained) for end, is_trained in ends if any(is_end[end : end + _END_WITHIN + 1])
    ]
    if choice == "last":
        return [at for at, _ in found[-1:]]
    return [at for at, is_trained in found if choice == "all" or (choice == "turn" and is_trained)]


def _one_token(spelling: str, tokenizer: PreTrainedTokenizerBase) -> int:
    token, *others = tokenizer.encode(spelling, add_special_tokens=False)
    if others:
        raise ValueError(f"{spelling} of eot_tokens is not one token; name it in added_tokens")
    return int(token)


def _with_thought_apart(turn: Message, key: str) -> Message:
    text = turn.get("content", "")
    for opening, closing in _THOUGHTS:
        if opening in text and closing in text:
            before, _, answer = text.partition(closing)
            solution = _SOLUTION.search(answer)
            answer = solution[1].strip() if solution else answer.lstrip()
            return turn | {key: before.partition(opening)[2].strip(), "content": answer}
    return turn


def _joined(parts: list[Row]) -> str:
    for part in parts:
        if part.keys() & {"train", "weight"} or part.get("type", "text") != "text":
            raise ValueError("a turn has a part that is not text, or that is marked with train or weight")
    return "".join(part.get("text") or part.get("content") or part.get("value") or "" for part in parts)


def _tools(given: object) -> list[Tool] | None:
    tools: list[Tool] = (as_structure(given, "tools") if isinstance(given, str) else without_nulls(given)) or []
    for tool in tools:
        _parse(tool.get("function", {}), "parameters")
    return tools or None


def _parse(function: NewRow, key: str) -> None:
    if isinstance(function.get(key), str):
        function[key] = json.loads(function[key])
