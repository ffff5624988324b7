"""Monitoring through AxolotlTrainer, on one rank and on two."""

import pytest

from axo_core.monitoring.store import open_store
from tests.launch import launch
from tests.monitoring.rig import logged, training_logs
from tests.monitoring.two_ranks import LENGTHS, PACKED, axolotl
from tests.tiny import pair_rows


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    root = tmp_path_factory.mktemp("two-ranks")
    return root, launch(2, "-m", "tests.monitoring.two_ranks", root).stdout


@pytest.mark.parametrize("case", ["packed", "split"])
def test_packed_tokens_are_counted_once_over_ranks(launched, case):
    assert logged(launched[0] / case)[-1]["num_consume_token"] == sum(LENGTHS)


@pytest.mark.parametrize("case", ["packed", "split", "padded"])
def test_samples_are_counted_once_over_ranks(launched, case):
    last = logged(launched[0] / case)[-1]
    assert round(last["train_samples_per_second"] * last["train_runtime"]) == len(LENGTHS)


def test_efficiency_is_tokens_over_the_capacity_of_all_rows(launched):
    for case, rows_a_step in (("packed", 2), ("split", 1)):
        last = logged(launched[0] / case)[-1]
        assert last["packing_efficiency"] == sum(LENGTHS) / (32 * rows_a_step * last["step"])


@pytest.mark.parametrize("case", ["padded", "stock"])
def test_speed_is_per_device(launched, case):
    last = [line for line in logged(launched[0] / case) if "loss" in line][-1]
    assert (last["num_consume_token"], last["avg_tgs"]) == (sum(LENGTHS), sum(LENGTHS) / 4 / 2)


def test_only_the_main_rank_writes(launched):
    root, output = launched
    assert output.count("] End ") == 3
    assert [line["step"] for line in logged(root / "padded")] == [1, 2, 2, 2]
    with open_store(root / "runs.db") as store:
        assert [(run.name, run.status) for run in store.runs()] == [("stock", "failed"), ("packed", "completed")]


def test_the_count_survives_a_resume_on_fewer_ranks_between_two_logs(launched, tmp_path):
    result = axolotl(tmp_path, **PACKED).train(str(launched[0] / "packed" / "checkpoint-3"))
    assert result.metrics["num_consume_token"] == sum(LENGTHS)


def test_the_trainers_own_keys_and_further_settings_are_recorded(tmp_path):
    trainer = axolotl(tmp_path, run_store=tmp_path / "runs.db", max_epochs=1, num_train_epochs=3, **PACKED)
    trainer.record_settings({"dataset": "mine.jsonl"})
    trainer.store_metrics({"reward": 3.0})
    assert trainer.train().metrics["num_consume_token"] == sum(LENGTHS)
    assert logged(tmp_path)[0].items() >= training_logs(trainer)[0].items() >= {("reward", 3.0)}
    with open_store(tmp_path / "runs.db") as store:
        (run,) = store.runs()
        assert (run.settings["dataset"], run.step, store.curve(run.id, "reward")) == (
            "mine.jsonl",
            run.max_steps,
            [(2, 3)],
        )


def test_a_pair_counts_its_prompt_once(tmp_path):
    trainer = axolotl(tmp_path, pair_rows([(5, 3, 4), (2, 6, 1)]), orpo_alpha=0.1, max_seq_length=32)
    # Each response starts with its own copy of the prompt's last token.
    assert trainer.train().metrics["num_consume_token"] == (5 + 3 + 4 + 1) + (2 + 6 + 1 + 1)
