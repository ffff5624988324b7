"""The parts that an AxolotlTrainer owns. Those without a state are made from the arguments when they are asked for."""

from typing import TYPE_CHECKING, Any

from torch import nn

from axo_core.batch.dataset import Rows
from axo_core.batch.sources import BatchSource
from axo_core.data.media.processor import ImageReader
from axo_core.loss.engine import LossEngine
from axo_core.loss.metrics import MetricBuffers
from axo_core.loss.providers import Teacher
from axo_core.loss.reference import Reference
from axo_core.loss.runner import Demands, Probed, Runner
from axo_core.model.structure import base_model, is_causal, unwrapped
from axo_core.objectives import objective_of
from axo_core.objectives.base import Objective
from axo_core.rollouts.agents.tools import Toolbox
from axo_core.rollouts.outside.vllm_engine import VllmEngine
from axo_core.rollouts.rewards.functions import Rewards
from axo_core.rollouts.rewards.sources import load_rewards
from axo_core.rollouts.sampler import Sampler
from axo_core.trainer.accelerator import compiles_whole
from axo_core.trainer.keywords import SharedKeywords
from axo_core.trainer.mixins.sequence_parallel import SequenceParallelMixin
from axo_core.trainer.online import StepTimer, as_prompts, check_online_setup, make_toolbox, one_step_without_prompts
from axo_core.trainer.padding import why_padding_is_needed
from axo_core.trainer.token_checks import vocabulary_of

if TYPE_CHECKING:
    from axo_core.trainer.arguments import AxolotlTrainingArguments

_OURS = ("axo_core.", "transformers.")


