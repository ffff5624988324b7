"""Time and peak memory of the distillation loss alone, forward and backward, beside plain torch on whole logits.

The contenders take turns in fresh processes, and medians are printed. Memory is the peak beyond inputs and gradients.
"""

import argparse
import resource
import statistics
import time

import torch
from processes import in_fresh_process
from torch.nn import functional

from axo_kernels.soft import DIVERGENCE, Head, Terms, soft_project

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def fused(hidden, weight, teacher, targets):
    weights = torch.zeros(len(targets), 3, device=DEVICE)
    weights[:, DIVERGENCE] = 1
    return soft_project(Head(hidden, weight), targets, Terms(teacher=teacher, weights=weights))[1]


def plain(hidden, weight, teacher, targets):
    log_p = (teacher.hidden @ teacher.weight.T).log_softmax(1)
    return functional.kl_div((hidden @ weight.T).log_softmax(1), log_p, reduction="sum", log_target=True)


def peak():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(loss_of, options):
    torch.manual_seed(0)
    rows = (options.targets, options.vocab_size)
    student = [torch.empty(size, options.hidden, device=DEVICE).normal_(std=0.3).requires_grad_() for size in rows]
    teacher = Head(*(torch.empty(size, options.hidden, device=DEVICE).normal_(std=0.3) for size in rows))
    targets = torch.randint(options.vocab_size, rows[:1], device=DEVICE)
    if DEVICE == "cuda":  # the first call builds the kernel
        loss_of(*student, teacher, targets).backward()
        student = [each.detach().requires_grad_() for each in student]
        torch.cuda.reset_peak_memory_stats()
    before, start = peak() + sum(each.nbytes for each in student), time.perf_counter()
    (loss := loss_of(*student, teacher, targets)).backward()
    return (peak() - before) / 2**20, time.perf_counter() - start, loss.item() / options.targets


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=int, default=2048)
    parser.add_argument("--vocab-size", type=int, default=128_256)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options, contenders = parser.parse_args(), (fused, plain)
    rounds = [{each: in_fresh_process(measure, each, options) for each in contenders} for _ in range(options.rounds)]
    for contender in contenders:
        mebibytes, seconds, value = map(statistics.median, zip(*(runs[contender] for runs in rounds), strict=True))
        print(f"{contender.__name__}: {mebibytes:,.0f} MiB, {seconds:.1f} s, loss {value:.5f}")
