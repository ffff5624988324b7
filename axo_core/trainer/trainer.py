"""AxolotlTrainer: the adapter between Hugging Face's loop and our parts, in the order of a run."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DataCollatorWithPadding, TrainingArguments, default_data_collator
from transformers.trainer_utils import TrainOutput

from axo_core.batch import repeats, samplers
from axo_core.batch.batch import Batch, MicroBatch
from axo_core.batch.host import remember_host_copies
from axo_core.batch.sources import reading_together
from axo_core.batch.stream import PackedStream
from axo_core.batch.wrappers import Collator
from axo_core.checkpoint.head import check_same_classes, save_head
from axo_core.checkpoint.tensors import non_finite_weights
from axo_core.devices import to_device
from axo_core.heads import output_module
from axo_core.import_notices import without_import_notices
from axo_core.loss.metrics import MetricBuffer, MetricBuffers
from axo_core.loss.passes import Passes
from axo_core.loss.prescoring import ScoringStopped
from axo_core.loss.runner import Probed
from axo_core.model.dropout import KnownDropout, zeroed
from axo_core.model.frozen import frozen
from axo_core.model.gradient_checkpointing import release_embeddings, use_non_reentrant_checkpointing
from axo_core.model.patches.compile import compile_layers
from axo_core.model.patches.neftune import add_noise
from axo_core.model.patches.right_padding import allow_right_padding
from axo_core.model.structure import is_causal
from axo_core.objectives.base import Objective
from axo_core.objectives.sequence import GroupLoss, as_objective
from axo_core.options import as_mapping
from axo_core.packing import MultipackBatchSampler
from axo_core.quantised import keep_trainable
from axo_core.trainer import accelerator, setup_checks
from axo_core.trainer.allocator import keeping_freed_memory
from axo_core.trainer.arguments import with_all_options
from axo_core.trainer.datasets import prepare_run
from axo_core.trainer.exactness import ExactnessReport, check_exactness
from axo_core.trainer.keywords import take_keywords
from axo_core.trainer.loader_hooks import Loader, LoaderHooks
from axo_core.trainer.loss_hooks import LossHooks
from axo_core.trainer.mixins.checkpoint import CheckpointMixin
from axo_core.trainer.mixins.hub import HubMixin
from axo_core.trainer.mixins.monitoring import MonitoringMixin
from axo_core.trainer.mixins.optimizer import OptimizerMixin
from axo_core.trainer.mixins.position import DataPositionMixin
from axo_core.trainer.mixins.rng import RngLoaderMixin
from axo_core.trainer.mixins.scheduler import SchedulerMixin
from axo_core.trainer.non_finite import NonFiniteGuard
from axo_core.trainer.weights import prepare_weights


class AxolotlTrainer(
    SchedulerMixin,
    OptimizerMixin,
    MonitoringMixin,
    CheckpointMixin,
    RngLoaderMixin,
    DataPositionMixin,
    HubMixin,
    LossHooks,
    LoaderHooks,
):
    """A Trainer that packs samples, fuses the loss and trains several objectives, exactly in any layout.

    It takes the stock Trainer's arguments, and the keywords below. docs/guides/subclassing.md explains its hooks.

    Args:
        objective: your own loss: a function from `sequence_objective` or `token_objective`, or an `Objective`.
        ref_model: the reference of DPO, KTO and GRPO. By default it is the model as it was before the first step.
        teacher_model: the teacher in distillation.
        reward_funcs: functions, reward models or names that score completions. It wins over `args.reward_funcs`.
        reward_processing_classes: a tokenizer for each reward model, in place of its own.
        tools: functions that the model may call during an episode.
        environment_factory: makes an episode's environment, whose public methods are tools.
        rollout_func: a function that samples the completions in the trainer's place.
        eval_data_collator, bench_data_collator: replace `data_collator` in evaluation, and in `get_bench_dataloader`.
        dataset_tags: the datasets that the model card names.
    """

    model: Any
    _guard: NonFiniteGuard | None = None
    _passes: Passes | None = None
    _is_identified = False  # whether this `train()` has told the reference what model it starts from
    _has_started = False  # whether it has made an attempt, as `auto_find_batch_size` makes several
    _resumed_from: Path | None = None
    _has_suggested_trees = False

    # Construction

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *rest: Any,
        objective: Objective | GroupLoss | None = None,
        eval_data_collator: Collator | None = None,
        bench_data_collator: Collator | None = None,
        **kwargs: Any,
    ) -> None:
        self._axo_objective = None if objective is None else as_objective(objective)
        self._probed, self._metric_buffers, self._eval_loss = Probed(), MetricBuffers(), MetricBuffer()
        self._dropout, self._evaluations = KnownDropout(), {}
        classes = type(self).__mro__
        keywords = take_keywords(kwargs, behind=classes[classes.index(AxolotlTrainer) + 1 :])
        with without_import_notices():  # accelerate imports DeepSpeed wherever it is installed
            super().__init__(model, with_all_options(args), *rest, **kwargs)
        self._model_takes_count = self.model_accepts_loss_kwargs
        keep_trainable(self.model)
        allow_right_padding(self.model)

        self.eval_data_collator = eval_data_collator or self.eval_data_collator
        self.bench_data_collator = bench_data_collator or self.bench_data_collator
        is_stock = self.data_collator is default_data_collator or type(self.data_collator) is DataCollatorWithPadding
        given = rest[0] if rest else kwargs.get("data_collator")
        chosen, device = self._get_objective(), self.args.device
        if is_stock and (chosen.has_scalar_head or (given is None and is_causal(self.model))):
            self.data_collator = self._feeding.packer() if self._trains_on_segments else self._feeding.padder()

        self.args._check_objective(chosen)
        setup_checks.check_head(chosen, self.model)
        prepare_run(chosen, getattr(self.model, "config", None), self.train_dataset, self.eval_dataset)
        if chosen.has_scalar_head:
            self._model_file_writers.append(lambda folder: save_head(self.model.config, folder))
        chosen.check(device)
        ref_model, teacher = keywords.ref_model, keywords.teacher_model
        setup_checks.check_second_models(chosen, ref_model, teacher)
        self._axo_ref_model = None if ref_model is None else frozen(ref_model, self.model, device, "ref_model")
        self._axo_teacher = None if teacher is None else frozen(teacher, self.model, device, "teacher_model")
        self._set_up_rollouts(keywords)
        self._check_setup()

    def _check_setup(self) -> None:
        runner, parallelism = self._runner, self.accelerator.parallelism_config
        sharing = max(self.get_tp_size(), getattr(parallelism, "non_data_parallel_size", 1))
        setup_checks.check_setup(runner, self.args.n_gpu, sharing)
        if runner.objective.has_scalar_head and self._axo_rewards:
            raise ValueError("reward_funcs score the model's answers, and a model with a scalar head writes none.")
        if self.args.max_tokens_per_pass and not self._adds_up:
            raise ValueError(
                "max_tokens_per_pass needs a causal model on one device a process, and a loss that is a sum over "
                "num_items_in_batch. Under sequence_parallel_degree it cannot go with an override of training_step."
            )
        if runner.objective.has_orpo_hooks and self.get_cp_size() > 1 and self._overrides_orpo_helpers:
            raise ValueError(
                "This trainer overrides one of ORPO's helpers for padded logits, which need whole rows, so it cannot "
                "go with sequence_parallel_degree. Override orpo_compute_loss instead."
            )
        setup_checks.probe_early(runner)

    def additional_accelerator_args(self, fp8: bool | None = None, **kwargs: object) -> accelerator.Keywords:
        """Keywords for `Accelerator`. A handler in `kwargs_handlers` replaces only the Trainer's of its type."""
        return accelerator.float8_keywords(lambda: output_module(self.model)) if fp8 else {}

    def _build_accelerator_args(self, **kwargs: Any) -> accelerator.Keywords:
        stock = super()._build_accelerator_args(**kwargs)
        further = self.additional_accelerator_args(fp8=self.args.fp8) or {}
        by_layer = accelerator.compiles_by_layer(self.args, self.model, self._trains_on_segments)
        return accelerator.merged_keywords(stock, further, self.args, by_layer)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        accelerator.check_engine(self.accelerator, self.args)
        if self.is_fsdp_enabled:
            # Without a reduction after each micro-batch, every rank holds the whole model's gradients until the step.
            asked = getattr(self.args.accelerator_config, "gradient_accumulation_kwargs", None) or {}
            self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = asked.get("sync_each_batch", True)

    def check_exactness(self) -> ExactnessReport:
        """Compare this trainer's gradient on a few of its samples in layouts that must agree, and print the result.

        All ranks must call it together. It changes neither weights, optimizer, random state, metrics nor files.
        """
        return check_exactness(self)

    # The start of a run

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._is_identified, self._has_started, self._resumed_from = False, False, None
        if self.model_init is None:
            prepare_weights(self.model, self.args, self._runner)
        try:
            with keeping_freed_memory(self.args.device):
                output: TrainOutput = super().train(*args, **kwargs)
        except ScoringStopped:
            self.interrupted = True
            return TrainOutput(self.state.global_step, math.nan, {})
        finally:  # what a failed run stored is no part of the next
            self.is_in_train = False
            self._metric_buffers.clear()
        if self._guard is not None:
            self._guard.check(self.state.global_step)  # if a subclass's `log` has kept ours from doing so
        stream = getattr(self.callback_handler.train_dataloader, "dataset", None)
        if isinstance(stream, PackedStream):
            stream.report()
        return output._replace(training_loss=output.metrics.get("train_loss", output.training_loss))

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        self._axo_reference, self._probed = None, Probed()  # each run has a new model, and the old one should be freed
        if getattr(self, "is_in_train", False):
            prepare_weights(model, self.args, self._runner)
        return model

    def _check_resume(self, folder: Path) -> None:
        super()._check_resume(folder)
        self._resumed_from = folder
        if self._get_objective().has_scalar_head:
            check_same_classes(self.model.config, folder)
        if self._runs_before_loading:
            self._identify_reference()
            self._prepare_reference()

    @property
    def _runs_before_loading(self) -> bool:
        """An engine must start before its model can run, and loads a checkpoint's weights only after that."""
        return not (self._runner.has_engine or self.model_init)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Loader) -> Any:
        """Fix the epochs' length before the Trainer reads it, once, and check that all ranks dealt alike."""
        sampler = getattr(dataloader, "batch_sampler", None)
        if isinstance(sampler, MultipackBatchSampler) and self._ranks.is_first and not self._has_suggested_trees:
            self._has_suggested_trees = True
            setup_checks.suggest_trees(self._runner, sampler, self.train_dataset)
        if isinstance(sampler, samplers.Dealer):
            samplers.fix_epochs(sampler, args, self._ranks)
        return super().set_initial_training_values(args, dataloader)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Loader = None) -> nn.Module:
        """For training, this is the last call before an engine takes the model."""
        if training and self.is_in_train:
            use_non_reentrant_checkpointing(self.model)
            if as_mapping(self.args.activation_checkpointing_kwargs).get("offload") or self._runner.demands.images:
                release_embeddings(self.model)
            if self.neftune_noise_alpha is not None and self._trains_a_decoder:
                self.neftune_hook_handle.remove()
                self.neftune_hook_handle = self.model.get_input_embeddings().register_forward_hook(add_noise)
            self._identify_reference()
        return super()._wrap_model(model, training, dataloader)

    def _engine_started(self, resumed: Path | None) -> None:
        super()._engine_started(resumed)
        args = self.args
        if self._has_started:
            self._metric_buffers.clear()  # of an attempt that ran out of memory
        self._has_started = True
        self._start_passes()  # before the model first runs, so that a lack of memory never changes the batch size
        if resumed is None or not self._runs_before_loading:
            self._prepare_reference()
        if accelerator.compiles_by_layer(args, self.model, True) and not accelerator.compiles_whole(self.accelerator):
            compile_layers(self.model, backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        if self._train_source is not None:
            self._checkpointer.register("source", self._train_source)
        self._start_guard()

    def _start_passes(self) -> None:
        args, self._passes = self.args, None
        of_rollouts = self._get_objective().is_online and not self._has_own_loss
        if args.max_tokens_per_pass or ((args.auto_find_batch_size or of_rollouts) and self._adds_up):
            limit, finds_limit = args.max_tokens_per_pass or math.inf, args.auto_find_batch_size
            self._passes = Passes(
                self.accelerator, self._metric_buffers, limit, finds_limit, args.keep_together, of_rollouts
            )
            self._checkpointer.register("passes", self._passes)

    def _start_guard(self) -> None:
        self.pop_callback(NonFiniteGuard)
        args, self._guard = self.args, None
        if args.max_non_finite_steps is not None:
            args.logging_nan_inf_filter = False  # it would log a mean in place of a NaN, at two host syncs a pass
            run_dir, in_a_row = Path(self._get_output_dir(self._trial)), args.max_non_finite_steps
            self._guard = NonFiniteGuard(in_a_row, self.accelerator, self.optimizer, lambda: self._tr_loss, run_dir)
            self.callback_handler.callbacks.insert(0, self._guard)
            self._checkpointer.register("non_finite", self._guard)

    def _update_auto_batch_size(self, batch_size: int) -> None:
        """The Trainer would start again with other steps, on weights that have been trained already."""
        if self._has_started and self._passes is not None:
            raise MemoryError(
                "The run is out of memory outside a training pass, where auto_find_batch_size cannot help. If it was "
                "scoring without a gradient, as for a reference, set max_tokens_per_pass. If it was evaluating, lower "
                "per_device_eval_batch_size. If it was in the optimizer's step, train fewer weights."
            )
        super()._update_auto_batch_size(batch_size)  # type: ignore[no-untyped-call]

    def _identify_reference(self) -> None:
        reference = self._get_reference()
        if reference is not None and not self._is_identified:
            self._is_identified = True
            reference.identify(self._runner, self._resumed_from)
            self._checkpointer.register("reference", reference)

    def _prepare_reference(self, trains: bool = True) -> None:
        reference = self._get_reference()
        if reference is not None:
            work = self._prescoring(trains, self._stop_request)
            reference.prepare(self._runner, work, resumes=self._resumed_from is not None)

    def _load_for_evaluation(self, checkpoint: str) -> None:
        """Load a checkpoint's weights, once the model has served as its reference."""
        self._is_identified, self._resumed_from = False, Path(checkpoint)
        self._identify_reference()
        self._prepare_reference(trains=False)
        self._load_from_checkpoint(checkpoint)

    def _before_epoch(self) -> None:
        if self._axo_reference is not None:
            self._axo_reference.before_epoch(self._runner)

    # A step

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        engine = self._loss_engine
        with reading_together():
            batches, items = super().get_batch_samples(map(self._counted_once, epoch_iterator), num_batches, device)
        if self._passes is not None:  # after the source has stored its metrics, which a retry must keep
            self._passes.begin_step()
        if self.args.sequence_parallel_degree > 1 and any("segments" not in batch for batch in batches):
            raise ValueError(
                "sequence_parallel_degree needs packed batches. Build the loader with _prepare_dataloader."
            )
        if self._vocabulary_of_batches is not None:
            for batch in (each for each in batches if isinstance(each, Mapping)):
                self._vocabulary_of_batches.check_batch(batch, f"A sample of step {self.state.global_step + 1}")
        if all(map(self._counts, batches)) and (self._uses_segments or not engine.objective.is_cross_entropy):
            batches = engine.prepare([Batch.of(batch) for batch in batches])
        return batches, items

    def _counted_once(self, inputs: Any) -> Any:
        if self.args.world_size == 1 or not self._counts(inputs):
            return inputs
        batch = Batch.of(inputs)
        return inputs if batch.is_packed or not batch.has_targets else repeats.without_repeats(batch, self._ranks)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        args, runner = self.args, self._runner
        if self._axo_reference is not None:
            self._axo_reference.before_pass(runner)
        runner.refresh(inputs)
        is_scaled = num_items_in_batch is not None and self._counts(inputs) and not self._returns_mean
        # Engines average gradients over ranks, where we want their sum.
        sums_over_ranks = is_scaled and args.average_tokens_across_devices
        factor = args.world_size // runner.ranks.tensor_degree if sums_over_ranks else 1
        disables_dropout = runner.objective.disables_dropout if args.disable_dropout is None else args.disable_dropout
        stock_step = super().training_step

        def run_pass(batch: Any) -> Tensor:
            with (
                zeroed(self._dropout.rates(self.model) if disables_dropout else []),
                self._around_compute_loss(MicroBatch(Batch(), num_items_in_batch if is_scaled else None), factor),
            ):
                return stock_step(model, batch, num_items_in_batch)

        if self._passes is None or not is_scaled:
            return run_pass(inputs)
        return self._passes.train(Batch.of(inputs), model, runner, run_pass)

    def _prepare_inputs(self, inputs: Any) -> Any:
        if not isinstance(inputs, Mapping):
            return super()._prepare_inputs(inputs)
        moved: Any = inputs
        if "segments" in inputs or isinstance(inputs, Batch):  # the stock Trainer's copies would each be a host sync
            moved = Batch(
                {name: to_device(x, self.args.device) if torch.is_tensor(x) else x for name, x in inputs.items()}
            )
        prepared = super()._prepare_inputs(moved)
        remember_host_copies(inputs, prepared)
        return prepared

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | float | None = None) -> Tensor | float | None:
        grad_norm = super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]
        if self._guard is not None:
            self._guard.judge(self.state.global_step + 1, grad_norm)
        return grad_norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """As `Trainer.log`, with the stored metrics added. All ranks must make a log that has `loss` or `eval_loss`."""
        guard, step = self._guard if self.is_in_train else None, self.state.global_step
        if guard is not None and "train_runtime" in logs:
            names = non_finite_weights(self.model)
            if names:
                self._refuse_non_finite(names, None)
        if guard is not None:
            guard.mark(logs, step - self._initial_global_step)
        # Draining communicates, so a log of neither kind, which one rank may make alone, must not do it.
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._metric_buffers.drain("train"))
        elif "eval_loss" in logs:
            logs.update(self._metric_buffers.drain("eval", "eval_"))
        super().log(logs, start_time)
        if guard is not None and "loss" in logs:
            guard.check(step)

    def _refuse_non_finite(self, names: str, trial: Any) -> None:
        """A finite gradient can still give an update that overflows."""
        if self._guard is not None:
            raise self._guard.error(f"After step {self.state.global_step} these weights are not finite: {names}")
        super()._refuse_non_finite(names, trial)
