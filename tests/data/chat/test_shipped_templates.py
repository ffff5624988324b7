"""Under every template that TRL ships, the last turn's targets are what follows the generation prompt."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from axo_core import main, prepare_dataset
from axo_core.data.chat.template import stop_token_ids
from axo_core.data.prepare import make_encoder
from tests.data.chats import trained, turns
from tests.tiny import tiny_tokenizer

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}]
TOOLS[0]["function"]["parameters"]["properties"] = {"at": {"type": "string", "description": "Where."}}
CALLS = [{"id": "call12345", "type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}]
CALLING = {"role": "assistant", "content": "", "tool_calls": CALLS}
RESULT = {"role": "tool", "content": "Blue.", "tool_call_id": "call12345", "name": "look"}
LOW = {"role": "assistant", "content": "Low."}
CHATS = {
    "one turn": turns("Tide?", "Low."),
    "two turns": turns("Wind?", "None.", "Tide?", "Low."),
    "reasoning": [*turns("Tide?"), LOW | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Hm.")],
    "a call": [*turns("Sky?"), CALLING],
    "after a call": [*turns("Sky?"), CALLING, RESULT, LOW],
}
CONTROL = re.compile(r"<[|｜][^<>\s]+>|<\w+\|>|<\w+_of_\w+>|</?(?:assistant|user)>|\[/?[A-Z_]{4,}\]")
CAUSES = "would drop the|prompt that ends in|template failed|does not render a question"


def tokenizer_for(name):
    """Whatever the template spells as a control token is one."""
    tokenizer = tiny_tokenizer(text := (FOLDER / f"{name}.jinja").read_text())
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted({*CONTROL.findall(text)}), True)
    return tokenizer


def outcome(tokenizer, messages):
    tools = TOOLS if CALLING in messages else None
    try:
        ((row,),) = make_encoder(tokenizer, 10**5, "last", None, None, (), None, None).batches(
            [("row 0", {"messages": messages, "tools": tools})]
        )
    except ValueError as error:
        if not re.search(CAUSES, str(error)):
            raise
        return "refused"
    (target,), text = trained(tokenizer, row), tokenizer.decode(row["input_ids"])
    earlier = messages[:-1]
    if "Tide?" not in tokenizer.apply_chat_template(turns("Tide?"), tokenize=False):  # it reads only parts
        earlier = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in earlier]
    prompt = tokenizer.apply_chat_template(earlier, tools, add_generation_prompt=True, tokenize=False)
    before, _, after = text.rpartition(target)
    last = messages[-2]["content"]
    assert before.rpartition(last)[2] == prompt.rpartition(last)[2]
    assert ("sky" if messages[-1] is CALLING else "Low.") in target
    stop = [label for label in row["labels"] if label != -100][-1]
    assert stop in (tokenizer.added_tokens_decoder if tools else stop_token_ids(tokenizer, tokenizer.chat_template))
    assert not re.sub(r"\s|</s>|<\|endoftext\|>", "", after) or after == prompt[-len(after) :]
    return "exact"


@pytest.mark.parametrize("name", NAMES)
def test_the_rule_holds_or_the_cause_is_named(name, record_property):
    tokenizer = tokenizer_for(name)
    outcomes = {chat: outcome(tokenizer, messages) for chat, messages in CHATS.items()}
    record_property("outcomes", outcomes)
    if re.match(r"gemma|glm|gptoss|llama|mistral$|phi|qwen2|qwen3$|smollm", name):
        assert outcomes["one turn"] == outcomes["two turns"] == "exact"


def targets(name, messages, **options):
    tokenizer = tokenizer_for(name)
    return trained(tokenizer, prepare_dataset([{"messages": messages}], tokenizer, **options)[0])


def test_gpt_oss_writes_its_channel():
    channel = "<|channel|>final<|message|>"
    assert targets("gptoss", CHATS["two turns"]) == [channel + "None.<|end|>", channel + "Low.<|return|>"]


def test_glm_hands_the_turn_on():
    assert targets("glm4moe", CHATS["one turn"]) == ["\n<think></think>\nLow.<|user|>"]
    for chat in ("a call", "after a call"):
        assert targets("glm4moe", CHATS[chat])[0].endswith("</tool_call><|observation|>")
    tokenizer = tokenizer_for("glm4moe")
    assert tokenizer.decode(stop_token_ids(tokenizer, tokenizer.chat_template)) == "<|user|><|observation|>"


@pytest.mark.parametrize("name", [name for name in NAMES if re.fullmatch(r"gemma4(_v\d+)?", name)])
def test_gemma_4_trains_a_turns_text_and_its_call(name):
    found = "".join(targets(name, [*turns("Sky?"), CALLING | {"content": "Wait."}, RESULT, LOW]))
    assert all(part in found for part in ("call:look", "sky", "Wait.", "Low.<turn|>"))
    assert "<tool_call|><|tool_response>" in found or "<tool_call|>Wait.<turn|>" in found
    assert "Blue." not in found


def test_a_templates_variables_move_the_generation_prompt():
    assert targets("qwen3", CHATS["one turn"]) == ["<think>\n\n</think>\n\nLow.<|im_end|>"]
    assert targets("qwen3", CHATS["one turn"], chat_template_kwargs={"enable_thinking": False}) == ["Low.<|im_end|>"]
    with pytest.raises(ValueError, match="'enable_thinkng', which this chat template does not read"):
        targets("qwen3", CHATS["one turn"], chat_template_kwargs={"enable_thinkng": False})
    with pytest.raises(ValueError, match="cannot set 'tokenize'"):
        targets("qwen3", CHATS["one turn"], chat_template_kwargs={"tokenize": True})


def test_each_turn_keeps_its_own_reasoning_and_not_the_earlier_ones():
    tokenizer, messages = tokenizer_for("qwen3"), turns("a", "<think>one</think>b", "c", "<think>two</think>d")
    first, second = prepare_dataset([{"messages": messages}], tokenizer, train_on="each_turn")
    assert trained(tokenizer, first) == ["<think>\none\n</think>\n\nb<|im_end|>"]
    assert trained(tokenizer, second) == ["<think>\ntwo\n</think>\n\nd<|im_end|>"]
    assert "one" not in tokenizer.decode(second["input_ids"])


@pytest.mark.parametrize("name", ["channel", "handoff", "handoff pairs", "closed thought"])
def test_a_released_checkpoint_resumes_with_the_corrected_labels(tmp_path, monkeypatch, name, caplog, capsys):
    """`axo train` of the first release wrote each at step 2 of 4."""
    folder = Path(__file__).parents[2] / "checkpoint" / "format_1" / "labels"
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "labels"))
    words = [f"{name.replace(' ', '-')}.yaml", "--resume_from_checkpoint", "auto"]
    if "pairs" not in name:
        with pytest.raises(SystemExit):
            main(argv=[*words, "--train_on", "last"])
        assert "The training data has changed" in capsys.readouterr().err
    assert main(argv=words).state.global_step == 4
    assert "goes on with the corrected labels" in caplog.text
