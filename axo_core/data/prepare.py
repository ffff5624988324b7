"""From data as people have it to tokens and labels."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import datasets
import xxhash
from torch.utils.data import IterableDataset as TorchStream
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from axo_core.data.cache import cached_dataset, tokenizer_digest, variables_digest
from axo_core.data.chat.corrections import described
from axo_core.data.chat.template import TODAY, checked_variables, resolve_template
from axo_core.data.classes import ClassEncoder, with_class_label
from axo_core.data.encode import Encoder
from axo_core.data.example import NewRow
from axo_core.data.length_limit import check_limit
from axo_core.data.media.encode import ImageEncoder
from axo_core.data.media.processor import ImageReader
from axo_core.data.media.spans import SPANS
from axo_core.data.mixture import TRAIN_ON, Mixture, Part, find_parts
from axo_core.data.prompts import PromptEncoder
from axo_core.data.readers.sources import Source
from axo_core.data.readers.text import known_encoding
from axo_core.data.streamed import prepare_lazily
from axo_core.data.summary import Summary
from axo_core.data.unpaired import UnpairedEncoder

_MADE = {"input_ids", "labels", "length", "rejected_input_ids", "rejected_labels"}


def prepare_dataset(
    source: object,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin,
    *,
    max_seq_length: int | None = None,
    train_on: str = "auto",
    excess_length_strategy: str | None = None,
    columns: Mapping[str, str] | None = None,
    keep_columns: Iterable[str] = (),
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, object] | None = None,
    encoding: str | None = None,
    seed: int = 42,
    ignore_keys: Iterable[str] = (),
    prompts_only: bool = False,
    unpaired: bool = False,
    classify: bool = False,
) -> Any:
    """Tokenise and label data for training, and print what became of its rows. docs/guides/data.md has the details.

    Args:
        source: a file, folder, glob or Hub name (`owner/name:config@split`), a `Dataset`, a list of records, or a
            list of any of these. A mapping {path, repeat, max_rows, columns, train_on} gives one its own options.
            An `IterableDataset` is tokenised as it is read.
        tokenizer: the model's tokenizer or, for data with images, its processor. It is not changed.
        max_seq_length: the most tokens in a sample, or in each side of a pair. Unset, plain text is split at 2,048
            and all else is kept whole.
        train_on: "assistant" for every assistant turn, "last" for the last one, "all" for every token, or
            "each_turn" for one sample a turn. "auto" is "each_turn" for a conversation whose earlier reasoning the
            template would drop, and else "assistant".
        excess_length_strategy: "drop", "truncate", "split" or "raise". By default, plain text is split and the rest
            is dropped.
        columns: which column holds which field, as in `{"prompt": "my_question", "completion": "my_answer"}`.
        keep_columns: columns to carry into the result, such as a weight.
        chat_template: Jinja text, a file, "chatml", "plain" or "none". By default, the tokenizer's own.
        chat_template_kwargs: variables for the template, such as `enable_thinking`.
        encoding: of text files, where it is not detected.
        seed: chooses the rows under `max_rows` and a fractional `repeat`.
        ignore_keys: columns, and keys of turns and parts, to read as if they were absent, such as a `weight` in kilos.
        prompts_only: make prompts for the model to complete, as reinforcement learning needs. `max_seq_length` then
            limits the prompt.
        unpaired: read a `label` as saying whether the answer is desirable, as KTO needs. Each record becomes a scored
            group of one.
        classify: make `input_ids` and `label` for a classifier, from a text, a prompt or a conversation.

    Returns:
        A `Dataset` (for a stream, an `IterableDataset`) with `input_ids`, `labels` (unshifted, -100 where untrained)
        and `length`. Preference pairs also have `rejected_input_ids` and `rejected_labels`. With `prompts_only` it
        has `prompt` (turns), `prompt_ids`, `length`, and the source's columns under their own names. Data with images
        also has `image_spans`, which says where each image's file and tokens are.
    """
    options = (columns, keep_columns, chat_template, chat_template_kwargs, ignore_keys)
    asked = {PromptEncoder: prompts_only, UnpairedEncoder: unpaired, ClassEncoder: classify}
    kind, *others = [each for each in asked if asked[each]] or [Encoder]
    if others:
        raise ValueError("prompts_only, unpaired and classify each make their own kind of row. Choose one.")
    encoder = make_encoder(tokenizer, max_seq_length, train_on, excess_length_strategy, *options, kind=kind)
    if isinstance(source, datasets.IterableDataset | TorchStream):
        if prompts_only:
            raise ValueError("prompts_only needs data of known length, not a stream. Give a dataset or its files.")
        return prepare_lazily(source, encoder)
    return prepare_mixture(source, encoder, encoding, seed).whole()


def make_encoder(
    processing_class: PreTrainedTokenizerBase | ProcessorMixin,
    max_seq_length: int | None,
    train_on: str,
    strategy: str | None,
    columns: Mapping[str, str] | None,
    keep_columns: Iterable[str],
    chat_template: str | None,
    variables: Mapping[str, object] | None,
    ignore_keys: Iterable[str] = (),
    started_on: str | None = None,
    kind: type[Encoder] = Encoder,
) -> Encoder:
    """Checks the options of `prepare_dataset`. `started_on` is the day that a resumed run's template wrote."""
    check_limit(max_seq_length, "drop" if strategy is None else strategy)
    if train_on not in TRAIN_ON:
        raise ValueError(f"train_on must be one of {', '.join(TRAIN_ON)}; got {train_on!r}.")
    reader = ImageReader.of(processing_class)
    tokenizer = reader.processor.tokenizer if reader else processing_class
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ValueError(f"Expected a tokenizer, but got {type(tokenizer).__name__}. Load it with AutoTokenizer.")
    layouts = kind.columns_class(columns, keep_columns, ignore_keys)
    layouts.prompts_only = kind is PromptEncoder
    if layouts.prompts_only and train_on != "auto":
        raise ValueError("train_on would have no effect on prompts alone, whose completions are sampled.")
    if kind is ClassEncoder and train_on != "auto":
        raise ValueError("train_on would have no effect on a classifier, which trains no tokens.")
    clashes = _MADE.intersection(layouts.keep)
    if clashes:
        raise ValueError(f"keep_columns names {clashes.pop()!r}, which prepare_dataset makes itself. Leave it out.")
    template = None if chat_template is None else resolve_template(tokenizer, chat_template)
    if template is None and reader is not None:
        template = reader.template
    source = str(template or tokenizer.chat_template)
    checked = checked_variables(variables, source, started_on)
    return kind(
        tokenizer,
        layouts,
        template,
        checked,
        train_on,
        max_seq_length,
        strategy,
        images=ImageEncoder(reader) if reader else None,
    )


