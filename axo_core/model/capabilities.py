"""What one model can do. The probes find it out, and everything else reads this record."""

from dataclasses import dataclass, field, replace

from torch import nn

from axo_core.data.media.processor import ImageReader
from axo_core.heads import score_layer
from axo_core.model.patches.fused_head import FusionError, LogitTransform
from axo_core.model.patches.fused_layers import remove_patches
from axo_core.model.patches.scalar_head import ScalarHead
from axo_core.model.probes.head import (
    probe_head,
    why_labels_are_not_shifted,
    why_loss_is_not_plain,
    why_not_causal,
    why_not_last_token,
)
from axo_core.model.probes.images import install_images
from axo_core.model.probes.isolation import Isolation, install_segment_attention
from axo_core.model.probes.layers import install_fused_layers
from axo_core.model.structure import base_model

NOT_ASKED = "it was not probed for that"
_OTHER_INTERFACE = (TypeError, AttributeError, KeyError)  # from a user's `forward` with its own inputs or outputs


@dataclass(frozen=True)
class Verdict:
    """Yes, or no with its reason."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class Capabilities:
    """Which fast paths are right for a model.

    Attributes:
        isolates_samples: in a packed row, each sample has the logits that it has alone.
        shares_prefixes: also where its prefix lies elsewhere in the row, as for a pair's second response.
        splits_between_ranks: also where a rank holds only some of its tokens, under sequence parallelism.
        plain_loss: its own loss is the next-token cross-entropy, with at most a MoE's load-balancing loss.
        shifts_labels: its own loss shifts the labels, as a decoder taken from an encoder-decoder's does not.
        causal: no position sees a later one. It is probed only where the labels are not shifted.
        fused_head: its output layer, followed by `logit_transform`, can run as the fused head.
        fused_layers: all its norms, gated MLPs and projections run fused. After a "no", `fused_modules` still may.
        scalar_head: its result is that of a score layer at each sequence's last token.
        packs_images: a sample with images has in one row the logits that it has alone. None until it meets such data.
    """

    logit_transform: LogitTransform
    isolates_samples: Verdict
    shares_prefixes: Verdict
    splits_between_ranks: Verdict
    plain_loss: Verdict
    shifts_labels: Verdict
    causal: Verdict
    fused_head: Verdict
    fused_layers: Verdict = field(default=Verdict(NOT_ASKED), kw_only=True)
    fused_modules: int = field(default=0, kw_only=True)
    scalar_head: Verdict = field(default=Verdict("it has no scalar head"), kw_only=True)
    packs_images: Verdict | None = field(default=None, kw_only=True, compare=False)


def probe(model: nn.Module, packed: bool, fused: bool) -> Capabilities:
    """Run the probes, which all ranks must do together. `packed` and `fused` allow them to put patches on the model."""
    if score_layer(model) is not None:
        return _probe_classifier(model, packed)
    isolation = install_segment_attention(model) if packed else Isolation(NOT_ASKED)
    try:
        transform, unfusable = (probe_head(model), None) if fused else (LogitTransform(), NOT_ASKED)
    except (FusionError, *_OTHER_INTERFACE) as error:
        transform, unfusable = LogitTransform(), str(error)
    other_loss, unshifted, sees_ahead = _probe_loss(model)
    return Capabilities(
        logit_transform=transform,
        isolates_samples=Verdict(isolation.leak),
        shares_prefixes=Verdict(isolation.leak or isolation.misplaced),
        splits_between_ranks=Verdict(isolation.leak or isolation.misplaced or isolation.whole_rows),
        plain_loss=Verdict(other_loss),
        shifts_labels=Verdict(unshifted),
        causal=Verdict(sees_ahead),
        fused_head=Verdict(unfusable),
    )


def _probe_classifier(model: nn.Module, packed: bool) -> Capabilities:
    """Samples are compared by what the head reads, since its one number a token may be 0 throughout."""
    try:
        other_pooling = why_not_last_token(model)
    except _OTHER_INTERFACE as error:
        other_pooling = f"it needs more than input_ids to run ({error})"
    isolation = Isolation(other_pooling or NOT_ASKED)
    if packed and other_pooling is None:
        with ScalarHead.of(model).serving(model, states=True):
            isolation = install_segment_attention(model)
    no_tokens = Verdict("it has a scalar head, and so no logits to save")
    return Capabilities(
        logit_transform=LogitTransform(),
        isolates_samples=Verdict(isolation.leak),
        shares_prefixes=Verdict(isolation.leak or isolation.misplaced),
        splits_between_ranks=Verdict(isolation.leak or isolation.misplaced or isolation.whole_rows),
        plain_loss=no_tokens,
        shifts_labels=no_tokens,
        causal=Verdict(NOT_ASKED),
        fused_head=no_tokens,
        scalar_head=Verdict(other_pooling),
    )


def _probe_loss(model: nn.Module) -> tuple[str | None, str | None, str | None]:
    """Why its loss is not plain, why it does not shift its labels, and why it is not causal. Each needs the last."""
    unshifted = None
    try:
        other_loss = why_loss_is_not_plain(model)
        unshifted = other_loss and why_labels_are_not_shifted(model)
        return other_loss, unshifted, unshifted and why_not_causal(model)
    except _OTHER_INTERFACE as error:
        return f"its own loss needs more than input_ids and labels ({error})", unshifted, None
    except ValueError as error:
        if not type(base_model(model)).forward.__module__.startswith("transformers."):
            raise  # the user's own loss is not ours to replace
        reason = f"its own loss fails on text alone ({error})"  # as GIT's, which expects an image
        return reason, reason, why_not_causal(model)


def with_images(model: nn.Module, known: Capabilities, reader: ImageReader) -> Capabilities:
    """Let the model take a batch's `images`. It is an error if it can in no layout."""
    return replace(known, packs_images=Verdict(install_images(model, reader, known.isolates_samples.reason)))


def with_fused_layers(model: nn.Module, known: Capabilities, obstacle: str | None) -> Capabilities:
    """Patch the layers that the probe accepts. Given an `obstacle`, any such patches are taken off."""
    remove_patches(model)
    try:
        count, reasons = (0, [obstacle]) if obstacle else install_fused_layers(model)
    except _OTHER_INTERFACE as error:
        count, reasons = 0, [f"it needs more than input_ids to run ({error})"]
    reason = "; ".join(reasons) or (None if count else "its layers have no RMSNorm, gated MLP or Linear")
    return replace(known, fused_layers=Verdict(reason), fused_modules=count)
