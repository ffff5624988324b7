import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from axo_core import PackedCollator, RngLoaderMixin
from tests.checkpoint.runs import LENGTHS, assert_continues, axolotl_trainer, stock_trainer, train


class Drawing(RngLoaderMixin, Trainer):
    """Draws from every kind of generator in each step, and from the global ones between epochs."""

    def __init__(self, **kwargs):
        self.own = [torch.Generator().manual_seed(1), np.random.default_rng(2), np.random.RandomState(3)]
        self.own += [random.Random(4), np.random.Generator(np.random.MT19937(5))]
        for number, generator in enumerate(self.own):
            self.register_generator(f"own {number}", generator)
        super().__init__(**kwargs)
        self.draws, self.late = {}, None
        self.add_callback(DrawsBetweenEpochs(self.draws))

    def compute_loss(self, *args, **kwargs):
        if self.late is None:
            self.late = random.Random(6)
            self.register_generator("made on first use", self.late)
        if self.model.training:
            draws = [generator.random() for generator in (random, np.random, self.late, *self.own[1:])]
            draws += [torch.rand(1).item(), torch.rand(1, generator=self.own[0]).item()]
            self.draws[self.state.global_step + 1] = [*draws, self.own[2].normal(), self.own[3].gauss()]
        return super().compute_loss(*args, **kwargs)


class DrawsBetweenEpochs(TrainerCallback):
    def __init__(self, draws):
        self.draws = draws

    def on_epoch_begin(self, args, state, control, **kwargs):
        if state.global_step % 5 == 0:
            self.draws[state.global_step + 0.5] = torch.rand(1).item()

    def on_epoch_end(self, *args, **kwargs):
        random.random()


@pytest.mark.parametrize("step", [2, 5, 7])
def test_every_later_draw_equals_the_unbroken_runs(tmp_path, caplog, step):
    first, second = (stock_trainer(tmp_path, Drawing, eval_strategy="epoch") for _ in range(2))
    whole = train(first)
    assert_continues(train(second, str(tmp_path / f"checkpoint-{step}")), whole, after=step)
    assert second.draws == {when: draws for when, draws in first.draws.items() if when > step}
    assert "no random state" not in caplog.text


class RandomCollator(RngLoaderMixin, Trainer):
    def get_train_dataloader(self):
        def collate(rows):
            return dict.fromkeys(("input_ids", "labels"), torch.randint(3, 200, (len(rows), 6)))

        return DataLoader(self.train_dataset, batch_size=2, collate_fn=collate, generator=torch.Generator())


def test_a_collator_draws_the_same_under_a_loader_with_its_own_generator(tmp_path):
    whole = train(stock_trainer(tmp_path, RandomCollator, max_steps=4))
    resumed = train(stock_trainer(tmp_path, RandomCollator, max_steps=4), str(tmp_path / "checkpoint-2"))
    assert_continues(resumed, whole, after=2)


class Masks:
    def __init__(self):
        self.own = np.random.default_rng(0)

    def __call__(self, rows):
        ids = torch.randint(3, 100, (len(rows), 6)) + random.randrange(50) + self.own.integers(50)
        return dict.fromkeys(("input_ids", "labels"), ids + np.random.randint(50))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_collator_draws_the_same_under_the_stock_loader_which_reads_a_batch_ahead(tmp_path, accumulation):
    def run(cls, step=None):
        trainer = stock_trainer(tmp_path, cls, max_steps=6, gradient_accumulation_steps=accumulation)
        trainer.data_collator = Masks()
        if cls is not Trainer:
            trainer.register_generator("masks", trainer.data_collator.own)
        return train(trainer, step and str(tmp_path / f"checkpoint-{step}"))

    stock, alone = run(Trainer), type("Alone", (RngLoaderMixin, Trainer), {})
    for step in range(6):  # Each run rewrites the checkpoints that the next ones start from.
        assert_continues(run(alone, step or None), stock, after=step)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return {"input_ids": torch.randint(3, 100, (LENGTHS[index],)) + random.randrange(50)}


class NoisyPacker(PackedCollator):
    def __call__(self, bins):
        batch = super().__call__(bins)
        return batch | {"input_ids": batch["input_ids"] + np.random.randint(50)}


def test_packed_batches_draw_the_same_in_any_worker_and_after_a_resume(tmp_path, monkeypatch):
    # torch waits this long for each persistent worker of a loader that is collected as garbage.
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.5)

    def run(step=None, **options):
        trainer = axolotl_trainer(tmp_path, Augmented(), curriculum_sampling=True, **options)
        trainer.data_collator = NoisyPacker()
        return train(trainer, step and str(tmp_path / f"checkpoint-{step}"))

    whole = run()
    assert whole.steps == 8
    assert whole.batches[1] != whole.batches[5]  # the same samples, an epoch later
    for step, persistent in ((1, True), (6, False)):
        options = {"dataloader_num_workers": 2, "dataloader_persistent_workers": persistent, "save_strategy": "no"}
        assert_continues(run(step, **options), whole, after=step)


def test_missing_state_is_reported_once(tmp_path, caplog):
    stock_trainer(tmp_path, Trainer, max_steps=1).train()
    (tmp_path / "checkpoint-1" / "rng_state.pth").unlink()
    stock_trainer(tmp_path, Drawing, max_steps=2).train(True)
    assert caplog.text.count("no random state for rank 0 (rng_state.pth) or generator 'own 0' or") == 1


def test_a_pickled_object_is_refused_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    stock_trainer(tmp_path, Drawing, max_steps=1).train()
    torch.save({"python": MakesAFolder()}, tmp_path / "checkpoint-1" / "rng_state.pth")
    with pytest.raises(ValueError, match=r"rng_state\.pth is corrupt"):
        stock_trainer(tmp_path, Drawing, max_steps=2).train(True)
    assert not (tmp_path / "ran").exists()


def test_a_generator_of_the_wrong_kind_is_refused(tmp_path):
    trainer = stock_trainer(tmp_path, Drawing, max_steps=1)
    with pytest.raises(ValueError, match="'noise' is a SystemRandom"):
        trainer.register_generator("noise", random.SystemRandom())
    trainer.train()
    trainer.register_generator("own 0", random.Random())
    with pytest.raises(ValueError, match="'own 0' does not fit a Random"):
        trainer.train(True)
