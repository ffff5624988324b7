import json
from dataclasses import dataclass, field

import pytest
from peft import LoraConfig, get_peft_model

from axo_core.monitoring.settings import Settings
from tests.monitoring.rig import Arguments
from tests.tiny import tiny_model

SECRET = "s3cr3tvalue"


@dataclass
class Extended(Arguments):
    anything: object = field(default=None)


class Client:
    def __repr__(self):
        return f"Client({SECRET})"


def settings(tmp_path, model=None, **options):
    return Settings(Extended(str(tmp_path), use_cpu=True, **options), model)


NAMES = "token hf_token use_auth_token apiKey WANDB_API_KEY aws_secret_access_key db-password Authorization openai_key"


@pytest.mark.parametrize(
    "anything",
    [
        *({name: SECRET} for name in NAMES.split()),
        {"storage_options": [{"credentials": {"user": SECRET}}]},
        f"https://me:{SECRET}@example.org/data.jsonl",
        f"https://example.org/data.jsonl?a=1&X-Amz-Signature={SECRET}&b=2",
        f"lr=1,api_key={SECRET}",
        json.dumps({"password": SECRET}),
        f"Authorization: Bearer {SECRET}",
        [f"hf_{SECRET}{'a' * 23}"],
        Client(),
    ],
    ids=str,
)
def test_secrets_are_hidden(anything, tmp_path):
    assert SECRET not in json.dumps(settings(tmp_path, anything=anything).values)


def test_a_known_secret_is_hidden_wherever_it_turns_up(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    found = settings(tmp_path, hub_token=SECRET, run_name=f"run {SECRET}", anything=[f"x{SECRET}"])
    assert (found.name, found.values["anything"]) == ("run <hidden>", ["x<hidden>"])
    assert found.scrub(f"401 for {SECRET}, from-the-environment") == "401 for <hidden>, <hidden>"


def test_ordinary_settings_are_kept(tmp_path):
    kept = {
        "eos_token": "<|im_end|>",
        "max_new_tokens": 5,
        "tokenizer": "gpt2",
        "num_key_value_heads": 2,
        "author": "x",
    }
    kept |= {"token_dropout": 0.1, "text_key": "content"}
    model = get_peft_model(tiny_model(), LoraConfig(r=4, target_modules=["v_proj", "q_proj"]))
    values = settings(tmp_path, model, anything=kept, max_grad_norm=float("inf")).values
    assert {key: values[f"anything/{key}"] for key in kept} == kept
    assert (values["model/hidden_size"], values["model/pad_token_id"], values["peft/r"]) == (32, 0, 4)
    assert (values["peft/target_modules"], values["peft/peft_type"]) == (["q_proj", "v_proj"], "LORA")
    assert (values["hub_token"], values["max_grad_norm"]) == (None, "inf")
    assert [key for key, value in values.items() if "<hidden>" in str(value)] == []
    json.dumps(values, allow_nan=False)
