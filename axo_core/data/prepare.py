"""From data as people have it to tokens and labels."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from typing import Any

import datasets
import numpy as np
from torch.utils.data import IterableDataset as TorchStream
from transformers import PreTrainedTokenizerBase

from axo_core.data.cache import cached_dataset
from axo_core.data.chat.template import resolve_template, start_ids
from axo_core.data.columns import Columns
from axo_core.data.encode import Encoder
from axo_core.data.lazy import prepare_lazily
from axo_core.data.length_limit import check_limit
from axo_core.data.readers.sources import Source, find_sources
from axo_core.data.tokenised import Row

_TRAIN_ON = ("assistant", "last", "all")
_MADE = {"input_ids", "labels", "length", "rejected_input_ids", "rejected_labels"}


def prepare_dataset(
    source: Any,
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_seq_length: int = 2048,
    train_on: str = "assistant",
    excess_length_strategy: str | None = None,
    columns: Mapping[str, str] | None = None,
    keep_columns: Iterable[str] = (),
    chat_template: str | None = None,
) -> Any:
    """Tokenise and label data for training, and print what became of its rows. docs/data.md has the details.

    Args:
        source: a file, folder, glob or Hub name (`owner/name:config@split`), a `Dataset`, a list of records, or a
            list of any of these. An `IterableDataset` is tokenised as it is read.
        tokenizer: the model's tokenizer. It is not changed.
        max_seq_length: the most tokens in a sample, or in each side of a pair.
        train_on: "assistant" for every assistant turn, "last" for the last one, or "all" for every token.
        excess_length_strategy: "drop", "truncate", "split" or "raise". By default, plain text is split and the rest
            is dropped.
        columns: which column holds which field, as in `{"prompt": "my_question", "completion": "my_answer"}`.
        keep_columns: columns to carry into the result, such as a weight.
        chat_template: Jinja text, a file, "chatml", "plain" or "none". By default, the tokenizer's own.

    Returns:
        A `Dataset` (for a stream, an `IterableDataset`) with `input_ids`, `labels` (unshifted, -100 where untrained)
        and `length`. Preference pairs also have `rejected_input_ids` and `rejected_labels`.
    """
    check_limit(max_seq_length, "drop" if excess_length_strategy is None else excess_length_strategy)
    if train_on not in _TRAIN_ON:
        raise ValueError(f"train_on must be one of {', '.join(_TRAIN_ON)}; got {train_on!r}.")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ValueError(f"Expected a tokenizer, but got {type(tokenizer).__name__}. Load it with AutoTokenizer.")
    layouts = Columns(columns, keep_columns)
    if clash := _MADE.intersection(layouts.keep):
        raise ValueError(f"keep_columns names {clash.pop()!r}, which prepare_dataset makes itself. Leave it out.")
    template = None if chat_template is None else resolve_template(tokenizer, chat_template)
    encoder = Encoder(tokenizer, layouts, template, train_on, max_seq_length, excess_length_strategy)
    if isinstance(source, datasets.IterableDataset | TorchStream):
        return prepare_lazily(source, encoder)

    sources = find_sources(source)
    title = sources[0].name + (f" and {len(sources) - 1:,} more" if len(sources) > 1 else "")
    templates = str(template or tokenizer.chat_template)
    inputs = [
        [(each.name, each.digest()) for each in sources],
        _tokenizer_digest(tokenizer),
        [templates, date.today() if "strftime_now" in templates else None],
        [max_seq_length, train_on, excess_length_strategy, layouts.mapping, layouts.keep],
    ]
    dataset, summary, cached = cached_dataset(inputs, lambda: _batches(sources, encoder, title), encoder.summary)
    summary.report(f"Prepared {title}{' (cached)' if cached else ''}")
    return dataset


def split_for_evaluation(
    dataset: datasets.Dataset, fraction: float, seed: int
) -> tuple[datasets.Dataset, datasets.Dataset]:
    """The training rows and the held-out rows, each in their old order. The same seed cuts alike on every rank."""
    if not isinstance(dataset, datasets.Dataset):
        raise ValueError("eval_fraction needs data of known length, not a stream. Give an eval_dataset instead.")
    if not 0 < fraction < 1:
        raise ValueError(f"eval_fraction must be between 0 and 1, such as 0.05; got {fraction!r}.")
    if len(dataset) < 2:
        raise ValueError(f"eval_fraction needs 2 or more samples, but there are {len(dataset)}.")
    count = min(max(round(fraction * len(dataset)), 1), len(dataset) - 1)
    order = np.random.default_rng(seed).permutation(len(dataset))
    train, held_out = (dataset.select(np.sort(part), keep_in_memory=True) for part in (order[count:], order[:count]))
    return train, held_out


def _batches(sources: list[Source], encoder: Encoder, title: str) -> Iterator[list[Row]]:
    sizes = [source.rows for source in sources]
    total = None if None in sizes else sum(filter(None, sizes))
    pace = 0.5 if sys.stderr.isatty() else 15  # seconds between updates, which a log file keeps for good
    with datasets.utils.tqdm(
        desc="Preparing", total=total, unit=" rows", delay=pace, mininterval=pace, maxinterval=30, leave=False
    ) as progress:
        for source in sources:
            before = encoder.summary.read
            for rows in encoder.batches(source.records(encoder.columns, encoder.summary)):
                yield rows
                progress.update(encoder.summary.read - progress.n)
            if encoder.summary.read == before:
                encoder.summary.remark(f"{source.name} has no rows")
    encoder.summary.require_samples(title)


def _tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    """Everything that decides a text's ids, and nothing that a call changes (truncation and padding settings)."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    try:
        if backend is None:
            rules = datasets.fingerprint.Hasher.hash(tokenizer).encode()
        else:
            parts = (backend.normalizer, backend.pre_tokenizer, backend.model)
            rules = b"\0".join(b"" if part is None else part.__getstate__() for part in parts)
    except Exception:  # a component written in Python cannot be serialised, and is then never taken from the cache
        rules = os.urandom(16)
    return [
        type(tokenizer).__name__,
        hashlib.sha256(rules).hexdigest(),
        sorted(tokenizer.added_tokens_decoder.items()),
        [tokenizer.special_tokens_map, tokenizer.split_special_tokens, start_ids(tokenizer)],
        getattr(tokenizer, "sanitize_control_tokens", False),
    ]
