"""One live run owns an output folder."""

import multiprocessing
import os
import signal
import time

import pytest

from axo_core.checkpoint.checkpointer import Checkpointer
from tests.checkpoint.jobs import attempt, fork
from tests.checkpoint.runs import At, axolotl_trainer, train


def try_to_train(folder, **options):
    try:
        return train(axolotl_trainer(folder, max_steps=1, **options)).steps
    except ValueError as error:
        return str(error)


def test_a_second_run_is_refused_on_all_its_ranks_until_the_first_has_ended(tmp_path):
    others = []

    def meanwhile():
        before = sorted(tmp_path.rglob("*")), (tmp_path / "logging.jsonl").read_bytes()
        others.extend([*fork(try_to_train, tmp_path), *fork(try_to_train, tmp_path, ranks=2)])
        others.append(try_to_train(tmp_path))  # in this same process
        assert before == (sorted(tmp_path.rglob("*")), (tmp_path / "logging.jsonl").read_bytes())
        assert fork(try_to_train, tmp_path, save_strategy="no") == [1]
        raise KeyError

    with pytest.raises(KeyError):
        axolotl_trainer(tmp_path, callbacks=[At(2, meanwhile)]).train()
    assert len(others) == 4
    assert all(f"Another run is training in {tmp_path}" in message for message in others)
    assert fork(try_to_train, tmp_path) == [1]


def die_before_the_workers(folder):
    def die():
        workers = [worker.pid for worker in multiprocessing.active_children()]
        (folder / "workers").write_text(" ".join(map(str, workers)))
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)  # or they would notice, and end
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    axolotl_trainer(folder, callbacks=[At(2, die)], dataloader_num_workers=1).train()


def test_a_killed_run_leaves_no_lock_though_its_loader_workers_live_on(tmp_path):
    assert attempt(die_before_the_workers, tmp_path) == [(-signal.SIGKILL, None)]
    [worker] = map(int, (tmp_path / "workers").read_text().split())
    try:
        os.kill(worker, 0)
        assert try_to_train(tmp_path) == 1
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_run_that_saves_nothing_needs_no_lock(tmp_path):
    trainer = axolotl_trainer(tmp_path, max_steps=1, save_strategy="no")
    with Checkpointer().holding(tmp_path, saves_here=True):
        assert train(trainer).steps == 1
