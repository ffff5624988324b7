"""The steps planned are the steps run, and each sample is trained once an epoch."""

import logging

import pytest
from datasets import Dataset
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

from axo_core import AxolotlTrainer, AxolotlTrainingArguments
from tests.tiny import pair_rows, tiny_model
from tests.training import arguments, make_trainer

LENGTHS = [3, 9, 14, 2, 7, 16, 5, 11, 4, 8, 13, 6, 10, 2, 12, 9, 3]
PACKED = {"sample_packing": True, "max_seq_length": 16}


def numbered(lengths):
    return [{"input_ids": [3 + i] * length} for i, length in enumerate(lengths)]


class Recording(AxolotlTrainer):
    def training_step(self, model, inputs, *args, **kwargs):
        ids = inputs["sample_ids"]
        samples = [int(inputs["input_ids"][ids == i][0]) - 3 for i in range(ids.max() + 1)]
        self.batches = [*getattr(self, "batches", []), (int(self.state.epoch), samples, tuple(ids.shape))]
        return super().training_step(model, inputs, *args, **kwargs)

    def epoch(self, number):
        return [sample for epoch, samples, _ in self.batches if epoch == number for sample in samples]


def train(folder, lengths=LENGTHS, cls=Recording, **options):
    trainer = make_trainer(
        folder, tiny_model(num_hidden_layers=1), numbered(lengths), cls, **{"logging_steps": 100, **options}
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_device_train_batch_size": 3},
        {"per_device_train_batch_size": 3, "multipack_real_batches": True},
        {"gradient_accumulation_steps": 4},
        {"sample_packing_sequentially": True},
        {"sample_packing_sequentially": True, "gradient_accumulation_steps": 3},
        {"sample_packing_group_size": 4},
        {"sample_packing_bin_size": 2, "per_device_train_batch_size": 4},
        {"sample_packing_effort": "fast", "sample_packing_efficiency": 0.5},
        {"curriculum_sampling": True},
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
    ],
    ids=str,
)
def test_every_packing_option(tmp_path, options):
    trainer = train(tmp_path, **PACKED, **options, num_train_epochs=3)
    assert trainer.state.global_step == trainer.state.max_steps
    assert trainer.state.epoch == 3
    assert all(sorted(trainer.epoch(number)) == list(range(len(LENGTHS))) for number in range(3))
    size = options.get("per_device_train_batch_size", 1)
    rows, width = (size, 16) if options.get("multipack_real_batches") else (1, 16 * size)
    assert max(shape[0] for *_, shape in trainer.batches) == rows
    assert max(shape[1] for *_, shape in trainer.batches) <= width
    assert max(len(samples) for _, samples, _ in trainer.batches) <= options.get("sample_packing_bin_size", 99)


def test_lengths_6_and_3_at_capacity_8(tmp_path):
    trainer = train(tmp_path, [6, 3], sample_packing=True, max_seq_length=8, num_train_epochs=3)
    assert [sorted(trainer.epoch(number)) for number in range(3)] == [[0, 1]] * 3


def test_forty_samples_of_4_make_10_steps_and_the_decay_ends_on_the_last(tmp_path):
    trainer = train(tmp_path, [4] * 40, **PACKED, learning_rate=1.0e-3, logging_steps=1)
    rates = [log["learning_rate"] for log in trainer.state.log_history[:-1]]
    assert rates == pytest.approx([1e-3 * (10 - step) / 10 for step in range(10)])
    assert trainer.lr_scheduler.get_last_lr()[0] == 0
    assert trainer.state.log_history[0]["packing_efficiency"] == 1


def test_the_order_differs_by_epoch_and_repeats_by_seed(tmp_path):
    first, again, other = (train(tmp_path, **PACKED, num_train_epochs=2, seed=seed) for seed in (1, 1, 2))
    assert first.epoch(0) != first.epoch(1)
    assert first.batches == again.batches != other.batches


@pytest.mark.parametrize("options", [PACKED, {}], ids=["packed", "padded"])
def test_a_curriculum_keeps_the_order(tmp_path, options):
    trainer = train(tmp_path, **options, curriculum_sampling=True, per_device_train_batch_size=2, num_train_epochs=2)
    assert trainer.epoch(0) == trainer.epoch(1) == list(range(len(LENGTHS)))


@pytest.mark.parametrize("options", [{**PACKED, "multipack_real_batches": True}, {}], ids=["packed", "padded"])
def test_drop_last_with_one_partial_batch_says_so(tmp_path, options):
    with pytest.raises(ValueError, match="drop_last leaves no batch"):
        train(tmp_path, [4, 5], **options, dataloader_drop_last=True, per_device_train_batch_size=4)


