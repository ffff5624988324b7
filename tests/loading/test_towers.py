"""Text trains the language model of a checkpoint with a vision tower, and the result is that checkpoint's kind."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from axo_core import main, prepare_dataset
from axo_core.cli.entry import run
from tests.sweep.families import family_config, family_model
from tests.tiny import tiny_tokenizer

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
FAMILIES = ["gemma3", "qwen3_5", "qwen3_vl", "qwen2_5_vl", "mistral3", "llama4"]
IDS = torch.arange(3, 20)[None]


def save_whole(folder, family):
    config = family_config(family)
    if family.endswith("_vl"):
        config.text_config.rope_parameters = _ROPE
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 32}))
    return model


def is_tower(name):
    return "language_model" not in name and "lm_head" not in name


@pytest.mark.slow_except("qwen3_5-LoRA")
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_loads_in_the_original_class(tmp_path, flags, capsys, family, lora):
    original, out = save_whole(tmp_path / "base", family), tmp_path / "run"
    trainer = main(argv=flags(out, "--weight_decay", 0.5, "--use_peft", lora, model=tmp_path / "base"))
    assert "The vision or audio tower is frozen." in capsys.readouterr().err
    optimized = {id(p) for group in trainer.optimizer.param_groups for p in group["params"]}
    assert not any(is_tower(name) for name, p in trainer.model.named_parameters() if id(p) in optimized)
    if lora:
        adapted = PeftModel.from_pretrained(type(original).from_pretrained(tmp_path / "base"), out)
        assert run(["merge", str(out), str(tmp_path / "merged")]) == 0
        out = tmp_path / "merged"
    result, report = type(original).from_pretrained(out, output_loading_info=True)
    assert [*report["missing_keys"], *report["unexpected_keys"]] == []
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"size": 32}
    tower = {name: x for name, x in original.state_dict().items() if is_tower(name)}
    assert tower
    assert all(torch.equal(result.state_dict()[name], x) for name, x in tower.items())
    logits = result(input_ids=IDS).logits
    assert (logits - original(input_ids=IDS).logits).abs().max() > 1e-2
    torch.testing.assert_close(
        logits, (adapted if lora else trainer.model.eval())(input_ids=IDS).logits, atol=1e-4, rtol=0
    )


@pytest.mark.slow_except("more1")
@pytest.mark.parametrize("more", [(), ("--use_peft",), ("--use_peft", "--lora_target_modules", "q_proj", "v_proj")])
def test_such_a_run_resumes(tmp_path, flags, more):
    save_whole(tmp_path / "base", "gemma3")
    words = flags(tmp_path / "run", "--save_steps", 2, *more, model=tmp_path / "base")
    unbroken = main(argv=words).model
    resumed = main(argv=[*words, "--resume_from_checkpoint", str(tmp_path / "run" / "checkpoint-2")]).model
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert not any(is_tower(name) for name, p in resumed.named_parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("qwen3_moe", "The experts are adapted."),
        ("llama4_text", "The experts are not adapted"),
        ("phimoe", "The experts are"),
        ("nemotron_h", "The experts are"),
        ("falcon_h1", "with LoRA."),
    ],
)
def test_use_peft_alone(tmp_path, flags, capsys, caplog, family, said):
    family_model(family).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    trainer = main(argv=flags(tmp_path / "run", "--use_peft", model=tmp_path / "base"))
    assert said in (shown := capsys.readouterr().err)
    assert all(p.any() for name, p in trainer.model.named_parameters() if "lora_B" in name)
    gave_way = trainer.model.peft_config["default"].lora_dropout == 0
    assert caplog.text.count("lora_dropout is 0 and not 0.05") == gave_way == ("experts are adapted" in shown)


def test_a_chosen_dropout_does_not_give_way(tmp_path, flags, capsys):
    family_model("qwen3_moe").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert run(["train", *flags(tmp_path / "run", "--use_peft", "--lora_dropout", 0.05, model=tmp_path)]) == 2
    assert "LoRA on fused experts cannot have dropout" in capsys.readouterr().err


def test_images_are_refused():
    with pytest.raises(ValueError, match="row 0: <image> stands for an item of the column 'image_path'"):
        prepare_dataset([{"prompt": "<image>Who?", "completion": "Me.", "image_path": "a.jpg"}], tiny_tokenizer())
    with pytest.raises(ValueError, match="row 0: the column 'images' would be left out"):
        prepare_dataset([{"prompt": "<image>Who?", "completion": "Me.", "images": ["a.jpg"]}], tiny_tokenizer())
    assert (
        len(prepare_dataset([{"prompt": "<image>?", "completion": "An SVG tag.", "images": []}], tiny_tokenizer())) == 1
    )
