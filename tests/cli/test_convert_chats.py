"""Axolotl's `chat_template` and `completion` types give the tokens that Axolotl 0.21 trains."""

import json
from itertools import groupby

import pytest
import yaml

from axo_core import main
from axo_core.cli.datasets import DataOptions
from axo_core.data.prepare import prepare_mixture
from axo_core.data.prompts import PromptEncoder
from tests.cli.converting import CHAT
from tests.cli.test_convert_trl import turns
from tests.tiny import CHATML, tiny_tokenizer

END = "<|im_end|>"
TWO_ANSWERS = {"messages": turns("Hi", "Yes", "So?", "No")}


@pytest.fixture
def samples(convert):
    """Each sample's text and its trained runs, under a config that has to convert whole."""

    def samples(config, record, tokenizer=None, side=""):
        result, lost = convert(config)
        assert lost == []
        tokenizer = tiny_tokenizer() if tokenizer is None else tokenizer
        named = ("dataset", "chat_template", "chat_template_kwargs", "trl_tokenization")
        data = DataOptions(**{key: result.get(key) for key in named})
        encoder = data.encoder(tokenizer, result["max_seq_length"], result.get("excess_length_strategy"))
        rows = prepare_mixture([data.dataset[0] | {"path": [record]}], encoder, None, 0).whole()
        runs = [groupby(row[f"{side}labels"], lambda label: label != -100) for row in rows]
        trained = [[tokenizer.decode(list(run)) for is_trained, run in each if is_trained] for each in runs]
        return list(zip(map(tokenizer.decode, rows[f"{side}input_ids"]), trained, strict=True))

    return samples


@pytest.mark.parametrize(
    ("of_dataset", "more", "trained"),
    [
        ("", "", [f"Yes{END}", f"No{END}"]),
        ("", "train_on_inputs: true", [f"Hi{END}", f"Yes{END}", f"So?{END}", f"No{END}"]),
        ("train_on_eos: last", "", ["Yes", f"No{END}"]),
        ("train_on_eos: none", "", ["Yes", "No"]),
        ("train_on_eos: none, train_on_eot: turn", f"eot_tokens: ['{END}']", [f"Yes{END}", f"No{END}"]),
        ("train_on_eos: all", "", [END, f"Yes{END}", END, f"No{END}"]),
        ("roles_to_train: [human]", "", [f"Hi{END}", f"So?{END}"]),
        ("roles: {assistant: [user, assistant]}", "", [f"Hi{END}", f"Yes{END}", f"So?{END}", f"No{END}"]),
    ],
)
def test_the_keys_that_choose_what_is_trained(samples, of_dataset, more, trained):
    assert samples(f"datasets: [{{{CHAT}, {of_dataset}}}]\n{more}", TWO_ANSWERS)[0][1] == trained


def test_a_turns_mark_counts_only_if_the_config_names_it(samples):
    said = [{"who": "human", "text": "Hi"}, {"who": "gpt", "text": "Yes", "train": False}, {"who": "gpt", "text": "No"}]
    dataset = f"{CHAT}, field_messages: said, message_field_role: who, message_field_content: text"
    record = {"said": said, "system": "Be brief."}
    ((text, trained),) = samples(f"datasets: [{{{dataset}}}]", record)
    assert (text.startswith("<|im_start|>system\nBe brief."), trained) == (True, [f"Yes{END}", f"No{END}"])
    ((text, trained),) = samples(
        f"datasets: [{{{dataset}, message_field_training: train, drop_system_message: true}}]", record
    )
    assert (text.startswith("<|im_start|>user"), trained) == (True, [f"No{END}"])


def test_what_a_template_adds_to_every_answer_is_not_trained(samples):
    config = f"chat_template: qwen3\ndatasets: [{{{CHAT}, split_thinking: true}}]"
    ((text, trained),) = samples(config, {"messages": turns("Hi", "Yes")})
    assert (text.endswith(f"<think>\n\n</think>\n\nYes{END}\n"), trained) == (True, [f"Yes{END}"])
    thought = {"messages": turns("Hi", "<reasoning> Hm. </reasoning> Yes")}
    assert samples(config, thought)[0][1] == [f"Hm.\n</think>\n\nYes{END}"]


def test_a_thought_goes_under_the_key_that_the_template_reads(samples):
    template = yaml.safe_dump(
        {"chat_template_jinja": CHATML.replace("{{ m['content']", "{{ m.thinking }}{{ m['content']")}
    )
    dataset = f"{CHAT}, split_thinking: true, field_thinking: thinking, template_thinking_key: thinking"
    assert samples(f"{template}datasets: [{{{dataset}}}]", {"messages": turns("Hi", "<think>Hm.</think>Yes")})[0][
        1
    ] == [f"Hm.Yes{END}"]


def test_the_template_gets_its_variables_and_the_tools(samples):
    template = "{{ mood }}{{ tools[0].function.parameters.type }}" + CHATML
    config = yaml.safe_dump({"chat_template_jinja": template, "chat_template_kwargs": {"mood": "glad "}})
    tools = json.dumps([{"function": {"parameters": json.dumps({"type": "object"})}}])
    assert samples(f"{config}datasets: [{{{CHAT}}}]", TWO_ANSWERS | {"tools": tools})[0][0].startswith("glad object<|")


def test_axolotls_chatml_has_no_start_token(samples):
    tokenizer = tiny_tokenizer(None)
    tokenizer.bos_token, tokenizer.add_bos_token = "<|pad|>", True
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    whole = f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\nYes{END}\n"
    found = samples(f"chat_template: chatml\ndatasets: [{{{CHAT}}}]", {"messages": turns("Hi", "Yes")}, tokenizer)
    assert found == [(whole, [f"Yes{END}"])]


