"""A step that is not finite changes nothing, and several in a row end the run with its last good checkpoint."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from axo_core import AxolotlTrainer
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import At, axolotl_trainer, names, train
from tests.parallel.engines import engine, in_use

FAULTS = {
    "both": lambda loss: loss * math.nan,
    "the loss alone": lambda loss: loss + math.inf,
    "the gradient alone": lambda loss: loss + (loss - loss.detach()).sqrt(),
}


def failing(steps, fault="both", rank=None):
    class Failing(AxolotlTrainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            fails = self.state.global_step + 1 in steps and rank in (None, self.args.process_index) and model.training
            return FAULTS[fault](loss) if fails else loss

    return Failing


class States(TrainerCallback):
    """The weights and the optimizer's state after each step."""

    def __init__(self):
        self.after = {}

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        self.after[state.global_step] = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def losses(record):
    return [log["loss"] for log in record.logs.values()]


@pytest.mark.slow_except(
    "on the device-the loss alone",
    "on the device-the gradient alone",
    "by the host-the gradient alone",
    "accumulated-both",
)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optim": "adamw_torch", "max_grad_norm": 0.0, "sample_packing": False},
        {"optim": "adafactor", "gradient_accumulation_steps": 2},
    ],
    ids=["on the device", "by the host", "accumulated"],
)
def test_a_skipped_step_changes_nothing_but_the_step_the_schedule_and_the_data(tmp_path, caplog, fault, options):
    options = {**options, "max_steps": 6, "weight_decay": 0.1}
    healthy = train(axolotl_trainer(tmp_path, **options))
    trainer = axolotl_trainer(tmp_path, cls=failing({2, 3, 5}, fault), callbacks=[states := States()], **options)
    record = train(trainer)
    for skipped, before in ((2, 1), (3, 1), (5, 4)):
        torch.testing.assert_close(states.after[skipped], states.after[before], rtol=0, atol=0)
    assert not torch.equal(*(states.after[step][0]["lm_head.weight"] for step in (5, 6)))
    assert record.batches == healthy.batches
    assert [log["learning_rate"] for log in record.logs.values()] == [x["learning_rate"] for x in healthy.logs.values()]
    assert [math.isnan(loss) for loss in losses(record)] == [False, True, True, False, True, False]
    finite = [loss for loss in losses(record) if not math.isnan(loss)]
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(sum(finite) / 3)
    assert "Step 5 was skipped" in caplog.text


def test_a_skipped_first_step_leaves_a_fresh_optimizer(tmp_path):
    def weights(optim):
        return train(axolotl_trainer(tmp_path, cls=failing({1}), max_steps=3, optim=optim)).weights

    torch.testing.assert_close(weights("adamw_torch_fused"), weights("adamw_torch"), atol=1e-5, rtol=0)


def test_the_log_of_several_steps_shows_a_skipped_one_and_the_next_is_clean(tmp_path):
    record = train(axolotl_trainer(tmp_path, cls=failing({2}), max_steps=8, logging_steps=4, save_steps=100))
    assert [math.isnan(loss) for loss in losses(record)] == [True, False]


@pytest.mark.parametrize("interval", [1, 100])
@pytest.mark.parametrize("limit", [1, 3])
def test_nan_from_step_4_ends_the_run_and_keeps_a_good_checkpoint(tmp_path, limit, interval):
    options = {"max_steps": 12, "save_total_limit": 1, "save_steps": 3, "logging_steps": interval}
    trainer = axolotl_trainer(tmp_path, cls=failing(range(4, 13)), max_non_finite_steps=limit, **options)
    with pytest.raises(FloatingPointError, match=f"not finite at step 4.*{tmp_path / 'checkpoint-3'}"):
        trainer.train()
    assert (trainer.state.global_step, names(tmp_path)) == (3 + limit, ["checkpoint-3"])
    assert math.isnan(trainer.state.log_history[-1]["loss"])
    torch.testing.assert_close(load_file(tmp_path / "checkpoint-3" / "model.safetensors"), trainer.model.state_dict())


def test_the_count_survives_a_resume_and_a_finite_step_ends_it(tmp_path):
    for resume in (None, True):
        trainer = axolotl_trainer(tmp_path, cls=failing(range(2, 9)), max_steps=8)
        with pytest.raises(FloatingPointError, match="at step 2, and for 3 steps"):
            trainer.train(resume)
        assert trainer.state.global_step == 4
    assert train(axolotl_trainer(tmp_path, cls=failing({5, 6}), max_steps=8), True).steps == 8


