"""The reference of an objective such as DPO. A dataset is scored once, before the weights change, and not by a copy."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object, send_to_device
from tqdm.auto import tqdm

from axo_core.batch.dataset import Bin, is_stream
from axo_core.batch.groups import group_keys
from axo_core.batch.seeding import OwnGenerators
from axo_core.batch.sums import response_sums
from axo_core.checkpoint.adapters import adapter_configs
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.reference import ReferenceScores, weights_digest
from axo_core.devices import to_device
from axo_core.model.frozen import StartingWeights
from axo_core.model.probes.tools import untouched
from axo_core.model.structure import unwrapped
from axo_core.packing import pack
from axo_core.parallel.groups import wait_without_limit

logger = logging.getLogger(__name__)
_SAVE_SECONDS = 30.0


class Reference:
    """Gives each batch its `ref_logp`: from the stored scores, or else from the starting model if that can be had."""

    def __init__(self, trainer: Any, given: Any) -> None:
        self.trainer, self.given = trainer, given
        model = trainer.model if given is None else given
        self.stored = ReferenceScores(str(model.name_or_path), gather_object([weights_digest(model)])[0])
        self.is_at_start = True  # whether the trainer's model still is the reference
        self._start: StartingWeights | None = None

    def resume(self, folder: Path) -> None:
        """Call it before the checkpoint's weights are loaded."""
        saved = ReferenceScores.load(folder)
        if saved is not None and saved.digest == self.stored.digest:
            self.stored.scores |= saved.scores
            self.stored.plan = saved.plan
        elif self.given is None:  # the model that was passed is not the one that the run started from
            self.stored, self.is_at_start, self._start = saved or ReferenceScores("unknown", ""), False, None

    def before_training(self, resumes: bool) -> None:
        """Score all that the run will meet. All ranks must call this together."""
        trainer, args = self.trainer, self.trainer.args
        with suppress(DamagedCheckpointError):  # what a killed run had scored is only a saving
            left = ReferenceScores.load(Path(args.output_dir))
            if left and (left.model, left.digest) == (self.stored.model, self.stored.digest):
                self.stored.scores = left.scores | self.stored.scores
        loader = trainer.get_train_dataloader()
        sets = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        sets = [each for each in sets if each is not None]
        is_small = bool(adapter_configs(unwrapped(trainer.model)))
        if (
            self.is_at_start
            and self.given is None
            and (is_small or any(map(is_stream, [trainer.train_dataset, *sets])))
        ):
            self._start = StartingWeights(trainer.model)
        if not is_stream(trainer.train_dataset):
            self._score_dataset(trainer.train_dataset, self._visited(loader, resumes), is_eval=False)
        for dataset in (trainer._fitted(each, is_eval=True) for each in sets if not is_stream(each)):
            self._score_dataset(dataset, range(len(dataset)), is_eval=True)
        self.is_at_start = False

    def _visited(self, loader: Any, resumes: bool) -> Any:
        """The samples that the run trains on: all of them, unless it ends within its first epoch."""
        args, everything = self.trainer.args, range(len(self.trainer.train_dataset))
        sampler = getattr(loader, "batch_sampler", None)
        if sampler is None or not hasattr(sampler, "samples_in"):
            return everything
        steps = math.ceil(len(sampler) / args.gradient_accumulation_steps)
        taken = args.max_steps if args.max_steps > 0 else math.ceil(steps * args.num_train_epochs)
        plan, self.stored.plan = self.stored.plan, sampler.fingerprint()
        if taken >= steps or (resumes and plan != self.stored.plan) or args.auto_find_batch_size:
            return everything
        return np.unique(sampler.samples_in(taken * args.gradient_accumulation_steps)).tolist()

    def _score_dataset(self, dataset: Any, indices: Any, is_eval: bool) -> None:
        trainer, args = self.trainer, self.trainer.args
        collator, rank, ranks = trainer._bin_collator(is_eval), args.process_index, args.world_size

        def collated(members: list[int]) -> Any:
            with OwnGenerators(0):
                return collator([Bin((dataset[index] for index in members), example=dataset[0])])

        mine = [(index, *group_keys(b := collated([index])), b["segments"].tokens) for index in indices[rank::ranks]]
        wait_without_limit()
        groups = list({key: (index, key, length) for index, key, length in sorted(gather_object(mine))}.values())
        if not (missing := sum(key not in self.stored.scores for _, key, _ in groups)):
            return
        # The bins do not depend on what is known already, so a restart gives the same scores bit for bit.
        lengths, size = np.array([length for *_, length in groups]), args.per_device_train_batch_size
        capacity = size * (args.max_seq_length if args.sample_packing else math.ceil(lengths.mean()))
        bins = [[groups[at] for at in each] for each in pack(lengths.clip(max=capacity), capacity, effort="fast")]
        wanted = [new for each in bins if (new := [i for i, key, _ in each if key not in self.stored.scores])]
        saved, hidden = time.monotonic(), rank > 0 or getattr(args, "progress", "") == "none"
        progress = tqdm(desc="Scoring the reference", total=missing, unit=" groups", disable=hidden)
        with self._as_reference(), progress:
            for first in range(0, len(wanted), ranks):
                batch = collated([*wanted[first + rank : first + rank + 1], []][0])
                found = dict(gather_object(list(zip(group_keys(batch), self._scores_of(batch), strict=True))))
                self.stored.scores |= found
                progress.update(len(found))
                if args.should_save and (time.monotonic() - saved > _SAVE_SECONDS or first + ranks >= len(wanted)):
                    self.stored.save(Path(args.output_dir))
                    saved = time.monotonic()

    def add_to(self, batch: Mapping[str, Any], remember: bool) -> dict[str, Any]:
        """`batch`, whose rows must be whole, with `ref_logp`."""
        keys, trainer = group_keys(batch), self.trainer
        scores = [self.stored.scores.get(key) for key in keys]
        lacks = any(each is None for each in scores)
        is_sharded = self.given is None and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
        if is_sharded and (self.is_at_start or self._start):  # then all ranks run the model, or none
            lacks = any(gather_object([lacks]))
        if lacks:
            with self._as_reference():
                scores = [new if old is None else old for old, new in zip(scores, self._scores_of(batch), strict=True)]
            self.stored.scores |= dict(zip(keys, scores, strict=True)) if remember else {}  # type: ignore[arg-type]
        padded = np.zeros((max(len(keys), 1), max((len(each) for each in batch["segments"].scores), default=2)), "f4")
        for row, each in zip(padded, scores, strict=False):
            row[: len(each)] = each  # type: ignore[arg-type]
        whole = batch["segments"]
        segments = whole.relaid(whole.blocks, whole.tokens, columns={**whole.columns, "ref_logp": False})
        return {**batch, "ref_logp": to_device(padded, batch["input_ids"].device), "segments": segments}

    def _as_reference(self) -> AbstractContextManager[None]:
        if self.given is not None or self.is_at_start:
            return nullcontext()
        if self._start is None:
            raise ValueError(
                f"The reference is the model as it was before this run's first step ({self.stored.model}). Some groups "
                "have no stored score, and the model in hand has other weights. Pass the starting model as ref_model "
                "(to axo train, ref_model_name_or_path)."
            )
        return self._start.restored(self.trainer.model, self.trainer.model_wrapped)

    def _scores_of(self, batch: Mapping[str, Any]) -> Iterator[Any]:
        trainer = self.trainer
        model = unwrapped(trainer.model) if self.given is None else self.given
        batch = send_to_device(batch, trainer.args.device)
        with untouched(model), trainer.accelerator.autocast():
            scores = trainer._scorer(model, batch).score(model, batch, reduce=False, fuse=trainer._fuses)
        sums = response_sums(scores.values, batch)[:, 1:].float().cpu().numpy()
        return (row[: len(each)] for row, each in zip(sums, batch["segments"].scores, strict=False))
