import os
import signal

import pytest
from datasets import Dataset

from tests.checkpoint.jobs import fork, signal_this_rank
from tests.checkpoint.runs import LENGTHS, At, Stream, assert_continues, axolotl_trainer, numbered, samples_of, train
from tests.tiny import pair_rows

ROWS = numbered(LENGTHS * 5)


def run(output_dir, resume=None, data=None, **options):
    trainer = axolotl_trainer(output_dir, Stream(ROWS) if data is None else data, **{"max_steps": 6, **options})
    return train(trainer, resume and str(output_dir / f"checkpoint-{resume}"))


def shuffled():
    return Dataset.from_list(ROWS).to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=8)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Stream(ROWS), {}),
        (shuffled, {"dataloader_num_workers": 2, "sample_packing_group_size": 6, "multipack_real_batches": True}),
        (lambda: Stream(pair_rows([(3, 4, 2)] * 50)), {"orpo_alpha": 0.1, "sample_packing": False}),
    ],
    ids=["plain", "shuffled, workers", "ORPO"],
)
def test_a_stream_of_fifty_rows_saved_at_step_three_of_six(tmp_path, make, options):
    whole = run(tmp_path, data=make(), save_steps=3, **options)
    assert_continues(run(tmp_path, 3, make(), save_steps=3, **options), whole, after=3)


@pytest.mark.parametrize(
    "options", [{}, {"save_strategy": "epoch"}, {"sample_packing": False}], ids=["steps", "epochs", "padded"]
)
def test_a_stream_that_runs_out_and_starts_again_resumes_at_any_step(tmp_path, options):
    options = {"data": Stream(ROWS[:14]), "gradient_accumulation_steps": 3, "eval_strategy": "epoch", **options}
    whole = run(tmp_path, max_steps=5, **options)
    assert whole.epochs[-1] > 1
    for step in sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("checkpoint-*")):
        assert_continues(run(tmp_path, step, max_steps=5, **options | {"save_strategy": "no"}), whole, after=step)


@pytest.mark.parametrize(("real_batches", "shape"), [(False, (1, 24)), (True, (2, 12))])
def test_the_shape_of_a_batch(tmp_path, real_batches, shape):
    trainer = axolotl_trainer(tmp_path, Stream(ROWS), max_steps=1, multipack_real_batches=real_batches)
    batch = next(iter(trainer.get_train_dataloader()))
    assert (batch["input_ids"].shape, batch["segments"].capacity) == (shape, 24)
    loader = trainer._prepare_dataloader(Stream(ROWS), None, custom_batch_size=3)
    assert next(iter(loader))["segments"].capacity == 36


def test_rows_that_arrive_packed_train_by_epochs_and_resume_under_another_batch_size(tmp_path):
    rows = [{"input_ids": [n + 3] * 12, "position_ids": [*range(5), *range(7)]} for n in range(7)]
    options = {"data": Dataset.from_list(rows), "pretraining": True, "sample_packing": False, "max_steps": -1}
    whole = run(tmp_path, **options)
    assert (whole.steps, samples_of([whole])) == (8, [*range(7)] * 2)
    assert_continues(run(tmp_path, 5, **options), whole, after=5)
    rest = run(tmp_path, 1, per_device_train_batch_size=3, **options)
    assert (rest.steps, samples_of([rest])) == (1 + 2 + 3, [*range(2, 7), *range(7)])


@pytest.mark.parametrize("packing", [False, True])
def test_a_long_packed_row_is_taken_apart_and_not_dropped(tmp_path, packing):
    rows = Dataset.from_list([{"input_ids": [3] * 10 + [4] * 10, "position_ids": [*range(10)] * 2}])
    trainer = axolotl_trainer(tmp_path, rows, pretraining=True, sample_packing=packing)
    assert [batch["input_ids"].tolist() for batch in trainer.get_train_dataloader()] == [[[3] * 10 + [4] * 10]]


def test_ignore_data_skip_goes_on_with_a_changed_stream(tmp_path):
    run(tmp_path, max_steps=2)
    with pytest.raises(ValueError, match="ignore_data_skip"):
        run(tmp_path, 2, Stream(ROWS[1:]))
    assert samples_of([run(tmp_path, 2, Stream(ROWS[1:]), ignore_data_skip=True)])[0] == 1


def on_two_ranks(folder):
    once = {"max_steps": 30, "save_steps": 2}  # An iterator can be read once, so the run ends with it.
    records = [run(folder / "two", data=Stream(iter(ROWS)), **once), run(folder / "two", 2, Stream(iter(ROWS)), **once)]
    records.append(run(folder / "split", data=Stream(iter(ROWS[:10])), sequence_parallel_degree=2, **once))
    trainer = axolotl_trainer(folder, Stream(ROWS[int(os.environ["RANK"]) :: 2]), max_steps=1)
    with pytest.raises(ValueError, match="other rows on one rank"):
        trainer.train()
    return *records, trainer.evaluate(Stream(ROWS[:1]))["eval_loss"]


def test_two_ranks_share_a_stream_end_together_and_resume_on_two_or_one(tmp_path):
    wholes, resumes, splits, losses = zip(*fork(on_two_ranks, tmp_path, ranks=2), strict=True)
    assert sorted(samples_of(wholes)) == list(range(50))
    assert wholes[0].steps == wholes[1].steps == 8
    for whole, resumed in zip(wholes, resumes, strict=True):
        assert_continues(resumed, whole, after=2)
    rest = run(tmp_path / "two", 2, Stream(iter(ROWS)), max_steps=30, save_strategy="no")
    assert sorted(samples_of([rest])) == sorted(samples_of(resumes))
    assert [split.logs[split.steps]["num_consume_token"] for split in splits] == [sum(LENGTHS)] * 2
    assert losses == pytest.approx([axolotl_trainer(tmp_path).evaluate(ROWS[:1])["eval_loss"]] * 2)


def signalled(folder):
    stop = At(2, lambda: signal_this_rank(signal.SIGTERM))
    options = {"dataloader_num_workers": 1, "sample_packing_group_size": 4, "enable_jit_checkpoint": True}
    return run(folder, data=Stream(ROWS * 20), callbacks=[stop], **options)


def test_the_readers_outlive_a_signal_to_the_whole_job(tmp_path):
    [record] = fork(signalled, tmp_path)
    assert (record.interrupted, record.steps) == (True, 2)