@pytest.mark.parametrize(
    ("name", "end", "text"),
    [
        ("llama3", "<|eot_id|>", "<|start_header_id|>assistant<|end_header_id|>\n\nYes<|eot_id|>"),
        ("gemma3", "<end_of_turn>", "<start_of_turn>model\nYes<end_of_turn>\n"),
        ("phi_3", "<|end|>", "<|user|>\nHi<|end|>\n<|assistant|>\nYes<|end|>\n"),
        ("phi_35", "<|end|>", "<|user|>\nHi<|end|>\n<|assistant|>\nYes<|end|>\n"),
    ],
)
def test_a_named_template_is_trained_through_the_end_that_eot_tokens_names(samples, capsys, name, end, text):
    config = f"chat_template: {name}\ndatasets: [{{{CHAT}}}]\nbase_model: not/here\n"
    tokenizer, record = tiny_tokenizer(None), {"messages": turns("Hi", "Yes")}
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": [end]})
    for _ in range(2):
        assert samples(config, record, tokenizer)[0][1] == ["Yes"]
        said = capsys.readouterr().err
        assert "does not learn to stop" in said
    assert "(cached)" in said
    ((whole, trained),) = samples(f"{config}eot_tokens: ['{end}']", record, tokenizer)
    assert (whole.endswith(text), trained) == (True, [f"Yes{end}"])
    assert "does not learn to stop" not in capsys.readouterr().err


def test_the_cache_notices_a_name_that_axolotl_labels_by(samples):
    config = f"datasets: [{{{CHAT}}}]\nbase_model: not/here\ntrain_on_inputs: true"
    tokenizer, record = tiny_tokenizer(), {"messages": [{"role": "system", "content": "Be"}, *turns("Hi", "Yes")]}
    assert samples(config, record, tokenizer)[0][1] == [f"Be{END}", f"Hi{END}", f"Yes{END}"]
    tokenizer.name_or_path = "a/mistral"
    assert samples(config, record, tokenizer)[0][1] == [f"Hi{END}", f"Yes{END}"]


def test_prompts_that_are_read_as_in_trl_count_as_chats():
    data = DataOptions(dataset="unread", trl_tokenization={"trainer": "grpo"})
    encoder = data.encoder(tiny_tokenizer(), None, None, kind=PromptEncoder)
    assert prepare_mixture([{"prompt": turns("Hi", "Yes")[:1]}], encoder, None, 0).has_chats


@pytest.mark.parametrize("margins", [[None, 2.0], [2.0, None]])
def test_pairs_that_are_read_as_in_trl_keep_a_margin_that_only_some_have(margins):
    data = DataOptions(dataset="unread", trl_tokenization={"trainer": "reward"})
    encoder = data.encoder(tiny_tokenizer(), None, None)
    pairs = [{"chosen": "2+2 is 4", "rejected": "2+2 is 5", "margin": margin} for margin in margins]
    assert list(prepare_mixture(pairs, encoder, None, 0).whole()["margin"]) == margins


def test_the_end_of_a_turn_is_saved_for_serving(convert, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(TWO_ANSWERS))
    data = f"datasets: [{{path: {tmp_path / 'a.jsonl'}, type: chat_template}}]"
    result, _ = convert(f"{data}\nchat_template: phi_35\ntokens: [<|end|>]\neot_tokens: [<|end|>]")
    (tmp_path / "ours.yaml").write_text(yaml.safe_dump(result))
    main(argv=[tmp_path / "ours.yaml", "--output_dir", tmp_path / "run", "--save_strategy", "no"])
    assert json.loads((tmp_path / "run" / "tokenizer_config.json").read_text())["eos_token"] == "<|end|>"


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        ("default", {"messages": "Hi", "chosen": "Yes", "rejected": {"role": "assistant", "content": "Yes"}}),
        ("argilla_chat", {"chosen": turns("Hi", "Yes"), "rejected": turns("Hi", "Yes")}),
    ],
)
def test_a_pair_is_rendered_to_text_and_kept_though_its_sides_are_equal(samples, kind, record):
    expected = [(f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\nYes{END}", [f"Yes{END}"])]
    config = f"rl: dpo\ndatasets: [{{path: c/d, type: chat_template.{kind}}}]"
    assert samples(config, record) == samples(config, record, side="rejected_") == expected


def test_a_pair_is_dropped_by_the_length_of_its_text_and_cut_by_that_of_its_tokens(samples):
    config = "rl: dpo\nsequence_len: 5\ndatasets: [{path: c/d, type: {field_prompt: question}}]"
    assert samples(config, {"question": "Hi", "chosen": "Yes", "rejected": "No"}) == [("HiYes", ["Yes"])]
    with pytest.raises(ValueError, match="longer than max_text_tokens=5"):
        samples(config, {"question": "Hi", "chosen": "Yes", "rejected": "Nope"})


def test_completion_trains_the_text_whatever_other_columns_there_are(samples):
    record = {"instruction": "Add.", "output": "2", "label": 0, "body": "All of it."}
    found = samples("datasets: [{path: c/d, type: completion, field: body}]", record)
    assert found == [(f"All of it.{END}", [f"All of it.{END}"])]


def test_a_document_gives_at_most_64_rows(samples):
    found = samples("datasets: [{path: c/d, type: completion}]\nsequence_len: 2", {"text": "ab" * 70})
    assert found == [("ab", ["ab"])] * 64
