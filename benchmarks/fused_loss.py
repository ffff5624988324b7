"""Time and peak memory of a language model's head and loss, forward and backward, beside the peers.

    python benchmarks/fused_loss.py [--tokens 8192] [--vocab-size 128256] [--hidden 576] [--rounds 1]

Every position has a target, so no contender gains by skipping any. Each runs in a fresh process, warm, and the
order reverses from round to round. Memory is the peak beyond the inputs and their gradients: allocated memory on
CUDA, and on a CPU the resident set, which needs Linux. A contender whose loss or gradients differ from the first
one's fails the run.
"""

import argparse
import ctypes
import re
import statistics
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
from processes import in_fresh_process

MIB = 2**20


def axo(hidden, weight, targets):
    from axo_kernels import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, targets)


def axo_logprobs(hidden, weight, targets):
    from axo_kernels import linear_logprobs

    return -linear_logprobs(hidden, weight, targets).sum()


def plain(hidden, weight, targets):
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="sum")


def liger(hidden, weight, targets, accum_dtype=None):
    from liger_kernel.transformers.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(reduction="sum", accum_dtype=accum_dtype)(weight, hidden, targets)


def liger_float32(hidden, weight, targets):
    return liger(hidden, weight, targets, torch.float32)


def liger_chunked(hidden, weight, targets):
    """Liger's cross-entropy kernel needs a GPU. Its compiled chunked loss does not, and takes any objective."""
    from liger_kernel.chunked_loss.fused_linear_preference import LigerFusedLinearPreferenceBase as Base

    class Summed(Base):
        preference_loss_fn = staticmethod(_summed_pair)

        @staticmethod
        def forward(ctx, hidden, weight, targets):
            return Base.forward(Summed, ctx, hidden, weight, targets, compute_nll_loss=False, average_log_prob=False)

        @staticmethod
        def backward(ctx, *upstream):
            return Base.backward(ctx, upstream)[:3]

    # A chunk is two of these rows: 512 positions, as ours.
    rows = targets.view(-1, 256)
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return Summed.apply(hidden.view(*rows.shape, -1), weight, rows)[0]


def _summed_pair(chosen, rejected, full_target, beta):
    return -(chosen + rejected).sum()


def trl(hidden, weight, targets):
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as CHUNK

    return -ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, CHUNK, None, 1.0, ())[0].sum()


def cce(hidden, weight, targets, impl="cce"):
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, targets, reduction="sum", impl=impl)


def cce_compiled(hidden, weight, targets):
    return cce(hidden, weight, targets, "torch_compile")


CONTENDERS = {
    "axo": ("axo_kernels.linear_cross_entropy", axo),
    "axo-logprobs": ("axo_kernels.linear_logprobs", axo_logprobs),
    "torch": ("plain torch", plain),
    "liger": ("Liger, fused linear cross-entropy", liger),
    "liger-float32": ("Liger, accumulating in float32", liger_float32),
    "liger-chunked": ("Liger, compiled chunked loss", liger_chunked),
    "trl": ("TRL, chunked log-probabilities", trl),
    "cce": ("cut-cross-entropy", cce),
    "cce-compiled": ("cut-cross-entropy, torch_compile", cce_compiled),
}
DEFAULTS = {
    "cpu": {
        "hidden": 576,
        "dtype": "float32",
        "rounds": 1,
        "repeats": 1,
        "only": ["axo", "torch", "liger-chunked", "trl", "cce-compiled"],
    },
    "cuda": {
        "hidden": 2048,
        "dtype": "bfloat16",
        "rounds": 2,
        "repeats": 10,
        "only": ["axo", "torch", "liger", "liger-float32", "trl", "cce", "cce-compiled"],
    },
}


