"""Two ranks equal one process, under every engine, with rows whole or split."""

import pytest

from tests import reference
from tests.parallel.cases import CASES
from tests.parallel.comparison import Launch, name_of
from tests.slow import selected
from tests.tiny import tiny_model, token_rows

pytestmark = pytest.mark.timeout(2400)

SHARDING = ("fsdp2", "zero1", "zero2", "zero3")
JOBS = [
    *(("ddp", case, 1, "auto", case in ("sft", "orpo")) for case in CASES if case != "nine heads"),
    *(("ddp", case, 2, "allgather", case == "orpo") for case in CASES if case != "metrics"),
    *(
        ("ddp", case, 2, "ulysses", False)
        for case in ("sft", "orpo", "weighted", "unpacked", "eight tokens", "one target")
    ),
    *((engine, case, 1, "auto", True) for engine in SHARDING for case in ("sft", "orpo")),
    *(
        (engine, case, 2, scheme, False)
        for engine in SHARDING
        for case, scheme in (("weighted", "ulysses"), ("orpo", "allgather"))
    ),
    *((engine, case, 1, "auto", False) for engine in ("fsdp2", "zero3") for case in ("lora", "one target", "smoothed")),
]


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("two"), 2, [("behaviours",), *selected(request, "job")])


@pytest.fixture(scope="module")
def facts(launched):
    return launched.facts(("behaviours",))


def samples(run):
    return sorted(first for rank in run["seen"] for batch in rank for first in batch)


@pytest.mark.slow_except(
    "ddp-sft-1-*",
    "ddp-models loss-1-*",
    "ddp-unpacked orpo-1-*",
    "ddp-metrics-1-*",
    "ddp-one target-1-*",
    "ddp-lora-2-allgather-*",
    "ddp-smoothed-2-allgather-*",
    "ddp-nine heads-2-*",
    "ddp-unpacked-2-ulysses-*",
    "ddp-eight tokens-2-ulysses-*",
    "fsdp2-weighted-2-*",
    "fsdp2-one target-*",
    "zero1-sft-*",
    "zero2-orpo-2-*",
    "zero3-weighted-2-*",
    "zero3-one target-*",
)
@pytest.mark.parametrize("job", JOBS, ids=name_of)
def test_equals_one_process(launched, job):
    launched.check(job)


def test_three_full_bins_give_equal_steps_and_no_sample_twice(facts):
    assert facts["three bins"]["steps"] == [2, 2]
    assert samples(facts["three bins"]) == [3, 4, 5]


def test_eight_split_rows_are_eight_steps_and_each_token_counts_once(facts):
    run = facts["eight rows"]
    assert run["steps"] == [8, 8]
    assert run["seen"][0] == run["seen"][1]
    assert run["log"][7]["num_consume_token"] == run["log"][7]["num_input_tokens_seen"] == 48


@pytest.mark.parametrize("run", ["Drawn packed", "Drawn padded", "Sharded packed", "Sharded padded"])
def test_a_subclass_sampler_is_seeded_alike_and_sharded_once(facts, run):
    assert samples(facts[run]) == list(range(3, 15))
    assert len(set(facts[run]["steps"])) == 1


def test_ranks_may_store_different_keys(facts):
    log = facts["own keys"]["log"][0]
    assert (log["only_0"], log["only_1"], log["both"]) == (1, 2, 0.75)


def test_one_rank_alone_may_ask_for_the_length(facts):
    assert facts["length alone"] == 3


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize(("name", "lengths"), [("one row", [7]), ("three rows", [3, 8, 5])])
def test_each_evaluation_row_counts_once(facts, layout, name, lengths):
    expected = reference.token_loss(reference.reference_copy(tiny_model()), token_rows(lengths))
    assert facts[f"{name} {layout}"] == pytest.approx(expected.item(), rel=1e-5)


def test_an_evaluation_sampler_may_give_a_subset(facts):
    expected = reference.token_loss(reference.reference_copy(tiny_model()), token_rows(range(3, 12))[:8])
    assert facts["subset"] == pytest.approx(expected.item(), rel=1e-5)


def test_ranks_with_different_plans_stop_together(facts):
    assert all("Ranks [1] planned other batches" in error for error in facts["other data"])


def test_a_degree_that_does_not_divide_the_ranks_is_refused(facts):
    assert "sequence_parallel_degree=3 does not divide the 2 rank" in facts["degree 3"]


def test_a_failure_on_one_rank_ends_the_job(launched):
    launched.check_failure_ended_it()


@pytest.mark.slow
def test_the_same_under_torchrun(tmp_path):
    launched = Launch(tmp_path, 2, JOBS[:1], forked=False)
    launched.check(JOBS[0])
    launched.check_failure_ended_it()
