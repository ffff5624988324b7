"""KTO (Ethayarajh et al., 2024): each completion is desirable or not, and is compared with the step's baseline.

The baseline comes from each prompt with the completion of the row before it. That completion is collated as the
group's second response, so the reference scores both with the prompt computed once. `annotate_step` reads it and takes
it out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedConfig

from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.dataset import Rows, is_stream
from axo_core.batch.padded import last_segments
from axo_core.batch.passes import select_packed
from axo_core.batch.sums import response_sums
from axo_core.data.arrow import as_table
from axo_core.data.example import Row
from axo_core.data.length_limit import fit_dataset
from axo_core.data.unpaired import MISMATCHED, UnpairedEncoder, responses_at, unpaired, with_mismatches
from axo_core.devices import to_device
from axo_core.objectives.base import Objective, SampleLoss, Scores, Statistic, Unit
from axo_core.options import check_numbers, option
from axo_core.parallel.ranks import Ranks

_BASELINE, _SHARE = "kto_baseline", "kto_desirable_share"
_MISMATCH = -1.0  # the score of a mismatched completion
_OWN, _OTHER = 0, 1


@dataclass
class Kto(Objective):
    kto_beta: float = option(0.1, "KTO's scale of the log-ratios: higher keeps the model nearer its reference.")
    kto_desirable_weight: float = option(1.0, "Weight of a desirable completion's loss.")
    kto_undesirable_weight: float = option(1.0, "Weight of an undesirable completion's loss.")
    setting = "objective='kto'"
    unit = Unit.GROUP
    reference = True
    sees_whole_step = True
    encoder = UnpairedEncoder
    columns = {MISMATCHED: ColumnKind.SAMPLE}  # noqa: RUF012
    optional_columns = (MISMATCHED,)
    learning_rates = (1e-6, 1e-5)

    def __post_init__(self) -> None:
        check_numbers(self, "kto_beta", positive=True)
        check_numbers(self, "kto_desirable_weight")
        check_numbers(self, "kto_undesirable_weight")

    def prepare_run(self, config: PreTrainedConfig, dataset: Rows, has_new_head: bool = False) -> None:
        if dataset is None or not len(_indexed(dataset, "train_dataset")):
            return
        kinds: set[float] = set()
        for index in range(len(dataset)):
            kinds.update(each["scores"][0] for each in responses_at(dataset[index], f"row {index} of train_dataset"))
            if len(kinds) > 1:
                return
        raise ValueError(
            f"Every completion of train_dataset is {'desirable' if kinds.pop() else 'undesirable'}, but KTO needs "
            "both kinds. Check the labels. To learn from desirable ones alone, use objective='sft'."
        )

    def arranged(self, dataset: Rows, name: str, limit: int, strategy: str) -> Rows:
        if MISMATCHED in _indexed(dataset, name)[0]:
            return dataset
        return with_mismatches(fit_dataset(unpaired(as_table(dataset), name), limit, strategy), name, limit)

    def complete_row(self, row: Row) -> Row:
        if MISMATCHED not in row:
            return row
        both = {"response_ids": [*row["response_ids"], row[MISMATCHED]], "scores": [*row["scores"], _MISMATCH]}
        return {name: value for name, value in row.items() if name != MISMATCHED} | both

    def annotate_step(self, batches: list[Batch], logprobs: Callable[[Batch], Tensor], ranks: Ranks) -> list[Batch]:
        if all(_BASELINE in batch for batch in batches):
            return batches
        scores = [each for batch in batches for each in batch.response_scores]
        if any(each[1:] != (_MISMATCH,) for each in scores):
            raise ValueError(
                "A batch for KTO lacks its mismatched completions. Take batches from the trainer's loader."
            )
        total = torch.cat([_mismatched_ratios(_only(batch, _OTHER), logprobs) for batch in batches]).sum()
        counts = to_device([len(scores), sum(each[_OWN] for each in scores)], total.device)
        total, rows, desirable = ranks.sum(torch.cat([total[None], counts.to(total)])).to(total)
        columns = {_BASELINE: (total / rows.clamp(min=1)).clamp(min=0), _SHARE: desirable / rows.clamp(min=1)}
        annotated = [_only(batch, _OWN) for batch in batches]
        for name, value in columns.items():
            annotated = [batch.with_column(name, value, ColumnKind.SAMPLE) for batch in annotated]
        return annotated

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, dict[str, Tensor | Statistic]]:
        desirable, share = _desirable(batch), batch[_SHARE]
        logp, ratios = _logp_and_ratios(scores.values, batch, _OWN)
        rewards = self.kto_beta * ratios.detach()
        metrics: dict[str, Tensor | Statistic] = {"kl": batch[_BASELINE]}
        for kind, chosen in (("chosen", desirable), ("rejected", ~desirable)):
            for name, values in (("rewards", rewards), ("logps", logp.detach())):
                metrics[f"{name}/{kind}"] = Statistic((values * chosen).sum() / chosen.sum(), chosen.sum())
        # Over a step's rows, the mean of this is that of the desirable rewards less that of the undesirable ones.
        margins = rewards / torch.where(desirable, share, share - 1)
        metrics["rewards/margins"] = Statistic(margins, len(margins) * ((share > 0) & (share < 1)))
        return self._total(ratios, desirable, batch[_BASELINE]), metrics

    def forecast(self, batch: Batch) -> SampleLoss | None:
        if batch.is_shard:
            return None
        desirable = _desirable(batch)
        return lambda logprobs: self._total(_logp_and_ratios(logprobs, batch, _OWN)[1], desirable, batch[_BASELINE])

    def _total(self, ratios: Tensor, desirable: Tensor, baseline: Tensor) -> Tensor:
        advantage = self.kto_beta * (ratios - baseline)
        gains = self.kto_desirable_weight * (-advantage).sigmoid()
        return torch.where(desirable, gains, self.kto_undesirable_weight * advantage.sigmoid()).sum()


def _indexed(dataset: Rows, name: str) -> Rows:
    if is_stream(dataset):
        raise ValueError(f"KTO pairs each prompt with the row before it, so {name} must be a dataset, not a stream.")
    return dataset


def _desirable(batch: Batch) -> Tensor:
    return to_device([each[_OWN] for each in batch.response_scores], batch.input_ids.device) > 0


def _logp_and_ratios(logprobs: Tensor, batch: Batch, response: int) -> tuple[Tensor, Tensor]:
    """Of each group's response with this number: [groups]."""
    groups = batch.segments.samples
    logp = response_sums(logprobs, batch)[:groups, 1 + response]
    return logp, logp - batch["ref_logp"][:groups, response]


def _mismatched_ratios(batch: Batch, logprobs: Callable[[Batch], Tensor]) -> Tensor:
    values = logprobs(batch)
    return _logp_and_ratios(values, send_to_device(batch, values.device), _OTHER)[1]


def _only(batch: Batch, response: int) -> Batch:
    """`batch` without the tokens of each group's other response."""
    whole, others = batch.segments, {ends[1 - response] for ends in last_segments(batch)}
    part = select_packed(batch, range(whole.samples), others)
    if response == _OWN:
        room = max(part.segments.tokens, whole.capacity - sum(whole.lengths[segment] for segment in others))
        scores = [each[:1] for each in whole.scores]
        part["segments"] = part.segments.changed(scores=scores, capacity=room, saved_tokens=whole.saved_tokens)
        part["ref_logp"] = part["ref_logp"][:, :1]
    return part