def prepare_mixture(source: object, encoder: Encoder, encoding: str | None, seed: int) -> Mixture:
    """Tokenise every source once, or find that in the cache."""
    encoding = encoding and known_encoding(encoding)
    parts = find_parts(source, encoder.columns, encoder.train_on)
    files = [file for part in parts for file in part.files]
    title = files[0].name + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
    templates = str(encoder.chat_template or encoder.tokenizer.chat_template)
    inputs = [
        [part.key(seed) for part in parts],
        tokenizer_digest(encoder.tokenizer),
        [templates, variables_digest(encoder.template_variables)],
        [type(encoder).__name__, encoder.max_seq_length, encoder.context, encoder.strategy],
        [encoder.columns.keep, encoder.columns.ignore, encoding],
        [encoder.trl and encoder.trl.cache_key(), encoder.axolotl_images],
        encoder.images and [encoder.images.reader.settings(), _images_digest(parts, encoder, encoding, seed)],
    ]
    batches = _batches(parts, encoder, encoding, seed)
    dataset, summary, cached = cached_dataset(inputs, batches, encoder.summary, title)
    summary.report(f"Prepared {title}{' (cached)' if cached else ''}")
    if summary.class_names:
        dataset = with_class_label(dataset, summary.class_names)
    if SPANS in dataset.column_names and not summary.images:
        dataset = dataset.remove_columns(SPANS)
    dataset.info.description = described(summary, encoder.template_variables.get(TODAY))
    return Mixture(dataset, parts, summary, seed)


def _images_digest(parts: list[Part], encoder: Encoder, encoding: str | None, seed: int) -> str:
    """Of every image that the sources name. The cache holds only references to them."""
    digest = xxhash.xxh3_128()
    for part in parts:
        for file, records in part.records(Summary(), encoding, seed):
            _turn_to(encoder, part, file)
            for _, record in records:
                digest.update(repr(encoder.files_named_by(record)).encode())
    return digest.hexdigest()


def _turn_to(encoder: Encoder, part: Part, file: Source) -> None:
    encoder.columns, encoder.train_on = part.columns, part.train_on
    if encoder.images is not None:
        encoder.images.folder = file.folder


def _batches(parts: list[Part], encoder: Encoder, encoding: str | None, seed: int) -> Iterator[list[NewRow]]:
    summary = encoder.summary
    sizes = [None if part.options.max_rows else file.rows for part in parts for file in part.files]
    total = None if None in sizes else sum(filter(None, sizes))
    pace = 0.5 if sys.stderr.isatty() else 15  # seconds between updates, which a log file keeps for good
    with datasets.utils.tqdm(
        desc="Preparing", total=total, unit=" rows", delay=pace, mininterval=pace, maxinterval=30, leave=False
    ) as progress:
        for part in parts:
            for file, records in part.records(summary, encoding, seed):
                _turn_to(encoder, part, file)
                before = summary.read
                for rows in encoder.batches(records, overlap=not file.transformed):
                    yield rows
                    progress.update(summary.read - progress.n)
                if summary.read == before and not part.options.max_rows:
                    summary.remark(f"{file.name} has no rows")
            summary.source_ends.append(summary.shapes.total())
