"""Prepares a run's training and evaluation data, and checks that it suits the task."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments

from axo_core.batch.seeding import data_seed
from axo_core.checkpoint.fingerprint import DAY
from axo_core.checkpoint.position import Position
from axo_core.cli.processing import Processing
from axo_core.data.columns import field_of
from axo_core.data.encode import Encoder
from axo_core.data.example import Row
from axo_core.data.length_limit import drop_reason, sample_limit
from axo_core.data.mixture import TRAIN_ON, Mixture
from axo_core.data.prepare import make_encoder, prepare_mixture
from axo_core.data.prompts import AnswerEncoder, PromptEncoder
from axo_core.data.streamed import SourceStream
from axo_core.data.trl_tokens import TrlTokenizer
from axo_core.data.unpaired import UnpairedEncoder, unpaired, with_mismatches
from axo_core.names import plural
from axo_core.objectives import check_data
from axo_core.objectives.base import Objective
from axo_core.options import option
from axo_core.parallel.ranks import wait_without_limit
from axo_core.trainer.online import sequence_limit

logger = logging.getLogger(__name__)
_TRL_TRAINERS: dict[object, type[Encoder]] = {"grpo": PromptEncoder, "kto": UnpairedEncoder}
Sources = str | list[str | dict[str, object]]
# The training set; the evaluation set, or several by name; and whether training sees a chat template.
PreparedData = tuple[Dataset | SourceStream | None, Dataset | dict[str, Dataset] | None, bool]


@dataclass
class DataOptions:
    dataset: Sources | None = option(None, "Training data: files, folders, globs or Hub names (name:config@split).")
    eval_dataset: dict[str, Sources] | Sources | None = option(None, "Evaluation data, or a mapping of named sets.")
    streaming: bool = option(False, "Read and tokenise dataset as training goes, and keep no copy. Needs max_steps.")
    eval_fraction: float | None = option(None, "Share of dataset to hold out for evaluation, chosen by the seed.")
    train_on: str = option("auto", "Which turns are trained.", choices=list(TRAIN_ON))
    columns: dict[str, str] | None = option(
        None, "Your names for the usual columns, such as {prompt: q, completion: a}."
    )
    keep_columns: list[str] | None = option(None, "Columns to pass on to the trainer, for a subclass's loss.")
    ignore_keys: list[str] | None = option(None, "Columns, and keys of turns, to read as if they were absent.")
    chat_template: str | None = option(None, "In place of the model's own: Jinja text, a file, chatml, plain or none.")
    chat_template_kwargs: dict[str, object] | None = option(None, "The template's variables, such as enable_thinking.")
    encoding: str | None = option(None, "The encoding of text files, where it is not detected.")
    trl_tokenization: dict[str, object] | None = option(None, "Train the tokens that TRL would, as in {trainer: sft}.")
    axolotl_images: bool = option(False, "Read conversations and place their images as Axolotl does.")

    may_lack_dataset = False
    _started_on = None

    def __post_init__(self) -> None:
        if not self.dataset and not self.may_lack_dataset:
            raise ValueError("dataset is not set. Name the training data in the config, or pass --dataset FILE.")
        if self.eval_fraction and not 0 < self.eval_fraction < 1:
            raise ValueError(f"eval_fraction is {self.eval_fraction}, but must be between 0 and 1, such as 0.05.")
        if self.eval_fraction and self.eval_dataset:
            raise ValueError("eval_dataset and eval_fraction are both set. Keep one.")
        if self.eval_fraction and self.streaming:
            raise ValueError("eval_fraction needs data of known length, not a stream. Give an eval_dataset instead.")
        if self.trl_tokenization is not None and (
            self.train_on not in ("auto", "assistant")
            or self.columns
            or (self.chat_template_kwargs and not _takes_variables(self.trl_tokenization))
        ):
            raise ValueError("trl_tokenization decides what train_on, columns and chat_template_kwargs do. Keep one.")
        if self.trl_tokenization is not None and self.axolotl_images:
            raise ValueError("trl_tokenization and axolotl_images each decide how a record is read. Keep one.")

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_dataset or self.eval_fraction)

    @property
    def keeps_images(self) -> bool:
        named = (self.columns or {}).get("images")
        return any(column == named or field_of(column) == "images" for column in self.keep_columns or ())

    def keep(self, column: str | None) -> None:
        if column and column not in (self.keep_columns or ()):
            self.keep_columns = [*(self.keep_columns or ()), column]

    def resume(self, checkpoint: str | None) -> None:
        """Give a chat template that writes the date the one that it wrote when the run began."""
        position = None if checkpoint is None else Position.load(Path(checkpoint))
        self._started_on = None if position is None else position.data.get(DAY)

    def encoder(
        self,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin,
        limit: int | None,
        strategy: str | None,
        context: int | None = None,
        kind: type[Encoder] = Encoder,
    ) -> Encoder:
        options = (self.columns, self.keep_columns or (), self.chat_template, self.chat_template_kwargs)
        encoder = make_encoder(
            tokenizer, limit, self.train_on, strategy, *options, self.ignore_keys or (), self._started_on, kind
        )
        encoder.context, encoder.axolotl_images = context, self.axolotl_images
        if kind is PromptEncoder and self.streaming:
            raise ValueError("streaming cannot go with prompts to complete. Remove that option.")
        if self.trl_tokenization is not None:
            variables = encoder.template_variables
            encoder.trl = TrlTokenizer(self.trl_tokenization, encoder.tokenizer, encoder.chat_template, variables)
            trainer = self.trl_tokenization["trainer"]
            if _TRL_TRAINERS.get(trainer, Encoder) is not (Encoder if kind is AnswerEncoder else kind):
                raise ValueError(f"trl_tokenization with trainer: {trainer} does not suit this objective. Remove it.")
        return encoder


def _takes_variables(tokenization: Row) -> bool:
    return tokenization.get("trainer") == "grpo" or tokenization.get("axolotl_type") == "chat_template"


class EvaluationData(DataOptions):
    may_lack_dataset = True


def rows_in_sight(train: Iterable[Row] | None) -> Iterable[Row]:
    """The training rows that can be looked at before training: all of a dataset, and the first of a stream."""
    if isinstance(train, SourceStream):
        return train.openings()
    return () if train is None else train


def _room_for_prompt(args: TrainingArguments, limit: int | None, context: int | None) -> int | None:
    """None if there is no limit, or no room for any prompt, which is then refused by its row."""
    whole = sequence_limit(limit, context)
    room = None if whole is None else whole - getattr(args, "max_completion_length", 0)
    return room if room and room > 1 else None


def _in_trls_kto_batches(prepared: PreparedData, args: TrainingArguments, limit: int) -> PreparedData:
    """TRL shuffles the training rows once, and takes the mismatched completions from within each batch."""
    train, evaluated, has_chats = prepared
    size = args.per_device_train_batch_size
    if size < 2:
        raise ValueError("TRL's KTO needs a per_device_train_batch_size above 1. Raise it, or remove trl_tokenization.")

    def in_order(rows: Dataset) -> Dataset:
        return with_mismatches(unpaired(rows, "eval_dataset"), "eval_dataset", limit, size)

    if isinstance(train, Dataset):
        shuffled = unpaired(train, "dataset").shuffle(seed=args.seed, keep_in_memory=True)
        train = with_mismatches(shuffled, "dataset", limit, size)
    if isinstance(evaluated, dict):
        return train, {name: in_order(rows) for name, rows in evaluated.items()}, has_chats
    return train, None if evaluated is None else in_order(evaluated), has_chats


def load_data(
    data: DataOptions,
    args: TrainingArguments,
    processing: Processing,
    strategy: str | None,
    objective: Objective,
    has_teacher: bool,
    limit: int | None,
    context: int | None,
) -> PreparedData:
    """An unset `strategy` follows the data, and an unset `limit` the model's `context`."""
    declared = getattr(args, "excess_length_strategy", "drop")  # a subclass may have its own default
    strategy = strategy or (None if declared == "drop" else declared)
    seed = data_seed(args)

    def encoder(is_eval: bool = False) -> Encoder:
        if objective.is_online:
            room = _room_for_prompt(args, limit, context) if strategy else None  # or a long one is refused later
            return data.encoder(processing.current, room, strategy, context, PromptEncoder)
        is_scored = is_eval and getattr(args, "reward_funcs", None) and objective.encoder is Encoder
        return data.encoder(
            processing.current, limit, strategy, context, AnswerEncoder if is_scored else objective.encoder
        )

    def prepare(key: str, sources: Sources | None, is_eval: bool = False) -> Mixture:
        mixture = prepare_mixture(sources, encoder(is_eval), data.encoding, seed)
        too_long = mixture.drops.get(drop_reason(sample_limit(limit, context)))
        if too_long and limit is None and args.process_index == 0:
            logger.warning(
                "Dropped %s of %s for being longer than the model's context of %d tokens. Set "
                "excess_length_strategy: truncate to cut such samples, or extend the context with RoPE scaling in "
                "model_init_kwargs.",
                plural(too_long, "sample"),
                key,
                context,
            )
        check_data(objective, key, mixture.dataset[0], has_teacher)
        return mixture

    def prepare_all() -> PreparedData:
        train, has_chats, named = None, False, data.eval_dataset
        if data.eval_fraction:
            mixture = prepare("dataset", data.dataset, is_eval=True)
            return *mixture.split(data.eval_fraction), mixture.has_chats
        if data.streaming:
            shuffle_seed = None if getattr(args, "curriculum_sampling", False) else seed
            train = SourceStream(data.dataset, encoder(), data.encoding, shuffle_seed)
            check_data(objective, "dataset", next(train.openings()), has_teacher)
            has_chats = train.starts_with_chats()
        elif not data.may_lack_dataset:
            mixture = prepare("dataset", data.dataset)
            train, has_chats = mixture.whole(), mixture.has_chats
        if isinstance(named, dict):
            sets = {name: prepare(f"eval_dataset {name}", each, is_eval=True).whole() for name, each in named.items()}
            return train, sets, has_chats
        return train, prepare("eval_dataset", named, is_eval=True).whole() if named else None, has_chats

    def arrange_all() -> PreparedData:
        prepared, is_kto = prepare_all(), (data.trl_tokenization or {}).get("trainer") == "kto"
        return _in_trls_kto_batches(prepared, args, sample_limit(limit, context)) if is_kto else prepared

    # One rank of each node prepares the data, for as long as that takes. The others then find it in the cache.
    first = processing.run(arrange_all) if args.local_process_index == 0 else None
    wait_without_limit()
    prepared = first or processing.run(arrange_all)
    wait_without_limit()
    return prepared
