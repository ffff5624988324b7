"""What fails on one rank of a sharded model stops all of them, with its cause, and the run is saved."""

import pytest
import torch
import torch.distributed as dist

from axo_core import generate
from axo_core.rollouts.decoding import lockstep
from tests.checkpoint.jobs import attempt, fork
from tests.parallel.engines import engine
from tests.rollouts.agents import Tally, agent_trainer
from tests.rollouts.test_rollout_func import sampling_from, with_function

SAVING = {"save_strategy": "steps", "save_steps": 100, "per_device_train_batch_size": 1}


def failing(moment):
    def rollout(prompts, trainer):
        def fail_at(now):
            if (now, trainer.state.global_step, dist.get_rank()) == (moment, 1, 1):
                raise ConnectionError("the game is down")

        fail_at("first")
        generate(trainer.model, [[5, 6]], 1, 2)
        fail_at("between calls")
        try:
            output = sampling_from(lambda trainer: trainer.model)(prompts, trainer)
        except Exception:
            pytest.fail("another rank's failure was caught here")
        fail_at("last")
        return output

    return rollout


class Breaking(Tally):
    def reset(self, start, **_):
        if start == 3:
            raise ConnectionError("the game is down")
        return super().reset(start)


def fails_in_each_way(folder):
    for moment in ("first", "between calls", "last"):
        with engine("fsdp2") as options, pytest.raises(ValueError, match=r"the game is down.* Step 1 is saved"):
            with_function(folder / moment, failing(moment), **SAVING | options).train()
    parts = {"environment_factory": Breaking}
    with engine("fsdp2") as options, pytest.raises(ValueError, match=r"Breaking.reset raised.* Step 1 is saved"):
        agent_trainer(folder / "reset", parts=parts, max_tool_calling_iterations=1, **SAVING | options).train()


def test_all_ranks_save_and_raise_the_cause(tmp_path):
    fork(fails_in_each_way, tmp_path, ranks=2)


def fails_beside_a_direct_call(folder):
    lockstep._LEAST_PATIENCE = 0.5

    def rollout(prompts, trainer):
        if dist.get_rank() == 1:
            raise ConnectionError("the game is down")
        trainer.model(input_ids=torch.tensor([[5, 6]]))

    with engine("fsdp2") as options:
        with_function(folder, rollout, **options).train()


def test_a_rank_that_the_others_await_inside_the_model_ends_the_job(tmp_path):
    status, report = attempt(fails_beside_a_direct_call, tmp_path, ranks=2)[1]
    assert status == 1
    assert "the game is down" in report.splitlines()[-1]
    assert "no checkpoint can be saved" in report.splitlines()[-1]
