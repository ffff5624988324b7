"""What the trainer needs to sample and score completions: its checks, and its data as prompts."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainerCallback

from axo_core.batch.dataset import Rows, is_stream
from axo_core.data.arrow import has_transform
from axo_core.data.columns import field_of
from axo_core.data.example import Row
from axo_core.data.media.turns import has_images, may_hold_images
from axo_core.data.prepare import prepare_dataset
from axo_core.data.readers.features import stored_rows
from axo_core.data.vocabulary import Vocabulary
from axo_core.loading.towers import has_vision_tower
from axo_core.loss.engine import StoreMetrics
from axo_core.model.structure import context_length
from axo_core.objectives.base import Objective
from axo_core.parallel.ranks import Ranks
from axo_core.rollouts.agents.openings import NO_PROMPT, Openings
from axo_core.rollouts.agents.tools import Toolbox
from axo_core.rollouts.options import check_rollout_options, reads_rewards, refuse_changed, refuse_idle_options
from axo_core.rollouts.prompts import Prompts
from axo_core.trainer.arguments import AxolotlTrainingArguments


def make_toolbox(
    args: AxolotlTrainingArguments,
    objective: Objective,
    tools: object,
    environment_factory: object,
    rollout_func: object,
) -> Toolbox | None:
    """From the trainer's keywords, which must suit each other and the arguments."""
    has_tools = bool(tools or environment_factory)
    if (has_tools or rollout_func is not None) and not objective.is_online:
        raise ValueError(
            "tools, environment_factory and rollout_func would have no effect without objective='grpo', a "
            "token_objective or distill_on_policy."
        )
    if rollout_func is not None and (has_tools or not callable(rollout_func)):
        raise ValueError(
            "rollout_func must be a function that makes whole episodes, without tools or environment_factory."
        )
    if rollout_func is None and not args.use_vllm:
        refuse_changed(args, ["max_sampler_gap"], "use_vllm or rollout_func")
    if not has_tools:
        refuse_changed(args, ["max_tool_calling_iterations", "tool_timeout"], "tools or environment_factory")
        return None
    return Toolbox(tools, environment_factory, has_threads=args.tool_timeout is not None)


def check_online_setup(
    args: AxolotlTrainingArguments, objective: Objective, rewards: int, of_environments: int, is_own: bool
) -> None:
    """`is_own`: whether a loss or a source of the user's may read the options that nothing of ours does."""
    check_rollout_options(args, objective, rewards, of_environments)
    if not is_own:
        refuse_idle_options(args, objective.is_online, rewards)
    if reads_rewards(objective) and args.metric_for_best_model in ("loss", "eval_loss"):
        raise ValueError(
            "metric_for_best_model is the loss, which under reinforcement learning says nothing of how good a model "
            "is. Set it to reward."
        )


def one_step_without_prompts(args: AxolotlTrainingArguments, ranks: Ranks) -> Dataset:
    """For an environment that makes up its own tasks. Each step is then an epoch, with seeds of its own."""
    prompts = args.train_batch_size * args.gradient_accumulation_steps * ranks.dp_size
    return Dataset.from_dict({"prompt": [NO_PROMPT] * prompts})


class StepTimer(TrainerCallback):
    """Logs `step_time`: the seconds of a step with its sampling, without the evaluations and saves between steps."""

    def __init__(self, store_metrics: StoreMetrics) -> None:
        self._store_metrics, self._start = store_metrics, time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._store_metrics({"step_time": time.perf_counter() - self._start}, "train", 1)
        self._restart()

    def _restart(self, *args: object, **kwargs: object) -> None:
        self._start = time.perf_counter()

    on_epoch_begin = on_evaluate = on_save = _restart


def as_prompts(
    dataset: Rows,
    name: str,
    args: Any,
    processing_class: Any,
    config: PreTrainedConfig,
    vocabulary: Vocabulary | None = None,
    toolbox: Toolbox | None = None,
) -> Prompts:
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ValueError("Completions are sampled and read as text. Pass the model's tokenizer as processing_class.")
    example = _unprepared_row_with_images(dataset) if has_vision_tower(config) else None
    if example is not None:
        _refuse_parts_of_prompt(example, name)
        columns = {"prompt": "prompt"} if "prompt" in example else None
        dataset = prepare_dataset(dataset, processing_class, prompts_only=True, columns=columns)
    limit = sequence_limit(args.max_seq_length, context_length(config))
    openings = None if toolbox is None else Openings(toolbox, tokenizer, args.max_completion_length, limit)
    return Prompts(dataset, name, tokenizer, limit, args.max_completion_length, vocabulary, openings)


def _unprepared_row_with_images(dataset: Rows) -> Row | None:
    rows: Iterable[object] = (dataset[index] for index in range(0 if is_stream(dataset) else len(dataset)))
    if isinstance(dataset, Dataset) and not has_transform(dataset):
        rows = stored_rows(dataset) if may_hold_images(dataset.data.schema) else ()
    for row in rows:
        if not isinstance(row, Mapping) or row.keys() & {"prompt_ids", "input_ids"}:
            return None
        if has_images(row) or has_images({"images": row.get("image")}):
            return row
    return None


def _refuse_parts_of_prompt(row: Row, name: str) -> None:
    """Beside a prompt of text these columns are only for reward functions, but `prepare_dataset` would add them."""
    for column in row:
        if field_of(column) in ("input", "system", "history"):
            raise ValueError(
                f"{name} has images and the column {column!r}, which may or may not be part of the prompt. If it is, "
                "pass the data through prepare_dataset(..., prompts_only=True). If not, rename it."
            )


def sequence_limit(max_seq_length: int | None, context: int | None) -> int | None:
    """The most tokens in a prompt with its completion."""
    return min(filter(None, (max_seq_length, context)), default=None)
