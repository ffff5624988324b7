"""What a config of TRL means here if its data has images. No key says so: TRL looks at the first record."""

import os
from collections.abc import Mapping

from axo_core.cli.conversion.base_model import BaseModel
from axo_core.cli.conversion.ledger import Ledger
from axo_core.cli.conversion.vision import convert_tower
from axo_core.data.columns import Columns, field_of
from axo_core.data.readers.sources import find_sources
from axo_core.data.summary import Summary
from axo_core.loading.towers import has_vision_tower

_CONTEXT = ("system", "history", "tools", "input")


def convert_images(ledger: Ledger, base: BaseModel, has_no_limit: bool) -> None:
    """For a finished ledger. Data that is not on this machine is guessed from `max_length: null`, as TRL advises it."""
    out = ledger.result
    if base.config is None or not has_vision_tower(base.config):
        return
    columns = _first_columns(out.get("dataset"))
    if not ({"image", "images"} & set(columns) if columns else has_no_limit):
        return
    ledger.note("dataset", "it has images" if columns else "taken to have images, since max_length is null")
    tokenization = out.pop("trl_tokenization")
    has_completions = "prompt" in columns and tokenization.get("completion_only_loss") is not False
    if tokenization["trainer"] == "grpo":
        out["columns"] = {"prompt": "prompt"}
        for name in (name for name in columns if field_of(name) in _CONTEXT):
            ledger.lose("dataset", f"its column {name} becomes part of the prompt here; rename it")
    elif tokenization["trainer"] == "sft" and not (has_completions or tokenization.get("assistant_only_loss")):
        out["train_on"] = "all"
        ledger.lose("dataset", "TRL trains the model to write an image's own tokens, which are never targets here")
    else:
        ledger.lose("dataset", "with images, an answer is trained through its stop token, and not the line break after")
    convert_tower(ledger, base)


def _first_columns(dataset: object) -> list[str]:
    """Empty if the data cannot be read from local files."""
    name = dataset[0] if isinstance(dataset, list) else dataset
    if not isinstance(name, str) or not os.path.exists(name.rpartition("@")[0] or name):
        return []
    try:
        _, record = next(find_sources(name)[0].records(Columns(), Summary(), None))
    except (ValueError, OSError, StopIteration):
        return []
    return list(record) if isinstance(record, Mapping) else []