@pytest.mark.parametrize("strategy", ["steps", "no"])
def test_weights_that_overflow_are_never_saved(tmp_path, strategy):
    class Overflow(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                model.lm_head.weight.data[7, 3] = math.inf

    trainer = axolotl_trainer(tmp_path, callbacks=[Overflow()], max_steps=3, save_total_limit=1, save_strategy=strategy)
    with pytest.raises(FloatingPointError, match=r"After step 3 these weights are not finite: lm_head\.weight"):
        trainer.train()
    assert names(tmp_path) == (["checkpoint-2"] if strategy == "steps" else [])


def test_none_trains_on_as_the_stock_trainer_and_still_keeps_the_good_checkpoint(tmp_path, caplog):
    trainer = axolotl_trainer(tmp_path, cls=failing({2}), max_steps=6, save_total_limit=1, max_non_finite_steps=None)
    assert losses(train(trainer))[1:] == [0] * 5
    assert trainer.model.lm_head.weight.isnan().all()
    assert names(tmp_path) == ["checkpoint-1"]
    assert "Step 2 is not saved" in caplog.text


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "3"])
def test_a_bad_limit(tmp_path, value):
    with pytest.raises(ValueError, match="max_non_finite_steps must be"):
        axolotl_trainer(tmp_path, max_non_finite_steps=value)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_an_overflow_of_the_loss_scale_does_not_count_and_a_nan_loss_does(tmp_path, optim):
    def scaled(cls):
        trainer = axolotl_trainer(tmp_path, cls=cls, max_steps=6, optim=optim, callbacks=[states := States()])
        accelerator = trainer.accelerator  # accelerate makes a scaler only on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
        return trainer, states

    trainer, _ = scaled(failing(range(1, 6), "the gradient alone"))
    assert not any(map(math.isnan, losses(train(trainer))))
    assert trainer.accelerator.scaler.get_scale() == 2.0**11

    trainer, states = scaled(failing({2, 4, 5, 6}, "the loss alone"))
    with pytest.raises(FloatingPointError, match="at step 4"):
        trainer.train()
    torch.testing.assert_close(states.after[6], states.after[3], rtol=0, atol=0)
    assert (trainer.accelerator.scaler.get_scale(), trainer.lr_scheduler.last_epoch) == (2.0**16, 6)


class HostReads(TorchDispatchMode):
    """Counts the reads of a tensor's value by Python, each of which is a host sync on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("optim", "added"), [("adamw_torch_fused", 0), ("sgd", 1)])
def test_host_syncs_on_a_step_that_does_not_log(tmp_path, monkeypatch, optim, added):
    from axo_core.trainer.non_finite import _Verdict

    def reads(**options):
        marks, lags, read = [], [], _Verdict.read
        steps = [At(step, lambda: marks.append((mode.count, len(lags)))) for step in (3, 4)]
        quiet = {"logging_steps": 100, "save_strategy": "no", "logging_nan_inf_filter": False}
        trainer = axolotl_trainer(tmp_path, callbacks=steps, max_steps=4, optim=optim, **quiet, **options)
        with monkeypatch.context() as patch, HostReads() as mode:
            patch.setattr(_Verdict, "read", lambda x: (lags.append(trainer.state.global_step + 1 - x.step), read(x))[1])
            trainer.train()
        return marks[1][0] - marks[0][0], lags[marks[0][1] : marks[1][1]]

    count, lags = reads()
    assert count == reads(max_non_finite_steps=None)[0] + added
    assert lags == [1]  # in step 3, only step 2's verdict is read


def fail_on_one_rank(folder, name):
    outcomes = {}
    for fault in FAULTS:
        with engine(name) as options:
            cls = failing({2, 4, 5, 6}, fault, rank=1)
            trainer = axolotl_trainer(folder / fault, cls=cls, max_steps=8, **options)
            with pytest.raises(FloatingPointError) as error:
                trainer.train()
        logs = [math.isnan(log["loss"]) for log in trainer.state.log_history]
        outcomes[fault] = in_use(trainer), logs, str(error.value)
    return outcomes


@pytest.mark.slow_except("zero2")
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "zero2", "zero3"])
def test_a_nan_on_one_of_two_ranks_makes_both_skip_or_stop(tmp_path, name):
    if name.startswith("zero"):
        pytest.importorskip("deepspeed")
    first, second = fork(fail_on_one_rank, tmp_path, name, ranks=2)
    assert first == second
    for fault, (used, logs, message) in first.items():
        folder = tmp_path / fault
        assert used == name
        if name.startswith("zero"):  # DeepSpeed has updated by the time that anyone can look
            assert (logs, names(folder)) == ([False, True], ["checkpoint-1"])
            assert "at step 2. The newest checkpoint" in message
            continue
        assert logs == [False, True, False, True, True, True]
        assert "at step 4, and for 3 steps" in message
        weights = [load_file(folder / f"checkpoint-{step}" / "model.safetensors") for step in (1, 2, 3, 5)]
        torch.testing.assert_close(weights[::2], weights[1::2], rtol=0, atol=0)
        assert not torch.equal(weights[1]["lm_head.weight"], weights[2]["lm_head.weight"])
