"""Columns of tokenised rows that bear on the loss: KTO's verdict, masks that we do not read, and a stored top k."""

import json

import numpy as np
import pytest
import torch
from datasets import Dataset

from axo_core import AxolotlTrainer, AxolotlTrainingArguments, prepare_dataset
from axo_core.cli.entry import run
from tests.checkpoint.runs import QUIET, Stream
from tests.cli.conftest import save_model
from tests.tiny import tiny_model, tiny_tokenizer

STORES = {
    "list": list,
    "dataset": Dataset.from_list,
    "stream": Stream,
    "transform": lambda rows: Dataset.from_list(rows).with_transform(lambda batch: batch),
}
ANSWER = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}


def step(folder, rows, cls=AxolotlTrainer, **options):
    """The weights after one step on all rows."""
    usual = {"max_steps": 1, "save_strategy": "no", "progress": "none", "optim": "sgd", "learning_rate": 1.0}
    args = AxolotlTrainingArguments(str(folder), **QUIET, **usual, max_seq_length=16, **options)
    model = tiny_model(num_hidden_layers=1)
    cls(model, args, train_dataset=rows).train()
    return model.state_dict()


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("labels", [(True, False), (1, 0)], ids=str)
def test_the_built_in_loss_refuses_a_bad_answer(tmp_path, store, packed, labels):
    rows = STORES[store]([ANSWER | {"label": label} for label in labels])
    with pytest.raises(ValueError, match=r"(Sample 1 of train_dataset|A sample) has label=.* a bad one"):
        step(tmp_path, rows, sample_packing=packed)


def test_a_loss_of_the_users_gets_the_verdicts_and_a_texts_class_is_no_verdict(tmp_path):
    seen = []

    class Own(AxolotlTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen.extend(inputs.pop("label").tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    step(tmp_path, [ANSWER | {"label": label} for label in (1, 0)], Own, sample_packing=True)
    assert sorted(seen) == [0, 1]
    text = {"input_ids": [5, 6, 7]}
    with_class = step(tmp_path, [text | {"label": 0}], sample_packing=True)
    torch.testing.assert_close(with_class, step(tmp_path, [text], sample_packing=True))


def test_the_command_refuses_kept_verdicts(tmp_path, capsys):
    records = [{"prompt": "q", "completion": "a", "label": label} for label in (True, False)]
    (data := tmp_path / "kto.json").write_text(json.dumps(records))
    words = ["--model_name_or_path", save_model(tmp_path / "base"), "--dataset", data, "--output_dir", tmp_path / "run"]
    assert run(["train", *map(str, words), "--keep_columns", "label"]) == 2
    assert "marks its answer as a bad one" in capsys.readouterr().err
    assert run(["train", *map(str, words), "--trl_tokenization", "{trainer: sft}"]) == 2
    assert "marks this answer as a bad one" in capsys.readouterr().err
    assert run(["train", *map(str, words), "--ignore_keys", "label", "--max_steps", "1"]) == 0


def test_a_mask_that_nothing_reads_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Sample 0 .* loss_mask=.* would not apply"):
        step(tmp_path, Dataset.from_list([{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}]))


def test_a_mask_that_the_labels_repeat_passes(tmp_path):
    rows = Dataset.from_list([ANSWER | {"loss_mask": [0, 0, 1, 1]}])
    expected = step(tmp_path, [ANSWER])
    for data in (rows, prepare_dataset(rows, tiny_tokenizer())):
        torch.testing.assert_close(step(tmp_path, data), expected)


def test_a_weight_that_nothing_reads_is_told(tmp_path, caplog):
    step(tmp_path, Dataset.from_list([ANSWER | {"weight": 0.5}]))
    assert "`weight`, which the built-in loss does not read" in caplog.text


def top_k_rows():
    random = np.random.default_rng(0)
    return [
        {
            "input_ids": list(range(5, 5 + size)),
            "labels": list(range(5, 5 + size)),
            "teacher_token_ids": [random.permutation(200)[:3].tolist() for _ in range(size)],
            "teacher_logprobs": (-1 - 3 * random.random((size, 3))).tolist(),
        }
        for size in (4, 6)
    ]


@pytest.mark.parametrize("store", [*STORES, "prepared"])
@pytest.mark.parametrize(("packed", "null"), [(False, None), (True, None), (True, []), (True, [None] * 3)], ids=str)
def test_a_null_first_entry_trains_as_any_other(tmp_path, store, packed, null):
    rows, options = top_k_rows(), {"objective": "distill", "sample_packing": packed}
    expected = step(tmp_path, rows, **options)
    for row in rows:
        row["teacher_token_ids"][0] = row["teacher_logprobs"][0] = null
    data = prepare_dataset(rows, tiny_tokenizer()) if store == "prepared" else STORES[store](rows)
    torch.testing.assert_close(step(tmp_path, data, **options), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    ("column", "entry"),
    [
        ("teacher_logprobs", None),
        ("teacher_logprobs", [-1.0, None, -2.0]),
        ("teacher_logprobs", [-np.inf] * 3),
        ("teacher_token_ids", [1, None, 2]),
    ],
    ids=str,
)
def test_a_null_elsewhere_is_named(tmp_path, store, column, entry):
    rows = top_k_rows()
    rows[1][column][2] = entry
    where = "Sample 1 of train_dataset" if store in ("list", "dataset") else "A sample"
    with pytest.raises(ValueError, match=f"{where} has a null.* in entry 2 of {column}"):
        step(tmp_path, STORES[store](rows), objective="distill", sample_packing=True)


@pytest.mark.parametrize("store", STORES)
def test_probabilities_are_refused(tmp_path, store):
    rows = top_k_rows()
    rows[1]["teacher_logprobs"] = np.exp(rows[1]["teacher_logprobs"]).tolist()
    with pytest.raises(ValueError, match="has probabilities"):
        step(tmp_path, STORES[store](rows), objective="distill", sample_packing=True)
