"""Trains a tiny model of every family in transformers' image-text mapping, for docs/reference/vision-models.md.

    python -m tests.sweep.images [FAMILY ...]

With names, only those rows are tried and replaced. The status is 1 if any is wrong, has crashed or cannot be built.
"""

import argparse
import gc
import sys
import tempfile
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

from axo_core import prepare_dataset
from tests import reference
from tests.paths import ROOT
from tests.sweep import image_settings
from tests.sweep.checks import CRASHED, EXACT, REFUSED, WRONG, Result, _described
from tests.sweep.image_families import FAMILIES, family_processor, has_pillow_processor, image_family
from tests.sweep.run import be_quiet
from tests.training import make_trainer, one_step
from tests.vision.alone import CHATS, TALL, expected_gradients, mean_loss, said, user

PAGE = ROOT / "docs" / "reference" / "vision-models.md"
PADDED, ONLY_PACKED, ONE_IMAGE = "exact, padded", "exact, but not padded", "exact, with one image a sample"
NOT_TRIED, NOT_BUILT = "not tried", "not built"
_START = "<!-- `make sweep-images` writes the rest of this page. -->\n"
_TREES = {"sample_packing": True, "tree_packing": True, "max_seq_length": 2048, "gradient_accumulation_steps": 8}
_PADDED = {"padding_free": False, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
_PADDED |= {"curriculum_sampling": True}
# The text comes last, and so has a padded micro-batch to itself.
_SEVERAL = [CHATS[0], *CHATS[2:], CHATS[1]]
_SINGLE = [[user("Which?", TALL), said("The first."), user("Sure?"), said("No.")], *_SEVERAL[1:]]


def try_family(family):
    """As a tree with every weight trained, and in padded batches, against each sample alone."""
    gc.freeze()
    if family in image_settings.NOT_TRIED:
        return Result(NOT_TRIED, image_settings.NOT_TRIED[family])
    if not has_pillow_processor(family):
        return Result(NOT_TRIED, "its image processor needs torchvision")
    try:
        one, several = (_unprepared(chats, family_processor(family)) for chats in (_SINGLE, _SEVERAL))
        if one or (several and several.status == CRASHED):
            return one or several
        chats, (model, processor) = _SINGLE if several else _SEVERAL, image_family(family)
        loss_of = mean_loss(processor, chats)
        expected = expected_gradients(model, loss_of)
        rounding = reference.relative_error(reference.gradients(model, loss_of(model.train())), expected)
    except Exception as error:
        return Result(NOT_BUILT, _described(error))
    allowed = max(1e-5, min(1e-3, 3 * rounding))
    result = _joined(*(_trained(family, chats, expected, allowed, layout) for layout in (_TREES, _PADDED)))
    return Result(ONE_IMAGE) if several and result.status == EXACT else result


def _joined(packed, padded):
    failures = [each for each in (packed, padded) if each.status in (WRONG, CRASHED)]
    if failures or (packed.status == REFUSED) == (padded.status == REFUSED):
        return [*failures, packed][0]
    return Result(PADDED, packed.reason) if packed.status == REFUSED else Result(ONLY_PACKED, padded.reason)


def _unprepared(chats, processor):
    try:
        prepare_dataset([{"messages": chat} for chat in chats], processor)
    except Exception as error:
        return _failed(error)
    return None


def _trained(family, chats, expected, allowed, layout):
    model, processor = image_family(family)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            data = prepare_dataset([{"messages": chat} for chat in chats], processor)
            parts = {"processing_class": processor}
            found, _ = one_step(make_trainer(folder, model, data, trainer_options=parts, **layout))
    except Exception as error:
        return _failed(error)
    error = reference.relative_error(found, expected) if expected.keys() <= found.keys() else 1
    if not error < allowed:
        return Result(WRONG, f"off by {error:.1e}")
    reasons = [str(each.message).partition("because ")[2] for each in caught if "padded batches" in str(each.message)]
    return Result(PADDED, reasons[0].rstrip(".")) if reasons else Result(EXACT)


def _failed(error):
    is_ours = "/axo_core/" in traceback.extract_tb(error.__traceback__)[-1].filename
    if is_ours and isinstance(error, ValueError):
        return Result(REFUSED, str(error.__cause__ or error).partition(". ")[0].removeprefix("row 0: "))
    return Result(CRASHED, _described(error))


def read():
    results = {}
    for line in PAGE.read_text().partition(_START)[2].splitlines():
        if line.startswith("| `"):
            names, cell = line.strip("| ").split(" | ")
            results |= dict.fromkeys(names.replace("`", "").split(", "), Result(*cell.split(": ", 1)))
    return results


def write(results):
    alike = {}
    for family, result in sorted(results.items()):
        alike.setdefault(result, []).append(f"`{family}`")
    order = (EXACT, ONE_IMAGE, ONLY_PACKED, PADDED, REFUSED, WRONG, CRASHED, NOT_TRIED, NOT_BUILT)
    rows = [
        f"| {', '.join(alike[result])} | {': '.join(filter(None, result)).replace('|', '/')} |"
        for result in sorted(alike, key=lambda result: (order.index(result.status), result.reason))
    ]
    table = "\n".join(["| families | result |", "|---|---|", *rows])
    PAGE.write_text(f"{PAGE.read_text().partition(_START)[0]}{_START}\n{table}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="model types, such as qwen3_vl")
    families = parser.parse_args().families
    be_quiet()
    results = read() if families else {}
    for family in families or FAMILIES:
        with redirect_stdout(None), redirect_stderr(StringIO()):
            results[family] = try_family(family)
        print(family, *results[family], sep=" | ", flush=True)
    write(results)
    return int(any(result.status in (WRONG, CRASHED, NOT_BUILT) for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
