"""The memory estimate of `axo pack`: what it asks of a dry run, and the text that it prints."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from axo_core.cli.pack_report import Lengths, Steps
from axo_core.options import OptionValues

GIB = 2**30
_USABLE = 0.9  # the rest is left for the CUDA context, the kernels' workspaces and the allocator's fragments
_OF_A_LAUNCHER = ("ACCELERATE_", "RANK", "LOCAL_RANK", "WORLD_SIZE")


class Question(NamedTuple):
    """A run's settings and its largest pass.

    Attributes:
        longest: the tokens of the longest sample or group, which no pass can be shorter than.
        accumulates: whether a step has several passes.
        room: the bytes that the run may take.
    """

    given: OptionValues
    tokens: int
    longest: int
    accumulates: bool
    ranks: int
    room: int


class Footprint(NamedTuple):
    """The bytes at a step's peak. `optimizer` includes the gradients, and `activations` is all the rest."""

    weights: int
    optimizer: int
    activations: int


class Estimate(NamedTuple):
    footprint: Footprint
    most_tokens: int  # in a pass that fits the room


def question(given: OptionValues, lengths: Lengths, steps: Steps, device_gib: float) -> Question:
    longest = int(lengths.total.max())
    if given.get("sample_packing"):
        rows = steps.packing_options(lengths.total, steps.limit)
        tokens = min(rows["batch_max_len"] * rows["batch_size"], int(lengths.total.sum()))
    else:
        tokens = min(steps.batch, len(lengths.total)) * longest
    limit = given.get("max_tokens_per_pass") or tokens
    accumulates = steps.accumulation > 1 or limit < tokens
    room = int(device_gib * GIB * _USABLE)
    return Question(given, max(longest, min(tokens, limit)), longest, accumulates, steps.ranks, room)


def ask(asked: Question) -> Estimate:
    """The dry run gets a process of its own, which sees no GPU, because torch cannot forget an emulated device."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OF_A_LAUNCHER)}
    with TemporaryDirectory() as folder:
        letter = Path(folder, "letter.pickle")
        letter.write_bytes(pickle.dumps(asked))
        command = [sys.executable, "-m", "axo_core.cli.dry_run", str(letter)]
        done = subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
        answer: Question | Estimate | str = pickle.loads(letter.read_bytes())
    if isinstance(answer, Estimate):
        return answer
    cause = answer if isinstance(answer, str) else f"it ended with status {done.returncode}\n{done.stderr[-2000:]}"
    raise ValueError(f"The memory cannot be estimated, because a dry run of these settings failed: {cause}")


def report(asked: Question, estimate: Estimate, device_gib: float) -> str:
    weights, optimizer, activations = (size / GIB for size in estimate.footprint)
    fits, most = sum(estimate.footprint) <= asked.room, estimate.most_tokens
    lines = [
        f"Peak memory on a device, at the largest pass of {asked.tokens:,} tokens: "
        f"{weights + optimizer + activations:,.1f} GiB",
        f"  weights {weights:,.1f}, gradients and optimizer {optimizer:,.1f}, activations {activations:,.1f}",
    ]
    verdict = f"That {'fits' if fits else 'does not fit'} {device_gib:g} GiB with {1 - _USABLE:.0%} to spare."
    if most >= asked.longest:
        lines.append(f"{verdict} The most that fits is max_tokens_per_pass: {most}")
    elif fits:
        lines.append(f"{verdict} A step of several passes would not, since it holds the gradients throughout.")
    elif most:
        lines.append(
            f"{verdict} A pass may have {most:,} tokens, and the longest sample has {asked.longest:,}. "
            "Set activation_offloading: true, or lower max_seq_length."
        )
    else:
        lines.append(f"{verdict} Nor does any pass: use LoRA, load_in_4bit or activation_offloading, or shard it.")
    shares = [key for key in ("fsdp", "deepspeed") if asked.given.get(key)]
    shares += ["sequence_parallel_degree"] * (asked.given.get("sequence_parallel_degree", 1) > 1)
    if shares:
        lines.append(f"This is for a device that does all the work. With {' and '.join(shares)}, each needs less.")
    return "\n".join(lines)
