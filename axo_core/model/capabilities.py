"""What one model can do. The probes find it out once, and everything else reads this record."""

from dataclasses import dataclass

from torch import nn

from axo_core.model.patches.fused_head import FusionError, LogitTransform
from axo_core.model.probes.head import probe_head, why_loss_is_not_plain
from axo_core.model.probes.isolation import install_segment_attention

_NOT_ASKED = "it was not probed for that"
_OTHER_INTERFACE = (TypeError, AttributeError, KeyError)  # from a user's `forward` with its own inputs or outputs


@dataclass(frozen=True)
class Verdict:
    """Yes, or no with its reason."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class Capabilities:
    """The record.

    Attributes:
        isolates_samples: in a packed row, each sample has the logits that it has alone.
        shares_prefixes: also where its prefix lies elsewhere in the row, as for a pair's second response.
        splits_between_ranks: also where a rank holds only some of its tokens, under sequence parallelism.
        plain_loss: its own loss is the next-token cross-entropy, with at most a MoE's load-balancing loss.
        fused_head: its output layer, followed by `logit_transform`, can run as the fused head.
    """

    isolates_samples: Verdict
    shares_prefixes: Verdict
    splits_between_ranks: Verdict
    plain_loss: Verdict
    fused_head: Verdict
    logit_transform: LogitTransform


def probe(model: nn.Module, packed: bool, fused: bool) -> Capabilities:
    """Run the probes, which all ranks must do together. `packed` and `fused` allow them to put patches on the model."""
    leak, misplaced = install_segment_attention(model) if packed else (_NOT_ASKED, None)
    transform, unfusable = LogitTransform(), None if fused else _NOT_ASKED
    try:
        transform = probe_head(model) if fused else transform
    except (FusionError, *_OTHER_INTERFACE) as error:
        unfusable = str(error)
    try:
        other_loss = why_loss_is_not_plain(model)
    except _OTHER_INTERFACE as error:
        other_loss = f"its own loss needs more than input_ids and labels ({error})"
    movable = Verdict(leak or misplaced)
    return Capabilities(Verdict(leak), movable, movable, Verdict(other_loss), Verdict(unfusable), transform)
