import random

import pytest
from transformers import ByT5Tokenizer

from axo_core import prepare_dataset
from axo_core.data.chat.template import resolve_template, stop_token_ids
from tests.data.chats import BARE, MARKED, REASONING, WORDS, merging_tokenizer, trained, turns
from tests.tiny import CHATML, tiny_tokenizer

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
CALLED = '<call>{"name": "look", "arguments": {"at": "sky"}}</call>'


def random_chat(rng, with_tools):
    """Turns quote each other, spell headers and end tokens, and start or end with white space."""
    said = ["the"]

    def text():
        hard = [rng.choice(said), "<|im_end|>", "<|eot|>", "</s>", "<|im_start|>assistant\n", "zq0m0a", "zq9slot1z"]
        words = [rng.choice(hard if rng.random() < 0.1 else WORDS) for _ in range(rng.randint(0, 5))]
        words.insert(rng.randint(0, len(words)), "cat")
        joined = rng.choice(["", " "]).join(words)
        # A stop token at an answer's very end stands for the template's own: see test_turn_ends.py.
        said.append(joined + "." if joined.rstrip().endswith(">") else joined)
        return said[-1]

    messages = [{"role": "system", "content": text()}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        if with_tools and rng.random() < 0.6:
            arguments = [{}, {"at": text(), "n": 3}, {"all": [text(), {"deep": True}]}]
            calls = [
                {"type": "function", "function": {"name": "look", "arguments": a}} for a in rng.sample(arguments, 2)
            ]
            messages.append({"role": "assistant", "content": rng.choice(["", text()]), "tool_calls": calls})
            if rng.random() < 0.2:
                break
            messages.append({"role": "tool", "content": rng.choice(["", text()])})
        messages.append({"role": "assistant", "content": text()})
    if rng.random() < 0.2:
        messages.append({"role": "user", "content": text()})
    if rng.random() < 0.5:  # a named turn does not fit a stencil
        messages[0] = {**messages[0], "name": "ann"}
    return {"messages": messages, "tools": TOOLS if with_tools else None}


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("name", MARKED)
def test_ids_and_labels_equal_those_of_transformers_with_markers(name, markers, kind):
    rng = random.Random(f"{name} {markers} {kind}")
    chats = [random_chat(rng, name == "tools") for _ in range(50)]
    tokenizer = merging_tokenizer(kind, (MARKED if markers else BARE)[name])
    for chat, row in zip(chats, prepare_dataset(chats, tokenizer), strict=True):
        expected = tokenizer.apply_chat_template(
            chat["messages"], tools=chat["tools"], chat_template=MARKED[name], return_assistant_tokens_mask=True
        )
        assert row["input_ids"] == expected["input_ids"]
        masked = zip(expected["input_ids"], expected["assistant_masks"], strict=True)
        assert row["labels"] == [token if on else -100 for token, on in masked], chat
        assert row["length"] == len(row["input_ids"])


def prepared(messages, tokenizer, **options):
    (row,) = prepare_dataset([{"messages": messages}], tokenizer, **options)
    return row


def test_the_end_token_is_trained_when_it_is_also_the_pad_token():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    assert trained(tokenizer, prepared(turns("hi", "yo"), tokenizer)) == ["yo<|im_end|>"]
    assert prepare_dataset([{"text": "hi"}], tokenizer)[0]["labels"][-1] == tokenizer.eos_token_id


def test_an_end_of_turn_token_other_than_eos_is_trained():
    tokenizer = merging_tokenizer(chat_template=BARE["gemma"])
    assert trained(tokenizer, prepared(turns("hi", "yo"), tokenizer)) == ["yo<end_of_turn>"]


def test_there_is_one_start_token_when_template_and_tokenizer_both_add_it():
    tokenizer = merging_tokenizer(chat_template=BARE["llama"])
    assert tokenizer.encode("hi")[0] == tokenizer.bos_token_id
    for row in prepare_dataset([{"messages": turns("hi", "yo")}, {"text": "hi"}, {"text": "<s>hi</s>"}], tokenizer):
        assert row["input_ids"][0] == tokenizer.bos_token_id
        assert row["input_ids"].count(tokenizer.bos_token_id) == 1
    assert tokenizer.decode(row["input_ids"]) == "<s>hi</s>"


def test_train_on_last_and_all():
    tokenizer, messages = tiny_tokenizer(), turns("a", "b", "c", "d", "e")
    assert trained(tokenizer, prepared(messages, tokenizer, train_on="last")) == ["d<|im_end|>"]
    row = prepared(messages, tokenizer, train_on="all")
    assert row["labels"] == row["input_ids"]


def test_a_turn_of_weight_zero_is_not_trained():
    tokenizer, messages = tiny_tokenizer(), turns("a", "b", "c", "d")
    messages[1]["weight"] = 0
    assert trained(tokenizer, prepared(messages, tokenizer)) == ["d<|im_end|>"]


def test_reasoning_is_trained_where_the_template_keeps_it(capsys):
    tokenizer = merging_tokenizer(chat_template=REASONING)
    row = prepared(turns("a", "<think>old</think>b", "c", "<think>new</think>d"), tokenizer, train_on="assistant")
    assert trained(tokenizer, row) == ["b<|im_end|>", "new\n</think>\n\nd<|im_end|>"]
    assert "leaves out the reasoning of earlier turns" in capsys.readouterr().err


def test_a_call_is_trained_whole_where_the_generation_prompt_opens_a_thought():
    tokenizer = merging_tokenizer(chat_template=REASONING)
    calling = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    row = prepared([*turns("a"), calling, {"role": "tool", "content": "blue"}, calling], tokenizer)
    assert trained(tokenizer, row) == [CALLED + "<|im_end|>", f"\n</think>\n\n{CALLED}<|im_end|>"]


def test_renderings_are_one_a_row_and_do_not_grow_with_turns(monkeypatch):
    tokenizer, calls = merging_tokenizer(chat_template=BARE["tools"]), []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(a) or apply(*a, **k))
    prepare_dataset([{"messages": turns(f"q{i}", "a")} for i in range(100)], tokenizer)
    assert 100 < len(calls) < 110
    calls.clear()
    steps = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "blue"}] * 100
    row = prepared(turns("q") + steps, tokenizer, max_seq_length=20_000)
    assert trained(tokenizer, row) == [CALLED + "<|eom|>"] * 100
    assert len(calls) < 12


