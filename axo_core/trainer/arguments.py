"""AxolotlTrainer's arguments: each mixin's options, and the rules for how they combine."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, cast

import torch
from transformers import TrainingArguments

from axo_core.checkpoint.trainer_state import is_better_when_lower
from axo_core.data.length_limit import check_limit
from axo_core.loading.towers import TRAIN_VISION
from axo_core.objectives import ObjectiveOptions, objective_of
from axo_core.objectives.base import Objective
from axo_core.options import as_mapping, check_choice, option
from axo_core.parallel.schemes import SCHEMES
from axo_core.redaction import hide_credentials
from axo_core.rollouts.options import RolloutOptions, reads_rewards
from axo_core.trainer.fsdp_options import check_fsdp_options, fsdp_set_up
from axo_core.trainer.mixins.monitoring import MonitoringOptions
from axo_core.trainer.mixins.optimizer import OptimizerOptions
from axo_core.trainer.mixins.scheduler import SchedulerOptions
from axo_core.trainer.mixins.sequence_parallel import SequenceParallelOptions

_COUNTS = (
    "sequence_parallel_degree",
    "sample_packing_group_size",
    "sample_packing_bin_size",
    "max_non_finite_steps",
    "max_tokens_per_pass",
)
_NEED_PACKING = (
    "multipack_real_batches",
    "sample_packing_sequentially",
    "sample_packing_group_size",
    "sample_packing_bin_size",
    "sample_packing_effort",
)
_PLAN_AHEAD = ("sample_packing", "eval_sample_packing", "pretraining")


@dataclass
class PackingOptions:
    padding_free: bool | None = option(
        None,
        "Give the model each micro-batch in one row, with no padding. Unset: wherever nothing else changes. "
        "True: an error where it cannot be done. False: padded, and under sft not fused.",
    )
    sample_packing: bool = option(False, "Pack training samples into rows, with no padding.")
    eval_sample_packing: bool | None = option(None, "Pack evaluation samples. Unset, it follows sample_packing.")
    max_seq_length: int | None = option(
        None,
        "The most tokens in a packed sample, or in a response with its prompt. "
        "Unset: the model's context, with rows sized as for 2,048.",
    )
    multipack_real_batches: bool = option(
        False, "Make batch-size rows of max_seq_length tokens, and not one row of batch size × max_seq_length."
    )
    sample_packing_sequentially: bool = option(False, "Fill rows in the order drawn, which packs less tightly.")
    sample_packing_group_size: int | None = option(None, "Pack within windows of this many samples.")
    sample_packing_bin_size: int | None = option(None, "The most samples in a row.")
    sample_packing_effort: str = option("tight", "`tight` searches for the fewest rows; `fast` is best-fit decreasing.")
    sample_packing_efficiency: float | None = option(None, "Accepted, and without effect: step counts are exact.")
    curriculum_sampling: bool = option(
        False,
        "Keep the dataset's order. Packing then fills rows in that order, or within the windows of "
        "sample_packing_group_size.",
    )
    pretraining: bool = option(
        False, "Rows arrive packed, with positions that restart, or as a stream. No sampler is used for training."
    )
    excess_length_strategy: str = option(
        "drop", "For samples over max_seq_length: drop, truncate, split or raise. What is lost is reported."
    )
    tree_packing: bool = option(False, "Put samples that share a prefix into one row, and compute that prefix once.")
    keep_together: str | None = option(None, "A column. Samples with the same value in it share a row.")


@dataclass
class LossOptions:
    fused_loss: bool | None = option(None, "Compute the loss without logits. Unset: wherever nothing needs them.")
    fused_layers: bool | None = option(
        None,
        "Keep fewer activations in norms, gated MLPs and LoRA. Unset: wherever the loss is fused and the layer "
        "allows it. True: an error where it cannot be done.",
    )
    max_tokens_per_pass: int | None = option(
        None, "Run a micro-batch that computes more tokens than this in several passes, to the same gradient."
    )
    keep_half_precision_weights: bool = option(
        False, "Train half-precision weights as they are, and not in float32. Small updates are then rounded away."
    )
    train_vision: str | None = option(
        None,
        "What is trained of a model's vision side. Unset: each weight is left as it is, and in axo train none.",
        choices=list(TRAIN_VISION),
    )


@dataclass
class NonFiniteOptions:
    max_non_finite_steps: int | None = option(
        3,
        "Skip steps whose loss or gradient is not finite, and stop after this many in a row. "
        "None: take them, as the stock Trainer does.",
    )


@dataclass
class AcceleratorOptions:
    activation_offloading: bool = option(
        False, "Checkpoint each layer, and keep its input in the host's memory until the backward pass."
    )
    fp8: bool = option(False, "Multiply in float8, through torchao. Use with torch_compile.")


@dataclass
class AxolotlTrainingArguments(
    NonFiniteOptions,
    PackingOptions,
    LossOptions,
    ObjectiveOptions,  # type: ignore[misc]
    RolloutOptions,
    SequenceParallelOptions,
    AcceleratorOptions,
    OptimizerOptions,
    SchedulerOptions,
    MonitoringOptions,
    TrainingArguments,
):
    """`TrainingArguments` with the options of `AxolotlTrainer`. Its `optim` may also be `muon`.

    A combination that contradicts itself or has no effect is a `ValueError` that names the arguments.
    """

    # Declared again, to keep it out of the repr that `dataclass` writes for each subclass.
    hub_token: str | None = field(default=None, repr=False, metadata={"help": "The token for pushes to the Hub."})

    def __post_init__(self) -> None:
        if self.load_best_model_at_end and self.metric_for_best_model is None and reads_rewards(objective_of(self)):
            self.metric_for_best_model = "reward"
        if self.greater_is_better is None and is_better_when_lower(self.metric_for_best_model):
            self.greater_is_better = False
        if self.activation_offloading and self.activation_checkpointing is None:
            self.activation_checkpointing = True
        with fsdp_set_up(self):
            super().__post_init__()
        self._complete()

    def _complete(self) -> None:
        self._check_values()
        self._check_combinations()
        checkpointing = as_mapping(self.activation_checkpointing_kwargs)
        if self.activation_offloading or checkpointing.get("offload"):
            # transformers' own option. It asks for pinned memory, which a torch for the CPU alone does not have.
            has_accelerator = torch.accelerator.current_accelerator() is not None
            self.activation_checkpointing_kwargs = checkpointing | {"offload": has_accelerator}

    def to_dict(self) -> dict[str, Any]:
        """The arguments as trackers record them, with every credential hidden."""
        # transformers hides only the names that end in `_token`.
        return hide_credentials(super().to_dict())  # type: ignore[no-untyped-call]

    def __str__(self) -> str:
        lines = (f"{name}={value},\n" for name, value in sorted(self.to_dict().items()))
        return f"{type(self).__name__}(\n{''.join(lines)})"

    @property
    def trains_on_groups(self) -> bool:
        """Whether the objective compares whole responses."""
        return objective_of(self).counts_groups

    @property
    def trains_on_segments(self) -> bool:
        """Whether training batches are packed ones."""
        whole_rows = self.trains_on_groups or self.sequence_parallel_degree > 1
        return self.sample_packing or self.pretraining or whole_rows

    @property
    def uses_segments(self) -> bool:
        """Whether training or evaluation batches are packed ones."""
        return self.trains_on_segments or bool(self.eval_sample_packing)

    def _check_values(self) -> None:
        check_limit(self.max_seq_length, self.excess_length_strategy)
        check_fsdp_options(self)
        check_choice(self, "sample_packing_effort", ("tight", "fast"))
        check_choice(self, "sequence_parallel_scheme", SCHEMES)
        if self.train_vision is not None:
            check_choice(self, "train_vision", TRAIN_VISION)
        for name in _COUNTS:
            value = getattr(self, name)
            unset = value is None and name != "sequence_parallel_degree"
            if not unset and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
                raise ValueError(f"{name} must be a whole number, 1 or more; got {value!r}.")

    def _check_combinations(self) -> None:
        defaults = {each.name: each.default for each in fields(self)}
        groups, split = self.trains_on_groups, self.sequence_parallel_degree > 1
        packs = self.sample_packing or bool(self.eval_sample_packing) or self.pretraining
        for names, effective, needs in (
            (_NEED_PACKING, packs, "sample_packing"),
            (("excess_length_strategy",), packs or groups, "sample_packing or an objective on pairs"),
            (("sequence_parallel_scheme",), split, "a sequence_parallel_degree above 1"),
        ):
            idle = [name for name in names if getattr(self, name) != defaults[name]]
            if idle and not effective:
                raise ValueError(f"{' and '.join(idle)} would have no effect without {needs}.")
        for name in ("tree_packing", "keep_together"):
            if getattr(self, name) and (self.pretraining or not self.sample_packing):
                raise ValueError(f"{name} needs sample_packing, and cannot go with pretraining, which has no sampler.")
        self._check_objective(objective_of(self))

    def _check_objective(self, objective: Objective) -> None:
        """`objective` is the one that these arguments choose, or a function that the trainer was given."""
        for first, second, reason in self._clashes(objective):
            raise ValueError(f"{first} cannot go with {second}: {reason}.")

    def _clashes(self, objective: Objective) -> Iterator[tuple[str, str, str]]:
        groups, setting, split = objective.counts_groups, objective.setting, self.sequence_parallel_degree > 1
        named = objective_of(self)
        if named.setting != setting and (self.trains_on_groups or self.objective):
            yield "A function as objective", named.setting, "each defines the loss"
        segments = setting if groups else "sample_packing or sequence_parallel_degree"
        sampling = f"train_sampling_strategy={self.train_sampling_strategy!r}"
        by_length = self.train_sampling_strategy in ("group_by_length", "batch_rebalance")
        pads_nothing = split or ((self.sample_packing or self.pretraining) and self.eval_sample_packing is not False)
        if self.padding_free is False and pads_nothing:
            yield "padding_free=False", "sample_packing, pretraining or sequence_parallel_degree", "those pad no sample"
        if self.activation_offloading and not self.activation_checkpointing:
            yield "activation_offloading", "activation_checkpointing=False", "it offloads what checkpointing keeps"
        if self.fp8 and self.fp16:
            yield "fp8", "fp16", "what is not float8 runs in bfloat16"
        for name in _PLAN_AHEAD if objective.is_online else ():
            if getattr(self, name):
                yield setting, name, "completions are laid out as they come, with every prompt computed once"
        if objective.is_online and by_length:
            yield setting, sampling, "the length of a completion is not known ahead"
        if groups and self.pretraining:
            yield setting, "pretraining", "it trains on preference pairs"
        if not objective.is_cross_entropy and self.label_smoothing_factor:
            yield setting, "label_smoothing_factor", "it has its own loss"
        if groups and self.excess_length_strategy == "split":
            yield setting, "excess_length_strategy='split'", "each piece would need a label or a pair of its own"
        if objective.has_scalar_head and self.fused_loss:
            yield setting, "fused_loss", "a scalar head has no logits to save"
        if objective.has_scalar_head and (getattr(self, "fsdp_plugin_args", None) or {}).get("fsdp_version") == 1:
            yield setting, "FSDP 1", "it hooks a model's output before the head's result is in it; use version 2"
        if self.fused_loss and self.label_smoothing_factor:
            yield "fused_loss", "label_smoothing_factor", "smoothing needs the logits"
        if self.tree_packing and self.label_smoothing_factor:
            yield "tree_packing", "label_smoothing_factor", "smoothing needs the logits of each sample whole"
        if self.tree_packing and self.neftune_noise_alpha:
            yield "tree_packing", "neftune_noise_alpha", "each sample has its own noise, and so shares nothing"
        if objective.is_online and self.neftune_noise_alpha:
            yield setting, "neftune_noise_alpha", "the model that is trained must be the one that has sampled"
        if self.curriculum_sampling and by_length:
            yield "curriculum_sampling", sampling, "each sets the order"
        if self.sample_packing and by_length:
            yield "sample_packing", sampling, "packing leaves no padding to save"
        if (groups or self.trains_on_segments) and self.train_sampling_strategy == "batch_rebalance":
            yield segments, sampling, "that sampler deals samples to ranks by itself"
        if split and not self.average_tokens_across_devices:
            yield "sequence_parallel_degree", "average_tokens_across_devices=False", "ranks share a row's targets"
        if (groups or self.trains_on_segments) and not self.dataloader_in_order:
            yield segments, "dataloader_in_order=False", "ranks, and a resumed run, rely on the order"
        if self.uses_segments and getattr(self.parallelism_config, "non_data_parallel_size", 1) > 1:
            yield segments, "tensor or context parallelism in parallelism_config", "each deals batches in its own way"


def with_all_options(args: TrainingArguments | None) -> AxolotlTrainingArguments:
    """`args` itself, or for stock arguments a copy that has the defaults of the options that they lack."""
    if args is None:
        return AxolotlTrainingArguments(output_dir="tmp_trainer")
    if isinstance(args, AxolotlTrainingArguments):
        return args
    complete: Any = object.__new__(AxolotlTrainingArguments)  # `args` has already set up its devices
    vars(complete).update(vars(args))
    if is_better_when_lower(args.metric_for_best_model):  # stock arguments have already guessed otherwise
        complete.greater_is_better = False
    complete._complete()
    return cast(AxolotlTrainingArguments, complete)
