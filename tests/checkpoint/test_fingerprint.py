import pytest
from datasets import Dataset, concatenate_datasets

from axo_core.checkpoint.fingerprint import difference, fingerprint

ROWS = [{"input_ids": [n, n + 1, n + 2][: 2 + n % 2], "labels": [-100, n]} for n in range(5000)]


def test_it_does_not_depend_on_how_the_rows_are_stored(tmp_path):
    plain = Dataset.from_list(ROWS)
    plain.save_to_disk(tmp_path, num_shards=3)
    forms = [
        plain.with_format("torch"),
        plain.add_column("note", ["a"] * len(ROWS)),
        Dataset.load_from_disk(tmp_path),
        Dataset.from_list(ROWS[::-1]).select(range(len(ROWS))[::-1]),
        concatenate_datasets([plain.take(7), plain.skip(7)]),
    ]
    assert [fingerprint(form) for form in forms] == [fingerprint(ROWS)] * len(forms)


@pytest.mark.parametrize("store", [list, Dataset.from_list])
@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (ROWS[:-1], "it had 5,000 samples and has 4,999"),
        ([*ROWS[:-2], ROWS[-1], ROWS[-2]], "the samples differ in their input_ids"),
        ([*ROWS[:-1], ROWS[-1] | {"labels": [-100, -100]}], "the samples differ in their labels"),
        (
            [ROWS[0] | {"input_ids": [0, 1, 1]}, ROWS[1] | {"input_ids": [2, 3]}, *ROWS[2:]],
            "the samples differ in their input_ids",
        ),
    ],
    ids=["fewer", "order", "one label", "a boundary"],
)
def test_any_change_of_tokens_shows(store, rows, said):
    assert difference(fingerprint(store(ROWS)), fingerprint(store(rows))) == said


def test_data_without_tokens():
    texts = [fingerprint(Dataset.from_dict({"prompt": ["a", last]})) for last in "bbc"]
    assert [difference(texts[0], other) for other in texts[1:]] == [None, "the samples differ in their prompt"]


def test_a_change_in_any_tokenised_prompt_shows():
    prompts = [row["input_ids"] for row in ROWS]
    changed = [prompts[0], [7, 7, 7], *prompts[2:]]  # between two of the rows that stand for text
    before, after = (fingerprint(Dataset.from_dict({"prompt_ids": ids})) for ids in (prompts, changed))
    assert difference(before, after) == "the samples differ in their prompt_ids"


@pytest.mark.parametrize("store", [list, Dataset.from_list])
def test_a_change_in_the_margin_of_a_scored_group_shows(store):
    group = {"prompt_ids": [1], "response_ids": [[2], [3]], "scores": [1.0, 0.0]}
    before, after = (fingerprint(store([group | {"margin": margin}])) for margin in (0.5, 1.0))
    assert difference(before, after) == "the samples differ in their margin"
