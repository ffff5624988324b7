"""Tries made-up images on a model: alone, as its processor gives them, and then in one row and in padded rows."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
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
from axo_core.data.media.processor import ImageReader
from axo_core.data.media.spans import find_spans
from axo_core.model.hooks import Keywords
from axo_core.model.patches.attention_function import TWO_WAY, PackingError
from axo_core.model.patches.images import NO_FEATURES, ImageHook, typed_tokens
from axo_core.model.probes.tools import random_tokens, relative_error, tolerance, untouched
from axo_core.model.structure import base_model, device_of, model_name
from axo_core.overrides import shadowed

if TYPE_CHECKING:
    from PIL.Image import Image

# Narrow, since a processor that scales images up then makes few tiles.
_SIZES = ((224, 56), (64, 192))
_TEXT = "One {0} and two {0} are all that there is."
_LAST = 6  # tokens of that text, which follow both images
_FAILURES = (ValueError, TypeError, AttributeError, KeyError, IndexError, RuntimeError)


class _Outputs(NamedTuple):
    """`hidden` is what the output layer reads, [rows, tokens, size], and `logits` are those of a few tokens."""

    hidden: Tensor
    logits: Tensor


def install_images(model: nn.Module, reader: ImageReader, leak: str | None) -> str | None:
    """Hook the model, and return why its images need padded rows. `leak` is why even its text does.

    Raises:
        ValueError: it takes them in neither layout.
    """
    with untouched(model), ExitStack() as state:
        for module in (each for each in model.modules() if "rope_deltas" in vars(each)):  # which decoding reads
            state.enter_context(shadowed(module, rope_deltas=None))
        probe = _Probe(model, reader)
        hook = probe.hook
        failure = _failure(probe.run_alone)
        if failure is None:
            in_one_row = leak or (NO_FEATURES if hook.tower.owner is None else _failure(probe.check_one_row))
            hook.wrong_in_one_row, hook.wrong_when_padded = in_one_row, _failure(probe.check_padded)
    if failure or (hook.wrong_in_one_row and hook.wrong_when_padded):
        hook.wrong_in_one_row = hook.wrong_when_padded = reason = failure or hook.wrong_when_padded
        raise ValueError(
            f"{model_name(model)} cannot be trained on the images of {type(reader.processor).__name__}: {reason}. If "
            "that is its own processor, train it with a data_collator of your own, on padded batches."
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
    """One sample has two images of different sizes, and another has only text."""

    expected: _Outputs

    def __init__(self, model: nn.Module, reader: ImageReader) -> None:
        self.model, self.device = model, device_of(model)
        pictures = [_noise(*size) for size in _SIZES]
        self.own_inputs = dict(reader.sample(_TEXT.format(reader.placeholder), pictures))
        self.images = [reader.inputs(picture) for picture in pictures]
        self.hook = ImageHook(model, self.images[0])
        self.sample = {"input_ids": self.own_inputs["input_ids"][0].tolist()}
        self.tokens = len(self.sample["input_ids"])
        marks = (vars(module).get("_axo_hooks") for module in model.modules())
        self.layers: Mapping[nn.Module, bool] = getattr(next(filter(None, marks), None), "layers", {})
        self.masks: dict[nn.Module, Any] = {}

    def run_alone(self) -> None:
        def note_mask(layer: nn.Module, args: tuple[object, ...], kwargs: Keywords) -> None:
            for value in (*args, *kwargs.values()):
                if tuple(getattr(value, "shape", ()))[2:] == (self.tokens, self.tokens):
                    self.masks[layer] = value

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(note_mask, with_kwargs=True))
            self.expected = self._outputs(self.hook.tower.on_device(self.own_inputs, self.device))

    def check_one_row(self) -> None:
        self._mark_two_way_layers()
        batch = self._batch(PackedCollator(), copies=2)
        found = self._outputs({name: batch[name] for name in ("input_ids", "position_ids", "segments", *IMAGE_KEYS)})
        for hidden in found.hidden[0, -2 * self.tokens :].split(self.tokens):
            self._compare(hidden, "in a packed row")

    def check_padded(self) -> None:
        batch = self._batch(PaddedCollator(), copies=1)
        found = self._outputs({name: batch[name] for name in ("input_ids", "attention_mask", *IMAGE_KEYS)})
        self._compare(found.hidden[1, : self.tokens], "beside another row")

    def _mark_two_way_layers(self) -> None:
        """From the masks that the model has made. A token may look ahead only within its own run of image tokens."""
        types = [values[0].numpy() for name, values in self.own_inputs.items() if name.endswith("token_type_ids")]
        is_typed = torch.from_numpy(typed_tokens([np.zeros(self.tokens, np.int64), *types]))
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

    def _batch(self, collate: Callable[[Any], Any], copies: int) -> Batch:
        """The text, and then the sample with images so many times."""
        files = [ImageFile("that the probe made", f"{number:x}" * 32) for number in (1, 2)]
        spans = find_spans(self.sample["input_ids"], zip(files, (image.ids for image in self.images), strict=True))
        special = {token for image in self.images for token in image.ids.tolist()}
        text = {"input_ids": [token for token in random_tokens(self.model, 9) if token not in special]}
        inputs = {span.key: image for span, image in zip(spans, self.images, strict=True)}
        return with_images(Batch.of(collate([text] + [self.sample] * copies)), [[]] + [spans] * copies, inputs)

    def _outputs(self, inputs: Keywords) -> _Outputs:
        read: list[Tensor] = []
        head = base_model(self.model).get_output_embeddings()
        if head is None:
            raise PackingError("it has no output layer over a vocabulary")
        with head.register_forward_pre_hook(partial(_only_first_logits, read)):
            outputs = self.model(**send_to_device(inputs, self.device), use_cache=False, return_dict=True)
        return _Outputs(read[0], outputs["logits"])

    def _compare(self, hidden: Tensor, where: str) -> None:
        """The image tokens would outvote the text after them, so that is also judged alone."""
        expected = self.expected.hidden[0]
        errors = relative_error(hidden, expected), relative_error(hidden[-_LAST:], expected[-_LAST:])
        if max(errors) > tolerance(self.model, self.expected.logits):
            raise PackingError(f"a sample with images has other logits {where} than alone")


def _only_first_logits(read: list[Tensor], head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    """Those of thousands of image tokens would take gigabytes."""
    read.append(args[0])
    return args[0][:, :2]


def _noise(width: int, height: int) -> "Image":
    from PIL import Image

    coarse = np.random.default_rng(width).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)
