"""Under ZeRO-3 and FSDP a model is loaded, resized and saved in parts, and must come out as from one process."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from axo_core import main
from axo_core.cli.entry import run
from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.parallel.engines import engine, in_use

IDS = torch.arange(3, 40)[None]
TASKS = {"full": [], "lora": ["--use_peft", "--lora_dropout", "0", "--added_tokens", "ok"]}


def train_all(folder, commands):
    used = []
    for name in ("zero3", "fsdp2"):
        for task, words in commands.items():
            with engine(name) as settings:
                # Left to itself, neither engine would write a model with these settings.
                if name == "zero3":
                    del settings["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"]
                else:
                    settings["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"
                more = [word for key, value in settings.items() for word in (f"--{key}", json.dumps(value))]
                used.append(in_use(main(argv=[*words, *more, "--output_dir", folder / f"{name}-{task}"])))
    return used


def logits(folder):
    if (folder / "adapter_config.json").exists():
        assert run(["merge", str(folder), str(folder / "merged")]) == 0
        folder /= "merged"
    return AutoModelForCausalLM.from_pretrained(folder)(IDS).logits.detach()


def test_a_sharded_run_writes_the_model_of_a_plain_run(flags, tmp_path):
    pytest.importorskip("deepspeed")
    base = save_model(tmp_path / "base", tie_word_embeddings=True)
    step = ["--max_steps", 1, "--gradient_accumulation_steps", 16, "--optim", "adamw_torch", "--adam_epsilon", 0.01]
    commands = {task: flags("", *step, "--save_strategy", "no", *more, model=base) for task, more in TASKS.items()}
    assert fork(train_all, tmp_path, commands, ranks=2)[0] == ["zero3", "zero3", "fsdp2", "fsdp2"]
    for task, words in commands.items():
        whole = ["--lora_modules_to_save", "embed_tokens"] if task == "lora" else []  # as sharded runs train tokens
        main(argv=[*words, *whole, "--output_dir", tmp_path / task])
        expected = logits(tmp_path / task)
        assert (expected - logits(base)).abs().max() > 0.01
        for name in ("zero3", "fsdp2"):
            torch.testing.assert_close(logits(tmp_path / f"{name}-{task}"), expected, atol=1e-4, rtol=0)
