import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer, TrainerCallback

from axo_core import ProgressLogCallback, ThroughputCallback
from axo_core.monitoring.text import duration
from tests.monitoring.rig import At, Monitored, collate, logged, make, rows, stock, training_logs

LENGTHS = [3, 17, 5, 29, 11, 2, 23, 7, 13, 19, 31, 4]


@pytest.fixture(params=["mixin", "callbacks"])
def build(request):
    def build(folder, lengths, callbacks=(), **options):
        if request.param == "mixin":
            return make(folder, lengths, callbacks=callbacks, **options)
        return stock(folder, *callbacks, ThroughputCallback(), ProgressLogCallback(), lengths=lengths, **options)

    return build


def test_speed_and_time_left_after_a_resume(build, tmp_path, clock):
    options = {"clock": clock, "save_strategy": "steps", "save_steps": 80}
    build(tmp_path, [100] * 100, **options).train()
    clock.now += 1e6
    build(tmp_path, [100] * 100, **options).train(resume_from_checkpoint=str(tmp_path / "checkpoint-80"))
    (line,) = [line for line in logged(tmp_path) if line["step"] == 81]
    assert (line["avg_tgs"], line["remaining_time"], line["elapsed_time"]) == (100, "19s", "1s")
    assert (line["num_consume_token"], line["train_speed(s/it)"], line["global_step/max_steps"]) == (8100, 1, "81/100")


def test_every_micro_batch_of_a_window_is_counted(build, tmp_path, clock):
    lengths = list(range(2, 18))
    options = {"gradient_accumulation_steps": 4, "logging_steps": 2, "train_sampling_strategy": "sequential"}
    trainer = build(tmp_path, lengths, clock=clock, **options)
    trainer.train()
    found = [(logs["num_consume_token"], logs["avg_tgs"]) for logs in training_logs(trainer)]
    assert found == [(sum(lengths[:8]), sum(lengths[:8]) / 8), (sum(lengths), sum(lengths) / 16)]


def test_padding_is_not_counted(build, tmp_path):
    result = build(tmp_path, LENGTHS, per_device_train_batch_size=5, logging_steps=100).train()
    assert result.metrics["num_consume_token"] == sum(LENGTHS)
    assert "packing_efficiency" not in result.metrics


def test_evaluating_and_saving_take_no_training_time(build, tmp_path, clock, monkeypatch):
    save = Trainer.save_model

    def slow_save(*args, **kwargs):
        clock.now += 200
        save(*args, **kwargs)

    monkeypatch.setattr(Trainer, "save_model", slow_save)
    sets = {"eval_dataset": {"a": rows([9]), "b": rows([4, 40])}}
    options = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "save_strategy": "steps"}
    trainer = build(tmp_path, [10] * 6, clock=clock, parts=sets, save_steps=3, **options)
    trainer.train()
    assert [(logs["num_consume_token"], logs["avg_tgs"]) for logs in training_logs(trainer)] == [
        (10 * step, 10) for step in range(1, 7)
    ]
    assert training_logs(trainer)[-1]["train_speed(s/it)"] == (6 + 2 * 100 + 200) / 6


def test_a_starting_evaluation_counts_as_elapsed_but_not_towards_the_pace(build, tmp_path, clock):
    build(tmp_path, [10] * 4, clock=clock, eval_on_start=True).train()
    (line,) = [line for line in logged(tmp_path) if line["step"] == 1]
    assert (line["train_speed(s/it)"], line["remaining_time"], line["elapsed_time"]) == (1, "3s", "51s")


def test_a_throughput_callback_that_is_passed_in_is_kept(tmp_path):
    class Mine(ThroughputCallback):
        def step(self, state, meter):
            hooks.append(len(trainer.model._forward_pre_hooks))

    hooks = []
    trainer = make(tmp_path, callbacks=[Mine()])
    assert trainer.train().metrics["num_consume_token"] == 40
    assert hooks == [0] * 4


def test_a_callbacks_own_evaluation_takes_no_training_time(tmp_path, clock):
    trainer = make(tmp_path, clock=clock, callbacks=[At(2, lambda control: trainer.evaluate())])
    assert trainer.train().metrics["avg_tgs"] == 10


def packed(batch):
    real = sum(len(row["input_ids"]) for row in batch)
    return collate(batch) | {"segments": SimpleNamespace(real_tokens=real, capacity=32), "attention_mask": None}


