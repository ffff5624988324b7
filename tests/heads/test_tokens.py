"""A scalar head is trained on the tokens that it gets in use, whatever a language model's would have besides."""

import json

import pytest
import torch
from datasets import IterableDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from axo_core import HeadKind, Objective, Unit, main, prepare_dataset
from axo_core.data.suffixes import with_suffixes
from axo_core.rollouts.rewards.sources import load_rewards
from tests.cli.conftest import save_model
from tests.data.chats import BARE, merging_tokenizer, turns
from tests.heads.cases import NO_STOP, classifier, logits
from tests.parallel.steps import step_error
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import make_trainer

TEMPLATES = {
    "no stop token": NO_STOP,
    "the next turn's header ends a turn": (
        "{% for m in messages %}{{ '<turn>' if m.role == 'user' else '<|head|>' }}{{ m.content }}{% endfor %}"
        "{{ '<|head|>' if add_generation_prompt }}"
    ),
    "only the prompt closes a thought": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n<think></think>' if add_generation_prompt }}"
    ),
}
ANSWERS = [("the cat", "sat", "42"), ("user: 3.5", "the model sat", "the model")]
PAIRS = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in ANSWERS]
GROUPS = [{"prompt": prompt, "responses": [worst, "cat", best], "scores": [0, 1, 2]} for prompt, best, worst in ANSWERS]
TRANSCRIPTS = [{"chosen": f"{prompt} {one}", "rejected": f"{prompt} {other}"} for prompt, one, other in ANSWERS]
SIDES = ("input_ids", "rejected_input_ids")


def judge():
    return classifier(vocab_size=400, pad_token_id=None)


def templated(tokenizer, *texts):
    return tokenizer.apply_chat_template(turns(*texts), return_dict=False)


def sides_of(tokenizer, records):
    if records is TRANSCRIPTS:
        return [[tokenizer(each[side])["input_ids"] for side in ("chosen", "rejected")] for each in records]
    return [[templated(tokenizer, prompt, answer) for answer in answers] for prompt, *answers in ANSWERS]


def loss_of(model, sides):
    margins = torch.cat([logits(model, chosen) - logits(model, rejected) for chosen, rejected in sides])
    return -margins.sigmoid().log().mean()


CASES = [pytest.param(TEMPLATES[name], each, id=name) for name in TEMPLATES for each in (PAIRS, GROUPS)]
CASES += [pytest.param(None, TRANSCRIPTS, id="bare text")]


@pytest.mark.parametrize(("template", "records"), CASES)
def test_a_reward_model_is_trained_on_the_plain_tokens(tmp_path, template, records):
    tokenizer = merging_tokenizer("spaces" if template is None else "bytes", template)
    rows, sides, model = prepare_dataset(records, tokenizer), sides_of(tokenizer, records), judge()
    assert all(rows[0]["suffix_replaces"])  # a language model gets other tokens
    trainer, expected = make_trainer(tmp_path, model, objective="reward"), loss_of(model, sides).item()
    stream = prepare_dataset(IterableDataset.from_generator(lambda: iter(records)), tokenizer)
    for data in (rows, stream, prepare_dataset(rows.to_list(), tokenizer)):
        assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    if records is not GROUPS:
        scores = [logits(model, ids).item() for pair in sides for ids in pair]
        assert trainer.predict(rows).predictions.flatten().tolist() == pytest.approx(scores, abs=1e-5)
    options = {"objective": "reward", "sample_packing": True, "max_seq_length": 200}
    assert step_error(tmp_path, judge(), rows.to_list(), lambda alone: loss_of(alone, sides), **options) < 1e-5


@pytest.mark.parametrize("template", [*TEMPLATES.values(), BARE["chatml"]], ids=[*TEMPLATES, "chatml"])
def test_so_is_an_objective_of_the_users_on_whole_groups(tmp_path, template):
    class Total(Objective):
        unit, head = Unit.GROUP, HeadKind.SCALAR

        def loss(self, batch, scores):
            return scores.values.sum(), {}

    tokenizer, model = merging_tokenizer(chat_template=template), judge()
    texts = [templated(tokenizer, group["prompt"], answer) for group in GROUPS for answer in group["responses"]]
    trainer = make_trainer(tmp_path, model, trainer_options={"objective": Total()})
    found = trainer.evaluate(prepare_dataset(GROUPS, tokenizer))["eval_loss"]
    assert found == pytest.approx(sum(logits(model, ids).item() for ids in texts) / len(GROUPS), abs=1e-5)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_truncated_pair_is_the_start_of_the_plain_one(template):
    tokenizer = merging_tokenizer(chat_template=template)
    record = {"prompt": "cat", "chosen": "42 " * 60, "rejected": "sat"}
    sides = [templated(tokenizer, "cat", record[side]) for side in ("chosen", "rejected")]
    (row,) = prepare_dataset([record], tokenizer, max_seq_length=40, excess_length_strategy="truncate")
    assert len(sides[0]) > 40
    assert [with_suffixes(row)[side] for side in SIDES] == [ids[:40] for ids in sides]


