"""Training on an emulated accelerator, where a tensor on the wrong device is an error. All cases share one process."""

import pytest

from tests.checkpoint.jobs import fork
from tests.emulator.cases import CASES, run_all
from tests.slow import selected


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    return fork(run_all, tmp_path_factory.mktemp("emulated"), selected(request, "case"))[0]


@pytest.mark.slow_except(
    "devices do not mix",
    "numbers are operands",
    "a planted fault",
    "padded",
    "default",
    "simpo",
    "dpo with lora",
    "bf16",
    "trees with*",
    "a hybrid",
    "passes",
    "offload",
    "grpo with*",
    "split grpo",
    "generation by a hybrid",
    "turns from*",
    "generation in bf16",
    "generation's*",
    "split generation",
    "split dpo",
    "split and tied sft",
    "split distill on logits",
    "split teacher",
    "split orpo*",
    "split evaluation",
    "split resume",
)
@pytest.mark.parametrize("case", CASES)
def test_case(failures, case):
    assert failures[case] is None, failures[case]
