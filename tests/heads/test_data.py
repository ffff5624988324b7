"""Labels and verdicts from records to batches, predictions, and what is refused."""

import copy
import json
import math
import re
from pathlib import Path

import pytest
import torch
from datasets import ClassLabel, Dataset, IterableDataset
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, LlamaForSequenceClassification

from axo_core import AxolotlTrainer, prepare_dataset
from axo_core.checkpoint.head import saved_head
from axo_core.rollouts.rewards.sources import load_rewards
from tests.checkpoint.runs import Stream
from tests.heads import cases
from tests.heads.cases import COMPLETIONS, PAIRS, TEXTS, classifier, logits
from tests.tiny import tiny_config, tiny_model, tiny_tokenizer
from tests.training import make_trainer, with_lora

TOKENIZER = tiny_tokenizer()
NAMES = ["spam", "ham", "eggs"]
NAMED = [row | {"label": NAMES[row["label"]]} for row in TEXTS]


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def templated(*texts):
    return TOKENIZER.apply_chat_template(turns(*texts), return_dict=False)


def with_class_label(names):
    return Dataset.from_list(NAMED).cast_column("label", ClassLabel(names=names))


@pytest.mark.parametrize("stream", [False, True])
def test_a_groups_reward_is_read_at_the_end_of_its_conversation(tmp_path, stream):
    groups = prepare_dataset([{"prompt": "2+2?", "responses": ["5", "4", "four"], "scores": [0, 2, 1]}], TOKENIZER)
    model = classifier()
    expected = (logits(model, templated("2+2?", "4")) - logits(model, templated("2+2?", "5"))).item()
    trainer = make_trainer(tmp_path, model, objective="reward")
    margin = trainer.evaluate(Stream(groups.to_list()) if stream else groups)["eval_margin"]
    assert abs(expected) > 1e-4
    assert margin == pytest.approx(expected, abs=2e-6)  # the rounding is that of the two scores, which are far larger


def test_a_classifier_gets_the_tokens_that_it_is_served(tmp_path):
    records = [{"text": "a"}, {"prompt": "q"}, {"messages": turns("q", "a")}, {"question": "q", "answer": "a"}]
    rows = prepare_dataset(
        [each | {"topic": "x"} for each in records], TOKENIZER, classify=True, columns={"label": "topic"}
    )
    assert list(rows["input_ids"]) == [TOKENIZER("a")["input_ids"], templated("q"), *[templated("q", "a")] * 2]
    assert list(rows["label"]) == ["x"] * 4


@pytest.mark.parametrize(
    ("data", "names"),
    [
        (lambda: NAMED, sorted(NAMES)),
        (lambda: with_class_label(NAMES), NAMES),
        (lambda: with_class_label(NAMES).to_iterable_dataset(), NAMES),
        (lambda: prepare_dataset(with_class_label(NAMES), TOKENIZER, classify=True), NAMES),
    ],
    ids=["names", "ClassLabel", "stream", "prepared"],
)
def test_the_saved_config_maps_the_labels_back(tmp_path, data, names):
    model = classifier(labels=3)
    expected = cases.own_loss(model, [row | {"label": names.index(row["label"])} for row in NAMED]).item()
    trainer = make_trainer(tmp_path, model, data(), objective="classify", per_device_train_batch_size=8, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path).config.id2label == dict(enumerate(names))


def test_predictions_are_the_models_and_labels_are_matched_by_name(tmp_path):
    model = classifier(labels=3, id2label=dict(enumerate(NAMES)))
    expected = torch.stack([logits(model, row["input_ids"]) for row in TEXTS]).detach()
    labels = [row["label"] for row in TEXTS]
    parts = {
        "data_collator": DataCollatorWithPadding(TOKENIZER),
        "compute_metrics": lambda x: {"rows": len(x.label_ids)},
    }
    trainer = make_trainer(tmp_path, model, trainer_options=parts, objective="classify", per_device_eval_batch_size=3)
    found = trainer.predict(with_class_label(sorted(NAMES)))
    torch.testing.assert_close(torch.from_numpy(found.predictions), expected)
    assert found.label_ids.tolist() == labels
    assert found.metrics["test_accuracy"] == pytest.approx((expected.argmax(1) == torch.tensor(labels)).float().mean())
    assert found.metrics["test_rows"] == len(TEXTS)
    unlabelled = trainer.predict([{"input_ids": row["input_ids"]} for row in TEXTS])
    torch.testing.assert_close(torch.from_numpy(unlabelled.predictions), expected)
    hidden = Dataset.from_list([row | {"label": -1} for row in TEXTS]).cast_column("label", ClassLabel(names=NAMES))
    torch.testing.assert_close(torch.from_numpy(trainer.predict(hidden).predictions), expected)


