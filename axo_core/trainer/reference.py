"""The reference of an objective such as DPO. A dataset is scored once, before the weights change, and not by a copy."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from tqdm.auto import tqdm

from axo_core.batch.collator import PackedCollator
from axo_core.batch.dataset import Bin, is_stream
from axo_core.batch.groups import group_keys
from axo_core.batch.seeding import OwnGenerators
from axo_core.batch.sums import response_sums
from axo_core.checkpoint.adapters import adapter_configs
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.reference import FILE_NAME, ReferenceScores, weight_digests
from axo_core.checkpoint.writes import explaining_failed_write
from axo_core.devices import to_device
from axo_core.model.probes.tools import random_tokens, untouched
from axo_core.model.starting_weights import StartingWeights, Unchanged
from axo_core.model.structure import unwrapped
from axo_core.packing import pack
from axo_core.parallel.groups import failing_together, on_any_rank, wait_without_limit

_SAVE_SECONDS = 30.0
_SAME = 1e-5  # the relative difference up to which a score is reused. A larger one only costs scoring anew.
_WAY_OUT = "Pass the starting model as ref_model (to axo train, ref_model_name_or_path)."


class ScoringStopped(Exception):
    """A signal came before the first step. The scores so far have been saved."""


class Reference:
    """Gives each batch its `ref_logp`: from the stored scores, or else from the starting model if that can be had."""

    def __init__(self, trainer: Any, given: Any) -> None:
        self.trainer, self.given = trainer, given
        self.stored = ReferenceScores("unknown", "")
        self.is_at_start = True  # whether the trainer's model still is the reference
        self._offered: dict[int, Any] = {}  # scores of an earlier run, until one of their bins has been scored again
        self._start: StartingWeights | None = None
        self._seen: Unchanged | None = None  # the model as it was when it last gave the witness's scores

    @property
    def _model(self) -> Any:
        return unwrapped(self.trainer.model) if self.given is None else self.given

    @property
    def _is_in_hand(self) -> bool:
        """Whether a model in hand is the reference by definition, so that the scores must follow its changes."""
        return self.given is not None or self.is_at_start

    def identify(self, resumed: Path | None = None) -> None:
        """At the start of a run: before an engine casts the weights, and before those of `resumed` are loaded."""
        if self._is_in_hand:
            earlier, digests = self.stored, gather_object([weight_digests(self._model)])[0]
            self.stored, self._offered = ReferenceScores(str(self._model.name_or_path), *digests), {}
            self._offer(earlier)
        if resumed is None:
            return
        saved = ReferenceScores.load(resumed)
        if self.given is not None:
            self._offer(saved)
            self.stored.plan = saved.plan if saved else ""
        elif saved is not None and saved.has_weights_of(self.stored):
            self.stored, self._seen = replace(saved, checksum=self.stored.checksum), None
        else:  # the model that was passed is not the one that the run started from
            self.stored, self.is_at_start, self._start = saved or ReferenceScores("unknown", ""), False, None

    def _offer(self, other: ReferenceScores | None) -> None:
        if other is not None and other.checksum and other.has_weights_of(self.stored):
            self._offered |= other.scores

    def before_training(self, resumes: bool) -> None:
        """Score all that the run will meet. All ranks must call this together."""
        trainer = self.trainer
        with suppress(DamagedCheckpointError):  # what a killed run had scored is only a saving
            self._offer(ReferenceScores.load(Path(trainer.args.output_dir)))
        if self._is_in_hand and self.stored.witness is None:
            self._take_witness()
        loader = trainer.get_train_dataloader()
        is_small = bool(adapter_configs(unwrapped(trainer.model)))
        has_stream = any(map(is_stream, [trainer.train_dataset, *self._evaluation_sets()]))
        if self.is_at_start and self.given is None and (is_small or has_stream):
            self._start = StartingWeights(trainer.model)
        if not is_stream(trainer.train_dataset):
            self._score_dataset(trainer.train_dataset, self._visited(loader, resumes), is_eval=False)
        self._score_evaluation_sets()
        self._offered = {}
        self.is_at_start &= not resumes

    def before_loading(self, folder: Path) -> None:
        """For a trainer that is to evaluate the checkpoint in `folder`, and not to train."""
        self.identify(folder)
        if self.is_at_start and self.given is None and any(map(is_stream, self._evaluation_sets())):
            self._start = StartingWeights(self.trainer.model)
        self._score_evaluation_sets(saves=False)
        self.is_at_start = False

    def before_epoch(self) -> None:
        """A callback may have changed the model since it was scored, and until the first step it is the reference."""
        if self.is_at_start and self._has_changed():
            self.identify()
            self.before_training(resumes=False)
        self.is_at_start = False

    def before_step(self) -> None:
        if self._start is not None:
            self._start.follow(self.trainer.model, self.trainer.model_wrapped)

    def before_evaluation(self) -> None:
        """An edit of a weight's `.data` leaves no trace, so the model is tried again."""
        if self._seen is not None:
            self._seen.doubt()

    def _evaluation_sets(self) -> list[Any]:
        given = self.trainer.eval_dataset
        return [each for each in (given.values() if isinstance(given, dict) else [given]) if each is not None]

    def _score_evaluation_sets(self, saves: bool = True) -> None:
        for each in self._evaluation_sets():
            if not is_stream(each):
                dataset = self.trainer._fitted(each, is_eval=True)
                self._score_dataset(dataset, range(len(dataset)), is_eval=True, saves=saves)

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

    def _score_dataset(self, dataset: Any, indices: Any, is_eval: bool, saves: bool = True) -> None:
        trainer, args = self.trainer, self.trainer.args
        collator, rank, ranks = trainer._bin_collator(is_eval), args.process_index, args.world_size

        def collated(members: list[int]) -> Any:
            with OwnGenerators(0):
                return collator([Bin((dataset[index] for index in members), example=dataset[0])])

        mine = []
        for index in takewhile(lambda _: not trainer._stop_request.received, indices[rank::ranks]):
            batch = collated([index])
            mine.append((index, *group_keys(batch), batch["segments"].tokens))
        wait_without_limit()
        self._stop_if_asked()
        groups = list({key: (index, key, length) for index, key, length in sorted(gather_object(mine))}.values())
        if all(key in self.stored.scores for _, key, _ in groups):
            return
        # The bins do not depend on what is known already, so a restart gives the same scores bit for bit.
        lengths, size = np.array([length for *_, length in groups]), args.per_device_train_batch_size
        capacity = size * (args.max_seq_length if args.sample_packing else math.ceil(lengths.mean()))
        bins = [[groups[at] for at in each] for each in pack(lengths.clip(max=capacity), capacity, effort="fast")]
        with self._as_reference():
            offered = [[group for group in each if group[1] in self._offered] for each in bins]
            if longest := max(offered, key=lambda each: max((length for *_, length in each), default=0)):
                self._take_offered(collated([index for index, *_ in longest]))
            wanted = [[index for index, key, _ in each if key not in self.stored.scores] for each in bins]
            self._score_bins([each for each in wanted if each], collated, saves)

    def _take_offered(self, batch: Mapping[str, Any]) -> None:
        """Equal weights may still score otherwise. So the offered scores count only if those of `batch` recur."""
        pairs = zip(group_keys(batch), self._scores_of(batch), strict=True)
        if all(gather_object([all(np.allclose(found, self._offered[key], _SAME, 0) for key, found in pairs)])):
            self.stored.scores = self._offered | self.stored.scores
        self._offered = {}

    def _score_bins(self, bins: list[list[int]], collated: Callable[[list[int]], Any], saves: bool) -> None:
        args = self.trainer.args
        rank, ranks, saved_at = args.process_index, args.world_size, time.monotonic()
        hidden = rank > 0 or not bins or getattr(args, "progress", "") == "none"
        with tqdm(desc="Scoring the reference", total=sum(map(len, bins)), unit=" groups", disable=hidden) as progress:
            for first in range(0, len(bins), ranks):
                batch = collated(bins[first + rank] if first + rank < len(bins) else [])
                found = dict(gather_object(list(zip(group_keys(batch), self._scores_of(batch), strict=True))))
                self.stored.scores |= found
                progress.update(len(found))
                is_due = time.monotonic() - saved_at > _SAVE_SECONDS or first + ranks >= len(bins)
                stops = self.trainer._stop_request.on_any_rank()
                with failing_together():
                    if saves and args.should_save and (is_due or stops):
                        self._save()
                        saved_at = time.monotonic()
                if stops:
                    raise ScoringStopped

    def _stop_if_asked(self) -> None:
        if self.trainer._stop_request.on_any_rank():
            raise ScoringStopped

    def _save(self) -> None:
        folder = Path(self.trainer.args.output_dir)
        with explaining_failed_write(folder / FILE_NAME, "No step has been taken. Make room, and start again."):
            self.stored.save(folder)

    def add_to(self, batch: Mapping[str, Any], remember: bool) -> dict[str, Any]:
        """`batch`, whose rows must be whole, with `ref_logp`."""
        if self._is_in_hand and self._has_changed():
            self.stored.scores = {}
            self.stored.checksum = self.stored.digest = "changed"  # so that no later run takes its scores
            if self.given is not None:
                self._take_witness()
        keys = group_keys(batch)
        scores = [self.stored.scores.get(key) for key in keys]
        lacks = any(each is None for each in scores)
        if self._is_sharded and (self.is_at_start or self._start):  # then all ranks run the model, or none
            lacks = on_any_rank(lacks)
        if lacks:
            with self._as_reference():
                scores = [new if old is None else old for old, new in zip(scores, self._scores_of(batch), strict=True)]
            # Outside a run, the next `evaluate` may meet another model.
            if remember and (self.stored.witness is not None if self.given is not None else not self.is_at_start):
                self.stored.scores |= dict(zip(keys, scores, strict=True))  # type: ignore[arg-type]
        padded = np.zeros((max(len(keys), 1), max((len(each) for each in batch["segments"].scores), default=2)), "f4")
        for row, each in zip(padded, scores, strict=False):
            row[: len(each)] = each  # type: ignore[arg-type]
        whole = batch["segments"]
        segments = whole.relaid(whole.blocks, whole.tokens, columns={**whole.columns, "ref_logp": False})
        return {**batch, "ref_logp": to_device(padded, batch["input_ids"].device), "segments": segments}

    @property
    def _is_sharded(self) -> bool:
        return self.given is None and (self.trainer.is_fsdp_enabled or self.trainer.is_deepspeed_enabled)

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        about = f"The reference is the model as it was before this run's first step ({self.stored.model})."
        if not self._is_in_hand and self._start is None:
            raise ValueError(
                f"{about} Some groups have no stored score, and the model in hand has other weights. {_WAY_OUT}"
            )
        with ExitStack() as stack:
            if self._start is not None and not self._is_in_hand:
                stack.enter_context(self._start.restored(self.trainer.model, self.trainer.model_wrapped))
            is_fresh = self.is_at_start and self._seen is not None
            if self.given is None and not is_fresh and self._was_touched() and not self._gives_witness(strict=False):
                raise ValueError(
                    f"{about} Some groups have no stored score, and with its starting weights the model no longer "
                    f"gives what it gave: its config, adapters, hooks or frozen weights have changed. {_WAY_OUT}"
                )
            yield

    def _has_changed(self) -> bool:
        """Whether the model in hand is no longer the one that gave the stored scores."""
        if not self._was_touched():
            return False
        was_edited = self._seen is not None and self._seen.has_other_weights()
        return self._on_any_rank(was_edited) or not self._gives_witness(strict=True)

    def _was_touched(self) -> bool:
        if self.stored.witness is None:
            return False
        return self._on_any_rank(self._seen is None or not self._seen.holds())

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(flag) if self.given is None and (self._is_sharded or self.is_at_start) else flag

    def _take_witness(self) -> None:
        self.stored.witness, self.stored.rounding = self._score_witness()
        self._note_model()

    def _gives_witness(self, strict: bool) -> bool:
        (found, rounding), expected = self._score_witness(), self.stored.witness
        assert expected is not None
        allowed = _SAME * np.abs(expected).mean() if strict else max(rounding, self.stored.rounding)
        if self._on_any_rank(bool(np.abs(found - expected).mean() > allowed)):
            return False
        self._note_model()
        return True

    def _note_model(self) -> None:
        self._seen = Unchanged(self._model, None if self._is_in_hand else self._start)

    def _score_witness(self) -> tuple[Any, float]:
        """Each target's log-probability in a made-up pair, and how far rounding may move them on average."""
        tokens = random_tokens(self._model, 32)
        prompt, chosen, rejected = tokens[:8], tokens[8:20], tokens[20:]
        pair = {"input_ids": prompt + chosen, "rejected_input_ids": prompt + rejected, "prompt_attention_mask": [1] * 8}
        values = self._logprobs(PackedCollator()([pair]))[0].flatten().float()
        is_half = self.trainer.accelerator.mixed_precision != "no"
        is_half |= any(weight.dtype not in (torch.float32, torch.float64) for weight in self._model.parameters())
        return values.cpu().numpy(), 0.05 if is_half else 1e-4 if values.is_cpu else 0.01  # that is TF32's

    def _scores_of(self, batch: Mapping[str, Any]) -> Iterator[Any]:
        sums = response_sums(*self._logprobs(batch))[:, 1:].float().cpu().numpy()
        return (row[: len(each)] for row, each in zip(sums, batch["segments"].scores, strict=False))

    def _logprobs(self, batch: Mapping[str, Any]) -> tuple[Tensor, Mapping[str, Any]]:
        """With the batch on their device."""
        trainer, model = self.trainer, self._model
        batch = send_to_device(batch, trainer.args.device)
        with trainer.accelerator.autocast():
            scorer = trainer._scorer(model, batch)
            with untouched(model):
                return scorer.score(model, batch, reduce=False, fuse=trainer._fuses).values, batch
