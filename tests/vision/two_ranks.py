"""Run on two ranks: steps in which a rank has no image, or several, against each sample alone."""

import json
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from axo_core import prepare_dataset
from axo_core.loading.towers import choose_trained_towers
from tests.parallel.steps import step_error
from tests.sweep.image_families import image_family
from tests.vision.alone import CHATS, RECORDS, mean_loss

_IN_ORDER = {"curriculum_sampling": True}
_PACKED = {"sample_packing": True, "max_seq_length": 512, "sample_packing_bin_size": 1}
CASES = {
    "ddp": ("qwen3_vl", "all", "ddp", {**_IN_ORDER, "ddp_find_unused_parameters": False}),
    "ddp, padded": ("gemma3", "projector", "ddp", {**_IN_ORDER, "padding_free": False}),
    "fsdp2": ("qwen3_vl", "all", "fsdp2", _PACKED),
    "fsdp2, frozen": ("gemma3", "none", "fsdp2", _IN_ORDER),
    "zero2": ("qwen3_vl", "all", "zero2", _IN_ORDER),
    "zero3": ("qwen3_vl", "all", "zero3", _PACKED),
    "zero3, padded": ("gemma3", "projector", "zero3", {**_IN_ORDER, "padding_free": False}),
    "zero3, frozen": ("smolvlm", "none", "zero3", _IN_ORDER),
}


def cases_of(engines):
    return {name: case for name, case in CASES.items() if name.startswith(engines)}


if __name__ == "__main__":
    folder, errors = Path(sys.argv[1]), {}
    for name, (family, trained, engine, options) in cases_of(sys.argv[2]).items():
        model, processor = image_family(family)
        choose_trained_towers(model, trained)
        chats = CHATS[:4][::-1]  # in the last micro-batch, one rank has three images and the other none
        data, parts = (
            prepare_dataset([{"messages": chat} for chat in chats], processor),
            {"processing_class": processor},
        )
        errors[name] = step_error(folder / name, model, data, mean_loss(processor, chats), engine, parts, **options)
    model, processor = image_family("ovis2_5")
    data, parts = prepare_dataset(RECORDS, processor), {"processing_class": processor}
    with pytest.raises(ValueError, match="cannot run its tower on a rank that has no image"):
        step_error(folder, model, data, mean_loss(processor, CHATS), "ddp", parts)
    if dist.get_rank() == 0:
        (folder / "errors.json").write_text(json.dumps(errors))