class TrainerParts(SequenceParallelMixin):
    """A callback may change the arguments during a run, so nothing that is derived from them is kept."""

    args: "AxolotlTrainingArguments"
    model: Any
    train_dataset: Rows
    eval_dataset: Rows
    # Named as ours: a subclass may use `objective`, `teacher_model` and the like for its own ends.
    _axo_objective: Objective | None = None
    _axo_teacher: nn.Module | None = None
    _axo_ref_model: nn.Module | None = None
    _axo_reference: Reference | None = None
    _axo_rewards = Rewards([])
    _axo_toolbox: Toolbox | None = None
    _axo_vllm: VllmEngine | None = None
    _axo_rollout_func: Any = None
    _evaluated: Rows = None  # the evaluation set that a loader was last made of, as it was given
    _probed: Probed
    _metric_buffers: MetricBuffers
    store_metrics: Any  # the documented hook, which also gets the objective's metrics

    def _set_up_rollouts(self, given: SharedKeywords) -> None:
        """The trainer's keyword `reward_funcs` wins over the names in the arguments."""
        args, objective = self.args, self._get_objective()
        reward_funcs = args.reward_funcs if given.reward_funcs is None else given.reward_funcs
        rewards = load_rewards(reward_funcs, args.device, given.reward_processing_classes)
        toolbox = make_toolbox(args, objective, given.tools, given.environment_factory, given.rollout_func)
        of_environments = [] if toolbox is None else toolbox.reward_functions()
        is_own = self._has_own_loss or self._is_users("training_step") or isinstance(self.train_dataset, BatchSource)
        check_online_setup(args, objective, len(rewards), len(of_environments), is_own)
        self._axo_rewards = Rewards([*rewards.functions, *of_environments])
        self._axo_toolbox, self._axo_rollout_func = toolbox, given.rollout_func
        if objective.is_online:
            self._axo_vllm = VllmEngine(args, self.accelerator, self._ranks) if args.use_vllm else None
            self.add_callback(StepTimer(self.store_metrics))
        if self.train_dataset is None and callable(given.environment_factory) and args.max_steps > 0:
            self.train_dataset = one_step_without_prompts(args, self._ranks)

    def _sampler_of(self, dataset: Rows, name: str) -> Sampler:
        model, args = base_model(self.model), self.args
        others = {"ref_model": self._axo_ref_model, "teacher_model": self._axo_teacher}
        is_online = self._get_objective().is_online
        vocabulary = vocabulary_of(model, others if is_online else {}, allows_marks=False)
        prompts = as_prompts(dataset, name, args, self.processing_class, model.config, vocabulary, self._axo_toolbox)
        return Sampler(
            prompts,
            self._axo_rewards,
            args,
            runner=lambda: self._runner,
            state=lambda: self.state,
            rollout_func=None if self._axo_rollout_func is None else self._call_rollout_func,
            vllm=self._axo_vllm,
            waits_for_tools=args.full_determinism,
        )

    def _call_rollout_func(self, prompts: list[object]) -> object:
        """Such a function may read these attributes of TRL's trainer."""
        self.num_generations = self.args.num_generations
        self.vllm_generation = None if self._axo_vllm is None else self._axo_vllm.adapter
        return self._axo_rollout_func(prompts, self)

    def _get_objective(self) -> Objective:
        config = getattr(getattr(self, "model", None), "config", None)
        return (self._axo_objective or objective_of(self.args)).for_model(config)

    def _get_reference(self) -> Reference | None:
        if self._axo_reference is None and self._get_objective().reference:
            self._axo_reference = Reference(self._axo_ref_model)
        return self._axo_reference

    @property
    def _runner(self) -> Runner:
        args = self.args
        smoothing = "label_smoothing_factor" if self.label_smoother else None
        needs_padding = why_padding_is_needed(
            args,
            self.model,
            tensor_degree=self.get_tp_size(),
            has_loss_func=self.compute_loss_func is not None,
            is_compiled=compiles_whole(self.accelerator),
            has_own_step=self._has_own_loss or self._is_users("training_step"),
        )
        demands = Demands(
            packed=self._uses_segments,
            sample_packing=args.sample_packing,
            tree_packing=args.tree_packing,
            padding_free=args.padding_free,
            needs_padding=needs_padding,
            has_own_loss=self._has_own_loss,
            fused_loss=args.fused_loss,
            fused_layers=args.fused_layers,
            needs_logits="compute_loss_func" if self.compute_loss_func else smoothing,
            compiled=args.torch_compile or args.fp8,
            max_tokens_per_pass=args.max_tokens_per_pass,
            images=ImageReader.of(self.processing_class),
        )
        return Runner(
            model=unwrapped(self.model),
            objective=self._get_objective(),
            demands=demands,
            ranks=self._ranks,
            device=args.device,
            wrapped=self.model_wrapped,
            read_only=tuple(model for model in (self._axo_teacher, self._axo_ref_model) if model is not None),
            autocast=self.accelerator.autocast,
            is_half=self.accelerator.mixed_precision != "no",
            has_engine=self.is_fsdp_enabled or self.is_deepspeed_enabled,
            probed=self._probed,
        )

    @property
    def _loss_engine(self) -> LossEngine:
        teacher = None if self._axo_teacher is None else Teacher(self._axo_teacher)
        providers = [provider for provider in (self._get_reference(), teacher) if provider is not None]
        return LossEngine(self._runner, providers, self.store_metrics)

    @property
    def _trains_a_decoder(self) -> bool:
        """Whether the loss is ours to compute. Without an objective for its head, a classifier's is the Trainer's."""
        return is_causal(unwrapped(self.model)) or self._get_objective().has_scalar_head

    @property
    def _counts_groups(self) -> bool:
        return self._get_objective().counts_groups

    @property
    def _trains_on_segments(self) -> bool:
        return self._counts_groups or self.args.trains_on_segments

    @property
    def _uses_segments(self) -> bool:
        return self._counts_groups or self.args.uses_segments

    @property
    def _has_own_loss(self) -> bool:
        subclasses = (cls for cls in type(self).__mro__ if not cls.__module__.startswith(_OURS))
        is_in_subclass = any("compute_loss" in vars(cls) for cls in subclasses)
        return is_in_subclass or self._is_users("compute_loss", "orpo_compute_loss")

    def _is_users(self, *methods: str) -> bool:
        """Whether a subclass or the instance has replaced one of these methods."""
        # `functools.wraps` copies `__module__` from the wrapped function, but not the globals.
        owners = (getattr(getattr(self, name), "__globals__", {}).get("__name__", "") for name in methods)
        return not all(owner.startswith(_OURS) for owner in owners)
