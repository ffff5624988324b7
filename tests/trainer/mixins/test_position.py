"""Resuming through AxolotlTrainer: bit for bit under the same settings, and on the unseen samples under others."""

import shutil
from collections import Counter

import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader, WeightedRandomSampler
from transformers import Trainer, TrainerCallback

from axo_core import AxolotlTrainer, DataPositionMixin, MultipackBatchSampler
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import (
    LENGTHS,
    Resumable,
    assert_continues,
    axolotl_trainer,
    numbered,
    samples_of,
    small_model,
    stock_trainer,
    train,
)
from tests.tiny import pair_rows
from tests.training import with_lora

EVERY_SAMPLE = list(range(20))
PAIRS = pair_rows([(3, 2 + n % 4, 5 - n % 3) for n in range(10)])
SETUPS = {
    "packed, a short last window": {"gradient_accumulation_steps": 3, "eval_strategy": "epoch"},
    "packed in order, workers": {
        "sample_packing_sequentially": True,
        "max_seq_length": 24,
        "dataloader_num_workers": 2,
    },
    "packed, LoRA": {"lora": True, "max_seq_length": 26, "num_train_epochs": 1.5},
    "ORPO, packed": {"data": PAIRS, "orpo_alpha": 0.1, "gradient_accumulation_steps": 2},
    "ORPO": {"data": PAIRS, "orpo_alpha": 0.1, "sample_packing": False, "gradient_accumulation_steps": 2},
    "padded": {"sample_packing": False, "gradient_accumulation_steps": 4, "eval_strategy": "epoch"},
    "padded, by length": {
        "sample_packing": False,
        "per_device_train_batch_size": 7,
        "train_sampling_strategy": "group_by_length",
    },
}


def run(output_dir, resume=None, lora=False, **options):
    model = with_lora(small_model(), lora_dropout=0.2) if lora else None
    resume = resume and str(output_dir / f"checkpoint-{resume}")
    return train(axolotl_trainer(output_dir, model=model, **options), resume)


@pytest.mark.slow_except("packed, a short last window", "ORPO", "padded, by length")
@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_resumed_at_any_step_is_the_unbroken_one(tmp_path, setup):
    whole = run(tmp_path, **SETUPS[setup])
    assert whole.epochs[-2] > 1
    assert whole.logs[1]["num_consume_token"] > 0
    for step in range(1, whole.steps + 1):
        assert_continues(run(tmp_path, step, save_strategy="no", **SETUPS[setup]), whole, after=step)


@pytest.mark.parametrize("packing", [False, True])
def test_ten_rows_in_batches_of_two_for_three_epochs_resumed_at_step_seven(tmp_path, packing):
    options = {"data": numbered([12] * 10), "sample_packing": packing, "num_train_epochs": 3, "save_steps": 7}
    whole = run(tmp_path, **options)
    assert whole.steps == 15
    assert_continues(run(tmp_path, 7, **options), whole, after=7)


@pytest.mark.parametrize("packing", [False, True])
def test_no_skipped_batch_is_loaded(tmp_path, packing):
    class Watched:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            loaded.append(index)
            return numbered(LENGTHS * 2)[index]

    class Begin(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            loaded.clear()

    loaded, options = [], {"data": Watched(), "sample_packing": packing, "num_train_epochs": 1, "save_steps": 3}
    run(tmp_path, **options)
    assert sorted(samples_of([run(tmp_path, 3, callbacks=[Begin()], **options)])) == sorted(loaded)


def before(record, step):
    record.batches = {at: batches for at, batches in record.batches.items() if at <= step}
    return record


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({}, {"per_device_train_batch_size": 5}),
        ({}, {"gradient_accumulation_steps": 2, "sample_packing_sequentially": True}),
        ({}, {"sample_packing": False, "per_device_train_batch_size": 6}),
        ({"sample_packing": False, "per_device_train_batch_size": 3}, {}),
        ({"sample_packing": False, "per_device_train_batch_size": 3}, {"sample_packing": False}),
    ],
)
def test_other_settings_continue_with_the_unseen_samples_and_a_schedule_that_ends_with_them(tmp_path, first, then):
    start = run(tmp_path, save_steps=3, **first)
    rest = run(tmp_path, 3, **then)
    seen = samples_of([before(start, 3), rest])
    assert sorted(seen[:20]) == sorted(seen[20:]) == EVERY_SAMPLE
    assert rest.epochs == sorted(set(rest.epochs))
    assert {1.0, 2.0} < set(rest.epochs)
    rates = [rest.logs[step]["learning_rate"] for step in rest.batches]
    assert rates == pytest.approx([1e-2 * (1 - done / rest.steps) for done in range(3, rest.steps)])


