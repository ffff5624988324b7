"""Training on an emulated accelerator, where a tensor on the wrong device is an error. All cases share one process."""

import pytest

from tests.checkpoint.jobs import fork
from tests.emulator.cases import CASES, run_all
from tests.slow import selected


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    return fork(run_all, tmp_path_factory.mktemp("emulated"), selected(request, "case"))[0]


@pytest.mark.parametrize("case", CASES)
def test_case(failures, case):
    assert failures[case] is None, failures[case]