def reset_peak(device):
    """Start a new peak, and return the bytes now in use."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or memory left over from the warm-up would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")
    return peak(device)


def peak(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(args, name):
    """Run one contender in this process."""
    torch.manual_seed(0)
    options = {"device": args.device, "dtype": getattr(torch, args.dtype)}
    hidden = torch.randn(args.tokens, args.hidden, **options)
    # Logits with a deviation of 3 are about as peaked as a trained model's, which cut-cross-entropy exploits.
    weight = torch.randn(args.vocab_size, args.hidden, **options).mul_(3 / args.hidden**0.5)
    targets = torch.randint(args.vocab_size, (args.tokens,), device=args.device)
    wait = torch.cuda.synchronize if args.device == "cuda" else lambda: None

    def step(tokens):
        leaves = hidden[:tokens].detach().requires_grad_(), weight.detach().requires_grad_()
        wait()
        start, cpu_start = time.perf_counter(), time.process_time()
        loss = CONTENDERS[name][1](*leaves, targets[:tokens])
        loss.backward()
        wait()
        seconds = time.process_time() - cpu_start if args.cpu_time else time.perf_counter() - start
        return seconds, loss.item(), [leaf.grad for leaf in leaves]

    # A full pass takes a CPU most of a minute, so it warms up on two chunks, unless it compiles for the whole shape.
    on_cpu = args.tokens if name == "cce-compiled" else min(args.tokens, 1024)
    for tokens in [args.tokens] * 2 if args.device == "cuda" else [on_cpu]:
        step(tokens)
    compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    before = reset_peak(args.device)
    times = [step(args.tokens)[0] for _ in range(args.repeats - 1)]
    seconds, loss, gradients = step(args.tokens)
    extra = peak(args.device) - before - hidden.nbytes - weight.nbytes
    if torch._dynamo.utils.counters["stats"]["unique_graphs"] != compilations:
        raise RuntimeError("it compiled again after the warm-up, which would count against its time")
    checks = [loss, *(gradient.float().norm(dim=1).mean().item() for gradient in gradients)]
    return {"seconds": statistics.median([*times, seconds]), "mib": extra / MIB, "checks": checks}


def compete(args):
    """Each contender's result in each round, and why the others did not run."""
    results, failures = {name: [] for name in args.only}, {}
    for index in range(args.rounds):
        for name in [name for name in args.only[:: -1 if index % 2 else 1] if name not in failures]:
            try:
                results[name].append(in_fresh_process(measure, args, name))
            except Exception as error:  # a missing library, or too little memory
                failures[name] = repr(error)
                del results[name]
            print(f"round {index + 1}, {name}: {failures.get(name) or results[name][-1]}", file=sys.stderr)
    return results, failures


def report(args, results, failures):
    machine = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{args.tokens:,} tokens x {args.hidden:,} hidden x {args.vocab_size:,} vocabulary, {args.dtype}, {machine}")
    for name, reason in failures.items():
        print(f"{CONTENDERS[name][0]} did not run: {reason}")
    if args.only[0] in failures:
        return 1
    first, agree = results[args.only[0]], True
    print("\n| | seconds | time over the first | MiB beyond inputs and gradients |\n|---|---:|---:|---:|")
    for name, rounds in results.items():
        seconds = statistics.median(r["seconds"] for r in rounds)
        ratio = statistics.median(r["seconds"] / ours["seconds"] for r, ours in zip(rounds, first, strict=True))
        gap = max(abs(a / b - 1) for a, b in zip(rounds[0]["checks"], first[0]["checks"], strict=True))
        close = gap < (1e-4 if args.dtype == "float32" else 0.05)
        agree &= close
        label = CONTENDERS[name][0] + ("" if close else f" (differs by {gap:.2%})")
        print(f"| {label} | {seconds:.4g} | {ratio:.2f} | {max(r['mib'] for r in rounds):,.0f} |")
    return int(not agree)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=DEFAULTS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=8192, help="a multiple of 512")
    parser.add_argument("--vocab-size", "--words", type=int, default=128_256)
    parser.add_argument("--hidden", type=int, help="576 on a CPU, 2048 on CUDA")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="float32 on a CPU, bfloat16 on CUDA")
    parser.add_argument("--rounds", type=int, help="processes for each contender: 1 on a CPU, 2 on CUDA")
    parser.add_argument("--repeats", type=int, help="timed passes in a process: 1 on a CPU, 10 on CUDA")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="ratios are over the first of these")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is not quiet")
    parser.set_defaults(**DEFAULTS[parser.parse_known_args()[0].device])
    args = parser.parse_args()
    if args.tokens % 512 or min(args.tokens, args.vocab_size, args.hidden, args.rounds, args.repeats) < 1:
        parser.error("sizes and counts must be positive, and --tokens a multiple of 512")
    return report(args, *compete(args))


if __name__ == "__main__":
    sys.exit(main())
