"""`axo merge`: adds a LoRA adapter to its base model's weights, and writes a model that needs only transformers.

The base is always reloaded unquantised: added to 4-bit weights, most of an adapter is lost to rounding.
"""

import argparse
import glob
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from axo_core.cli.errors import printable
from axo_core.cli.run_config import read_run_config
from axo_core.extras import require_extra

_MOVING = ".moving"


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="axo merge", description="Merge a LoRA adapter into its base, and write a plain model."
    )
    parser.add_argument("adapter", metavar="ADAPTER", help="the output_dir of a LoRA run, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--model_name_or_path", metavar="BASE", help="the base model, if it has moved or is quantised")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="float32 (the default) keeps all of the adapter; the others halve the size and round small changes away",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code in the base's repository")
    flags = parser.parse_args(argv)

    out = Path(flags.out).expanduser().resolve()
    if out.exists() and (not out.is_dir() or set(out.iterdir()) - _left_by_killed_merges(out)):
        raise ValueError(f"{flags.out} exists and is not an empty folder. Name a new one: nothing is overwritten.")
    require_extra("peft", "peft", "axo merge")
    _merge(flags, out)
    print(f"The merged model is in {printable(flags.out)}")


def _merge(flags: argparse.Namespace, out: Path) -> None:
    # Imported here, so that --help and a mistake in OUT do not wait for torch.
    import torch

    from axo_core.checkpoint.writes import explaining_failed_write
    from axo_core.loading import adapters
    from axo_core.loading.inference import load_fitted_base
    from axo_core.loading.model import load_model_config
    from axo_core.loading.options import ModelOptions
    from axo_core.loading.tokenizer import has_own_turn_end, save_template_defaults, save_turn_end
    from axo_core.loading.towers import copy_processor_files

    options = ModelOptions(
        model_name_or_path=flags.model_name_or_path,
        adapter_path=flags.adapter,
        trust_remote_code=flags.trust_remote_code,
    )
    adapter = str(options.adapter_path)
    adapters.adopt_adapter(options, given={})
    config = load_model_config(options)
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"{options.model_name_or_path} is stored quantised, and merging into it would lose the training. "
            "Name its unquantised original with --model_name_or_path."
        )
    base, tokenizer = load_fitted_base(options, config, dtype=getattr(torch, flags.dtype))
    model = adapters.merge_adapter(base, adapter)
    # Before 0.3, only the run's settings showed that it had a template or variables of its own.
    settings = (read_run_config(Path(adapter)) or {}).get("settings", {})
    with _staging_for(out) as staging, explaining_failed_write(out, "Make room, and merge again."):
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        copy_processor_files(model, options, staging)
        if has_own_turn_end(tokenizer, config, bool(settings.get("chat_template"))):
            save_turn_end(tokenizer, staging)
        save_template_defaults(staging, settings.get("chat_template_kwargs") or {})


def _left_by_killed_merges(out: Path) -> set[Path]:
    """The staging folders of dead processes, in `out` or beside it, and the files that they had moved into `out`."""
    import psutil

    left: set[Path] = set()
    for parent in filter(Path.is_dir, (out, out.parent)):
        for staging in parent.glob(f".{glob.escape(out.name)}.partial-*"):
            pid = staging.name.rpartition("-")[2]
            # In a container, the repeated command may get the number that the killed one had.
            if pid.isdigit() and (int(pid) == os.getpid() or not psutil.pid_exists(int(pid))):
                listing = staging / _MOVING
                moved = listing.read_text(encoding="utf-8").split("\n") if listing.exists() else []
                left |= {staging, *(path for path in out.glob("*") if path.name in moved)}
    return left


@contextmanager
def _staging_for(out: Path) -> Iterator[Path]:
    """A folder whose files move to `out` at the end, so that a failure leaves nothing that looks like a model."""
    for path in sorted(_left_by_killed_merges(out), key=Path.is_dir):  # last goes the folder that lists the files
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    existed = out.exists()
    # An existing folder is filled, not replaced: it may be a mount point or the working folder.
    staging = (out if existed else out.parent) / f".{out.name}.partial-{os.getpid()}"
    staging.mkdir(parents=True)
    try:
        yield staging
        if existed:
            files = sorted(staging.iterdir(), key=lambda file: file.name == "config.json")
            (staging / _MOVING).write_text("\n".join(file.name for file in files), encoding="utf-8")
            for file in files:
                file.rename(out / file.name)
        else:
            staging.rename(out)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
