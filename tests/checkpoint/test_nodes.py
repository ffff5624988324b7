"""`save_on_each_node`, on nodes that have disks of their own and on nodes that share one."""

import os

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerState

from axo_core import newest_checkpoint
from axo_core.checkpoint.reference import ReferenceScores
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import (
    FIRST_IS_BEST,
    FirstIsBest,
    assert_continues,
    axolotl_trainer,
    names,
    small_model,
    train,
)
from tests.parallel.engines import engine
from tests.tiny import pair_rows
from tests.training import with_lora


def mount(folder, disks):
    """Node n sees `disks[n]` as `folder / n`."""
    for node, disk in enumerate(disks):
        (folder / disk).mkdir(exist_ok=True)
        (folder / str(node)).symlink_to(disk)
    return {"ranks": len(disks), "nodes": len(disks)}


def noted(owner, name, written):
    write = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: written.add(name) or write(*args, **kwargs))


def what_is_written(folder):
    written, pairs = set(), pair_rows([(3, 2, 4), (2, 5, 1), (4, 1, 2)])
    noted(TrainerState, "save_to_json", written)
    noted(ReferenceScores, "save", written)
    trainer = axolotl_trainer(folder / os.environ["RANK"], pairs, objective="dpo", save_on_each_node=True, max_steps=1)
    trainer.train()
    noted(trainer.model, "save_pretrained", written)
    trainer.save_model()
    assert trainer.args.save_on_each_node
    return written


@pytest.mark.slow_except("abb", "abc")
@pytest.mark.parametrize("disks", ["aab", "abb", "aaa", "abc"])
def test_of_the_nodes_that_share_a_disk_one_writes(tmp_path, disks):
    written = fork(what_is_written, tmp_path, **mount(tmp_path, disks))
    everything = {"save_to_json", "save", "save_pretrained"}
    assert written[0] == everything
    for disk in set(disks):
        assert [each for each, own in zip(written, disks, strict=True) if own == disk and each] == [everything]
        assert newest_checkpoint(tmp_path / disk)
        assert names(tmp_path / disk) == ["checkpoint-1"]
        assert (tmp_path / disk / "model.safetensors").exists()


def run_deepspeed(folder, name, lora, resume=None):
    with engine(name) as options:
        model = with_lora(small_model()) if lora else small_model()
        more = {**FIRST_IS_BEST, "max_steps": 3, "save_on_each_node": True}
        trainer = axolotl_trainer(folder, model=model, callbacks=[FirstIsBest()], **options, **more)
        record = train(trainer, resume)
        trainer.save_model()
    return record


def resume_deepspeed(folder, name):
    written, save = set(), torch.save
    torch.save = lambda what, path, **options: written.add(os.path.realpath(path)) or save(what, path, **options)
    for lora in (False, True):
        run_dir = folder / os.environ["RANK"] / str(lora)
        unbroken = run_deepspeed(run_dir, name, lora)
        assert_continues(run_deepspeed(run_dir, name, lora, run_dir / "checkpoint-2"), unbroken, after=2)
    return written


@pytest.mark.slow_except("zero2-aa")
@pytest.mark.parametrize(("name", "disks"), [("zero2", "ab"), ("zero3", "ab"), ("zero2", "aa"), ("zero3", "aa")])
def test_deepspeed_resumes_and_no_node_saves_partitioned_weights(tmp_path, name, disks):
    pytest.importorskip("deepspeed")
    by_first, by_second = fork(resume_deepspeed, tmp_path, name, **mount(tmp_path, disks))
    assert by_second
    assert not by_first & by_second
    for run, file in (("False", "model.safetensors"), ("True", "adapter_model.safetensors")):
        first, second = (tmp_path / disk / run / file for disk in disks)
        assert all(weight.numel() for weight in load_file(first).values())
        if (name, disks) == ("zero3", "ab"):
            assert not list((tmp_path / "b" / run).rglob(file))
        else:
            torch.testing.assert_close(load_file(second), load_file(first), rtol=0, atol=0)


def fsdp_on_each_node(folder):
    with engine("fsdp2") as options, pytest.raises(ValueError, match="save_on_each_node cannot go with FSDP"):
        axolotl_trainer(folder, save_on_each_node=True, **options).train()


def test_fsdp_refuses_to_save_on_each_of_several_nodes(tmp_path):
    fork(fsdp_on_each_node, tmp_path, ranks=2, nodes=2)
