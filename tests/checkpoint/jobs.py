"""Real processes, one a rank, forked from one that has paid for the imports. They can be killed like any other."""

import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import tempfile
import traceback
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "tests.checkpoint.warm"])


def fork(function, *args, ranks=1, nodes=1, **kwargs):
    """Each rank's result of `function(*args, **kwargs)`. All must succeed."""
    outcomes = attempt(function, *args, ranks=ranks, nodes=nodes, **kwargs)
    assert all(status == 0 for status, _ in outcomes), "\n".join(f"{status}: {text}" for status, text in outcomes)
    return [result for _, result in outcomes]


def attempt(function, *args, ranks=1, nodes=1, **kwargs):
    """Each rank's exit status and result or traceback. As under torchrun, when one rank dies the rest are ended."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, str(rank)) for rank in range(ranks)]
        jobs = [
            _CONTEXT.Process(
                target=_main, args=(function, args, kwargs, _environment(rank, ranks, nodes, port), report)
            )
            for rank, report in enumerate(reports)
        ]
        for job in jobs:
            job.start()
        try:
            while (alive := [job.sentinel for job in jobs if job.is_alive()]) and not any(job.exitcode for job in jobs):
                assert wait(alive, timeout=240), "the job hangs"
        finally:
            for job in jobs:
                job.kill()
                job.join()
        return [(job.exitcode, _read(report)) for job, report in zip(jobs, reports, strict=True)]


def script(path, *words):
    """For `fork`, in place of `python path *words`."""
    sys.argv = [str(path), *map(str, words)]
    runpy.run_path(str(path), run_name="__main__")


def signal_this_rank(number):
    """As a terminal or torchrun does: from outside, and to the loader's workers too, which must outlive it."""
    workers, group = multiprocessing.active_children(), os.getpgrp()
    ready, go = multiprocessing.Pipe()
    if (sender := os.fork()) == 0:
        os.setsid()
        ready.recv()
        os.killpg(group, number)
        os._exit(0)
    go.send(None)  # not sooner: Python swallows a KeyboardInterrupt that is raised in a fork's hooks
    os.waitpid(sender, 0)
    assert not wait([worker.sentinel for worker in workers], timeout=0.3)


def _environment(rank, ranks, nodes, port):
    if ranks == 1:
        return {}
    on_node = ranks // nodes
    place = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank % on_node, "LOCAL_WORLD_SIZE": on_node}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    return {name: str(value) for name, value in (place | meeting).items()}


def _read(report):
    return pickle.loads(report.read_bytes()) if report.exists() else None


def _main(function, args, kwargs, environment, report):
    import_module("tests.checkpoint.warm")  # already done, unless pytest was started in another folder
    os.setsid()  # so that a test can signal the rank and its loader workers, and nothing else
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    try:
        result, status = function(*args, **kwargs), 0
    except BaseException:
        result, status = traceback.format_exc(), 1
    report.with_suffix(".part").write_bytes(pickle.dumps(result))
    report.with_suffix(".part").rename(report)
    os._exit(status)