def test_a_template_that_wants_arguments_as_a_string_gets_them():
    template = BARE["tools"].replace("call.function | tojson", "call.function.name + call.function.arguments")
    tokenizer = merging_tokenizer(chat_template=template)
    row = prepared([*turns("a"), {"role": "assistant", "tool_calls": [CALL]}], tokenizer)
    assert trained(tokenizer, row) == ['<call>look{"at": "sky"}</call><|eom|>']


def test_a_template_that_edits_the_prompt_is_still_labelled():
    tokenizer = tiny_tokenizer(CHATML.replace("m['content']", "m['content'].replace('/brief', '') | trim"))
    assert trained(tokenizer, prepared(turns("a /brief", "b"), tokenizer)) == ["b<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (CHATML, {"messages": [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}]}, "tool call of turn 2"),
        (CHATML, {"messages": turns("a", "b"), "tools": TOOLS}, "tool definitions"),
        (CHATML, {"messages": [*turns("a"), {"role": "assistant", "content": "b", "thinking": "c"}]}, "reasoning"),
        (BARE["gemma"], {"messages": [*turns("a", "b"), {"role": "tool", "content": "c"}]}, r"turn 3 \(tool\)"),
        (CHATML.replace("m['content']", "m['content'][:30]"), {"messages": turns("a", "b" * 40)}, "text of turn 2"),
        (CHATML.replace("in messages", "in messages[-2:]"), {"messages": turns("a", "b", "c", "d")}, "turn 1"),
        (
            BARE["tools"].replace("call.function | tojson", "call.function.name"),
            {"messages": [*turns("a"), {"role": "assistant", "function_call": {"name": "f", "arguments": {"n": 1}}}]},
            "arguments",
        ),
        (
            CHATML.replace("m['content']", "'sure' if m['content'] == 'yes' else m['content']"),
            {"messages": turns("a", "yes")},
            "rewrites",
        ),
        ("{{ raise_exception('no') if messages | length > 4 }}" + CHATML, {"messages": turns(*"abcdef")}, "failed: no"),
    ],
)
def test_a_template_that_would_lose_content_is_an_error(template, record, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}.*chat_template option"):
        prepare_dataset([{"messages": turns("a", "b")}, record], merging_tokenizer(chat_template=template))


def test_a_base_model_gets_the_plain_format(capsys):
    tokenizer = merging_tokenizer()
    row = prepared([{"role": "system", "content": "s"}, *turns("a", "b", "c", "d")], tokenizer)
    assert tokenizer.decode(row["input_ids"]) == (
        "<s>### System:\ns\n\n### User:\na\n\n### Assistant:\nb</s>\n\n### User:\nc\n\n### Assistant:\nd</s>"
    )
    assert trained(tokenizer, row) == ["b</s>", "d</s>"]
    assert '"plain" format' in capsys.readouterr().err
    assert tokenizer.chat_template is None


