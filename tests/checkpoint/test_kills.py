"""Real training processes are killed, signalled and starved of disk, and must end on the unbroken run's weights."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from axo_core import newest_checkpoint
from axo_core.checkpoint import checkpointer, folders, manifest, trainer_state
from tests.checkpoint.jobs import attempt, fork, signal_this_rank
from tests.checkpoint.runs import At, assert_continues, axolotl_trainer, names, train

OPTIONS = {"max_steps": 4, "save_steps": 1, "save_total_limit": 1}


def build(output_dir, **options):
    return axolotl_trainer(output_dir, **{**OPTIONS, **options})


def run(output_dir, **options):
    """Starts or continues, as a requeued job does."""
    output_dir = str(output_dir).format(rank=os.environ.get("RANK"))
    return train(build(output_dir, **options), resume=newest_checkpoint(output_dir) is not None)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return {ranks: fork(run, tmp_path_factory.mktemp("unbroken"), ranks=ranks) for ranks in (1, 2)}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def half_of(path):
    os.truncate(path, Path(path).stat().st_size // 2)


# What has just been done when the process dies, in the save of step 2; and the step that a restart finds.
STAGES = {
    "weights": ("save_model", lambda folder, **_: half_of(Path(folder, "model.safetensors")), 1),
    "optimizer": ("_save_optimizer_and_scheduler", lambda folder: half_of(Path(folder, "optimizer.pt")), 1),
    "random state": ("_save_rng_state", None, 1),
    "trainer state": ("locate_best", None, 1),
    "manifest": ("seal", None, 1),
    "rename": ("publish", None, 2),
    "rotation": ("rotate", None, 2),
}


def run_until_killed(output_dir, stage, rank=0, **options):
    trainer = build(str(output_dir).format(rank=os.environ.get("RANK")), **options)
    name, damage, _ = STAGES[stage]
    owner = next(owner for owner in (folders, checkpointer, trainer_state, trainer) if hasattr(owner, name))
    original = getattr(owner, name)

    def fatal(*args, **kwargs):
        original(*args, **kwargs)
        if trainer.state.global_step == 2 and trainer.args.process_index == rank:
            if damage:
                damage(*args, **kwargs)
            die()

    setattr(owner, name, fatal)
    trainer.train()


@pytest.mark.slow_except("1-0-*", "2-1-*")
@pytest.mark.parametrize(
    ("ranks", "victim", "stage"), [*((ranks, 0, stage) for ranks in (1, 2) for stage in STAGES), (2, 1, "random state")]
)
def test_a_restart_after_a_kill_during_a_save_ends_on_the_same_weights(tmp_path, unbroken, ranks, victim, stage):
    assert attempt(run_until_killed, tmp_path, stage, victim, ranks=ranks)[victim][0] == -signal.SIGKILL
    for folder in tmp_path.glob("checkpoint-*"):
        assert (folder / "manifest.json").exists()
        manifest.verify(folder)
    for resumed, whole in zip(fork(run, tmp_path, ranks=ranks), unbroken[ranks], strict=True):
        assert_continues(resumed, whole, after=STAGES[stage][2])
    assert names(tmp_path) == ["checkpoint-4"]


def die_while_replacing(output_dir):
    trainer = build(output_dir)
    rename = Path.rename

    def fatal(path, target):
        rename(path, target)
        if Path(target).parent.name == "_replaced":
            die()

    Path.rename = fatal
    trainer.add_callback(At(3, lambda: trainer._save_checkpoint(trainer.model, None)))
    trainer.train()


def test_a_kill_while_the_only_checkpoint_is_saved_again_loses_nothing(tmp_path, unbroken):
    assert attempt(die_while_replacing, tmp_path)[0][0] == -signal.SIGKILL
    assert not list(tmp_path.glob("checkpoint-*"))
    assert_continues(fork(run, tmp_path)[0], unbroken[1][0], after=2)
    assert names(tmp_path) == ["checkpoint-4"]


@pytest.mark.parametrize("disks", ["one", "node{rank}"])
def test_each_node_saves(tmp_path, unbroken, disks):
    job = {"ranks": 2, "nodes": 2, "save_on_each_node": True, "save_total_limit": 2}
    attempt(run_until_killed, tmp_path / disks, "rename", **job)
    if disks != "one":  # One node had renamed and the other had not.
        shutil.rmtree(tmp_path / "node1" / "checkpoint-2", ignore_errors=True)
    for resumed, whole in zip(fork(run, tmp_path / disks, **job), unbroken[2], strict=True):
        assert_continues(resumed, whole, after=2 if disks == "one" else 1)
    for disk in tmp_path.iterdir():
        assert names(disk) == ["checkpoint-3", "checkpoint-4"]
        assert {"manifest.json", "model.safetensors"} < set(os.listdir(newest_checkpoint(disk)))


def run_out_of_room(output_dir, room):
    trainer = build(output_dir)
    if isinstance(room, int):  # The kernel refuses to let any file grow past this.
        trainer.add_callback(At(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))))
    else:
        save = trainer.save_model

        def save_then_fill(folder, **kwargs):
            save(folder, **kwargs)
            if trainer.state.global_step == 3 and trainer.is_world_process_zero():
                Path(folder, room).symlink_to("/dev/full")

        trainer.save_model = save_then_fill
    with pytest.raises(OSError, match=r"Could not write .*checkpoint-3: the disk is full.*checkpoint-2, which is int"):
        trainer.train()
    os._exit(3)


@pytest.mark.slow_cases("1-150000")
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("ranks", "room"), [(1, 50_000), (1, 150_000), (1, "trainer_state.json"), (2, "optimizer.pt")])
def test_a_full_disk_is_a_clear_error_and_the_checkpoint_before_still_serves(tmp_path, unbroken, ranks, room):
    outcomes = attempt(run_out_of_room, tmp_path, room, ranks=ranks)
    assert outcomes[0][0] == 3, outcomes
    assert newest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    assert not list(tmp_path.rglob("checkpoint-3/model.safetensors"))
    assert_continues(fork(run, tmp_path, ranks=ranks)[0], unbroken[ranks][0], after=2)


def run_until_signalled(output_dir, numbers, rank=0, step=2, **options):
    def send():
        for number in numbers:
            signal_this_rank(number)

    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    trainer = build(output_dir, enable_jit_checkpoint=True, **options)
    if trainer.args.process_index == rank:
        trainer.add_callback(At(step, send))
    record = train(trainer)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
    return record


@pytest.mark.parametrize(
    ("ranks", "numbers", "workers"),
    [(1, [signal.SIGINT], 2), (1, [signal.SIGTERM] * 2, 2), (2, [signal.SIGTERM], 0)],
    ids=["ctrl-c", "sigterm", "sigterm to one of two ranks"],
)
def test_a_signal_finishes_the_step_saves_and_stops(tmp_path, unbroken, ranks, numbers, workers):
    options = {"ranks": ranks, "save_strategy": "no", "dataloader_num_workers": workers}
    for stopped in fork(run_until_signalled, tmp_path, numbers, ranks - 1, **options):
        assert (stopped.interrupted, stopped.steps) == (True, 2)
    assert names(tmp_path) == ["checkpoint-2"]
    for resumed, whole in zip(fork(run, tmp_path, enable_jit_checkpoint=True, **options), unbroken[ranks], strict=True):
        assert_continues(resumed, whole, after=2)
        assert not resumed.interrupted


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    [(status, text)] = attempt(run_until_signalled, tmp_path, [signal.SIGINT] * 2)
    assert status == 1
    assert "KeyboardInterrupt" in text
    assert names(tmp_path) == ["checkpoint-1"]
