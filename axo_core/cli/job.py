"""From settings to a trainer, for `axo train` and `axo eval`.

The cheap checks come first: settings, model config, tokenizer and data. The weights load last.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, TrainerCallback, TrainingArguments

from axo_core.cli import lasting_defaults
from axo_core.cli.datasets import DataOptions, EvaluationData, load_data, rows_in_sight
from axo_core.cli.defaults import make_arguments
from axo_core.cli.processing import Processing
from axo_core.cli.settings import build
from axo_core.loading.adapters import adopt_adapter
from axo_core.loading.heads import ask_for_scalar_head, require_language_model
from axo_core.loading.inference import check_frozen_model, load_frozen_model
from axo_core.loading.init_kwargs import saved_init_kwargs
from axo_core.loading.lora_targets import describe_training
from axo_core.loading.model import load_model, load_model_config, prefer_one_loader
from axo_core.loading.options import ModelOptions
from axo_core.loading.precision import describe_precision
from axo_core.loading.tokenizer import adopt_template, has_own_turn_end, load_tokenizer
from axo_core.loading.untrained_rows import untrained_targets
from axo_core.model.structure import context_length
from axo_core.objectives import WITH_REFERENCE, objective_of
from axo_core.objectives.base import Objective
from axo_core.objectives.sequence import GroupLoss, as_objective
from axo_core.options import OptionValues, option
from axo_core.rollouts.options import check_rollout_options
from axo_core.rollouts.rewards.functions import Rewards
from axo_core.rollouts.rewards.sources import load_rewards
from axo_core.trainer.arguments import AxolotlTrainingArguments
from axo_core.trainer.datasets import by_name, prepare_run
from axo_core.trainer.online import as_prompts
from axo_core.trainer.trainer import AxolotlTrainer

Callbacks = Sequence[TrainerCallback | type[TrainerCallback]]
OwnObjective = Objective | GroupLoss | None


@dataclass
class CheckOptions:
    check_exactness: bool = option(False, "Train nothing: compare the gradient on a few samples in several layouts.")


OPTION_CLASSES = (CheckOptions, DataOptions, ModelOptions, AxolotlTrainingArguments)


class Job:
    """Checked settings. `function` is an objective of the user's, and `lasting` the defaults of a resumed run."""

    def __init__(
        self,
        given: OptionValues,
        args_cls: type[TrainingArguments] = AxolotlTrainingArguments,
        function: OwnObjective = None,
        evaluates_only: bool = False,
        lasting: OptionValues | None = None,
    ) -> None:
        self.given, self.function, self.evaluates_only = given, function, evaluates_only
        self.lasting = lasting or lasting_defaults.for_new_run(given, args_cls, function is not None)
        self.options = build(ModelOptions, self.lasting | given)
        self.options.refuse_ineffective(given)
        self.data = build(EvaluationData if evaluates_only else DataOptions, self.lasting | given)
        self.data.keep(given.get("keep_together", getattr(args_cls, "keep_together", None)))
        self.args = args = make_arguments(args_cls, given, self.data, self.lasting)
        self.objective = objective_of(args) if function is None else as_objective(function)
        self.frozen_models = _frozen_models(self.options, self.objective)
        if args.n_gpu > 1 and (getattr(args, "uses_segments", False) or function or self.options.quantised):
            raise ValueError(
                f"Packing, pairs and quantised models need one process for each of the {args.n_gpu} GPUs. Launch with "
                f"`torchrun --nproc-per-node {args.n_gpu} -m axo_core train ...` (or with your script in place of "
                "`-m axo_core train`), or choose one GPU with CUDA_VISIBLE_DEVICES=0."
            )

    def resuming(self, folder: str) -> "Job":
        """This job, with the defaults that the run or checkpoint in `folder` started with."""
        is_packed = self.objective.counts_groups or getattr(self.args, "trains_on_segments", False)
        lasting = lasting_defaults.of_saved_run(Path(folder), self.given, keeps_layout=not is_packed)
        if lasting == self.lasting:
            return self
        return Job(self.given, type(self.args), self.function, self.evaluates_only, lasting)

    def trainer(
        self, cls: Any = AxolotlTrainer, callbacks: Callbacks = (), checkpoint: str | None = None, **parts: object
    ) -> Any:
        """`parts` are further keywords of the trainer."""
        options, args, data = self.options, self.args, self.data
        if checkpoint is not None:
            _keep_init_kwargs(options, checkpoint)
        if options.adapter_path:
            adopt_adapter(options, self.given)
        config = load_model_config(options)
        has_new_head = self.choose_head(config)
        tokenizer, tokens = load_tokenizer(options)
        others = {
            key: check_frozen_model(name, f"{key}_name_or_path", options, tokenizer)
            for key, name in self.frozen_models.items()
        }
        rewards = self._rewards()
        data.resume(checkpoint)
        strategy = self.given.get("excess_length_strategy")
        has_teacher = "teacher_model" in others
        limit = getattr(args, "max_seq_length", self.lasting.get("max_seq_length"))
        processing = Processing(options, tokenizer, data.keeps_images)
        train_data, eval_data, has_chats = load_data(
            data, args, processing, strategy, self.objective, has_teacher, limit, context_length(config)
        )
        prepare_run(self.objective, config, train_data, eval_data, has_new_head)
        if processing.processor is None and not self.evaluates_only:
            _refuse_vision_options(options, args)
        turn_end = adopt_template(tokenizer, data.chat_template, has_chats)
        self.tokenizer, self.has_own_turn_end = tokenizer, has_own_turn_end(tokenizer, config, has_chats)
        if rewards:
            scored = by_name(eval_data) | ({"dataset": train_data} if self.objective.is_online else {})
            for name, rows in ((name, rows) for name, rows in scored.items() if rows is not None):
                rewards.check_columns(as_prompts(rows, name, args, tokenizer, config).columns, name)
            parts["reward_funcs"] = rewards.functions
        learns_tokens = not (options.adapter_path or self.objective.has_scalar_head)
        if learns_tokens:
            tokens += turn_end
        if options.use_peft and learns_tokens and not self.objective.is_online:
            tokens += untrained_targets(options, config, args, tokenizer, rows_in_sight(train_data), checkpoint)
        # A subclass's constructor may read or copy the weights, so there every rank has them unless told otherwise.
        if cls.__init__ is AxolotlTrainer.__init__:
            prefer_one_loader(args, options, config, tokens)
        self.model = model = load_model(options, config, args, tokenizer, tokens, checkpoint)
        if args.process_index == 0 and not self.evaluates_only:
            print(describe_precision(args, model), describe_training(model), sep="\n", file=sys.stderr)
        return cls(
            model=model,
            args=args,
            train_dataset=train_data,
            eval_dataset=eval_data,
            processing_class=processing.for_trainer(),
            callbacks=list(callbacks),
            **{key: load_frozen_model(each, args) for key, each in others.items()},
            **({} if self.function is None else {"objective": self.function}),
            **parts,
        )

    def choose_head(self, config: PreTrainedConfig) -> bool:
        """Give `config` the objective's head. Returns whether that is a new one, which the data has yet to size."""
        options = self.options
        if not self.objective.has_scalar_head:
            require_language_model(options, config)
            return False
        ask_for_scalar_head(options, config, self.objective.setting)
        is_new = options.adds_head and not options.adapter_path
        if is_new and self.evaluates_only:
            raise ValueError(
                f"{options.model_name_or_path} has no scalar head to evaluate. Train one with `axo train`."
            )
        return is_new

    def _rewards(self) -> Rewards:
        args = self.args
        if not isinstance(args, AxolotlTrainingArguments):
            return Rewards([])
        if args.reward_funcs and not (self.objective.is_online or self.data.evaluates):
            raise ValueError("reward_funcs would have no effect without objective: grpo, or data to evaluate on.")
        check_rollout_options(args, self.objective, len(args.reward_funcs or ()))
        return load_rewards(args.reward_funcs, args.device)


