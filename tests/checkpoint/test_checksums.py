"""A file whose content has changed is found, and finding it costs one further read."""

import json
import os
import time
from collections import Counter

import pytest
import torch.distributed as dist
import xxhash

from axo_core import newest_checkpoint
from axo_core.checkpoint import manifest
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import FIRST_IS_BEST, At, FirstIsBest, assert_continues, axolotl_trainer, names, train
from tests.parallel.engines import engine


def zero_the_end(path):
    content = path.read_bytes()
    path.write_bytes(content[:-4096].ljust(len(content), b"\0"))


def test_the_manifest_has_each_files_hash(tmp_path):
    axolotl_trainer(tmp_path, max_steps=1).train()
    files = {path.name: path.read_bytes() for path in (tmp_path / "checkpoint-1").iterdir()}
    record = json.loads(files.pop("manifest.json"))
    assert record["xxh3_128"] == {name: xxhash.xxh3_128_hexdigest(content) for name, content in files.items()}


@pytest.mark.slow_except("optimizer.pt")
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_zeroed_file_is_passed_over_or_refused(tmp_path, caplog, name):
    whole = train(axolotl_trainer(tmp_path, max_steps=3))
    time.sleep(0.03)
    assert newest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-3")  # which must not vouch for it later
    zero_the_end(tmp_path / "checkpoint-3" / name)
    assert newest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match=f"checkpoint-3/{name} has changed"):
        axolotl_trainer(tmp_path).train(tmp_path / "checkpoint-3")
    caplog.clear()
    assert_continues(train(axolotl_trainer(tmp_path, max_steps=3), True), whole, after=2)
    assert f"Skipping the damaged checkpoint-3: {tmp_path}/checkpoint-3/{name}" in caplog.text


def test_a_damaged_best_model_is_an_error_that_deletes_nothing(tmp_path):
    damage = At(3, lambda: zero_the_end(tmp_path / "checkpoint-1" / "model.safetensors"))
    trainer = axolotl_trainer(
        tmp_path, callbacks=[damage, FirstIsBest()], max_steps=3, save_total_limit=1, **FIRST_IS_BEST
    )
    with pytest.raises(ValueError, match=r"best model: .*checkpoint-1/model\.safetensors"):
        trainer.train()
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-3"]


def resume_and_count(folder):
    """The files that this rank hashed, but for those that it saved."""
    hashed, checksum = [], manifest._checksum
    manifest._checksum = lambda path: (hashed.append(path.relative_to(folder).as_posix()), checksum(path))[1]
    trainer = axolotl_trainer(folder, max_steps=4, save_total_limit=3)
    trainer.train(newest_checkpoint(folder) if trainer.args.world_size == 1 else True)
    return [name for name in hashed if not name.startswith("_staging")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_all_ranks_together_hash_each_file_once_and_rotation_hashes_none(tmp_path, ranks):
    axolotl_trainer(tmp_path, max_steps=2).train()
    files = [f"checkpoint-2/{path.name}" for path in (tmp_path / "checkpoint-2").iterdir()]
    hashed = fork(resume_and_count, tmp_path, ranks=ranks)
    assert Counter(name for share in hashed for name in share) == Counter(set(files) - {"checkpoint-2/manifest.json"})
    assert all(hashed)


def first_step(folder):
    return min(train(axolotl_trainer(folder, max_steps=4), True).batches)


def test_damage_that_one_rank_finds_moves_all_to_the_checkpoint_before(tmp_path):
    axolotl_trainer(tmp_path, max_steps=2).train()
    zero_the_end(tmp_path / "checkpoint-2" / "model.safetensors")
    assert fork(first_step, tmp_path, ranks=2) == [2, 2]


def save_shards_and_note(folder, name):
    """The files that this rank hashed as it saved."""
    hashed, checksum = [], manifest._checksum
    manifest._checksum = lambda path: (hashed.append(path.name), checksum(path))[1]
    with engine(name) as options:
        if name == "fsdp2":
            options["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"
        axolotl_trainer(folder, max_steps=1, **options).train()
    return hashed


@pytest.mark.parametrize(("name", "mark"), [("fsdp2", "__1_0.distcp"), ("zero2", "zero_pp_rank_1_")])
def test_each_rank_hashes_the_shards_that_it_wrote(tmp_path, name, mark):
    if name != "fsdp2":
        pytest.importorskip("deepspeed")
    by_first, by_second = fork(save_shards_and_note, tmp_path, name, ranks=2)
    folder = tmp_path / "checkpoint-1"
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    record = json.loads(files.pop(folder / "manifest.json"))
    shards = [path.name for path in files if mark in path.name]
    assert shards
    assert sorted(by_second) == sorted([*shards, "rng_state_1.pth"])
    assert sorted(by_first + by_second) == sorted(path.name for path in files)
    expected = {path.relative_to(folder).as_posix(): xxhash.xxh3_128_hexdigest(data) for path, data in files.items()}
    assert record["xxh3_128"] == expected


def hash_while_the_other_waits(folder):
    """For each time that this rank hashed the model, whether the other stayed in a collective, which can time out."""
    rank, checksum, found = int(os.environ["RANK"]), manifest._checksum, []
    own_mark, other_mark = folder / f"in-collective-{rank}", folder / f"in-collective-{1 - rank}"

    def marked(collective):
        def call(*args, **kwargs):
            own_mark.touch()
            result = collective(*args, **kwargs)
            own_mark.unlink()
            return result

        return call

    def slow_checksum(path):
        if path.name == "model.safetensors":
            found.append(all(time.sleep(0.3) or other_mark.exists() for _ in range(10)))
        return checksum(path)

    dist.barrier, dist.all_gather_object = marked(dist.barrier), marked(dist.all_gather_object)
    manifest._checksum = slow_checksum
    for resumes in (False, True):
        axolotl_trainer(folder / "run", max_steps=1).train(resumes)
    return found


def test_no_rank_waits_in_a_collective_while_another_hashes(tmp_path):
    by_first, by_second = fork(hash_while_the_other_waits, tmp_path, ranks=2)
    assert by_first + by_second == [False, False]  # as it saved, and as it resumed


def fail_to_write_on_the_second_rank(folder):
    """That rank exits as if all were well, so that nothing ends the first but its own notice."""
    trainer = axolotl_trainer(folder, max_steps=1)
    if trainer.args.process_index == 1:
        trainer._save_rng_state = lambda _: os.write(-1, b"")
    with pytest.raises((OSError, RuntimeError)) as caught:
        trainer.train()
    return caught.type.__name__


def test_no_rank_waits_without_limit_for_one_whose_write_failed(tmp_path):
    assert fork(fail_to_write_on_the_second_rank, tmp_path, ranks=2)[1] == "FailedWriteError"
