"""The reference of an objective such as DPO. A dataset is scored once, before the weights change, and not by a copy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from numpy.typing import NDArray
from torch import nn

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.collator import PackedCollator
from axo_core.batch.padded import group_keys
from axo_core.batch.sums import response_sums
from axo_core.checkpoint.adapters import adapter_configs
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.reference import ReferenceScores, weight_digests
from axo_core.devices import to_device
from axo_core.loss.prescoring import SAME, GroupScores, Prescoring
from axo_core.loss.providers import ScoreProvider
from axo_core.loss.reading import read_in_passes
from axo_core.loss.runner import Runner
from axo_core.model.probes.tools import random_tokens
from axo_core.model.starting_weights import StartingWeights, Unchanged

_WAY_OUT = "Pass the starting model as ref_model (to axo train, ref_model_name_or_path)."
_ROUNDING_IN_HALF, _ROUNDING_IN_TF32, _ROUNDING = 0.05, 0.01, 1e-4


class Reference(ScoreProvider):
    """Gives each batch its `ref_logp`: from the stored scores, or else from the starting model if that can be had.

    The reference is `given`, or else the trained model as it is at the first step. A run calls `identify`, `prepare`,
    and then `before_epoch` for each epoch, on all ranks together.
    """

    def __init__(self, given: nn.Module | None = None) -> None:
        self.given = given
        self.stored = ReferenceScores("unknown", "")
        self.is_at_start = True  # whether the trained model still is the reference
        self._work = Prescoring([])
        self._offered: GroupScores = {}  # scores of an earlier run, until one of their bins has been scored again
        self._start: StartingWeights | None = None
        self._seen: Unchanged | None = None  # the model as it was when it last gave the witness's scores

    def identify(self, runner: Runner, resumed: Path | None = None) -> None:
        """Call it before an engine casts the weights, and before those of `resumed` are loaded."""
        if self._is_in_hand:
            model, earlier = self._model(runner), self.stored
            digests = runner.ranks.gather([weight_digests(model)])[0]
            self.stored, self._offered = ReferenceScores(str(model.name_or_path), *digests), {}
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

    def prepare(self, runner: Runner, work: Prescoring, resumes: bool = False) -> None:
        """Score all that the run will meet."""
        self._work = work
        with suppress(DamagedCheckpointError):  # what a killed run had scored is only a saving
            self._offer(None if work.folder is None else ReferenceScores.load(work.folder))
        # Ranks must agree on what is left to score, but each has its own disk and its own share of an evaluation.
        self.stored.scores, self._offered = broadcast_object_list([self.stored.scores, self._offered])
        if self._is_in_hand and self.stored.witness is None:
            self._take_witness(runner)
        if self.is_at_start and self.given is None and (work.has_stream or adapter_configs(runner.model)):
            self._start = StartingWeights(runner.model)
        score = partial(self._score, runner=runner)
        for data in work.sets:
            is_replanned = resumes and data.plan != self.stored.plan
            self.stored.plan = data.plan or self.stored.plan
            bins = work.bins(data, range(len(data.dataset)) if data.met is None or is_replanned else data.met)
            if all(group.key in self.stored.scores for each in bins for group in each):
                continue
            with self._as_reference(runner):
                recurs = work.confirms(self._offered, data, bins, score)  # equal weights may still score otherwise
                if recurs is not None:
                    self.stored.scores = (self._offered if recurs else {}) | self.stored.scores
                    self._offered = {}
                work.complete(self.stored, data, bins, score)
        self._offered = {}
        self.is_at_start &= not resumes

    def before_epoch(self, runner: Runner) -> None:
        """Until the first step the model is the reference, also if a callback has changed it since it was scored."""
        if self.is_at_start and self._has_changed(runner):
            self.identify(runner)
            self.prepare(runner, self._work)
        self.is_at_start = False

    def before_pass(self, runner: Runner) -> None:
        if self._start is not None:
            self._start.follow(runner.model, runner.wrapped)

    def before_evaluation(self) -> None:
        """An edit of a weight's `.data` leaves no trace, so the model is tried again."""
        if self._seen is not None:
            self._seen.doubt()

    def annotate(self, batch: Batch, runner: Runner) -> Batch:
        if not batch.is_packed or "ref_logp" in batch or "shift_ref_logp" in batch:
            return batch
        if runner.objective.is_online:
            return self._with_token_scores(batch, runner)
        if self._is_in_hand and self._has_changed(runner):
            self.stored.scores = {}
            self.stored.checksum = self.stored.digest = "changed"  # so that no later run takes its scores
            if self.given is not None:
                self._take_witness(runner)
        keys = group_keys(batch)
        scores = {key: self.stored.scores[key] for key in keys if key in self.stored.scores}
        lacks = len(scores) < len(set(keys))
        if self._is_sharded(runner) and (self.is_at_start or self._start):  # then all ranks run the model, or none
            lacks = runner.ranks.any(lacks)
        if lacks:
            with self._as_reference(runner):
                scores = self._score(batch, runner) | scores
            # Outside a run, the next `evaluate` may meet another model.
            is_fixed = not self.is_at_start if self.given is None else self.stored.witness is not None
            if is_fixed and not self._work.trains_on_stream:
                self.stored.scores |= scores
        padded = np.zeros((max(len(keys), 1), max(map(len, batch.response_scores), default=2)), np.float32)
        for row, key in zip(padded, keys, strict=False):
            row[: len(scores[key])] = scores[key]
        return batch.with_column("ref_logp", to_device(padded, batch.input_ids.device), ColumnKind.RESPONSE)

    def save(self, folder: Path) -> None:
        self.stored.save(folder)

    def restore(self, folder: Path) -> None:
        """`identify` has read the scores, before the weights were loaded."""

    @property
    def _is_in_hand(self) -> bool:
        """Whether a model in hand is the reference by definition, so that the scores must follow its changes."""
        return self.given is not None or self.is_at_start

    def _model(self, runner: Runner) -> nn.Module:
        return runner.model if self.given is None else self.given

    def _is_sharded(self, runner: Runner) -> bool:
        return self.given is None and runner.has_engine

    def _offer(self, other: ReferenceScores | None) -> None:
        if other is not None and other.checksum and other.has_weights_of(self.stored):
            self._offered |= other.scores

    def _score(self, batch: Batch, runner: Runner) -> GroupScores:
        logprobs = read_in_passes(runner, self._model(runner), batch)
        sums = response_sums(logprobs, batch)[:, 1:].float().cpu().numpy()
        groups = zip(group_keys(batch), sums, batch.response_scores, strict=False)
        return {key: row[: len(responses)] for key, row, responses in groups}

    def _with_token_scores(self, batch: Batch, runner: Runner) -> Batch:
        """Completions are new in every step, so none of their scores is stored."""
        inputs = runner.objective.model_inputs(batch)
        with self._as_reference(runner):
            values = read_in_passes(runner, self._model(runner), inputs, batch["rollout_temperature"])
        return batch.with_column("shift_ref_logp", values, ColumnKind.TARGET)

    @contextmanager
    def _as_reference(self, runner: Runner) -> Iterator[None]:
        about = (
            f"The reference is the model as it was before this run's first step ({self.stored.model}). "
            "Some groups have no stored score, and"
        )
        if not self._is_in_hand and self._start is None:
            raise ValueError(f"{about} the model in hand has other weights. {_WAY_OUT}")
        with ExitStack() as stack:
            if self._start is not None and not self._is_in_hand:
                stack.enter_context(self._start.restored(runner.model, runner.wrapped))
            needs_proof = self.given is None and not (self.is_at_start and self._seen is not None)
            if needs_proof and self._was_touched(runner) and not self._gives_witness(runner, strict=False):
                raise ValueError(
                    f"{about} with its starting weights the model no longer gives what it gave: its config, adapters, "
                    f"hooks or frozen weights have changed. {_WAY_OUT}"
                )
            yield

    def _has_changed(self, runner: Runner) -> bool:
        """Whether the model in hand is no longer the one that gave the stored scores."""
        if not self._was_touched(runner):
            return False
        was_edited = self._seen is not None and self._seen.has_other_weights()
        return self._agreed(was_edited, runner) or not self._gives_witness(runner, strict=True)

    def _was_touched(self, runner: Runner) -> bool:
        return self.stored.witness is not None and self._agreed(self._seen is None or not self._seen.holds(), runner)

    def _agreed(self, flag: bool, runner: Runner) -> bool:
        """Where what follows takes all ranks, any rank's "yes" is everyone's."""
        takes_all = self._is_sharded(runner) or (self.given is None and self.is_at_start)
        return runner.ranks.any(flag) if takes_all else flag

    def _take_witness(self, runner: Runner) -> None:
        self.stored.witness, self.stored.rounding = _score_witness(self._model(runner), runner)
        self._seen = Unchanged(self._model(runner), None)

    def _gives_witness(self, runner: Runner, strict: bool) -> bool:
        if self._agreed(_witness_differs(self._model(runner), runner, self.stored, strict), runner):
            return False
        self._seen = Unchanged(self._model(runner), None if self._is_in_hand else self._start)
        return True


