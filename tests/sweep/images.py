"""Trains a tiny model of every family in transformers' image-text mapping, and writes the table in docs/vision.md.

    python -m tests.sweep.images [FAMILY ...]

With names, only those rows are tried and replaced. The status is 1 if any is wrong or has crashed.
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
from tests.sweep.checks import CRASHED, EXACT, REFUSED, WRONG, Result, _described
from tests.sweep.image_families import FAMILIES, image_family
from tests.sweep.run import be_quiet
from tests.training import make_trainer, one_step
from tests.vision.alone import CHATS, RECORDS, expected_gradients, mean_loss

PAGE = ROOT / "docs" / "vision.md"
PADDED, NOT_BUILT = "exact, padded", "not built"
_START = "<!-- `make sweep-images` writes the rest of this page. -->\n"
_TREES = {"sample_packing": True, "tree_packing": True, "max_seq_length": 2048, "gradient_accumulation_steps": 8}
_PADDED = {"padding_free": False, "per_device_train_batch_size": len(RECORDS)}


def try_family(family):
    """As a tree with every weight trained, and in padded batches, against each sample alone."""
    gc.freeze()
    try:
        model, processor = image_family(family)
        loss_of = mean_loss(processor, CHATS)
        expected = expected_gradients(model, loss_of)
        rounding = reference.relative_error(reference.gradients(model, loss_of(model.train())), expected)
    except Exception as error:
        return Result(NOT_BUILT, _described(error))
    results = [_trained(family, expected, max(1e-5, min(1e-3, 3 * rounding)), layout) for layout in (_TREES, _PADDED)]
    worst = next((each for each in results if each.status in (WRONG, CRASHED)), None)
    if worst is None and results[0].status == REFUSED and results[1].status == EXACT:
        return Result(PADDED, results[0].reason)
    return worst or results[0]


def _trained(family, expected, allowed, layout):
    model, processor = image_family(family)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            data, parts = prepare_dataset(RECORDS, processor), {"processing_class": processor}
            found, _ = one_step(make_trainer(folder, model, data, trainer_options=parts, **layout))
    except Exception as error:
        is_ours = "/axo_core/" in traceback.extract_tb(error.__traceback__)[-1].filename
        if is_ours and isinstance(error, ValueError):
            return Result(REFUSED, str(error.__cause__ or error).partition(". ")[0].removeprefix("row 0: "))
        return Result(CRASHED, _described(error))
    error = reference.relative_error(found, expected)
    if not error < allowed:
        return Result(WRONG, f"off by {error:.1e}")
    reasons = [str(each.message).partition("because ")[2] for each in caught if "padded batches" in str(each.message)]
    return Result(PADDED, reasons[0].rstrip(".")) if reasons else Result(EXACT)


def read():
    """Each family's result, without the reason why one was not built."""
    results = {}
    for line in PAGE.read_text().partition(_START)[2].splitlines():
        if line.startswith("| `"):
            names, cell = line.strip("| ").split(" | ")
            results |= dict.fromkeys(names.replace("`", "").split(", "), Result(*cell.split(": ", 1)))
    return results


def write(results):
    alike = {}
    for family, result in sorted(results.items()):
        alike.setdefault(Result(NOT_BUILT) if result.status == NOT_BUILT else result, []).append(f"`{family}`")
    order = (EXACT, PADDED, REFUSED, WRONG, CRASHED, NOT_BUILT)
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
    return int(any(result.status in (WRONG, CRASHED) for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
