"""Starts real multi-process jobs on this machine's CPU."""

import os
import signal
import subprocess
import sys

from tests.paths import ROOT


def launch(ranks, *command, timeout=1100, env=None, check=True):
    """Run `python *command`, under torchrun if `ranks` > 1. Standard error is merged into `stdout`."""
    argv = [sys.executable]
    if ranks > 1:
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        argv += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]
    argv += map(str, command)
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), **(env or {})}
    with subprocess.Popen(argv, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.send_signal(signal.SIGTERM)  # torchrun passes it on, and kills ranks that stay
            raise AssertionError(f"no end after {timeout} s:\n{job.communicate()[0][-6000:]}") from None
    assert not check or job.returncode == 0, output[-6000:]
    return subprocess.CompletedProcess(argv, job.returncode, output)
