"""A template that writes today's date must not make a run's data change overnight."""

import json
from datetime import date, datetime

import pytest
import torch
from transformers.utils import chat_template_utils

from axo_core import main, prepare_dataset
from axo_core.data.chat import template as template_module
from tests.checkpoint.runs import axolotl_trainer
from tests.cli.conftest import save_model
from tests.tiny import CHATML, tiny_tokenizer

TOKENIZER = tiny_tokenizer('{{ strftime_now("%d/%m") if strftime_now is defined }}' + CHATML)
RECORDS = [{"question": f"{n}?", "answer": "ok"} for n in range(8)]
PAIRS = [{"prompt": f"{n}?", "chosen": "ok", "rejected": "no"} for n in range(8)]
GROUPS = [{"prompt": f"{n}?", "responses": ["ok", "no", "so"], "scores": [2, 0, 1]} for n in range(8)]


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        today = date(2026, 3, day)
        monkeypatch.setattr(template_module, "date", type("Date", (date,), {"today": lambda: today}))
        clock = type("Clock", (datetime,), {"now": lambda: datetime(2026, 3, day, 12)})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)

    return set_day


def test_the_tokens_are_those_of_transformers_on_each_day(set_day):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    for day in (1, 2):
        set_day(day)
        (row,) = prepare_dataset([{"messages": messages}], TOKENIZER)
        assert row["input_ids"] == TOKENIZER.apply_chat_template(messages)["input_ids"]
        assert TOKENIZER.decode(row["input_ids"]).startswith(f"0{day}/03")


@pytest.mark.parametrize(
    ("records", "more"),
    [
        (RECORDS, []),
        (RECORDS, ["--streaming", "--sample_packing", "--max_seq_length", 40]),
        (PAIRS, ["--objective", "kto"]),
        (GROUPS, ["--objective", "dpo"]),
    ],
    ids=["", "stream", "kto", "groups"],
)
def test_the_command_resumes_on_a_later_day(tmp_path, set_day, records, more):
    (data := tmp_path / "chat.json").write_text(json.dumps(records))
    words = ["--model_name_or_path", save_model(tmp_path / "base", tokenizer=TOKENIZER), "--dataset", data, *more]
    words += ["--output_dir", tmp_path / "run", "--max_steps", 2, "--save_steps", 1, "--per_device_train_batch_size", 2]
    set_day(1)
    unbroken = main(argv=words).model.state_dict()
    set_day(2)
    resumed = main(argv=[*words, "--resume_from_checkpoint", tmp_path / "run" / "checkpoint-1"])
    torch.testing.assert_close(resumed.model.state_dict(), unbroken, rtol=0, atol=0)


def test_a_script_is_told_the_day_to_pass(tmp_path, set_day):
    def train(steps, resume=None, **options):
        data = prepare_dataset(RECORDS, TOKENIZER, **options)
        return axolotl_trainer(tmp_path, data, max_seq_length=40, max_steps=steps).train(resume).global_step

    set_day(1)
    train(1)
    set_day(2)
    with pytest.raises(ValueError, match=r'chat_template_kwargs=\{"strftime_now": "2026-03-01"\}'):
        train(2, True)
    assert train(2, True, chat_template_kwargs={"strftime_now": "2026-03-01"}) == 2
