"""What an engine reads from a run's folder, and what a run says about serving it."""

import json
import logging
import shlex

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from axo_core import AxolotlTrainer, AxolotlTrainingArguments, main
from axo_core.cli.entry import run
from tests.launch import launch
from tests.paths import ROOT
from tests.tiny import CHATML, tiny_model

QUICK = ("--max_steps", 1, "--run_store", "none")
TURNS = [{"role": "user", "content": "Hi"}]


def advice(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "axo_core.checkpoint.serving"]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ([], None),
        (["--added_tokens", "<x>"], "vLLM and llama.cpp cannot load this adapter, because it trains the embeddings"),
        (["--lora_modules_to_save", "lm_head"], "it trains whole modules"),
        (["--use_dora", "--use_rslora"], "it uses DoRA and it uses rsLoRA"),
        (["--model_init_kwargs", "{max_position_embeddings: 2048}"], "it needs model_init_kwargs"),
    ],
)
def test_an_adapter_that_engines_cannot_load_names_the_command_that_merges_it(flags, tmp_path, caplog, more, said):
    main(argv=flags(tmp_path / "my run", "--use_peft", *QUICK, *more))
    if said is None:
        assert advice(caplog) == []
        return
    (message,) = advice(caplog)  # once, though a checkpoint was saved too
    assert said in message
    program, *words = shlex.split(message.partition("merge it: ")[2])
    assert (program, run(words)) == ("axo", 0)
    assert (tmp_path / "my run-merged" / "model.safetensors").exists()


def test_a_script_is_told_too(tmp_path, caplog):
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[5]))
    with caplog.at_level(logging.WARNING):
        AxolotlTrainer(model, AxolotlTrainingArguments(tmp_path, use_cpu=True)).save_model()
    assert len(advice(caplog)) == 1


def served(flags, folder, lora, *more):
    main(argv=flags(folder / "run", "--use_peft", lora, *QUICK, *more))
    if lora:
        assert run(["merge", str(folder / "run"), str(folder / "merged")]) == 0
    return folder / ("merged" if lora else "run")


@pytest.mark.parametrize("lora", [False, True])
def test_the_saved_template_asks_as_the_run_did(flags, tmp_path, lora):
    template = "{{ 'Think.' if thinking is not defined or thinking else documents[0].text }}" + CHATML
    variables = json.dumps({"thinking": False, "documents": [{"text": 'It\'s "late".\n'}]})
    folder = served(flags, tmp_path, lora, "--chat_template", template, "--chat_template_kwargs", variables)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template(TURNS, tokenize=False).startswith('It\'s "late".\n<|im_start|>')
    assert tokenizer.apply_chat_template(TURNS, tokenize=False, thinking=True).startswith("Think.<|im_start|>")


@pytest.mark.parametrize("lora", [False, True])
def test_a_new_eos_token_does_not_displace_the_end_of_a_turn(flags, tmp_path, lora):
    """llama.cpp reads one end token, from the tokenizer, and vLLM and transformers read generation_config.json."""
    folder = served(flags, tmp_path, lora, "--eos_token", "<|end of file|>")
    config, generation = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "generation_config"))
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<|im_end|>"
    assert (config["eos_token_id"], generation["eos_token_id"]) == (2, [2, 259])
    assert config["use_cache"] is generation.get("use_cache", True) is True


@pytest.mark.slow
def test_the_demo_prints_no_notice_of_another_library(base, tmp_path):
    words = ["--model_name_or_path", base, "--output_dir", tmp_path, "--max_seq_length", 512, *QUICK]
    errors = launch(1, ROOT / "examples" / "demo.py", *words).stdout
    others = ("torchao", "bitsandbytes", "_pytree", "[transformers]", "Warning", "WARNING", "Failed to load")
    assert [line for line in errors.splitlines() if any(word in line for word in others)] == []
