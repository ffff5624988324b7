"""Each vendor's format trains the tokens of its equivalent in plain `messages`, and `columns` reaches into a record."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

from axo_core import prepare_dataset
from tests.data.chats import trained, turns
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
# It writes every field of a turn, so that a lost name or id changes the tokens.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}"
    "{{ ' ' ~ m.name if m.name }}{{ ' ' ~ m.tool_call_id if m.tool_call_id }}{{ '\\n' }}"
    "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.id }}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"type": {"type": "string", "enum": ["STRING", "b"]}}}
CAPITALS = {"type": "OBJECT", "properties": {"type": {"type": "STRING", "enum": ["STRING", "b"]}}}
FUNCTION = {"name": "look", "description": "Looks."}
TOOLS = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]


def calling(*arguments, ids=False):
    calls = [{"function": {"name": "look", "arguments": each}} for each in arguments]
    calls = [call | {"id": f"c{n}"} for n, call in enumerate(calls)] if ids else calls
    return {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls}


def bedrock(role, *blocks):
    return {"role": role, "content": [{"text": each} if isinstance(each, str) else each for each in blocks]}


def gemini(role, *parts):
    return {"role": role, "parts": [{"text": each} if isinstance(each, str) else each for each in parts]}


CHAT = {"messages": [SYSTEM, *turns("Hi", "Yes", "Sure?", "Quite")]}
PAIR = {"messages": [SYSTEM, *turns("Hi", "Yes", "Sure?")], "chosen": "Quite", "rejected": "No"}
BEDROCK_START = [bedrock("user", "Hi"), bedrock("assistant", "Yes"), bedrock("user", "Sure?")]
GEMINI_START = [gemini("user", "H", "i"), gemini("model", "Yes"), gemini("user", "Sure?")]
EXCHANGES = [{"human": "Hi", "assistant": "Yes"}, {"human": "Sure?", "assistant": "Quite"}]
RESULTS_BY_ID = [
    {"role": "tool", "tool_call_id": "c0", "content": '{"é": 1}'},
    {"role": "tool", "tool_call_id": "c1", "content": "none"},
]
ANSWER = {"role": "assistant", "content": "One."}
CALLS_BY_ID = {
    "tools": TOOLS,
    "messages": [*turns("Hi"), calling({"type": "a"}, {"type": "b"}, ids=True), *RESULTS_BY_ID, ANSWER],
}
CASES = {
    "openai pair": (
        {
            "input": {"messages": PAIR["messages"], "tools": TOOLS, "parallel_tool_calls": True},
            "preferred_output": [calling('{"type": "a"}')],
            "non_preferred_output": [{"role": "assistant", "content": "No"}],
        },
        PAIR | {"chosen": [calling({"type": "a"})], "tools": TOOLS},
    ),
    "bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": "Be brief."}],
            "messages": [*BEDROCK_START, bedrock("assistant", "Quite")],
        },
        CHAT,
    ),
    "bedrock tools": (
        {
            "toolConfig": {"tools": [{"toolSpec": FUNCTION | {"inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                bedrock("user", "Hi", {"cachePoint": {"type": "default"}}),
                bedrock(
                    "assistant",
                    {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                    "Wait.",
                    {"toolUse": {"toolUseId": "c0", "name": "look", "input": {"type": "a"}}},
                    {"toolUse": {"toolUseId": "c1", "name": "look", "input": {"type": "b"}}},
                ),
                bedrock(
                    "user",
                    {"toolResult": {"toolUseId": "c0", "content": [{"json": {"é": 1}}]}},
                    {"toolResult": {"toolUseId": "c1", "content": [{"text": "none"}]}},
                ),
                bedrock("assistant", "One."),
            ],
        },
        CALLS_BY_ID,
    ),
    "bedrock pair": (
        {
            "system": [{"text": "Be brief."}],
            "messages": [
                *BEDROCK_START,
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": "No"}], "preferenceLabel": "non-preferred"},
                        {"content": [{"text": "Quite"}], "preferenceLabel": "preferred"},
                    ],
                },
            ],
        },
        PAIR,
    ),
    "anthropic results": (
        CALLS_BY_ID
        | {
            "messages": [
                *CALLS_BY_ID["messages"][:2],
                bedrock(
                    "user",
                    {"type": "tool_result", "tool_use_id": "c0", "content": '{"é": 1}'},
                    {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "none"}]},
                ),
                ANSWER,
            ]
        },
        CALLS_BY_ID,
    ),
    "gemini": (
        {"systemInstruction": gemini("system", "Be brief."), "contents": [*GEMINI_START, gemini("model", "Quite")]},
        CHAT,
    ),
    "gemini tools": (
        {
            "tools": [{"functionDeclarations": [FUNCTION | {"parameters": CAPITALS}]}],
            "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
            "contents": [
                gemini("user", "Hi"),
                gemini(
                    "model",
                    {"text": "Hm.", "thought": True},
                    "Wait.",
                    {"functionCall": {"name": "look", "args": {"type": "a"}}},
                    {"function_call": {"name": "look", "args": {"n": 2}}},
                ),
                {"parts": [{"functionResponse": {"name": "look", "response": each}} for each in ({"é": 1}, {"n": 2})]},
                gemini("model", "One."),
            ],
        },
        {
            "tools": TOOLS,
            "messages": [
                *turns("Hi"),
                calling({"type": "a"}, {"n": 2}),
                *({"role": "tool", "name": "look", "content": each} for each in ('{"é": 1}', '{"n": 2}')),
                ANSWER,
            ],
        },
    ),
    "gemini pair": (
        {
            "system_instruction": {"parts": [{"text": "Be brief."}]},
            "contents": GEMINI_START,
            "completions": [
                {"score": 0, "completion": gemini("model", "No")},
                {"score": 1, "completion": gemini("model", "Quite")},
            ],
        },
        PAIR,
    ),
    "swift exchanges": ({"system": "Be brief.", "conversation": EXCHANGES}, CHAT),
    "swift pair": (CHAT | {"rejected_response": "No"}, PAIR),
    "swift pair of exchanges": ({"system": "Be brief.", "conversation": EXCHANGES, "rejected_response": "No"}, PAIR),
    "swift pair of conversations": (CHAT | {"rejected_messages": [SYSTEM, *turns("Hi", "Yes", "Sure?", "No")]}, PAIR),
    "swift pair of columns": (
        {"system": "Be brief.", "history": [["Hi", "Yes"]], "query": "Sure?", "response": "Quite"}
        | {"rejected_response": "No"},
        PAIR,
    ),
    "arguments encoded twice": (
        {"messages": [*turns("Hi"), calling(json.dumps(json.dumps({"x": 1})))]},
        {"messages": [*turns("Hi"), calling({"x": 1})]},
    ),
}


def rows_of(source, **options):
    return prepare_dataset(source, TOKENIZER, chat_template=TEMPLATE, **options).to_list()


def stored(record, form, folder):
    if form == "list":
        return [record]
    if form == "dataset":
        return Dataset.from_list([record], on_mixed_types="use_json")
    path = folder / f"a.{form}"
    if form == "json":
        path.write_text(json.dumps({"data": [record]}))
    elif form == "jsonl":
        path.write_text(json.dumps(record))
    else:
        frame = pd.DataFrame([{key: x if isinstance(x, str) else json.dumps(x) for key, x in record.items()}])
        frame.to_csv(path, index=False) if form == "csv" else frame.to_excel(path, index=False)
    return path


@pytest.mark.parametrize("form", ["list", "jsonl", "json", "dataset", "csv", "xlsx"])
@pytest.mark.parametrize("name", CASES)
def test_a_format_trains_the_tokens_of_its_plain_equivalent(name, form, tmp_path):
    record, plain = CASES[name]
    assert rows_of(stored(record, form, tmp_path)) == rows_of([plain])


def test_the_plain_equivalent_has_every_call_and_result():
    (row,) = rows_of([CALLS_BY_ID])
    calls = "".join(f'c{n}{{"name": "look", "arguments": {{"type": "{x}"}}}}' for n, x in enumerate("ab"))
    assert trained(TOKENIZER, row) == [f"<think>Hm.</think>Wait.{calls}<|im_end|>", "One.<|im_end|>"]
    assert "<|im_start|>tool c1\nnone<|im_end|>" in TOKENIZER.decode(row["input_ids"])


@pytest.mark.parametrize("name", ["bedrock tools", "gemini tools"])
def test_arrow_does_not_lend_one_part_the_keys_of_another(name, tmp_path):
    record, plain = CASES[name]
    table = pa.Table.from_pylist([record])
    pq.write_table(table, tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == rows_of(table.to_pylist()) == rows_of([plain])


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("swift pair of columns", "anthropic results")])
def test_a_format_gives_the_same_prompt(name):
    prompts = [[row["prompt_ids"] for row in rows_of([each], prompts_only=True)] for each in CASES[name]]
    assert prompts[0] == prompts[1]


def test_marks_are_applied_in_every_dialect():
    parts = [gemini("user", "Hi"), gemini("model", {"text": "No. ", "train": False}, "Yes")]
    exchanges = [EXCHANGES[0] | {"weight": 0}, EXCHANGES[1]]
    rows = rows_of([{"contents": parts}, {"conversation": exchanges}])
    assert [trained(TOKENIZER, row) for row in rows] == [["Yes<|im_end|>"], ["Quite<|im_end|>"]]


def test_columns_of_the_same_names_that_are_no_vendors_stay_as_they_are():
    assert rows_of([{"text": "a", "contents": "b"}]) == rows_of([{"text": "a"}])
    pair = CASES["swift pair"][0]
    assert rows_of([pair], columns={"messages": "messages"}) == rows_of([CHAT])
    assert rows_of([pair], ignore_keys=["rejected_response"]) == rows_of([CHAT])
    assert rows_of([CASES["gemini"][0]], columns={"messages": "contents"}) == rows_of([CHAT])


def candidates(*labels):
    return {"role": "assistant", "candidates": [{"content": [{"text": x}], "preferenceLabel": x} for x in labels]}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (CASES["openai pair"][0] | {"input": "Hi"}, "input must be JSON"),
        (CASES["gemini"][0] | {"system": "Other."}, "both 'systemInstruction' and 'system'"),
        (CASES["gemini"][0] | {"tools": [{"googleSearch": {}}]}, "each tool must be an object with a name"),
        (CASES["gemini pair"][0] | {"completions": [{"score": 1, "completion": "a"}] * 2}, "neither is preferred"),
        ({"contents": [gemini("user", {"text": None, "executableCode": {"code": "1"}})]}, "not text"),
        ({"contents": [gemini("user", {"fileData": {"mimeType": "video/mp4", "fileUri": "a.mp4"}})]}, "not text"),
        ({"messages": [bedrock("user", {"text": None, "document": {"source": {"bytes": "AA"}}})]}, "not text"),
        (
            {"messages": [bedrock("user", {"toolResult": {"content": [{"image": {}}]}})]},
            "result has a part that is not",
        ),
        ({"messages": [*BEDROCK_START, candidates("preferred", "preferred")]}, "candidates must be two"),
        ({"messages": turns("Hi"), "rejected_response": "No"}, "must share its prompt"),
        (CASES["swift pair"][0] | {"rejected_images": ["a.png"]}, "must share its prompt"),
        ({"messages": [{"user": "someone", "text": "Hi"}]}, "the role is missing"),
    ],
)
def test_what_cannot_be_trained_is_refused(record, cause):
    with pytest.raises(ValueError, match=f"^row 0: .*{cause}"):
        rows_of([record])


NESTED = {"input": {"Question": "Hi"}, "answers": {"text": ["Yes", "Aye"]}, "meta": '{"weight": 2}'}


@pytest.mark.parametrize(
    ("path", "answer"), [("answers.text[0]", "Yes"), ("answers.text.1", "Aye"), ("answers.text[-1]", "Aye")]
)
def test_columns_reach_into_a_nested_field(path, answer):
    (row,) = rows_of([NESTED], columns={"prompt": "input.question", "completion": path}, keep_columns=["meta.weight"])
    assert row == rows_of([{"prompt": "Hi", "completion": answer}])[0] | {"meta.weight": 2}


def test_a_column_with_a_dot_in_its_name_comes_first():
    record = {"a": {"b": "inner"}, "a.b": "whole"}
    assert rows_of([record], columns={"text": "a.b"}) == rows_of([{"text": "whole"}])


def test_a_nested_answer_reaches_the_reward():
    record = {"prompt": "Hi", "reward_model": {"ground_truth": "4"}}
    (row,) = rows_of([record], columns={"answer": "reward_model.ground_truth"}, prompts_only=True)
    assert (row["answer"], row["reward_model"]) == ("4", record["reward_model"])


def test_a_row_that_lacks_the_nested_field_is_counted_and_a_wrong_path_is_an_error(capsys):
    columns = {"prompt": "input.question", "completion": "answers.text[0]"}
    assert len(rows_of([NESTED, NESTED | {"answers": {"text": []}}], columns=columns)) == 1
    assert "there is no answers.text[0] (first: row 1)" in capsys.readouterr().err
    for path, cause in (
        ("answers.texts[0]", "Is it 'text'"),
        ("answers.text.first", "Number an item"),
        ("b.c", "'b.c'"),
    ):
        with pytest.raises(ValueError, match=cause):
            rows_of([NESTED], columns=columns | {"completion": path})