@pytest.mark.parametrize("packing", [False, True])
def test_a_replanned_epoch_resumes_bit_for_bit_and_can_be_replanned_again(tmp_path, packing):
    options = {"sample_packing": packing, "num_train_epochs": 1}
    start = run(tmp_path, per_device_train_batch_size=3, **options)
    second = run(tmp_path, 1, **options)
    assert_continues(run(tmp_path, 3, save_strategy="no", **options), second, after=3)
    third = run(tmp_path, 3, per_device_train_batch_size=4, **options)
    assert sorted(samples_of([before(start, 1), before(second, 3), third])) == EVERY_SAMPLE


def test_with_max_steps_the_total_stays_and_the_epochs_follow(tmp_path):
    start = run(tmp_path, max_steps=8, save_steps=2)
    rest = run(tmp_path, 2, max_steps=8, per_device_train_batch_size=7)
    assert rest.steps == 8
    assert [log["learning_rate"] for log in rest.logs.values()] == [log["learning_rate"] for log in start.logs.values()]
    seen = samples_of([before(start, 2), rest])
    assert sorted(seen[:20]) == sorted(seen[20:40]) == EVERY_SAMPLE


def test_a_later_packer_that_deals_differently_under_the_same_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(MultipackBatchSampler, "fingerprint", lambda self: "the same")
    start = run(tmp_path, num_train_epochs=1, save_steps=3)
    assert sorted(samples_of([before(start, 3), run(tmp_path, 3, num_train_epochs=1, data_seed=9)])) == EVERY_SAMPLE


@pytest.mark.parametrize("packing", [False, True])
def test_a_draw_with_repeats_keeps_its_counts(tmp_path, packing):
    class Weighted(AxolotlTrainer):
        def _get_train_sampler(self, dataset):
            return WeightedRandomSampler([1] * 4 + [0] * 16, 12)

        def training_step(self, model, inputs, *args):
            firsts = inputs["input_ids"][inputs["position_ids"] == 0] if packing else inputs["input_ids"][:, 0]
            drawn[self.state.global_step] = firsts.tolist()
            return super().training_step(model, inputs, *args)

    drawn, options = {}, {"cls": Weighted, "sample_packing": packing, "num_train_epochs": 1}
    run(tmp_path, **options)
    whole = Counter(token for tokens in drawn.values() for token in tokens)
    drawn = {step: drawn[step] for step in range(2)}
    run(tmp_path, 2, per_device_train_batch_size=3, **options)
    assert Counter(token for tokens in drawn.values() for token in tokens) == whole


def in_turn(output_dir, *jobs):
    return [run(output_dir / folder, **options) for folder, options in jobs]


