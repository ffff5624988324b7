"""The ranks of a tensor-parallel model must share their rows. The stock loader sees to that, and ours do not."""

from unittest import mock

import pytest
from accelerate import ParallelismConfig
from transformers import AutoModelForCausalLM

from tests import reference
from tests.checkpoint.jobs import fork
from tests.parallel.cases import PACKED, PAIRS, SAMPLES
from tests.parallel.engines import engine
from tests.parallel.worker import error_of
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer


@mock.patch.object(ParallelismConfig, "_validate_accelerator", mock.Mock())  # it admits only accelerators
def refusals(folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "base", tp_plan="auto")
    assert model.tp_size == 2
    teacher = {"teacher_model": tiny_model(seed=1)}
    return [
        error_of(lambda: make_trainer(folder, model, SAMPLES, **PACKED)),
        error_of(lambda: make_trainer(folder, model, PAIRS, objective="simpo")),
        error_of(lambda: make_trainer(folder, model, SAMPLES, trainer_options=teacher, objective="distill")),
        error_of(lambda: make_trainer(folder, model, SAMPLES)),
    ]


def test_only_padded_sft_is_accepted(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    for *refused, padded in fork(refusals, tmp_path, ranks=2):
        assert all("split between 2 ranks by tensor" in str(error) for error in refused), refused
        assert padded is None


def loss_under_deepspeed(folder, rows):
    with engine("zero2") as options:
        options["deepspeed"]["tensor_parallel"] = {"autotp_size": 2}
        trainer = make_trainer(folder, tiny_model(), rows, per_device_train_batch_size=4, **options)
        trainer.train()
        return trainer.state.log_history[0]["loss"]


def test_ranks_that_deepspeed_splits_a_model_between_count_as_one(tmp_path):
    pytest.importorskip("deepspeed")
    rows = token_rows([5, 9, 7])
    wanted = reference.token_loss(reference.reference_copy(tiny_model()), rows).item()
    assert fork(loss_under_deepspeed, tmp_path, rows, ranks=2) == pytest.approx([wanted, wanted], rel=1e-5)
