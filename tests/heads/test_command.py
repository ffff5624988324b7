"""`axo train`, `eval` and `merge` on each objective, and the results in plain transformers."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from axo_core import main
from axo_core.cli.entry import run
from axo_core.rollouts.rewards.sources import load_rewards
from tests.cli.conftest import eval_losses, save_model
from tests.heads.cases import ENDS_WITH_EOS, PAIRS, classifier
from tests.paths import ROOT
from tests.tiny import tiny_tokenizer
from tests.training import make_trainer

GROUPS = [
    {"prompt": f"{n}+{n}?", "responses": ["No" + "!" * n, f"{2 * n}", "?"], "scores": [0, 2, 1]} for n in range(6)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def axo(*words):
    return run(list(map(str, words)))


def evaluated(capsys, *words):
    capsys.readouterr()
    assert axo("eval", *words, "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow_except("reward_lora")
@pytest.mark.parametrize("name", ["reward_lora", "classify", "kto_lora"])
def test_the_examples_learn_and_evaluate_to_the_same_again(base, tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(ROOT)
    words = ["--model_name_or_path", base, "--max_seq_length", 512, "--learning_rate", 3e-3, "--output_dir", tmp_path]
    losses = eval_losses(main(argv=[ROOT / "examples" / f"{name}.yaml", *words]))
    assert losses[-1] < losses[0] - 0.02
    assert evaluated(capsys, tmp_path)["eval_loss"] == pytest.approx(losses[-1], rel=1e-4)
    assert axo("pack", ROOT / "examples" / f"{name}.yaml", *words, "--show", 1) == 0


def test_a_merged_kto_adapter_gives_the_trainers_logits(base, tmp_path):
    data = written(tmp_path / "liked.jsonl", [{"prompt": "q", "completion": x, "label": x == "a"} for x in "ab"])
    words = ["--model_name_or_path", base, "--dataset", data, "--objective", "kto", "--use_peft", "--bf16", "false"]
    trained = main(argv=[*words, "--output_dir", tmp_path / "run", "--max_steps", 2, "--learning_rate", 1e-2]).model
    assert axo("merge", tmp_path / "run", tmp_path / "merged") == 0
    ids = torch.tensor([PAIRS[0]["input_ids"]])
    merged, before = (AutoModelForCausalLM.from_pretrained(each)(ids).logits for each in (tmp_path / "merged", base))
    torch.testing.assert_close(merged, trained.eval()(input_ids=ids).logits, rtol=1e-4, atol=1e-4)
    assert (merged - before).abs().max() > 1e-2


@pytest.mark.slow_except("False-all weights", "True-lora")
@pytest.mark.parametrize("lora", [[], ["--use_peft", "--added_tokens", "No!"]], ids=["all weights", "lora"])
@pytest.mark.parametrize("pad_is_eos", [False, True])
def test_the_saved_reward_model_gives_the_trainers_scores(tmp_path, capsys, lora, pad_is_eos):
    tokenizer = tiny_tokenizer(ENDS_WITH_EOS) if pad_is_eos else tiny_tokenizer()
    tokenizer.pad_token = None if pad_is_eos else tokenizer.pad_token
    base = save_model(tmp_path / "base", tokenizer=tokenizer, pad_token_id=None, tie_word_embeddings=pad_is_eos)
    data, out, merged = written(tmp_path / "groups.jsonl", GROUPS), tmp_path / "run", tmp_path / "merged"
    words = ["--model_name_or_path", base, "--dataset", data, "--eval_dataset", data, "--objective", "reward", *lora]
    trainer = main(argv=[*words, "--output_dir", out, "--max_steps", 3, "--learning_rate", 1e-2])
    expected = trainer.predict(trainer.train_dataset).predictions.flatten().tolist()
    assert len(set(expected)) == len(expected)
    assert not lora or axo("merge", out, merged) == 0

    folder = merged if lora else out
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert (model.config.pad_token_id == tokenizer.eos_token_id) == pad_is_eos
    prompts = [[{"role": "user", "content": group["prompt"]}] for group in GROUPS for _ in range(2)]
    answers = [[{"role": "assistant", "content": group["responses"][at]}] for group in GROUPS for at in (1, 0)]
    chats = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    assert model(**batch).logits[:, 0].tolist() == pytest.approx(expected, abs=1e-5)
    scores = load_rewards(str(out), torch.device("cpu")).score({"prompts": prompts, "completions": answers}, len(chats))
    assert scores[:, 0].tolist() == pytest.approx(expected, abs=1e-5)
    again = evaluated(capsys, folder, "--dataset", data, "--objective", "reward")
    assert again["eval_loss"] == pytest.approx(eval_losses(trainer)[-1], rel=1e-4)


@pytest.mark.parametrize(
    ("labels", "names"),
    [(["b", "a", "c"], ["a", "b", "c"]), ([10, -1, 9], ["-1", "9", "10"])],
    ids=["names", "numbers"],
)
def test_a_merged_classifier_answers_with_the_datas_labels(base, tmp_path, labels, names):
    texts = ["xxx", "yyy", "zzz"]
    (data := tmp_path / "texts.csv").write_text("text,label\n" + "".join(map("{},{}\n".format, texts, labels)))
    words = ["--model_name_or_path", base, "--dataset", data, "--objective", "classify", "--use_peft", "--max_steps", 8]
    words += ["--output_dir", tmp_path / "run", "--learning_rate", 3e-2, "--save_steps", 4]
    weights = main(argv=words).model.state_dict()
    assert axo("merge", tmp_path / "run", tmp_path / "merged") == 0
    classify = pipeline("text-classification", str(tmp_path / "merged"))
    assert list(classify.model.config.id2label.values()) == names
    assert [each["label"] for each in classify(texts)] == list(map(str, labels))
    resume = ["--output_dir", tmp_path / "again", "--resume_from_checkpoint", tmp_path / "run" / "checkpoint-4"]
    torch.testing.assert_close(main(argv=[*words, *resume]).model.state_dict(), weights, rtol=0, atol=0)


def test_mistakes_are_named_before_weights_load(base, tmp_path, capsys, monkeypatch):
    judge = tmp_path / "judge"
    for each in (classifier(), tiny_tokenizer()):
        each.save_pretrained(judge)
    groups = written(tmp_path / "groups.jsonl", GROUPS)
    liked = written(tmp_path / "liked.jsonl", [{"prompt": "q", "completion": "a", "label": True}])
    texts, others = (written(tmp_path / f"{x}.jsonl", [{"text": "t", "label": y} for y in x]) for x in ("ab", "ac"))
    monkeypatch.setattr("axo_core.cli.job.load_model", lambda *_: pytest.fail("the weights were loaded"))
    for message, model, *words in [
        ("with a scalar head", judge, "--dataset", groups, "--objective", "dpo"),
        ("Every completion", base, "--dataset", liked, "--objective", "kto"),
        ("outside the 2 classes", base, "--dataset", texts, "--eval_dataset", others, "--objective", "classify"),
        ("two or more classes", base, "--dataset", liked, "--objective", "classify"),
        (
            "has no class with a scalar head",
            save_model(tmp_path / "g", "granite"),
            "--dataset",
            groups,
            "--objective",
            "reward",
        ),
    ]:
        assert axo("train", "--model_name_or_path", model, "--output_dir", tmp_path / "run", *words) == 2
        assert message in capsys.readouterr().err
    assert axo("eval", base, "--dataset", groups, "--objective", "reward") == 2
    assert "no scalar head to evaluate" in capsys.readouterr().err
    assert axo("chat", judge, "--prompt", "Hi") == 2
    assert "predicts no tokens" in capsys.readouterr().err


def test_merge_keeps_the_head_of_an_adapter_that_names_no_task(base, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["score"]))
    trainer = make_trainer(tmp_path, model, PAIRS, objective="reward", max_steps=1, learning_rate=0.01)
    trainer.train()
    trainer.save_model(tmp_path / "run")
    assert axo("merge", tmp_path / "run", tmp_path / "merged") == 0
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    ids = torch.tensor([PAIRS[0]["input_ids"]])
    torch.testing.assert_close(merged(input_ids=ids).logits, model.eval()(input_ids=ids).logits)
