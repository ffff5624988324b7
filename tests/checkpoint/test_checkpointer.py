"""The Checkpointer by itself, on real files and real ranks."""

import errno
import json
import os

import pytest
from accelerate import PartialState

from axo_core.checkpoint.checkpointer import Checkpointer
from axo_core.checkpoint.records import DamagedCheckpointError
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import names


class Counter:
    def __init__(self, value=0):
        self.value, self.saves = value, 0

    def save(self, folder):
        self.saves += 1
        (folder / "counter.txt").write_text(str(self.value))

    def restore(self, folder):
        self.value = int((folder / "counter.txt").read_text())


def write_own_part(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"rank_{PartialState().process_index}.txt").write_text("part")


def with_counter(value=0):
    checkpointer, counter = Checkpointer(), Counter(value)
    checkpointer.register("counter", counter)
    return checkpointer, counter


def run(run_dir, steps, limit=None, best=None, on_each_node=False):
    """The counter is ten times the step. Returns how often this rank has saved it."""
    ranks = PartialState(cpu=True)
    checkpointer, counter = with_counter()
    saves_here = ranks.is_local_main_process if on_each_node else ranks.is_main_process
    with checkpointer.holding(run_dir, saves_here), checkpointer.running(run_dir, saves_here, on_each_node):
        for step in steps:
            counter.value = 10 * step
            saved = checkpointer.save(run_dir, step, write_own_part, saves_here and not checkpointer.shares_disk)
            checkpointer.rotate(saved, limit, best)
    return counter.saves


def resume(run_dir, named=None, on_each_node=False):
    PartialState(cpu=True)  # joins the other ranks, if there are any
    checkpointer, counter = with_counter()
    checkpointer.restore(checkpointer.choose(run_dir, named, on_each_node))
    return counter.value


def sealed_files(folder):
    return sorted(json.loads((folder / "manifest.json").read_text())["files"])


def test_what_is_registered_is_sealed_and_restored(tmp_path):
    run(tmp_path, [1, 2])
    assert sealed_files(tmp_path / "checkpoint-2") == ["counter.txt", "rank_0.txt"]
    assert (resume(tmp_path), resume(tmp_path, tmp_path / "checkpoint-1")) == (20, 10)


def test_a_name_that_is_registered_again_replaces(tmp_path):
    checkpointer, replaced = with_counter(1)
    checkpointer.register("counter", Counter(2))
    checkpointer.save(tmp_path, 1, write_own_part, saves_here=True)
    assert (replaced.saves, resume(tmp_path)) == (0, 2)


def test_rotation_keeps_the_newest_and_the_best(tmp_path):
    run(tmp_path, [1, 2, 3, 4], limit=2, best="checkpoint-1")
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-4"]


def test_a_run_that_was_taken_back_supersedes_the_higher_steps(tmp_path):
    run(tmp_path, [1, 5])
    run(tmp_path, [2])
    assert resume(tmp_path) == 20


def test_a_changed_checkpoint_is_passed_over_or_refused(tmp_path):
    with pytest.raises(ValueError, match="no whole checkpoint"):
        resume(tmp_path)
    run(tmp_path, [1, 2])
    (tmp_path / "checkpoint-2" / "counter.txt").write_text("99")
    assert resume(tmp_path) == 10
    with pytest.raises(DamagedCheckpointError, match=r"Cannot resume from .*counter\.txt has changed"):
        resume(tmp_path, tmp_path / "checkpoint-2")


def test_a_failed_write_publishes_nothing_and_the_next_save_works(tmp_path):
    def fill_disk(folder):
        assert checkpointer.is_staging
        write_own_part(folder)
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpointer, counter = with_counter(10)
    checkpointer.rotate(checkpointer.save(tmp_path, 1, write_own_part, saves_here=True), limit=1)
    with pytest.raises(OSError, match="checkpoint-1, which is intact"):
        checkpointer.save(tmp_path, 2, fill_disk, saves_here=True)
    assert (names(tmp_path), checkpointer.saved_step, checkpointer.is_staging) == (["checkpoint-1"], 1, False)
    counter.value = 30
    checkpointer.save(tmp_path, 3, write_own_part, saves_here=True)
    assert resume(tmp_path) == 30


def save_and_resume(folder, disks, on_each_node):
    run_dir = folder / disks[int(os.environ["RANK"])]
    saves = run(run_dir, [1, 2], limit=1, on_each_node=on_each_node)
    return saves, resume(run_dir, on_each_node=on_each_node)


@pytest.mark.parametrize(("disks", "nodes", "saves"), [("aa", 1, [2, 0]), ("aa", 2, [2, 0]), ("ab", 2, [2, 2])])
def test_two_ranks_leave_one_whole_checkpoint_on_each_disk(tmp_path, disks, nodes, saves):
    results = fork(save_and_resume, tmp_path, disks, nodes > 1, ranks=2, nodes=nodes)
    assert results == [(count, 20) for count in saves]
    for disk in set(disks):
        parts = [f"rank_{rank}.txt" for rank, own in enumerate(disks) if own == disk]
        assert names(tmp_path / disk) == ["checkpoint-2"]
        assert sealed_files(tmp_path / disk / "checkpoint-2") == ["counter.txt", *parts]
