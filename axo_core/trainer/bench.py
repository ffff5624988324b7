"""Scores a multiple-choice set at each evaluation."""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from string import ascii_uppercase as LETTERS
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from axo_core.labels import IGNORE
from axo_core.model.structure import base_model, context_length

_CUE = "Answer:"
_ROW = "bench_row"


@dataclass(frozen=True)
class _Question:
    text: str  # ends with the right letter
    choices: int
    answer: int
    subject: str | None


class MultipleChoiceCallback(TrainerCallback):
    """Adds `eval_bench_loss`, `eval_bench_accuracy` and `eval_bench_accuracy_<subject>` to each evaluation.

    A question is shown with its choices lettered, followed by "Answer:". The model's answer is its likeliest of
    those letters, and the loss is the cross-entropy of the right one over the whole vocabulary.

    Args:
        trainer: the `AxolotlTrainer` to which this callback is added.
        questions: a `Dataset` or a list of records with `question`, `choices`, `answer` (an index from 0, a
            letter, or the choice's text) and optionally `subject`.
        tokenizer: by default the trainer's `processing_class`.
    """

    def __init__(self, trainer: Any, questions: Iterable[Mapping[str, Any]], tokenizer: Any = None) -> None:
        if not hasattr(trainer, "get_bench_dataloader"):
            raise ValueError(f"{type(trainer).__name__} has no get_bench_dataloader. Pass an AxolotlTrainer first.")
        if tokenizer is None:
            tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        if tokenizer is None:
            raise ValueError("The questions need a tokenizer. Pass one, or give the trainer a processing_class.")
        if isinstance(questions, str | Mapping) or not isinstance(questions, Iterable):
            raise ValueError("questions must be one Dataset or a list of records. Load the file, and pick a split.")
        self._trainer = trainer
        self._questions = [_read_question(row, record) for row, record in enumerate(questions)]
        if not self._questions:
            raise ValueError("The multiple-choice set has no questions.")
        self._letters = _letter_ids(tokenizer, max(question.choices for question in self._questions))
        limit = context_length(getattr(trainer.model, "config", None)) or math.inf
        encoded = tokenizer([question.text for question in self._questions])["input_ids"]
        self._rows = [self._labelled(row, ids, limit) for row, ids in enumerate(encoded)]

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        sets = self._trainer.eval_dataset
        if isinstance(sets, dict) and any(f"eval_{name}_runtime" in metrics for name in list(sets)[:-1]):
            return  # this fires for each evaluation set, and the weights do not change in between
        scores = self._score()
        metrics.update(scores)  # the dict that `evaluate` returns, and that picks the best checkpoint
        self._trainer.log(scores)

    def _labelled(self, row: int, ids: list[int], limit: float) -> dict[str, Any]:
        letter = self._letters[self._questions[row].answer]
        ids = ids[: len(ids) - ids[::-1].index(letter)]  # some tokenizers append an end token
        if len(ids) > limit:
            raise ValueError(f"Question {row} has {len(ids):,} tokens, but the model takes {limit:,}. Leave it out.")
        labels = [IGNORE] * (len(ids) - 1) + [letter]
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels, _ROW: row}

    def _score(self) -> dict[str, float]:
        model = self._trainer.model
        results = []
        # A loader draws from the global generator, which would change the dropout of the run.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model.eval()
            for batch in self._trainer.get_bench_dataloader(self._rows):
                results += self._score_batch(model, batch)
        # By row, because ranks fill their last batch with repeats.
        by_row = {row: (loss, right) for row, loss, right in gather_object(results)}
        if not by_row:
            raise ValueError("The bench loader gave no batch. Check the override of _get_bench_sampler.")
        columns = defaultdict(list)
        for row, (loss, right) in sorted(by_row.items()):
            columns["loss"].append(loss)
            columns["accuracy"].append(right)
            subject = self._questions[row].subject
            if subject is not None:
                columns[f"accuracy_{subject}"].append(right)
        return {f"eval_bench_{name}": sum(values) / len(values) for name, values in columns.items()}

    def _score_batch(self, model: Any, batch: Mapping[str, Any]) -> list[tuple[int, float, bool]]:
        missing = sorted(self._rows[0].keys() - batch.keys())
        if missing:
            raise ValueError(f"bench_data_collator dropped {', '.join(missing)}. It must keep every column.")
        ids, mask = (batch[name].to(self._trainer.args.device) for name in ("input_ids", "attention_mask"))
        # Counted from the end, which holds with padding on either side and with a prompt that PEFT prepends.
        before_letter = -2 - mask.flip(1).int().argmax(1).cpu()
        optional = {"use_cache": False, "logits_to_keep": -int(before_letter.min())}
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask}
        accepted = inspect.signature(base_model(model).forward).parameters
        inputs |= {name: value for name, value in optional.items() if name in accepted}
        if "position_ids" in accepted and not mask[:, 0].all():
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(**inputs)["logits"][torch.arange(len(ids)), before_letter]
        results = []
        letter_logprobs = logits.float().log_softmax(1)[:, self._letters].cpu()
        for row, logprobs in zip(map(int, batch[_ROW]), letter_logprobs, strict=True):
            question = self._questions[row]
            right = int(logprobs[: question.choices].argmax()) == question.answer
            results.append((row, -float(logprobs[question.answer]), right))
        return results


