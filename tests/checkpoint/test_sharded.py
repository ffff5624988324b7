"""Under DeepSpeed and FSDP2 every rank writes a part of the checkpoint."""

import os
import signal
from importlib.util import find_spec

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from axo_core import newest_checkpoint
from tests.checkpoint.jobs import attempt, fork
from tests.checkpoint.runs import assert_continues, axolotl_trainer, names, train


def zero(stage):
    batches = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    return {"deepspeed": {"zero_optimization": {"stage": stage}, **batches}, "optim": "adamw_torch"}


def fsdp2(state_dict_type):
    """accelerate would run plain DDP on a CPU."""
    initialise = AcceleratorState.__init__

    def promote(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = promote
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state_dict_type}, "optim": "adamw_torch"}


def build(output_dir, backend, kind):
    return axolotl_trainer(output_dir, max_steps=3, save_total_limit=2, **backend(kind))


def run_whole_and_then_die(folder, backend, kind):
    trainer = build(folder / "whole", backend, kind)
    torch.save(train(trainer), folder / f"whole-{trainer.args.process_index}")
    weight = next(trainer.model.parameters())
    assert trainer.is_deepspeed_enabled or isinstance(weight, torch.distributed.tensor.DTensor)

    unset_hf_deepspeed_config()  # or ZeRO 3 would initialise the next model in its own way
    trainer = build(folder / "run", backend, kind)
    save = trainer._save_rng_state

    def fatal(output_dir):
        if (trainer.state.global_step, trainer.args.process_index) == (2, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        save(output_dir)

    trainer._save_rng_state = fatal
    trainer.train()


def restart(folder, backend, kind):
    return train(build(folder / "run", backend, kind), True)


@pytest.mark.slow_except("fsdp2-SHARDED*")
@pytest.mark.parametrize(
    ("backend", "kind", "part"),
    [
        (zero, 3, "global_step3/*rank_1*model_states.pt"),
        (fsdp2, "SHARDED_STATE_DICT", "optimizer_0/__1_0.distcp"),
        (fsdp2, "FULL_STATE_DICT", "optimizer.bin"),
    ],
)
def test_a_kill_of_one_rank_during_a_save_and_the_loss_of_one_part(tmp_path, backend, kind, part):
    if backend is zero and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    outcomes = attempt(run_whole_and_then_die, tmp_path, backend, kind, ranks=2)
    assert outcomes[1] == (-signal.SIGKILL, None), outcomes
    assert names(tmp_path / "run") == ["_staging", "checkpoint-1"], outcomes
    for rank, resumed in enumerate(fork(restart, tmp_path, backend, kind, ranks=2)):
        assert_continues(resumed, torch.load(tmp_path / f"whole-{rank}", weights_only=False), after=1)
    [path] = (tmp_path / "run" / "checkpoint-3").glob(part)
    path.unlink()
    assert newest_checkpoint(tmp_path / "run") == str(tmp_path / "run" / "checkpoint-2")
    (tmp_path / "run" / "checkpoint-2" / "manifest.json").unlink()  # which makes it the stock Trainer's
    assert newest_checkpoint(tmp_path / "run") == str(tmp_path / "run" / "checkpoint-2")
