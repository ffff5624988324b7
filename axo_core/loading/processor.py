"""Loads the processor of a run that has images."""

from typing import Any

import transformers
from transformers import AutoImageProcessor, ImageProcessingMixin, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils.import_utils import is_torchvision_available
from transformers.video_processing_utils import VideoProcessorMixin

from axo_core.extras import require_extra
from axo_core.loading.options import ModelOptions
from axo_core.loading.towers import processor_source


class _StoredVideoProcessor(VideoProcessorMixin):
    """Holds the settings of a model's video processor, to be saved again. A real one would need torchvision."""

    def __init__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, _stored=stored)  # some processors read them

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self)["_stored"])


def load_processor(options: ModelOptions, tokenizer: PreTrainedTokenizerBase) -> ProcessorMixin:
    """With `processor_kwargs`, and around the run's own tokenizer, which takes on its chat template."""
    require_extra("PIL", "vision", "Reading images")
    source, revision = processor_source(options)
    changes: dict[str, Any] = options.processor_kwargs or {}
    try:
        image_processor = AutoImageProcessor.from_pretrained(
            source, revision=revision, trust_remote_code=False, **changes
        )
        cls = processor_class(_class_name(source, revision))
        parts = {"tokenizer": tokenizer, "image_processor": image_processor}
        if "video_processor" in cls.get_attributes():
            stored, _ = VideoProcessorMixin.get_video_processor_dict(source, revision=revision)
            parts["video_processor"] = _StoredVideoProcessor(stored)
        processor = taking_any_parts(cls).from_pretrained(source, revision=revision, **parts)
        processor.__class__ = cls  # which a loader's worker can import
    except (OSError, ValueError, ImportError, AttributeError) as error:
        raise ValueError(f"No processor for images can be loaded from {source}: {error}") from error
    known = image_processor.valid_kwargs.__annotations__
    unknown = sorted(changes.keys() - known.keys())
    if unknown:
        name = type(image_processor).__name__
        raise ValueError(f"processor_kwargs sets {unknown[0]}, which {name} lacks. It has {', '.join(sorted(known))}.")
    overriding = getattr(processor, "images_kwargs", {})  # these win over the image processor's own
    processor.images_kwargs = {name: changes.get(name, value) for name, value in overriding.items()}
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    loaded: ProcessorMixin = processor
    return loaded


def taking_any_parts(cls: type) -> Any:
    """A processor's class without the check of its parts' classes, which for video cannot run without torchvision."""
    return type(cls.__name__, (cls,), {"check_argument_for_proper_class": lambda *_: None})


def _class_name(source: str, revision: str | None) -> str:
    readers = (ProcessorMixin.get_processor_dict, ImageProcessingMixin.get_image_processor_dict)
    names = (read(source, revision=revision)[0].get("processor_class") for read in readers)
    return str(next(filter(None, names), None))


def processor_class(name: str) -> type[ProcessorMixin]:
    if name == "PixtralProcessor" and not is_torchvision_available():
        from axo_core.loading.pixtral import PixtralProcessor

        return PixtralProcessor
    cls: type[ProcessorMixin] | None = getattr(transformers, name, None)
    if cls is None:
        raise ValueError(f"its files name the processor_class {name}, which transformers does not have.")
    return cls