@pytest.mark.parametrize("collator", [collate, packed])
def test_counts_survive_a_checkpoint_between_two_logs(build, collator, tmp_path):
    options = {"logging_steps": 4, "save_strategy": "steps", "save_steps": 5, "parts": {"data_collator": collator}}
    whole = build(tmp_path / "a", LENGTHS, **options)
    whole.train()
    resumed = build(tmp_path / "b", LENGTHS, restore_callback_states_from_checkpoint=True, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-5"))
    for key in ("num_consume_token", "packing_efficiency"):
        assert [logs.get(key) for logs in training_logs(resumed)] == [logs.get(key) for logs in training_logs(whole)]
    assert training_logs(resumed)[-1]["num_consume_token"] == sum(LENGTHS)
    if collator is packed:
        assert training_logs(resumed)[-1]["packing_efficiency"] == sum(LENGTHS) / (32 * 12)


def test_a_save_that_a_later_callback_asks_for_has_the_count(tmp_path):
    trainer = make(tmp_path, logging_steps=100)
    trainer.add_callback(At(3, lambda control: setattr(control, "should_save", True)))
    trainer.train()
    state = json.loads((tmp_path / "checkpoint-3" / "trainer_state.json").read_text())
    assert state["stateful_callbacks"]["axo_core.monitoring"]["tokens"] == 30


def test_version_1_of_the_checkpoint_entry_is_read(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    make(tmp_path, **options).train()
    shutil.rmtree(tmp_path / "checkpoint-4")
    path = tmp_path / "checkpoint-2" / "trainer_state.json"
    state = json.loads(path.read_text())
    entry = {"version": 1, "run_id": "ab", "tokens": 2**53 + 1, "packed_tokens": 3, "capacity": 4, "output_dir": "gone"}
    assert state["stateful_callbacks"]["axo_core.monitoring"].keys() == entry.keys()
    state["stateful_callbacks"]["axo_core.monitoring"] = entry
    path.write_text(json.dumps(state))
    metrics = make(tmp_path, **options).train(resume_from_checkpoint=True).metrics
    assert (metrics["num_consume_token"], metrics["packing_efficiency"]) == (2**53 + 21, 0.75)


def test_a_second_train_counts_from_zero_and_leaves_no_hook(build, tmp_path):
    trainer = build(tmp_path, LENGTHS)
    assert [trainer.train().metrics["num_consume_token"] for _ in range(2)] == [sum(LENGTHS)] * 2
    assert not trainer.model._forward_pre_hooks


def test_text_keys_stay_out_of_the_history_and_numbers_out_of_evaluations(build, tmp_path):
    trainer = build(tmp_path, LENGTHS, eval_strategy="epoch")
    trainer.train()
    assert all(isinstance(value, int | float) for logs in trainer.state.log_history for value in logs.values())
    assert 0.05 < training_logs(trainer)[0]["memory(GiB)"] < 64
    assert not any("avg_tgs" in logs for logs in trainer.state.log_history if "eval_loss" in logs)


def test_no_tensor_is_read_between_logs(tmp_path):
    """Reading a value is what makes a host wait for a device."""

    class Reads(TorchDispatchMode, TrainerCallback):
        def __init__(self):
            super().__init__()
            self.total, self.by_step = 0, []

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.total += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return func(*args, **(kwargs or {}))

        def on_step_begin(self, args, state, control, **kwargs):
            self.by_step.append(self.total)

    def reads_in_each_step(cls, **options):
        reads = Reads()
        trainer = make(tmp_path, LENGTHS, cls=cls, callbacks=[reads], logging_steps=6, **options)
        with reads:
            trainer.train()
        return [after - before for before, after in zip(reads.by_step, reads.by_step[1:], strict=False)]

    everything = {"progress": "panel", "run_store": tmp_path / "runs.db", "tracing": True}
    ours, theirs = reads_in_each_step(Monitored, **everything), reads_in_each_step(Trainer)
    assert [a - b for a, b in zip(ours, theirs, strict=True)] == [0] * 5 + [1] + [0] * 5


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (59.6, "1m 0s"), (3725, "1h 2m 5s"), (3600, "1h 0m 0s"), (90061, "1d 1h 1m 1s")]
)
def test_duration(seconds, text):
    assert duration(seconds) == text