def test_a_cell_with_a_list_of_labels_is_that_list(tmp_path):
    (tmp_path / "rows.csv").write_text('text,label\nOne,"[1, 0, 1]"\nTwo,"[0, 1, 1]"\n')
    assert list(prepare_dataset(tmp_path / "rows.csv", TOKENIZER, classify=True)["label"]) == [[1, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize("margins", [[None, 2.0], [2.0, None]])
def test_a_stream_keeps_a_margin_that_only_some_pairs_have(margins):
    pair = {"prompt": "2+2?", "chosen": "4", "rejected": "5"}
    pairs = [pair if margin is None else pair | {"margin": margin} for margin in margins]
    stream = IterableDataset.from_generator(lambda: iter(pairs))
    assert [row.get("margin") for row in prepare_dataset(stream, TOKENIZER)] == margins


def mixture(folder, column, cells, values, **record):
    """A CSV and a JSONL, whose rows differ in this column."""
    lines = [[*record, column], *([*record.values(), cell] for cell in cells)]
    (folder / "a.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    (folder / "b.jsonl").write_text("".join(json.dumps(record | {column: value}) + "\n" for value in values))
    return [folder / "a.csv", folder / "b.jsonl"]


def test_a_table_and_json_may_both_have_margins(tmp_path):
    sources = mixture(tmp_path, "margin", ["1", "", ".5"], [2, 0.25, None, "3"], prompt="q", chosen="a", rejected="b")
    rows, model = prepare_dataset(sources, TOKENIZER), classifier()
    assert list(rows["margin"]) == [1, None, 0.5, 2, 0.25, None, 3]
    expected = cases.reward_loss(model, [row | {"margin": row["margin"] or 0} for row in rows]).item()
    assert make_trainer(tmp_path, model, objective="reward").evaluate(rows)["eval_loss"] == pytest.approx(expected)


def test_a_margin_that_is_no_number_stops_only_an_objective_that_reads_it(tmp_path, capsys):
    sources = mixture(tmp_path, "margin", ["1", "wide"], [2, {"votes": 3}], prompt="q", chosen="a", rejected="b")
    rows = prepare_dataset(sources, TOKENIZER)
    assert re.search(r"2 rows: the margin is not a number .*a\.csv, line 3", capsys.readouterr().err)
    trainer = make_trainer(tmp_path, tiny_model(), rows, objective="dpo", max_steps=1)
    assert trainer.train().training_loss == pytest.approx(math.log(2), rel=1e-5)
    with pytest.raises(ValueError, match="Row 1 of train_dataset has margin=nan"):
        make_trainer(tmp_path, classifier(), rows, objective="reward").train()


@pytest.mark.parametrize(("values", "labels"), [([2], [0, 1, 2]), ([2.5], [0, 1, 2.5]), (["x"], ["0", "1", "x"])])
def test_a_table_and_json_may_both_have_labels(tmp_path, values, labels):
    sources = mixture(tmp_path, "label", ["0", "1"], values, text="t")
    assert list(prepare_dataset(sources, TOKENIZER, classify=True)["label"]) == labels


def test_a_reward_model_predicts_both_sides(tmp_path):
    model, sides = classifier(), ("input_ids", "rejected_input_ids")
    expected = torch.stack([torch.cat([logits(model, row[side]) for side in sides]) for row in PAIRS]).detach()
    found = make_trainer(tmp_path, model, objective="reward").predict(PAIRS).predictions
    torch.testing.assert_close(torch.from_numpy(found), expected)


def test_a_resume_needs_the_same_classes_and_labels(tmp_path):
    def trainer(rows, **options):
        return make_trainer(tmp_path, classifier(labels=3), rows, objective="classify", max_steps=2, **options)

    trainer(NAMED, save_strategy="steps", save_steps=1).train()
    with pytest.raises(ValueError, match=r"was trained with \['eggs', 'ham', 'spam'\]"):
        trainer(NAMED, class_names=NAMES).train(str(tmp_path / "checkpoint-1"))
    with pytest.raises(ValueError, match="differ in their label"):
        trainer([NAMED[0] | {"label": "ham"}, *NAMED[1:]]).train(str(tmp_path / "checkpoint-1"))


def test_the_record_of_format_1_opens():
    expected = {"classes": NAMES, "problem_type": "single_label_classification", "pad_token_id": 2}
    assert saved_head(Path(__file__).with_name("format_1")) == expected


@pytest.mark.parametrize("labels", [(True, False), (1, 0), ("true", "False")], ids=str)
def test_a_label_judges_the_last_turn(labels):
    records = [{"messages": turns("a", "b", "c", "d")}, {"prompt": "q", "completion": "e"}]
    rows = prepare_dataset(
        [each | {"label": x} for each, x in zip(records, labels, strict=True)], TOKENIZER, unpaired=True
    )
    assert [TOKENIZER.decode(ids) for (ids,) in rows["response_ids"]] == ["d<|im_end|>", "e<|im_end|>"]
    assert (
        rows[0]["prompt_ids"]
        == TOKENIZER.apply_chat_template(turns("a", "b", "c"), add_generation_prompt=True)["input_ids"]
    )
    assert list(rows["scores"]) == [[1], [0]]


def test_pairs_groups_and_samples_count_as_their_rows(tmp_path):
    def split(ids, labels):
        prompt = labels.count(-100)
        return {"prompt_ids": ids[:prompt], "response_ids": [ids[prompt:]]}

    sides = [("", 1.0), ("rejected_", 0.0)]
    rows = [
        split(row[f"{side}input_ids"], row[f"{side}labels"]) | {"scores": [x]} for side, x in sides for row in PAIRS
    ]
    groups = [
        a | {name: a[name] + b[name] for name in ("response_ids", "scores")}
        for a, b in zip(rows, rows[5:], strict=False)
    ]
    samples = [
        {"input_ids": row[f"{side}input_ids"], "labels": row[f"{side}labels"], "label": bool(x)}
        for side, x in sides
        for row in PAIRS
    ]
    expected = cases.kto_loss(cases.wide(tiny_model()), cases.wide(cases.worse_model()), rows).item()
    for data in (PAIRS, groups, samples, prepare_dataset(samples, TOKENIZER, unpaired=True)):
        parts = {"ref_model": cases.worse_model()}
        trainer = make_trainer(
            tmp_path, tiny_model(), data, trainer_options=parts, objective="kto", per_device_train_batch_size=10
        )
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_a_mismatched_completion_is_cut_to_the_limit_and_skips_dropped_rows(tmp_path):
    trainer = make_trainer(tmp_path, tiny_model(), COMPLETIONS, objective="kto", max_seq_length=13)
    trainer.get_train_dataloader()
    kept = COMPLETIONS[1:]
    expected = [kept[at - 1]["response_ids"][0][: 13 - len(row["prompt_ids"])] for at, row in enumerate(kept)]
    assert list(trainer.train_dataset["mismatched_ids"]) == expected


class MeanPooled(LlamaForSequenceClassification):
    def forward(self, input_ids, **kwargs):
        return {"logits": self.score(self.model(input_ids)[0]).mean(1)}


def relabelled(label):
    return [*TEXTS[:2], TEXTS[2] | {"label": label}]


@pytest.mark.parametrize(
    ("objective", "model", "rows", "message"),
    [
        ("reward", tiny_model, PAIRS, "needs a decoder with a scalar head"),
        ("classify", lambda: classifier("bert", 3), TEXTS, "BertForSequenceClassification is not one"),
        ("reward", lambda: classifier(labels=2), PAIRS, "needs a model with one label"),
        ("reward", lambda: MeanPooled(tiny_config(num_labels=1)), PAIRS, "not that of its score layer at the last"),
        ("reward", lambda: with_lora(classifier(), task_type=None), PAIRS, "task_type='SEQ_CLS'"),
        ("reward", classifier, TEXTS, "has no chosen and rejected responses"),
        ("reward", classifier, [PAIRS[0] | {"margin": "wide"}], "Row 0 of train_dataset has margin='wide'"),
        ("dpo", classifier, PAIRS, "has a scalar head"),
        ("kto", classifier, COMPLETIONS, "has a scalar head"),
        ("classify", lambda: classifier(labels=3), relabelled(3), "Row 2 of train_dataset has label=3, .* outside"),
        ("classify", lambda: classifier(labels=3), relabelled(-1), "outside the 3 classes"),
        ("classify", lambda: classifier(labels=3), relabelled(None), "outside the 3 classes"),
        ("classify", lambda: classifier(labels=2), NAMED, "There are 3 classes .* num_labels=3"),
        ("classify", lambda: classifier(labels=3), [{"input_ids": [5, 6]}], "the columns label"),
        ("classify", lambda: classifier(labels=3), PAIRS, "holds preference pairs"),
        ("kto", tiny_model, COMPLETIONS[1:3], "Every completion of train_dataset is desirable"),
        ("kto", tiny_model, [COMPLETIONS[0] | {"scores": [0.5]}], "row 0 of train_dataset: .* but is 0.5"),
        ("kto", tiny_model, Stream(COMPLETIONS), "not a stream"),
        ("kto", tiny_model, [{"input_ids": [5, 6]}], "unpaired=True"),
    ],
)
def test_bad_input_is_refused_before_training(tmp_path, objective, model, rows, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, model(), rows, objective=objective, max_steps=1).train()


@pytest.mark.parametrize(
    ("record", "option", "message"),
    [
        ({"prompt": "q", "completion": "a", "label": "maybe"}, "unpaired", "row 0: .* true or false"),
        ({"prompt": "q", "completion": "a"}, "unpaired", "needs a prompt, a completion and a `label`"),
        ({"text": "a", "label": None}, "classify", "row 0: the label is missing"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "classify", "compares responses"),
    ],
)
def test_a_bad_record_is_named(record, option, message):
    with pytest.raises(ValueError, match=message):
        prepare_dataset([record], TOKENIZER, **{option: True})


def test_a_subclass_cannot_take_one_result_for_a_packed_row(tmp_path):
    class Own(AxolotlTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(input_ids=inputs["input_ids"]).logits.sum()

    with pytest.raises(ValueError, match="one result for all its samples"):
        make_trainer(tmp_path, classifier(), PAIRS, Own, objective="reward").train()


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "bloom", "bert"])
def test_a_reward_function_computes_a_prompt_once_if_the_model_can(family):
    model = classifier(family, pad_token_id=2).eval()
    prompts, answers = [turns("A long question?")] * 3 + [turns("Hi")], ["a", "b b", "a", "c"]
    texts = [templated(prompt[0]["content"], answer) for prompt, answer in zip(prompts, answers, strict=True)]
    keywords = {"prompts": prompts, "completions": [turns("", answer)[1:] for answer in answers]}
    rewards, sizes = load_rewards(model, torch.device("cpu"), TOKENIZER), []
    for _ in range(2):  # the second time, the model has changed
        expected = [logits(copy.deepcopy(model), ids).item() for ids in texts]
        assert rewards.score(keywords, 4)[:, 0].tolist() == pytest.approx(expected, abs=1e-5)
        model.config.pad_token_id = texts[0][-1]
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    rewards.score(keywords, 4)
    is_shared = sum(sizes[-2:]) < len(texts[1]) + len(texts[3]) + 4 and sizes[-2] != len(texts[2])
    assert is_shared == (family in ("llama", "qwen3_next"))