def _read_question(row: int, record: Any) -> _Question:
    if not isinstance(record, Mapping) or any(record.get(key) is None for key in ("question", "choices", "answer")):
        found = sorted(map(str, record)) if isinstance(record, Mapping) else type(record).__name__
        raise ValueError(f"Question {row} needs values for question, choices and answer, but has {found}.")
    choices = record["choices"].tolist() if hasattr(record["choices"], "tolist") else record["choices"]
    if isinstance(choices, str) or not isinstance(choices, Sequence) or not 2 <= len(choices) <= len(LETTERS):
        raise ValueError(f"The choices of question {row} must be a list of 2 to {len(LETTERS)}, not {choices!r:.80}.")
    choices = [str(choice).strip() for choice in choices]
    answer = _read_answer(row, record["answer"], choices)
    lines = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False)]
    text = "\n".join([str(record["question"]).strip(), *lines, f"{_CUE} {LETTERS[answer]}"])
    subject = "" if record.get("subject") is None else str(record["subject"]).strip()
    # It becomes part of a metric's name.
    return _Question(text, len(choices), answer, re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", "_", subject) or None)


def _read_answer(row: int, answer: Any, choices: list[str]) -> int:
    readings = set()
    if isinstance(answer, Integral) and not isinstance(answer, bool):
        readings = {int(answer)} & set(range(len(choices)))
    elif isinstance(answer, str):
        given = answer.strip()
        readings = {i for i, choice in enumerate(choices) if given in (choice, str(i), LETTERS[i], LETTERS[i].lower())}
    if len(readings) != 1:
        raise ValueError(
            f"The answer {answer!r:.80} of question {row} names {len(readings) or 'none'} of its {len(choices)} "
            f"choices. Give it as an integer from 0 to {len(choices) - 1}."
        )
    return readings.pop()


def _letter_ids(tokenizer: Any, count: int) -> list[int]:
    encoded = tokenizer([f"{_CUE} {letter}" for letter in LETTERS[:count]], add_special_tokens=False)["input_ids"]
    letters = [ids[-1] for ids in encoded]
    if len(set(letters)) < count or any(ids[:-1] != encoded[0][:-1] for ids in encoded):
        raise ValueError(
            f"The tokenizer does not give each of the letters A to {LETTERS[count - 1]} one token of its own after "
            f"{_CUE!r}, so one position cannot tell the choices apart. Use questions with fewer choices."
        )
    return letters
