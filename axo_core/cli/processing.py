"""What reads a run's data: its tokenizer or, from the first image on, the model's processor."""

from collections.abc import Callable
from typing import TypeVar

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from axo_core.data.media.processor import NeedsProcessor
from axo_core.loading.model import load_model_config
from axo_core.loading.options import ModelOptions
from axo_core.loading.processor import load_processor
from axo_core.loading.towers import has_vision_tower

T = TypeVar("T")


class Processing:
    """A run on text alone needs no image library, and keeps the tokenizer's own chat template."""

    def __init__(self, options: ModelOptions, tokenizer: PreTrainedTokenizerBase, keeps_images: bool) -> None:
        self.options, self.tokenizer = options, tokenizer
        self.processor: ProcessorMixin | None = None
        # With a tokenizer, a kept column passes whatever it holds.
        if keeps_images and has_vision_tower(load_model_config(options)):
            self.processor = load_processor(options, tokenizer)

    @property
    def current(self) -> PreTrainedTokenizerBase | ProcessorMixin:
        return self.tokenizer if self.processor is None else self.processor

    def run(self, prepare: Callable[[], T]) -> T:
        """`prepare` reads data with `current`, and starts again if that meets an image."""
        try:
            return prepare()
        except NeedsProcessor as error:
            try:
                self.processor = load_processor(self.options, self.tokenizer)
            except ValueError as failure:
                raise ValueError(f"{str(error).partition(' To train on images')[0]} {failure}") from failure
        return prepare()

    def for_trainer(self) -> PreTrainedTokenizerBase | ProcessorMixin:
        """What is saved with the model, which has the run's chat template."""
        if self.processor is not None:
            self.processor.chat_template = self.tokenizer.chat_template
        return self.current
