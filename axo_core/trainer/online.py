"""What the trainer needs to sample and score completions: its checks, and its data as prompts."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from axo_core.batch.dataset import Rows
from axo_core.data.vocabulary import Vocabulary
from axo_core.model.structure import context_length
from axo_core.objectives.base import Objective
from axo_core.rollouts.options import check_rollout_options, refuse_idle_options
from axo_core.rollouts.prompts import Prompts
from axo_core.rollouts.rewards import Rewards
from axo_core.trainer.arguments import AxolotlTrainingArguments


def check_online_setup(args: AxolotlTrainingArguments, objective: Objective, rewards: Rewards, is_own: bool) -> None:
    """`is_own`: whether a loss or a source of the user's may read the options that nothing of ours does."""
    check_rollout_options(args, objective.is_online, len(rewards))
    if not is_own:
        refuse_idle_options(args, objective.is_online, len(rewards))
    if objective.is_online and args.metric_for_best_model in ("loss", "eval_loss"):
        raise ValueError(
            "metric_for_best_model is the loss, which under reinforcement learning says nothing of how good a model "
            "is. Set it to reward."
        )


def as_prompts(
    dataset: Rows,
    name: str,
    args: Any,
    processing_class: object,
    config: PreTrainedConfig,
    vocabulary: Vocabulary | None = None,
) -> Prompts:
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ValueError("reward_funcs read completions as text. Pass the model's tokenizer as processing_class.")
    limit = sequence_limit(args.max_seq_length, context_length(config))
    return Prompts(dataset, name, tokenizer, limit, args.max_completion_length, vocabulary)


def sequence_limit(max_seq_length: int | None, context: int | None) -> int | None:
    """The most tokens in a prompt with its completion."""
    return min(filter(None, (max_seq_length, context)), default=None)
