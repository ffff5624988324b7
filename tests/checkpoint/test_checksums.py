"""A file whose content has changed is found, and finding it costs one further read."""

import json
import time
from collections import Counter

import pytest
import xxhash

from axo_core import newest_checkpoint
from axo_core.checkpoint import manifest
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import FIRST_IS_BEST, At, FirstIsBest, assert_continues, axolotl_trainer, names, train


def zero_the_end(path):
    content = path.read_bytes()
    path.write_bytes(content[:-4096].ljust(len(content), b"\0"))


def test_the_manifest_has_each_files_hash(tmp_path):
    axolotl_trainer(tmp_path, max_steps=1).train()
    files = {path.name: path.read_bytes() for path in (tmp_path / "checkpoint-1").iterdir()}
    record = json.loads(files.pop("manifest.json"))
    assert record["xxh3_128"] == {name: xxhash.xxh3_128_hexdigest(content) for name, content in files.items()}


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
