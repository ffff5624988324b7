"""Tries made-up images on a model: alone, as its processor gives them, and then in one row and in padded rows."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from axo_core.batch.batch import IMAGE_KEYS, Batch
from axo_core.batch.collator import PackedCollator
from axo_core.batch.images import with_images
from axo_core.batch.padded import PaddedCollator
from axo_core.data.media.files import ImageFile
from axo_core.data.media.processor import ImageInputs, ImageReader
from axo_core.data.media.spans import find_spans
from axo_core.model.hooks import Keywords
from axo_core.model.patches.attention_function import TWO_WAY, PackingError
from axo_core.model.patches.attention_hooks import AttentionHooks
from axo_core.model.patches.images import NO_FEATURES, ImageHook, typed_tokens
from axo_core.model.probes.tools import random_tokens, relative_error, tolerance, untouched
from axo_core.model.structure import base_model, device_of, model_name
from axo_core.overrides import shadowed

if TYPE_CHECKING:
    from PIL.Image import Image

# Narrow, since a processor that scales images up then makes few tiles.
_SIZES = ((224, 56), (64, 192))
_END = " is all that there is to see."
_LAST = 6  # tokens of that text
_FAILURES = (ValueError, TypeError, AttributeError, KeyError, IndexError, RuntimeError)


class _Outputs(NamedTuple):
    """`hidden` is what the output layer reads, [rows, tokens, size], and `logits` are those of a few tokens."""

    hidden: Tensor
    logits: Tensor


class _Sample(NamedTuple):
    """`inputs` are the processor's, and `images` the numbers of the probe's images in it."""

    inputs: Keywords
    images: tuple[int, ...]

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.inputs["input_ids"][0].tolist()
        return ids


def install_images(model: nn.Module, reader: ImageReader, leak: str | None) -> str | None:
    """Hook the model, and return why its images need padded rows. `leak` is why even its text does.

    Raises:
        ValueError: it takes them in neither layout, or some ranks would wait for its tower.
    """
    with untouched(model), ExitStack() as state:
        for module in (each for each in model.modules() if "rope_deltas" in vars(each)):  # which decoding reads
            state.enter_context(shadowed(module, rope_deltas=None))
        probe = _Probe(model, reader)
        hook = probe.hook
        tower, failure = hook.tower, _failure(probe.run_alone)
        if failure is None:
            padded = _failure(probe.check_padded)
            if padded and tower.owner is not None and not tower.is_sharded:
                tower.joins_images = False
                padded = _failure(probe.check_padded)
            in_one_row = leak or (NO_FEATURES if tower.owner is None else _failure(probe.check_one_row))
            hook.wrong_in_one_row, hook.wrong_when_padded = in_one_row, padded
        no_blank = _failure(probe.run_blank) if tower.is_sharded or tower.has_trained_weights else None
        hook.takes_blank = no_blank is None
    if failure or (hook.wrong_in_one_row and hook.wrong_when_padded):
        hook.wrong_in_one_row = hook.wrong_when_padded = reason = failure or hook.wrong_when_padded
        raise ValueError(
            f"{model_name(model)} cannot be trained on the images of {type(reader.processor).__name__}: {reason}. If "
            "that is its own processor, train it with a data_collator of your own, on padded batches."
        )
    if no_blank and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise ValueError(
            f"{model_name(model)} cannot run its tower on a rank that has no image, and the others would wait for "
            f"that: {no_blank}. Set train_vision to none and do not shard the model, or train in one process."
        )
    return hook.wrong_in_one_row


def _failure(check: Callable[[], None]) -> str | None:
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except PackingError as error:
        return str(error)
    except _FAILURES as error:
        cause = str(error).strip().partition("\n")[0]
        return f"a call with images fails ({type(error).__name__}: {cause:.200})"
    return None


class _Probe:
    """One sample has only text. The next has two images of different sizes, and the last one of those.

    Where the processor treats two images otherwise than each alone, such data is refused, and each sample has one.
    """

    def __init__(self, model: nn.Module, reader: ImageReader) -> None:
        self.model, self.device = model, device_of(model)
        pictures, image = [_noise(*size) for size in _SIZES], reader.framed_placeholder
        one, two, takes_two = f"Only {image}{_END}", f"One {image} and then {image}{_END}", False
        with suppress(ValueError):
            takes_two = reader.only_replaces(two, pictures)
        samples = [(two, (0, 1)) if takes_two else (one, (1,)), (one, (0,))]
        self.samples = [_Sample(dict(reader.sample(text, [pictures[n] for n in own])), own) for text, own in samples]
        self.images = [reader.inputs(picture) for picture in pictures]
        self.hook = ImageHook(model, self.images[0])
        special = {token for each in self.images for token in each.ids.tolist()}
        self.text = [token for token in random_tokens(model, 9) if token not in special]
        attention = AttentionHooks.on(model)
        self.layers = [] if attention is None else list(attention.layers)
        self.masks: dict[nn.Module, Any] = {}
        self.expected: list[_Outputs] = []

    def run_alone(self) -> None:
        def note_mask(layer: nn.Module, args: tuple[object, ...], kwargs: Keywords) -> None:
            for value in (*args, *kwargs.values()):
                if tuple(getattr(value, "shape", ()))[2:] == (len(self.samples[0].ids),) * 2:
                    self.masks.setdefault(layer, value)

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(note_mask, with_kwargs=True))
            self.expected = [self._outputs(self.hook.tower.on_device(x.inputs, self.device)) for x in self.samples]

    def run_blank(self) -> None:
        self._outputs({"input_ids": torch.tensor([self.text]), **self.hook.with_blank(self.device)})

    def check_one_row(self) -> None:
        self._mark_two_way_layers()
        batch, lengths = self._batch(PackedCollator()), [len(sample.ids) for sample in self.samples]
        found = self._outputs({name: batch[name] for name in ("input_ids", "position_ids", "segments", *IMAGE_KEYS)})
        self._compare(found.hidden[0, -sum(lengths) :].split(lengths), "in a packed row")

    def check_padded(self) -> None:
        batch = self._batch(PaddedCollator())
        found = self._outputs({name: batch[name] for name in ("input_ids", "attention_mask", *IMAGE_KEYS)})
        self._compare(found.hidden[1:], "beside another row")

    def _mark_two_way_layers(self) -> None:
        """From the masks that the model has made. A token may look ahead only within its own run of image tokens."""
        sample = self.samples[0]
        types = [values[0].numpy() for name, values in sample.inputs.items() if name.endswith("token_type_ids")]
        is_typed = torch.from_numpy(typed_tokens([np.zeros(len(sample.ids), np.int64), *types]))
        runs = (~is_typed).cumsum(0)
        in_one_run = (is_typed[:, None] & is_typed & (runs[:, None] == runs)).triu(1)
        for layer, mask in self.masks.items():
            if not isinstance(mask, Tensor):
                raise PackingError(f"the masks of its attention for images are a {type(mask).__name__}")
            sees_ahead = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu().triu(1)
            if sees_ahead.any() and not torch.equal(sees_ahead, in_one_run):
                raise PackingError("its attention mask has a rule of its own for image tokens")
            if sees_ahead.any():
                vars(layer)[TWO_WAY] = self.hook.has_two_way_layers = True

    def _batch(self, collate: Callable[[Any], Any]) -> Batch:
        files = [ImageFile("that the probe made", f"{number:x}" * 32) for number in (1, 2)]
        spans, inputs = [], dict[int, ImageInputs]()
        for sample in self.samples:
            spans.append(find_spans(sample.ids, [(files[n], self.images[n].ids) for n in sample.images]))
            inputs |= {span.key: self.images[n] for span, n in zip(spans[-1], sample.images, strict=True)}
        rows = [{"input_ids": ids} for ids in (self.text, *(sample.ids for sample in self.samples))]
        return with_images(Batch.of(collate(rows)), [[], *spans], inputs)

    def _outputs(self, inputs: Keywords) -> _Outputs:
        read: list[Tensor] = []
        head = base_model(self.model).get_output_embeddings()
        if head is None:
            raise PackingError("it has no output layer over a vocabulary")
        with head.register_forward_pre_hook(partial(_only_first_logits, read)):
            outputs = self.model(**send_to_device(inputs, self.device), use_cache=False, return_dict=True)
        return _Outputs(read[0], outputs["logits"])

    def _compare(self, rows: Iterable[Tensor], where: str) -> None:
        """The image tokens would outvote the text after them, so that is also judged alone."""
        for row, ((expected,), logits) in zip(rows, self.expected, strict=True):
            hidden = row[: len(expected)]
            errors = relative_error(hidden, expected), relative_error(hidden[-_LAST:], expected[-_LAST:])
            if max(errors) > tolerance(self.model, logits):
                raise PackingError(f"a sample with images has other logits {where} than alone")


def _only_first_logits(read: list[Tensor], head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    """Those of thousands of image tokens would take gigabytes."""
    read.append(args[0])
    return args[0][:, :2]


def _noise(width: int, height: int) -> "Image":
    from PIL import Image

    coarse = np.random.default_rng(width).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)
