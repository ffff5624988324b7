"""`model_init_kwargs` gives every command the same model. The reference is transformers, told everything by hand."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config, LlamaConfig, Qwen2Config, Trainer

from axo_core import main
from axo_core.checkpoint.public_copy import copy_model
from axo_core.cli.entry import run
from axo_core.cli.job import Job
from axo_core.loading.inference import load_for_inference
from axo_core.loading.init_kwargs import changed_config
from axo_core.loading.options import ModelOptions
from tests.cli.conftest import eval_losses, save_model

SCALING = {"rope_type": "linear", "factor": 4.0}
KWARGS = ["--model_init_kwargs", "{rope_parameters: {rope_type: linear, factor: 4.0}}"]
IDS = torch.arange(3, 40)[None]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    return save_model(tmp_path_factory.mktemp("model"), rope_parameters=rope, initializer_range=0.3)


@pytest.fixture(scope="module", params=["lora", "full"])
def trained(request, flags, model, tmp_path_factory):
    """The folder, the command without the option, and the trainer."""
    folder = tmp_path_factory.mktemp("run")
    more = ["--use_peft", "--lora_dropout", 0] if request.param == "lora" else []
    words = flags(folder, "--save_steps", 2, "--eval_fraction", 0.25, *more, model=model)
    return folder, words, main(argv=[*words, *KWARGS])


def scaled(folder):
    return AutoModelForCausalLM.from_pretrained(folder, rope_parameters=SCALING | {"rope_theta": 50.0})


def assert_same(one, other):
    torch.testing.assert_close(one.eval()(input_ids=IDS).logits, other.eval()(input_ids=IDS).logits, atol=1e-4, rtol=0)


def test_the_result_the_chat_and_the_merge_are_the_trained_model(trained, model, tmp_path):
    folder, words, trainer = trained
    if "--use_peft" not in words:
        assert_same(trainer.model, scaled(folder))
        assert_same(trainer.model, AutoModelForCausalLM.from_pretrained(folder))
        return
    assert_same(trainer.model, PeftModel.from_pretrained(scaled(model), folder))
    with pytest.raises(AssertionError):
        assert_same(trainer.model, PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), folder))
    assert run(["merge", str(folder), str(tmp_path / "merged")]) == 0
    assert_same(trainer.model, AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    copy_model(folder / "checkpoint-4", tmp_path / "pushed")
    assert_same(trainer.model, load_for_inference(ModelOptions(str(model), adapter_path=str(tmp_path / "pushed")))[0])


def test_eval_repeats_the_loss(trained, capsys):
    folder, _, trainer = trained
    capsys.readouterr()
    assert run(["eval", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(eval_losses(trainer)[-1], abs=1e-5)


def test_a_resume_keeps_them_and_refuses_others(trained, tmp_path, capsys):
    folder, words, trainer = trained
    shutil.copytree(folder / "checkpoint-2", tmp_path / "checkpoint-2")
    resume = [*words, "--output_dir", str(tmp_path), "--resume_from_checkpoint", "auto"]
    assert run(["train", *resume, "--model_init_kwargs", "{rms_norm_eps: 0.1}"]) == 2
    assert "was trained with {'rope_parameters'" in capsys.readouterr().err
    assert_same(trainer.model, main(argv=resume).model)
    assert (tmp_path / "model_init_kwargs.json").read_text() == (folder / "model_init_kwargs.json").read_text()


def test_a_checkpoint_of_the_stock_trainer_has_them(model, chat, tmp_path):
    words = ["--model_name_or_path", model, "--dataset", chat, "--output_dir", tmp_path, "--use_peft", *KWARGS]
    main(Trainer, argv=[*words, "--max_steps", 1, "--per_device_train_batch_size", 1])
    saved = json.loads((tmp_path / "checkpoint-1" / "model_init_kwargs.json").read_text())
    assert saved == {"format": 1, "model_init_kwargs": {"rope_parameters": SCALING}}


def test_a_reference_gets_them_and_a_teacher_does_not(model, chat, tmp_path):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text(json.dumps({"prompt": "1+1?", "chosen": "2", "rejected": "3"}) + "\n")
    given = {"model_name_or_path": str(model), "output_dir": str(tmp_path / "out")}
    given["model_init_kwargs"] = {"rope_scaling": SCALING}
    dpo = Job(given | {"objective": "dpo", "dataset": str(pairs), "ref_model_name_or_path": str(model)}).trainer()
    assert_same(dpo._axo_ref_model, scaled(model))
    distill = {"objective": "distill", "dataset": str(chat), "teacher_model_name_or_path": str(model)}
    assert_same(Job(given | distill).trainer()._axo_teacher, AutoModelForCausalLM.from_pretrained(model))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ("{atention_dropout: 0.1}", "would ignore atention_dropout"),
        ("{rope_theta: 1e6}", "Put it under rope_parameters"),
        ("{rope_parameters: {factor: 2.0}}", "would ignore rope_parameters.factor"),
        ("{rope_scaling: {type: linear, factor: 2.0, beta_fast: 3}}", "would ignore rope_scaling.beta_fast"),
        ("{rope_parameters: {rope_type: lineer}}", "must be one of"),
        ("{rope_parameters: {rope_type: yarn}}", "factor"),
        ("{max_position_embeddings: many}", "do not suit"),
        ("{num_hidden_layers: 9}", "lacks"),
        ("{intermediate_size: 8}", "do not fit"),
        ("{dtype: bfloat16}", "Set dtype instead"),
        ("{token: s3cr3t-value}", "HF_TOKEN"),
        ("{rope_parameters: {api_key: s3cr3t-value}}", "seems to hold a secret"),
    ],
)
def test_what_is_refused(flags, tmp_path, capsys, kwargs, message):
    assert run(["train", *flags(tmp_path / "out", "--model_init_kwargs", kwargs)]) == 2
    shown = capsys.readouterr().err
    assert message in shown
    assert "s3cr3t" not in shown
    assert not list(tmp_path.rglob("*.json"))


def test_a_setting_that_is_overruled_or_only_in_the_file_is_refused():
    with pytest.raises(ValueError, match="would ignore sliding_window"):
        changed_config(Qwen2Config(use_sliding_window=False), {"sliding_window": 8})
    with pytest.raises(ValueError, match="would ignore rope_interleaved"):
        changed_config(LlamaConfig(rope_interleaved=False), {"rope_interleaved": True})


def test_a_text_config_with_a_rope_for_each_layer_type(tmp_path):
    config = Gemma3Config()
    with pytest.raises(ValueError, match="under text_config"):
        changed_config(config, {"rope_parameters": SCALING})
    with pytest.raises(ValueError, match="full_attention"):
        changed_config(config, {"text_config": {"rope_parameters": SCALING}})
    changed_config(config, {"text_config": {"rope_parameters": {"full_attention": SCALING}}}).save_pretrained(tmp_path)
    before = config.text_config.rope_parameters
    expected = before | {"full_attention": before["full_attention"] | SCALING}
    assert AutoConfig.from_pretrained(tmp_path).text_config.rope_parameters == expected