def _refuse_vision_options(options: ModelOptions, args: TrainingArguments) -> None:
    trains_vision = getattr(args, "train_vision", None) not in (None, "none")
    if trains_vision or options.processor_kwargs:
        name = "train_vision" if trains_vision else "processor_kwargs"
        raise ValueError(f"{name} would have no effect, since the data has no images.")


def _keep_init_kwargs(options: ModelOptions, checkpoint: str) -> None:
    """A resumed run goes on with the model that it had."""
    saved = saved_init_kwargs(Path(checkpoint))
    if options.model_init_kwargs not in (None, saved):
        raise ValueError(
            f"model_init_kwargs is {options.model_init_kwargs}, but {checkpoint} was trained with {saved or 'none'}. "
            "Resume without that option, or start a new run in another output_dir."
        )
    options.model_init_kwargs = saved


def _frozen_models(options: ModelOptions, objective: Objective) -> dict[str, str]:
    """The trainer's keyword for each reference or teacher that is named."""
    found = {"ref_model": options.ref_model_name_or_path, "teacher_model": options.teacher_model_name_or_path}
    if found["ref_model"] and not objective.reference:
        raise ValueError(
            f"ref_model_name_or_path would have no effect without objective: {WITH_REFERENCE}, or grpo_beta."
        )
    if found["teacher_model"] and not objective.teacher:
        raise ValueError("teacher_model_name_or_path would have no effect without objective: distill.")
    if objective.teacher and objective.is_online and not found["teacher_model"]:
        raise ValueError("distill_on_policy needs teacher_model_name_or_path.")
    return {key: name for key, name in found.items() if name}
