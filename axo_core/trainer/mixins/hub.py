"""Tags for the Hub and the model card."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers import Trainer

Tags = str | Iterable[str] | None


class HubMixin(Trainer):
    """Adds `tag_names` to the model card's tags, and `dataset_tags` to its datasets."""

    tag_names: Tags = ["axolotl"]  # noqa: RUF012 - never changed in place

    def __init__(self, *args: Any, dataset_tags: Tags = None, **kwargs: Any) -> None:
        self.dataset_tags = dataset_tags
        super().__init__(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.push_to_hub`. `tags` and `dataset_tags` may each be a string or a list."""
        kwargs["tags"] = _merged(kwargs.get("tags"), self.tag_names)
        if datasets := _merged(kwargs.get("dataset_tags"), self.dataset_tags):
            kwargs["dataset_tags"] = datasets
        return super().push_to_hub(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """As `Trainer.create_model_card`. `tags` and `dataset_tags` may each be a string or a list."""
        names = list(inspect.signature(super().create_model_card).parameters)
        given = dict(zip(names[: len(args)], args, strict=True), **kwargs)
        tags = _merged(given.get("tags"), self.tag_names)
        datasets = _merged(given.pop("dataset_tags", None), self.dataset_tags)
        if datasets and "dataset_tags" in names:
            given["dataset_tags"] = datasets
        given["tags"] = list(tags)
        super().create_model_card(**given)
        if self.is_world_process_zero():
            _complete_card(Path(str(self.args.output_dir), "README.md"), tags=tags, datasets=datasets)


def _complete_card(path: Path, **wanted: list[str]) -> None:
    """Put back what the card lacks: PEFT replaces its tags, and TRL's card takes no dataset tags."""
    card = ModelCard.load(path)
    complete = {key: _merged(card.data.get(key), values) for key, values in wanted.items()}
    changed = {key: values for key, values in complete.items() if values != _merged(card.data.get(key))}
    for key, values in changed.items():
        card.data[key] = values
    if changed:
        card.save(path)


def _merged(*groups: Tags) -> list[str]:
    """A new list, in order and without duplicates. The Trainer appends to the list it is given."""
    return list(dict.fromkeys(tag for tags in groups for tag in ([tags] if isinstance(tags, str) else tags or ())))