def test_pairs_with_and_without_a_suffix_mix_and_a_language_model_reads_none(tmp_path):
    tokenizer = tiny_tokenizer()
    rows = prepare_dataset(PAIRS + TRANSCRIPTS, tokenizer)
    expected = sides_of(tokenizer, PAIRS) + sides_of(tokenizer, TRANSCRIPTS)
    assert [[with_suffixes(row)[side] for side in SIDES] for row in rows] == expected
    assert rows[-1]["input_ids"][-1] == tokenizer.eos_token_id
    trainer = make_trainer(tmp_path, tiny_model(), objective="simpo", remove_unused_columns=False)
    bare = rows.remove_columns(["suffix_ids", "suffix_replaces"])
    assert trainer.evaluate(rows)["eval_loss"] == trainer.evaluate(bare)["eval_loss"]


def test_the_command_saves_a_model_that_scores_alike_in_transformers_and_as_a_reward_function(tmp_path):
    base, data = save_model(tmp_path / "base", tokenizer=tiny_tokenizer(NO_STOP)), tmp_path / "pairs.json"
    data.write_text(json.dumps(PAIRS))
    words = ["--model_name_or_path", base, "--dataset", data, "--objective", "reward", "--learning_rate", 1e-2]
    trainer = main(argv=[*words, "--max_steps", 2, "--bf16", "false", "--output_dir", tmp_path / "run"])
    expected = pytest.approx(trainer.predict(trainer.train_dataset).predictions.flatten().tolist(), abs=1e-5)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "run")
    sides = sides_of(AutoTokenizer.from_pretrained(tmp_path / "run"), PAIRS)
    assert [logits(model, ids).item() for pair in sides for ids in pair] == expected
    texts = {"prompts": [each[0] for each in ANSWERS for _ in range(2)]}
    texts["completions"] = [answer for _, *answers in ANSWERS for answer in answers]
    assert load_rewards(str(tmp_path / "run"), torch.device("cpu")).score(texts, 4)[:, 0].tolist() == expected


def test_a_reward_function_reads_tools_and_bare_text_as_training_does():
    def score(tokenizer, **columns):
        keywords = {"prompts": ["the cat"], "completions": [" sat"], **columns}
        return load_rewards(model, torch.device("cpu"), tokenizer).score(keywords, 1).item()

    model, tokenizer, tools = judge(), merging_tokenizer(chat_template=BARE["tools"]), '[{"name": "f"}]'
    (row,) = prepare_dataset([{"prompt": "the cat", "chosen": " sat", "rejected": "42", "tools": tools}], tokenizer)
    assert score(tokenizer, tools=[tools]) == pytest.approx(logits(model, row["input_ids"]).item(), abs=1e-5)
    bare = pytest.approx(logits(model, tokenizer("the cat sat")["input_ids"]).item(), abs=1e-5)
    assert score(tokenizer, prompt_ids=[tokenizer.encode("the cat")]) == bare
    assert score(merging_tokenizer()) == bare


def test_a_classifier_gets_no_stop_token_and_is_told_of_none(tmp_path, capsys):
    tokenizer, records = tiny_tokenizer(NO_STOP), [{"messages": turns("q", "a"), "label": 1}]
    assert prepare_dataset(records, tokenizer, classify=True)[0]["input_ids"] == templated(tokenizer, "q", "a")
    assert "stop token" not in capsys.readouterr().err
    for_language_model = prepare_dataset(records, tokenizer, keep_columns=["label"])
    assert "stop token" in capsys.readouterr().err
    with pytest.raises(ValueError, match="classify=True"):
        make_trainer(tmp_path, classifier(labels=2), for_language_model, objective="classify").train()
