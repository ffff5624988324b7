"""Checks token ids and targets before the first step, where the data can be read ahead."""

from dataclasses import replace
from typing import Any

from torch import nn

from axo_core.batch.collator import PackedCollator
from axo_core.batch.padded import PaddedCollator
from axo_core.data.unread_columns import check_unread_columns
from axo_core.data.vocabulary import Vocabulary, is_readable
from axo_core.model.structure import base_model, is_causal
from axo_core.trainer.collators import Collators
from axo_core.trainer.frozen_targets import warn_of_unlearnable_targets


class TokenIdCheck(Collators):
    _vocabulary_of_batches: Vocabulary | None = None

    def _check_token_ids(self, given: Any) -> None:
        if (vocabulary := self._vocabulary()) is None:
            return
        try:
            vocabulary.check_dataset(self.train_dataset, "train_dataset")
        except ValueError:
            vocabulary.check_dataset(given, "train_dataset")  # names the sample as it was before any were dropped
            raise
        if self.args.eval_strategy != "no" or self.args.eval_on_start:
            several = isinstance(self.eval_dataset, dict)
            for name, dataset in self.eval_dataset.items() if several else [("", self.eval_dataset)]:  # type: ignore[union-attr]
                vocabulary.check_dataset(dataset, f"eval_dataset {name}".strip())
        self._vocabulary_of_batches = None if is_readable(self.train_dataset) else vocabulary

    def _check_targets(self, given: Any) -> None:
        if is_readable(given) and self._only_our_code_sees_rows:
            check_unread_columns(given, "train_dataset")
        if self.is_world_process_zero() and self._vocabulary() is not None:
            warn_of_unlearnable_targets(base_model(self.model), self.processing_class, given)

    def _vocabulary(self) -> Vocabulary | None:
        """None where the user's code may give an id another meaning before the model embeds it."""
        model = base_model(self.model)
        if not is_causal(model) or not type(model).forward.__module__.startswith("transformers."):
            return None
        collator = type(self._collator(is_eval=False))
        if collator not in (PackedCollator, PaddedCollator) and not collator.__module__.startswith("transformers."):
            return None
        embedding = model.get_input_embeddings()
        sizes = [each.num_embeddings for each in embedding.modules() if isinstance(each, nn.Embedding)]
        if not sizes:
            return None
        # An image's placeholder may lie past the embeddings, and a loss of the user's may use marks below 0.
        named = (value for name, value in vars(model.config).items() if name.endswith(("_token_id", "_token_index")))
        placeholders = [value for value in named if isinstance(value, int) and model.config.sub_configs]
        own_loss = self.compute_loss_func or not type(self).compute_loss.__module__.startswith("axo_core.")
        vocabulary = Vocabulary(max(sizes), -float("inf") if own_loss else 0, placeholders)
        for name, other in (("teacher_model", self._axo_teacher), ("ref_model", self._axo_ref_model)):
            if other is not None and _vocab_size(other) < _vocab_size(model):
                vocabulary = replace(vocabulary, size=_vocab_size(other), second_model=name)
        return vocabulary


def _vocab_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)