def _score_witness(model: nn.Module, runner: Runner) -> tuple[NDArray[np.float32], float]:
    """The log-probabilities of a made-up pair, which identify a model, and how far rounding may move their mean."""
    tokens = random_tokens(model, 32)
    prompt, chosen, rejected = tokens[:8], tokens[8:20], tokens[20:]
    pair = {"input_ids": prompt + chosen, "rejected_input_ids": prompt + rejected, "prompt_attention_mask": [1] * 8}
    values = runner.read(model, PackedCollator()([pair]), fused_layers=False)  # which a hook may turn off
    rounding = _ROUNDING if values.is_cpu else _ROUNDING_IN_TF32
    if runner.is_half or any(weight.dtype not in (torch.float32, torch.float64) for weight in model.parameters()):
        rounding = _ROUNDING_IN_HALF
    return values.flatten().float().cpu().numpy(), rounding


def _witness_differs(model: nn.Module, runner: Runner, stored: ReferenceScores, strict: bool) -> bool:
    """Unless `strict`, another precision or device makes no difference."""
    assert stored.witness is not None
    found, rounding = _score_witness(model, runner)
    allowed = SAME * np.abs(stored.witness).mean() if strict else max(rounding, stored.rounding)
    return bool(np.abs(found - stored.witness).mean() > allowed)
