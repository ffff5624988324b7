"""Records which weights an adapter was trained on.

An adapter fits any model of the same shape, such as the base version of an instruct model, or one that it was merged
into already, and then silently gives a worse model. The record holds digests of the first rows of every weight
matrix. They are read from the files and rounded to bfloat16, so quantisation, sharding, tensor names and a copy in
float32 make no difference.
"""

import hashlib
from pathlib import Path

from safetensors import safe_open
from transformers.utils.hub import cached_file

from axo_core.checkpoint.adapters import DIGESTED_ROWS, bfloat16_bytes
from axo_core.checkpoint.folders import file_of_run
from axo_core.checkpoint.model_files import BASE_RECORD
from axo_core.checkpoint.records import read_record, write_record
from axo_core.checkpoint.writes import whole_file


class BaseRecord:
    """Made once, as the run starts: the files may change while it trains."""

    def __init__(self, model: str, revision: str | None) -> None:
        self.model, self.digests = model, _digests(model, revision)

    def save(self, folder: Path) -> None:
        with whole_file(folder / BASE_RECORD) as path:
            write_record(path, {"model": self.model, "digests": self.digests})


def check_record(adapter: Path, model: str, revision: str | None) -> None:
    """Raise if `adapter` was trained on other weights. Without a record or safetensors files, nothing can be said."""
    path = file_of_run(adapter, BASE_RECORD)
    if not path.exists():
        return
    try:
        record = read_record(path, model=str, digests=list)
    except ValueError as error:
        reason = str(error).removesuffix(".")
        raise ValueError(
            f"Cannot read the base model's record: {reason}. Delete the file to go on without checking the base."
        ) from None
    wanted, name = set(map(str, record["digests"])), record["model"]
    found = set(_digests(model, revision))
    if found and not wanted <= found:
        raise ValueError(
            f"{model} is the wrong base model: its weights differ from those that {adapter} was trained on ({name}, "
            f"as it was then). Name that model with --model_name_or_path. To use other weights anyway, delete {path}."
        )


def _digests(model: str, revision: str | None) -> list[str]:
    config = cached_file(model, "config.json", revision=revision)
    digests = []
    for file in sorted(Path(str(config)).parent.glob("model*.safetensors")):
        with safe_open(file, framework="pt") as tensors:
            for name in sorted(tensors.keys()):
                part = tensors.get_slice(name)
                shape = part.get_shape()
                if len(shape) == 2 and shape[1] > 1 and part.get_dtype() in ("F32", "F16", "BF16"):
                    rows = part[: min(DIGESTED_ROWS, shape[0])]
                    digests.append(hashlib.sha256(bfloat16_bytes(rows)).hexdigest()[:16])
    return digests
