"""The documented hooks around samplers, collators and loaders, as adapters to a `BatchSource`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from torch.utils.data import SequentialSampler
from transformers.trainer_utils import seed_worker

from axo_core.batch import samplers
from axo_core.batch.collator import PackedCollator
from axo_core.batch.dataset import Rows, get_dataset_lengths, is_stream
from axo_core.batch.padded import PaddedCollator
from axo_core.batch.samplers import Order
from axo_core.batch.seeding import data_seed
from axo_core.batch.sources import BatchSource, LoaderPlan, PackedSource, PaddedSource, SourceLoader, StreamSource
from axo_core.batch.trees import forest_of
from axo_core.batch.wrappers import Collator
from axo_core.checkpoint.signals import StopRequest
from axo_core.data.encode import Encoder
from axo_core.data.marks import check_unread_columns
from axo_core.data.media.processor import ImageReader
from axo_core.data.vocabulary import Vocabulary, is_readable
from axo_core.loss.prescoring import Prescoring, ScoringSet
from axo_core.model.structure import base_model, is_causal
from axo_core.monitoring.live import show_completion
from axo_core.packing import MultipackBatchSampler
from axo_core.rollouts.completion_log import CompletionLog
from axo_core.rollouts.source import EvaluationRollouts, RolloutSource
from axo_core.trainer.datasets import Fitted, by_name
from axo_core.trainer.feeding import (
    Feeding,
    Loadable,
    Purpose,
    current_purpose,
    loading_for,
    packs,
    resized,
    stream_settings,
)
from axo_core.trainer.parts import TrainerParts
from axo_core.trainer.token_checks import check_token_ids, vocabulary_of, warn_of_unlearnable_targets

_BENCH = "Benchmark"
_SEE_ROWS = ("training_step", "_prepare_inputs", "_get_train_sampler", "_create_dataloader_params")
Loader = Any  # a DataLoader, one of accelerate's, or a source's own
SamplerHook = Callable[[Rows], Order | None]


class LoaderHooks(TrainerParts):
    """Sampler hooks return the order for the whole job, and `_prepare_dataloader` seeds and shards it.

    `train_data_collator` and `eval_data_collator`, if set, replace `data_collator` for their loaders.
    """

    eval_data_collator: Collator | None = None
    bench_data_collator: Collator | None = None
    _train_collator: Collator | None = None
    _rollouts: RolloutSource | None = None  # of the last training loader
    _measured = Fitted(None)  # from `_fitted`, for the sampler that is made next
    _vocabulary_of_batches: Vocabulary | None = None  # where the data could not be read ahead
    _evaluations: dict[str | None, tuple[object, Rows, Rows, Loader]]  # by name: a key, given, fitted, and the loader

    @property
    def train_data_collator(self) -> Collator:
        return self._train_collator or self.data_collator  # type: ignore[return-value]

    @train_data_collator.setter
    def train_data_collator(self, collator: Collator) -> None:
        self._train_collator = collator

    @property
    def _train_source(self) -> BatchSource | None:
        """The source of training's batches, if it has a state for checkpoints."""
        return self.train_dataset if isinstance(self.train_dataset, BatchSource) else self._rollouts

    def get_train_dataloader(self) -> Loader:
        """This rank's loader of training batches. It first fits `train_dataset` to `max_seq_length`, and checks it."""
        given = self.train_dataset
        if given is None:
            raise ValueError("Training needs a train_dataset.")
        self._rollouts = None
        self.train_dataset = self._fitted(given, is_eval=False)
        self._check_ahead(given)
        return self._loader(self.train_dataset, "Training", self._get_train_sampler, Purpose.TRAINING)

    def get_eval_dataloader(self, eval_dataset: Rows = None) -> Loader:
        """This rank's loader of a dataset, of the evaluation set with that name, or by default of `eval_dataset`."""
        name = eval_dataset if isinstance(eval_dataset, str) else None
        dataset: Rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if name is not None:
            if not isinstance(self.eval_dataset, dict) or name not in self.eval_dataset:
                raise ValueError(f"The trainer has no evaluation set named {name!r}.")
            dataset = self.eval_dataset[name]
        if dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        args, self._evaluated = self.args, dataset
        wants_logits = self.compute_metrics is not None and not args.prediction_loss_only
        packing = args.sample_packing, args.eval_sample_packing
        layout = args.eval_batch_size, args.max_seq_length, args.excess_length_strategy, packing
        key = id(dataset), getattr(dataset, "_fingerprint", None), layout, wants_logits, self._collator(is_eval=True)
        known_key, _, fitted, loader = self._evaluations.get(name, (None,) * 4)
        if known_key == key and args.dataloader_persistent_workers:
            return loader
        if known_key != key or not isinstance(dataset, datasets.Dataset):  # a list may have changed
            fitted = self._fitted(dataset, is_eval=True)
        purpose = Purpose.PREDICTION if wants_logits else Purpose.EVALUATION
        loader = self._loader(fitted, "Evaluation", self._get_eval_sampler, purpose, name or "eval")
        self._evaluations[name] = key, dataset, fitted, loader
        return loader

    def get_test_dataloader(self, test_dataset: Rows) -> Loader:
        """Padded batches of every sample, whatever its length, so that predictions line up with the dataset."""
        rows = self._feeding.arranged(test_dataset, "test_dataset")
        return self._loader(rows, "Test", self._get_eval_sampler, Purpose.PREDICTION)

    def get_bench_dataloader(self, bench_dataset: Rows) -> Loader:
        """Padded batches with all their columns, made by `bench_data_collator` and shared out by accelerate."""
        return self._loader(bench_dataset, _BENCH, self._get_bench_sampler, Purpose.PREDICTION)

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        is_restored = isinstance(dataloader, SourceLoader)
        return dataloader if is_restored else super().get_resumed_dataloader(dataloader, num_batches)

    def _get_train_sampler(self, train_dataset: Rows = None) -> Any:
        """The order of training for the whole job: indices, batches or a `MultipackBatchSampler`. None for a stream."""
        dataset = self.train_dataset if train_dataset is None else train_dataset
        if is_stream(dataset) or self.args.pretraining:
            return None
        order = SequentialSampler(dataset) if self.args.curriculum_sampling else super()._get_train_sampler(dataset)
        return self._create_multipack_sampler(order, dataset) if self.args.sample_packing else order

    def _get_eval_sampler(self, eval_dataset: Rows = None) -> Any:
        """As `_get_train_sampler`, for evaluation and prediction."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if is_stream(dataset):
            return None
        if not packs(self.args, is_eval=True):
            return super()._get_eval_sampler(dataset) or SequentialSampler(dataset)
        with loading_for(Purpose.EVALUATION):
            return self._create_multipack_sampler(SequentialSampler(dataset), dataset)

    def _get_bench_sampler(self, bench_dataset: Rows) -> Order | None:
        """As `_get_train_sampler`, for `get_bench_dataloader`."""
        return None if is_stream(bench_dataset) else SequentialSampler(bench_dataset)

    def _create_multipack_sampler(self, base_sampler: Order | None, dataset: Rows) -> MultipackBatchSampler:
        """Pack the samples that `base_sampler` draws from `dataset`."""
        args, is_eval = self.args, current_purpose() is not Purpose.TRAINING
        measured, self._measured = self._measured, Fitted(None)
        lengths = measured.lengths if measured.dataset is dataset else None
        if lengths is None:
            lengths = get_dataset_lengths(dataset)
        longest = 0 if self._counts_groups else int(lengths.max(initial=0))
        size = self._create_dataloader_params(is_eval)["batch_size"]
        options = samplers.packing_options(args, size, is_eval, longest)
        if self._counts_groups:
            lengths = lengths.clip(max=options["batch_max_len"])  # a group longer than a row then has one to itself
        if args.tree_packing or args.keep_together:
            options["sequences"] = forest_of(dataset, args.tree_packing, args.keep_together)
        order = None if samplers.is_full_shuffle(base_sampler, len(lengths)) else base_sampler
        return MultipackBatchSampler(order, lengths=lengths, **options)

    def _create_dataloader_params(self, is_eval: bool = False, custom_batch_size: int | None = None) -> dict[str, Any]:
        """The keywords for a DataLoader. `batch_size` counts samples, or with packing rows of `max_seq_length`."""
        args = self.args
        options = {
            "batch_size": custom_batch_size or self._usual_batch_size(is_eval),
            "collate_fn": self._collator(is_eval),
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "in_order": args.dataloader_in_order,
        }
        if not is_eval:
            workers = args.dataloader_num_workers
            options["worker_init_fn"] = partial(seed_worker, num_workers=workers, rank=self._ranks.dp_rank)
        return options

    def _get_dataloader(
        self,
        dataset: Rows,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Rows], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Loader:
        """Every loader is built here. `description` is Training, Evaluation, Test or Benchmark."""
        is_eval = not is_training
        size = None if batch_size == self._usual_batch_size(is_eval) else batch_size
        if self._get_objective().is_online and description != _BENCH and not isinstance(dataset, BatchSource):
            return self._rollout_loader(dataset, sampler_fn, self._plan(is_eval, size), is_eval)
        is_packed_stream = is_stream(dataset) and self._feeding.is_segmented(is_eval)
        has_own_order = is_packed_stream or isinstance(dataset, BatchSource) or (is_training and self.args.pretraining)
        if has_own_order and description != _BENCH:
            return self._source_loader(dataset, is_eval, size)
        sampler = None if sampler_fn is None or is_stream(dataset) else sampler_fn(dataset)
        if description != _BENCH:
            resizing = {"custom_batch_size": size} if size else {}
            return self._prepare_dataloader(dataset, sampler, is_eval=is_eval, **resizing)
        collate = self.bench_data_collator or self._feeding.padder()
        source = PaddedSource(dataset, sampler, self.accelerator.prepare, is_eval)
        return source.loader(replace(self._plan(is_eval, size), collate=collate, drop_last=False))

    def _prepare_dataloader(
        self, dataset: Rows, sampler: Order | None, is_eval: bool = False, custom_batch_size: int | None = None
    ) -> Loader:
        """Build this rank's loader from `sampler`, which gives the order for the whole job."""
        order: Order | None = list(sampler) if isinstance(sampler, Iterator) else sampler
        feeding, plan = self._feeding, self._plan(is_eval, custom_batch_size)
        if not feeding.is_segmented(is_eval) and not isinstance(order, MultipackBatchSampler):
            dataset, collate = feeding.padded(dataset, plan.collate, is_eval)
            source = PaddedSource(dataset, order, self.accelerator.prepare, is_eval)
            return source.loader(replace(plan, collate=collate))
        if is_stream(dataset):
            return self._source_loader(dataset, is_eval, custom_batch_size)
        order = SequentialSampler(dataset) if order is None else order
        is_dealt = isinstance(order, MultipackBatchSampler) or not packs(self.args, is_eval)
        if not is_dealt and not samplers.yields_batches(order):
            with loading_for(Purpose.EVALUATION if is_eval else Purpose.TRAINING):
                order = self._create_multipack_sampler(order, dataset)
        kept, _ = feeding.kept_columns(dataset, self._collator(is_eval))
        packed = PackedSource(kept, order, resized(self.args, order, custom_batch_size))
        return packed.loader(replace(plan, collate=feeding.packed(plan.collate, is_eval)))

    def _source_loader(self, dataset: Rows, is_eval: bool, batch_size: int | None) -> Loader:
        """For data that has no sampler: a stream, or a source of the user's."""
        args, plan = self.args, self._plan(is_eval, batch_size)
        plan = replace(plan, collate=self._feeding.packed(plan.collate, is_eval))
        if isinstance(dataset, BatchSource):
            return SourceLoader(dataset, plan)
        settings = stream_settings(self._feeding, plan.ranks, is_eval, plan.batch_size)
        return StreamSource(dataset, settings, counts=not is_eval and args.max_steps <= 0).loader(plan)

    def _rollout_loader(self, dataset: Rows, hook: SamplerHook | None, plan: LoaderPlan, is_eval: bool) -> Loader:
        if current_purpose() is Purpose.PREDICTION:
            raise ValueError("predict and compute_metrics need labels, which prompts lack. Score with reward_funcs.")
        if type(plan.collate) is not PackedCollator:
            raise ValueError("A data_collator would have no effect on completions that are sampled. Leave it out.")
        if is_eval:
            return EvaluationRollouts(self._sampler_of(dataset, "eval_dataset"), plan, self.store_metrics)
        sampler = self._sampler_of(dataset, "train_dataset")
        order = None if hook is None else hook(dataset)
        self._rollouts = RolloutSource(
            sampler,
            SequentialSampler(dataset) if order is None else order,
            self.store_metrics,
            log=CompletionLog(Path(str(self.args.output_dir))) if self.is_world_process_zero() else None,
            show=partial(show_completion, self.callback_handler.callbacks),
        )
        return self._rollouts.loader(plan)

    def _loader(
        self, dataset: Rows, description: str, hook: SamplerHook, purpose: Purpose, key: str | None = None
    ) -> Loader:
        is_training = purpose is Purpose.TRAINING
        size = self._usual_batch_size(not is_training)
        with loading_for(purpose):
            return self._get_dataloader(dataset, description, size, hook, is_training=is_training, dataloader_key=key)

    def _plan(self, is_eval: bool, batch_size: int | None) -> LoaderPlan:
        args, options = self.args, self._create_dataloader_params(is_eval, batch_size)
        return LoaderPlan(
            collate=options.pop("collate_fn"),
            batch_size=options.pop("batch_size"),
            ranks=self._ranks,
            seed=data_seed(args),
            micro_batches=1 if is_eval else args.gradient_accumulation_steps,
            drop_last=options.pop("drop_last", args.dataloader_drop_last and not (is_eval and self._uses_segments)),
            options=options,
        )

    @property
    def _feeding(self) -> Feeding:
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        return Feeding(
            args=self.args,
            model=self.model,
            objective=self._get_objective(),
            signature_columns=self._known_signature_columns,
            remove_as_stock=self._without_unused_columns,
            pad_token_id=getattr(tokenizer, "pad_token_id", None) or 0,
            has_teacher=self._axo_teacher is not None,
            has_own_loss=self._has_own_loss,
            adds_sample_ids=self._uses_segments or self.model_accepts_loss_kwargs,
            checks_rows=not is_readable(self.train_dataset) and self._only_our_code_sees_rows,
            images=ImageReader.of(self.processing_class),
        )

    def _known_signature_columns(self) -> list[str]:
        self._set_signature_columns_if_needed()
        return self._signature_columns or []

    def _without_unused_columns(self, dataset: Rows, collator: Any) -> Loadable:
        if isinstance(dataset, datasets.Dataset):
            return self._remove_unused_columns(dataset), collator
        return dataset, self._get_collator_with_removed_columns(collator)

    def _fitted(self, dataset: Rows, is_eval: bool) -> Rows:
        if self._get_objective().is_online:
            return dataset
        fitted = self._feeding.fitted(dataset, self._collator(is_eval), is_eval)
        if packs(self.args, is_eval):
            self._measured = fitted
        return fitted.dataset

    def _check_ahead(self, given: Rows) -> None:
        """Refuse wrong token ids, and columns that nothing reads, before the first step. `given` is not yet fitted."""
        evaluates = self.args.eval_strategy != "no" or self.args.eval_on_start
        evaluated = by_name(self.eval_dataset) if evaluates else {}
        if self._axo_rewards or self._get_objective().is_online:
            for name, dataset in evaluated.items():
                self._sampler_of(dataset, name)  # which checks its prompts
        if self._get_objective().is_online:
            return
        model, collator = base_model(self.model), type(self._collator(is_eval=False))
        others = {"teacher_model": self._axo_teacher, "ref_model": self._axo_ref_model}
        vocabulary = vocabulary_of(model, others, self.compute_loss_func is not None or self._is_users("compute_loss"))
        keeps_ids = collator in (PackedCollator, PaddedCollator) or collator.__module__.startswith("transformers.")
        if vocabulary is not None and keeps_ids:
            check_token_ids(vocabulary, self.train_dataset, given, evaluated)
            self._vocabulary_of_batches = None if is_readable(self.train_dataset) else vocabulary
            if self.is_world_process_zero():
                warn_of_unlearnable_targets(model, self.processing_class, given)
        if is_readable(given) and self._only_our_code_sees_rows:
            reads_labels = self._get_objective().encoder is not Encoder
            check_unread_columns(self.train_dataset if reads_labels else given, "train_dataset")

    @property
    def _only_our_code_sees_rows(self) -> bool:
        """Whether a column that we do not read is read by nothing: no loss, collator or model of the user's."""
        if self._has_own_loss or self.compute_loss_func or self._axo_objective or self._is_users(*_SEE_ROWS):
            return False
        model = base_model(self.model)
        modules = type(self._collator(is_eval=False)).__module__, type(model).forward.__module__
        return is_causal(model) and all(module.startswith(("axo_core.", "transformers.")) for module in modules)

    def _prescoring(self, trains: bool, stop: StopRequest) -> Prescoring:
        """The data that a reference has to score before the first step, or without `trains` before an evaluation."""
        args = self.args
        if self._get_objective().is_online:
            return Prescoring([], has_stream=True, trains_on_stream=True, ranks=self._ranks)
        sets, given = [], list(by_name(self.eval_dataset).values())
        trains_on_stream = trains and is_stream(self.train_dataset)
        if trains and not trains_on_stream:
            sampler = getattr(self.get_train_dataloader(), "batch_sampler", None)
            plan, met = samplers.first_samples(sampler, args) if isinstance(sampler, samplers.Dealer) else (None, None)
            sets.append(ScoringSet(self.train_dataset, self._bin_collator(is_eval=False), plan, met))
        for dataset in (each for each in given if not is_stream(each)):
            sets.append(ScoringSet(self._fitted(dataset, is_eval=True), self._bin_collator(is_eval=True)))
        return Prescoring(
            sets,
            has_stream=trains_on_stream or any(map(is_stream, given)),
            trains_on_stream=trains_on_stream,
            groups_a_bin=args.per_device_train_batch_size,
            tokens_a_group=samplers.row_capacity(args.max_seq_length) if args.sample_packing else None,
            folder=Path(str(args.output_dir)),
            saves=trains and args.should_save,
            shows_progress=args.progress != "none",
            stop=stop,
            ranks=self._ranks,
        )

    def _bin_collator(self, is_eval: bool) -> Collator:
        return self._feeding.packed(self._plan(is_eval, None).collate, is_eval)

    def _collator(self, is_eval: bool) -> Any:
        chosen = self.eval_data_collator if is_eval else self.train_data_collator
        return self.data_collator if chosen is None else chosen

    def _usual_batch_size(self, is_eval: bool) -> int:
        return self.args.eval_batch_size if is_eval else self._train_batch_size