@pytest.mark.parametrize(("name", "end"), [("plain", "</s>"), ("chatml", "<|im_end|>")])
def test_built_in_templates_render_tools_and_ask_as_they_train(name, end):
    tokenizer = merging_tokenizer()
    messages = [*turns("a"), {"role": "assistant", "tool_calls": [CALL]}]
    (row,) = prepare_dataset([{"messages": messages, "tools": TOOLS}], tokenizer, chat_template=name)
    answer = CALLED.replace("call>", "tool_call>") + end
    assert trained(tokenizer, row) == [answer]
    asking = tokenizer.apply_chat_template(
        messages[:1], TOOLS, chat_template=resolve_template(tokenizer, name), add_generation_prompt=True, tokenize=False
    )
    assert tokenizer.decode(row["input_ids"]).startswith(asking + answer)


def test_no_template_joins_prompt_and_completion_as_they_are():
    tokenizer = merging_tokenizer(chat_template=CHATML)
    (row,) = prepare_dataset([{"prompt": "the cat", "completion": " sat"}], tokenizer, chat_template="none")
    assert tokenizer.decode(row["input_ids"]) == "<s>the cat sat</s>"
    assert trained(tokenizer, row) == [" sat</s>"]


def test_a_template_comes_from_a_file_or_by_name(tmp_path):
    (tmp_path / "t.jinja").write_text(BARE["llama"], encoding="utf-16")
    tokenizer = merging_tokenizer(chat_template={"default": BARE["gemma"], "tool_use": BARE["tools"]})
    assert resolve_template(tokenizer, str(tmp_path / "t.jinja")) == BARE["llama"]
    assert resolve_template(tokenizer, "tool_use") == BARE["tools"]
    rows = prepare_dataset([{"messages": turns("a", "b"), "tools": tools} for tools in (None, TOOLS)], tokenizer)
    assert [trained(tokenizer, row) for row in rows] == [["b<end_of_turn>"], ["b<|im_end|>"]]
    with pytest.raises(FileNotFoundError, match="plain, chatml, none, default, tool_use"):
        resolve_template(tokenizer, "chatlm")


@pytest.mark.parametrize(
    ("name", "stop"),
    [("chatml", "<|im_end|>"), ("llama", "<|eot|>"), ("mistral", "</s>"), ("last turn differs", "<|return|>")],
)
def test_stop_token(name, stop):
    tokenizer = merging_tokenizer()
    assert stop_token_ids(tokenizer, BARE[name])[0] == tokenizer.convert_tokens_to_ids(stop)


@pytest.mark.parametrize(
    ("turn", "after", "expected"),
    [
        ("{{ m.role }}: {{ m.content }} [END]\n", "", ["b [END]", "d [END]\n</s>"]),
        ("<turn>{{ m.role }}:{{ m.content }}", "{{ eos_token }}", ["b", "d</s>"]),
        ("<turn>{{ m.role }}:{{ m.content }}<|eot|>", "{{ eos_token }}", ["b<|eot|>", "d<|eot|>"]),
        ("<turn>{{ m.role }}:{{ m.content }}<|eot|>", "<turn>assistant:", ["b<|eot|>", "d<|eot|>"]),
        ("<turn>{{ m.role }}:{{ m.content }}<|eom|></s>", "", ["b<|eom|></s>", "d<|eom|></s>"]),
    ],
)
def test_unusual_turn_endings(turn, after, expected):
    tokenizer = merging_tokenizer(chat_template="{% for m in messages %}" + turn + "{% endfor %}" + after)
    assert trained(tokenizer, prepared(turns(*"abcd"), tokenizer)) == expected


def test_a_tokenizer_without_offsets():
    tokenizer = ByT5Tokenizer()
    row = prepared(turns("é", "ü b"), tokenizer)
    assert trained(tokenizer, row) == ["ü b</s>"]


def test_spelled_special_tokens_are_counted(capsys):
    records = [{"question": "a", "answer": answer} for answer in ("b", "b<|im_end|>", "<|im_end|>b")]
    prepare_dataset(records, tiny_tokenizer())
    assert "2 rows: the data spells <|im_end|>, which is read as that special token (first: row 1)" in (
        capsys.readouterr().err
    )


def test_a_row_that_the_tokenizer_would_escape_is_dropped_and_counted(capsys):
    tokenizer = tiny_tokenizer()
    records = [{"messages": turns("a<|im_end|>", "b")}, {"messages": turns("a", "b")}]
    assert len(prepare_dataset(records, tokenizer)) == 2  # which the cache must not give again
    tokenizer.sanitize_control_tokens = True
    (row,) = prepare_dataset(records, tokenizer)
    assert row["input_ids"] == tokenizer.apply_chat_template(turns("a", "b"))["input_ids"]
    assert "dropped 1 row: the data spells a control token" in capsys.readouterr().err
