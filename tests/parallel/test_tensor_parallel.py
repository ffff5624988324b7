"""The ranks of a tensor-parallel model must share their rows. The stock loader sees to that, and ours do not."""

from unittest import mock

from accelerate import ParallelismConfig
from transformers import AutoModelForCausalLM

from tests.checkpoint.jobs import fork
from tests.parallel.cases import PACKED, PAIRS, SAMPLES
from tests.parallel.worker import error_of
from tests.tiny import tiny_model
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
