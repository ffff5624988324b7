import numpy as np
import pytest
import torch
from datasets import Dataset
from torch.utils.data import BatchSampler

from axo_core import AxolotlTrainer
from tests import reference
from tests.checkpoint.jobs import fork
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer

ROWS = token_rows([3, 30, 5, 12, 7])
DATA = Dataset.from_list(ROWS)
PACKED = {"sample_packing": True, "max_seq_length": 30}
LAYOUTS = {
    "packed": PACKED,
    "default": {},
    "padded": {"padding_free": False},
    "packed training only": {**PACKED, "eval_sample_packing": False},
}


def true_loss(rows, family="llama"):
    return pytest.approx(reference.token_loss(reference.reference_copy(tiny_model(family)), rows).item(), rel=1e-5)


@pytest.mark.slow_cases("gpt2-*-1", "gpt2-*-8")
@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_loss_is_token_weighted_at_any_batch_size(tmp_path, family, layout, size):
    trainer = make_trainer(tmp_path, tiny_model(family), **LAYOUTS[layout], per_device_eval_batch_size=size)
    assert trainer.evaluate(DATA)["eval_loss"] == true_loss(ROWS, family)
    assert trainer.evaluate(DATA.select([0]))["eval_loss"] == true_loss(ROWS[:1], family)


@pytest.mark.parametrize("layout", ["packed", "packed training only"])
def test_a_loss_alone_builds_no_logits(tmp_path, layout):
    trainer, shapes = make_trainer(tmp_path, tiny_model(), **LAYOUTS[layout]), []
    trainer.model.register_forward_hook(lambda _, __, output: shapes.append(output["logits"].ndim))
    trainer.evaluate(DATA)  # the new hook has the model probed again
    shapes.clear()
    metrics = trainer.evaluate(DATA)
    assert set(shapes) == {0}
    assert metrics["eval_perplexity"] == pytest.approx(np.exp(metrics["eval_loss"]), rel=1e-5)


def test_named_sets_have_their_own_losses_and_stored_metrics(tmp_path):
    class Counting(AxolotlTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.store_metrics({"samples": inputs["sample_ids"].max() + 1}, "train" if model.training else "eval")
            return super().compute_loss(model, inputs, *args, **kwargs)

    sets = {"short": DATA.select([0, 2]), "long": DATA.select([1])}
    options = {
        "eval_on_start": True,
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "max_steps": 1,
    }
    trainer = make_trainer(tmp_path, tiny_model(), ROWS, Counting, {"eval_dataset": sets}, **PACKED, **options)
    trainer.train()
    short, long = trainer.state.log_history[:2]
    assert (short["eval_short_loss"], short["eval_short_samples"]) == (true_loss([ROWS[0], ROWS[2]]), 2)
    assert (long["eval_long_loss"], long["eval_long_samples"]) == (true_loss(ROWS[1:2]), 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_predictions_and_metrics_get_one_row_a_sample_in_order(tmp_path, layout):
    given = []
    hooks = {"compute_metrics": lambda prediction: given.append(prediction) or {"rows": len(prediction.label_ids)}}
    model = tiny_model()
    trainer = make_trainer(tmp_path, model, trainer_options=hooks, **LAYOUTS[layout], per_device_eval_batch_size=2)
    predicted, metrics = trainer.predict(DATA), trainer.evaluate(DATA)
    assert (metrics["eval_rows"], metrics["eval_loss"], predicted.metrics["test_loss"]) == (
        5,
        true_loss(ROWS),
        true_loss(ROWS),
    )
    for result in (predicted, given[-1]):
        for row, logits, labels in zip(ROWS, result.predictions, result.label_ids, strict=True):
            size = len(row["input_ids"])
            alone = model(input_ids=torch.tensor([row["input_ids"]])).logits[0].detach()
            assert np.allclose(logits[:size], alone, atol=1e-5)
            assert labels.tolist() == row["labels"] + [-100] * (len(labels) - size)


def test_predict_keeps_samples_over_the_limit(tmp_path):
    trainer = make_trainer(tmp_path, tiny_model(), sample_packing=True, max_seq_length=8)
    assert len(trainer.predict(DATA).predictions) == 5


def test_a_subclass_with_a_plain_mean_is_weighted_too(tmp_path):
    class Mean(AxolotlTrainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    rows = [*ROWS, {"input_ids": [5] * 30, "labels": [-100] * 30}]  # its mean is NaN
    trainer = make_trainer(tmp_path, tiny_model(), cls=Mean, **PACKED, per_device_eval_batch_size=1)
    assert trainer.evaluate(Dataset.from_list(rows))["eval_loss"] == true_loss(ROWS)


@pytest.mark.parametrize("options", [{}, {"pretraining": True}, PACKED])
def test_rows_that_arrive_packed_keep_their_boundaries(tmp_path, options):
    def joined(rows):
        row = {name: [x for row in rows for x in row[name]] for name in ("input_ids", "labels")}
        return {**row, "position_ids": [place for row in rows for place in range(len(row["input_ids"]))]}

    data = Dataset.from_list([joined([ROWS[3], ROWS[0], ROWS[4]]), joined(ROWS[1:2]), joined(ROWS[2:3])])
    assert make_trainer(tmp_path, tiny_model(), **options).evaluate(data)["eval_loss"] == true_loss(ROWS)


def test_a_kept_loader_is_not_used_once_packing_is_turned_on(tmp_path):
    trainer = make_trainer(tmp_path, tiny_model(), dataloader_num_workers=1, dataloader_persistent_workers=True)
    trainer.evaluate(DATA)
    trainer.args.sample_packing = True
    assert "segments" in next(iter(trainer.get_eval_dataloader(DATA)))


def losses_with_a_batch_sampler(folder):
    class Batched(AxolotlTrainer):
        def _get_train_sampler(self, dataset):
            return BatchSampler(range(len(dataset)), 2, drop_last=False)

        _get_eval_sampler = _get_train_sampler

    trainer = make_trainer(folder, tiny_model(), ROWS, Batched, gradient_accumulation_steps=2)
    return trainer.evaluate(DATA)["eval_loss"], trainer.train().training_loss


def test_a_batch_samplers_last_step_counts_no_sample_twice(tmp_path):
    assert fork(losses_with_a_batch_sampler, tmp_path, ranks=2)[0] == (true_loss(ROWS), true_loss(ROWS))
