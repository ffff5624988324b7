import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, Trainer

from axo_core import AxolotlTrainer, MultipleChoiceCallback
from tests.optim.trainers import logged, weights
from tests.tiny import tiny_model, tiny_tokenizer, token_rows
from tests.training import arguments, make_trainer, with_lora

QUESTIONS = [
    {
        "question": "Which?" + " Really?" * (i % 4),
        "choices": [f"choice {i * j}" for j in range(2 + i % 3)],
        "answer": i // 3 % 2,
        "subject": ["law", "old maths"][i < 4],
    }
    for i in range(11)
]
EVALUATION = Dataset.from_list(token_rows([5, 9, 7]))


def expected_scores(model, questions=QUESTIONS):
    """Each question alone, through the model's plain forward pass."""
    tokenizer, scores = tiny_tokenizer(), {}
    for record in questions:
        listed = "".join(f"{'ABCD'[i]}. {choice}\n" for i, choice in enumerate(record["choices"]))
        ids = tokenizer(f"{record['question']}\n{listed}Answer: ", return_tensors="pt")["input_ids"]
        logprobs = model.eval()(input_ids=ids).logits[0, -1].detach().log_softmax(0)
        logprobs = logprobs[tokenizer.convert_tokens_to_ids(list("ABCD"[: len(record["choices"])]))]
        right = float(logprobs.argmax() == record["answer"])
        found = {"loss": -float(logprobs[record["answer"]]), "accuracy": right}
        for name, value in (found | {"accuracy_" + record["subject"].replace(" ", "_"): right}).items():
            scores.setdefault(f"eval_bench_{name}", []).append(value)
    return pytest.approx({name: sum(values) / len(values) for name, values in scores.items()}, abs=1e-5)


def bench_trainer(folder, model, questions=QUESTIONS, cls=AxolotlTrainer, given=None, **options):
    given = {"eval_dataset": EVALUATION, "processing_class": tiny_tokenizer(), **(given or {})}
    trainer = make_trainer(folder, model, token_rows([8] * 8), cls, given, per_device_eval_batch_size=4, **options)
    if questions is not None:
        trainer.add_callback(MultipleChoiceCallback(trainer, questions))
    return trainer


def bench_scores(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("eval_bench_")}


@pytest.mark.parametrize("options", [{}, {"sample_packing": True, "max_seq_length": 16}])
@pytest.mark.parametrize("model", [tiny_model, lambda: with_lora(tiny_model())])
def test_scores_match_each_question_alone(tmp_path, model, options):
    trainer = bench_trainer(tmp_path, model(), Dataset.from_list(QUESTIONS), **options)
    scores = bench_scores(trainer.evaluate())
    assert scores == expected_scores(model())
    assert 0 < scores["eval_bench_accuracy"] < 1
    assert bench_scores(trainer.state.log_history[-1]) == scores


def test_a_collator_that_pads_on_the_left(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = "left"
    given = {"bench_data_collator": DataCollatorForSeq2Seq(tokenizer)}
    scores = bench_scores(bench_trainer(tmp_path, tiny_model("gpt2"), given=given).evaluate())
    assert scores == expected_scores(tiny_model("gpt2"))


def test_a_collator_that_labels_every_token(tmp_path):
    def collate(rows):
        return DataCollatorForLanguageModeling(tiny_tokenizer(), mlm=False)([{**row, "labels": 0} for row in rows])

    scores = bench_scores(bench_trainer(tmp_path, tiny_model(), given={"bench_data_collator": collate}).evaluate())
    assert scores == expected_scores(tiny_model())


def test_a_sampler_that_reorders_and_leaves_out(tmp_path):
    class Some(AxolotlTrainer):
        def _get_bench_sampler(self, bench_dataset):
            return [9, 2, 7, 0, 4]

    scores = bench_scores(bench_trainer(tmp_path, tiny_model(), cls=Some).evaluate())
    assert scores == expected_scores(tiny_model(), [QUESTIONS[i] for i in (9, 2, 7, 0, 4)])


def test_it_runs_once_an_evaluation_picks_the_best_checkpoint_and_leaves_training_alone(tmp_path):
    run = {"max_steps": 4, "learning_rate": 0.05, "eval_strategy": "steps", "eval_steps": 2}
    run["given"] = {"eval_dataset": {"a": EVALUATION, "b": EVALUATION}}
    best = {"metric_for_best_model": "bench_loss", "save_strategy": "steps", "save_steps": 2}
    scored = bench_trainer(tmp_path / "scored", tiny_model(attention_dropout=0.5), **run, **best)
    scored.train()
    plain = bench_trainer(tmp_path / "plain", tiny_model(attention_dropout=0.5), None, **run)
    plain.train()
    losses = logged(scored, "eval_bench_loss")
    assert len(set(losses)) == len(losses) == 2
    assert scored.state.best_metric == min(losses)
    torch.testing.assert_close(weights(scored.model), weights(plain.model), atol=0, rtol=0)


@pytest.mark.parametrize("answer", ["B", " b ", "1", "six"])
def test_an_answer_as_people_write_it(tmp_path, answer):
    record = {"question": "3 + 3?", "choices": ["five", "six"], "subject": "maths"}
    trainer = bench_trainer(tmp_path, tiny_model(), [record | {"answer": answer}])
    assert bench_scores(trainer.evaluate()) == expected_scores(tiny_model(), [record | {"answer": 1}])


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        ([], "no questions"),
        ("mmlu.jsonl", "Load the file"),
        (
            [QUESTIONS[0], {"text": "?"}],
            r"Question 1 needs values for question, choices and answer, but has \['text'\]",
        ),
        ([QUESTIONS[0] | {"choices": "a, b"}], "must be a list of 2 to 26"),
        ([QUESTIONS[0] | {"answer": 2}], "names none of its 2 choices"),
        ([QUESTIONS[0] | {"answer": -1}], "names none"),
        ([QUESTIONS[0] | {"choices": ["1", "2"], "answer": "1"}], "names 2 of its 2 choices"),
        ([QUESTIONS[0] | {"question": "x" * 1024}], "the model takes 1,024"),
    ],
)
def test_bad_questions_are_named_before_training(tmp_path, questions, message):
    with pytest.raises(ValueError, match=message):
        bench_trainer(tmp_path, tiny_model(), questions)


def test_rope_scaling_makes_room_for_a_longer_question(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    model = tiny_model(max_position_embeddings=32, rope_parameters=rope)
    assert bench_scores(bench_trainer(tmp_path, model).evaluate()) == expected_scores(model)


def test_a_trainer_that_cannot_serve_is_named(tmp_path):
    def dropping(rows):
        return DataCollatorForSeq2Seq(tiny_tokenizer())([{"input_ids": row["input_ids"]} for row in rows])

    with pytest.raises(ValueError, match="Trainer has no get_bench_dataloader"):
        MultipleChoiceCallback(Trainer(tiny_model(), arguments(tmp_path)), QUESTIONS)
    with pytest.raises(ValueError, match="need a tokenizer"):
        bench_trainer(tmp_path, tiny_model(), given={"processing_class": None})
    with pytest.raises(ValueError, match="bench_data_collator dropped bench_row"):
        bench_trainer(tmp_path, tiny_model(), given={"bench_data_collator": dropping}).evaluate()
