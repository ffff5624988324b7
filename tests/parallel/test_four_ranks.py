"""Four ranks equal one process: data parallel, sequence parallel, and two by two under every engine."""

import pytest

from tests.parallel.comparison import Launch, name_of
from tests.slow import selected

pytestmark = pytest.mark.timeout(2400)

JOBS = [
    ("ddp", "weighted", 1, "auto", False),
    ("ddp", "nine heads", 4, "auto", False),
    ("ddp", "orpo", 4, "ulysses", False),
    ("ddp", "unpacked orpo", 4, "allgather", False),
    ("ddp", "weighted", 2, "ulysses", False),
    ("ddp", "orpo", 2, "allgather", False),
    ("fsdp2", "sft", 2, "allgather", False),
    ("zero1", "sft", 2, "allgather", False),
    ("zero2", "orpo", 2, "ulysses", False),
    ("zero3", "orpo", 2, "ulysses", False),
]


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("four"), 4, selected(request, "job"))


@pytest.mark.slow_except("ddp-nine heads-4-*", "ddp-weighted-2-*", "fsdp2-*")
@pytest.mark.parametrize("job", JOBS, ids=name_of)
def test_equals_one_process(launched, job):
    launched.check(job)


def test_a_failure_on_one_rank_ends_the_job(launched):
    launched.check_failure_ended_it()