@pytest.mark.parametrize(("strategy", "tokens"), [("drop", 5), ("truncate", 21), ("split", 45)])
@pytest.mark.parametrize("container", [Dataset.from_list, tuple])
def test_a_sample_over_capacity_follows_the_strategy_and_is_reported(
    tmp_path, capfd, caplog, strategy, tokens, container
):
    trainer = make_trainer(
        tmp_path, tiny_model(), container(numbered([5, 40])), **PACKED, excess_length_strategy=strategy
    )
    with caplog.at_level(logging.INFO):
        assert sum(batch["segments"].real_tokens for batch in trainer.get_train_dataloader()) == tokens
    assert "max_seq_length=16" in caplog.text + capfd.readouterr().err


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (numbered([5, 40]), {"excess_length_strategy": "raise"}, "sample 1 has 40 tokens"),
        (
            [{"input_ids": [5] * 20, "labels": [-100] * 18 + [5, 5]}],
            {"excess_length_strategy": "truncate"},
            "no target",
        ),
        ([{"input_ids": [5, 6], "labels": [5, -100]}], {}, "no trainable token"),
        ([], {}, "train_dataset is empty"),
        (numbered([3, 0]), {}, "Sample 1 has length 0"),
        ([{"text": "hello"}], {}, "prepare_dataset"),
        (pair_rows([(2, 2, 2)]), {}, "orpo_alpha is not set"),
        (numbered([3]), {"orpo_alpha": 0.1}, "no `rejected_input_ids`"),
    ],
)
def test_data_that_cannot_be_trained_names_the_cause(tmp_path, rows, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, tiny_model(), rows, **PACKED, **options).train()


@pytest.mark.parametrize("options", [PACKED, {}], ids=["packed", "padded"])
@pytest.mark.parametrize(
    "sampler",
    [
        lambda data: [4, 1, 9, 9],
        lambda data: iter([4, 1, 9, 9]),
        lambda data: WeightedRandomSampler([1.0] * len(data), 9),
        lambda data: BatchSampler(RandomSampler(range(4)), 1, False),
    ],
    ids=["list", "iterator", "weighted", "batches"],
)
def test_a_subclass_sampler_gives_the_epoch(tmp_path, options, sampler):
    class Custom(Recording):
        def _get_train_sampler(self, dataset):
            return sampler(self.train_dataset)

    trainer, again = (train(tmp_path, cls=Custom, **options, num_train_epochs=3) for _ in range(2))
    assert trainer.state.global_step == trainer.state.max_steps
    assert [len(trainer.epoch(number)) for number in range(3)] == [len(list(sampler(LENGTHS)))] * 3
    assert trainer.batches == again.batches


def test_samples_are_measured_once_for_a_loader(tmp_path):
    reads = []

    class Watched(tuple):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    loader = make_trainer(tmp_path, tiny_model(), Watched(numbered(LENGTHS)), **PACKED).get_train_dataloader()
    assert reads.count(len(LENGTHS) - 1) == 1
    assert loader.batch_sampler.lengths.tolist() == LENGTHS


def test_several_gpus_without_a_launcher_give_the_command(tmp_path):
    args = arguments(tmp_path, **PACKED)
    args._n_gpu = 4
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 4"):
        AxolotlTrainer(tiny_model(), args)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_packing": True, "max_seq_length": 0}, "max_seq_length"),
        ({"sample_packing": True, "sample_packing_bin_size": -1}, "sample_packing_bin_size"),
        ({"sample_packing": True, "sample_packing_effort": "best"}, "tight, fast"),
        ({"sample_packing": True, "excess_length_strategy": "cut"}, "excess_length_strategy"),
        ({"multipack_real_batches": True}, "multipack_real_batches would have no effect without sample_packing"),
        ({"orpo_nll_on_prompt": False}, "without orpo_alpha"),
        ({"orpo_alpha": -1}, "orpo_alpha"),
        ({"orpo_alpha": 0.1, "pretraining": True}, "orpo_alpha cannot go with pretraining"),
        ({"fused_loss": True, "label_smoothing_factor": 0.1}, "fused_loss cannot go with label_smoothing_factor"),
        (
            {"sample_packing": True, "train_sampling_strategy": "group_by_length"},
            "sample_packing cannot go with train_",
        ),
        ({"sequence_parallel_scheme": "ulysses"}, "sequence_parallel_degree above 1"),
        ({"sequence_parallel_degree": 0}, "sequence_parallel_degree"),
    ],
)
def test_arguments_that_contradict_or_do_nothing_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        AxolotlTrainingArguments(use_cpu=True, **options)