def test_two_ranks_resume_bit_for_bit_and_hand_over_to_and_from_one(tmp_path):
    setups = {"packed": {}, "padded": {"sample_packing": False}, "split": {"sequence_parallel_degree": 2}}
    alone = run(tmp_path / "from one", num_train_epochs=1, save_steps=2)
    jobs = [("from one", {"resume": 2, "num_train_epochs": 1})]
    for name, options in setups.items():
        options |= {"save_steps": 2, "num_train_epochs": 1}
        jobs += [(name, options), (name, {"resume": 2, **options})]
    handed_over, *records = zip(*fork(in_turn, tmp_path, *jobs, ranks=2), strict=True)
    assert sorted(samples_of([before(alone, 2), *handed_over])) == EVERY_SAMPLE
    for name, wholes, resumes in zip(setups, records[::2], records[1::2], strict=True):
        for whole, resumed in zip(wholes, resumes, strict=True):
            assert_continues(resumed, whole, after=2)
        rest = samples_of([run(tmp_path / name, 2, sample_packing=name != "padded", num_train_epochs=1)])
        start = set(samples_of([before(whole, 2) for whole in wholes]))  # split rows show a sample on both ranks
        assert sorted([*start, *rest]) == EVERY_SAMPLE


class Indexed:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize("store", [Dataset.from_list, Indexed])
def test_changed_data_is_an_error_with_a_way_on(tmp_path, store):
    run(tmp_path, data=store(numbered(LENGTHS * 2)), max_steps=2)
    changed = {"data": store(numbered(LENGTHS[::-1] * 2)), "num_train_epochs": 1}
    with pytest.raises(ValueError, match=r"data has changed since .*checkpoint-2.*ignore_data_skip=True"):
        run(tmp_path, 2, **changed)
    assert sorted(samples_of([run(tmp_path, 2, ignore_data_skip=True, **changed)])) == EVERY_SAMPLE


def test_an_epoch_that_a_callback_ended_is_not_taken_up_again(tmp_path):
    class EndsEarly(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step == 2

    whole = run(tmp_path, callbacks=[EndsEarly()], save_steps=2)
    assert_continues(run(tmp_path, 2, callbacks=[EndsEarly()], save_steps=2), whole, after=2)


def test_a_checkpoint_without_a_position_resumes_by_its_step(tmp_path, caplog):
    whole = run(tmp_path, save_steps=3, num_train_epochs=1)
    for name in ("manifest.json", "data_position.json", "data_position.safetensors"):
        (tmp_path / "checkpoint-3" / name).unlink()
    shutil.copytree(tmp_path / "checkpoint-3", tmp_path / "other" / "checkpoint-3")
    assert_continues(run(tmp_path, 3, num_train_epochs=1), whole, after=3)
    assert "does not record" not in caplog.text
    run(tmp_path / "other", 3, num_train_epochs=1, per_device_train_batch_size=1)
    assert "does not record which samples are done" in caplog.text


class OwnLoader(DataPositionMixin, Resumable):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, self._train_batch_size, collate_fn=self.data_collator)


@pytest.mark.parametrize("cls", [type("Alone", (DataPositionMixin, Trainer), {}), OwnLoader])
def test_on_the_stock_trainer(tmp_path, cls):
    whole, seventh = train(stock_trainer(tmp_path, cls, save_steps=7)), str(tmp_path / "checkpoint-7")
    assert_continues(train(stock_trainer(tmp_path, cls, save_steps=7), seventh), whole, after=7)
    if cls is OwnLoader:
        with pytest.raises(ValueError, match="cannot name its samples"):
            stock_trainer(tmp_path, cls, per_device_train_batch_size=3).train(seventh)


class DrawnBatches:
    """Makes each batch from torch's global generator, so it has no place but that generator's state."""

    keeps_own_place = True

    def __iter__(self):
        while True:
            tokens = torch.randint(3, 20, (2, 6))
            yield {"input_ids": tokens, "labels": tokens}


def test_a_loader_that_keeps_its_own_place_gets_no_position_and_its_draws_resume(tmp_path):
    class Drawing(Resumable, DataPositionMixin):
        def get_train_dataloader(self):
            return DrawnBatches()

        def get_resumed_dataloader(self, dataloader, num_batches):
            return dataloader

    whole = train(stock_trainer(tmp_path, Drawing, max_steps=4))
    assert not list(tmp_path.glob("*/data_position.*"))
    assert_continues(train(stock_trainer(tmp_path, Drawing, max_steps=4), tmp_path / "checkpoint-2"), whole, after=2)
