"""Configs with images, in both tools' styles, convert and train a step on the weights that the tool would train."""

import base64
import json

import pytest
import yaml

from axo_core import main, prepare_dataset
from axo_core.cli.datasets import DataOptions
from axo_core.cli.entry import run
from axo_core.data.prepare import prepare_mixture
from tests.cli.converting import lost_keys
from tests.sweep.image_families import image_family, picture

TURNS = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Dots."}]},
]
AXOLOTL = """
base_model: model
processor_type: AutoProcessor
skip_prepare_dataset: true
remove_unused_columns: false
sample_packing: false
sequence_len: 8
datasets: [{path: chats.jsonl, type: chat_template}]
"""
LORA = "adapter: lora\nlora_r: 2\nlora_target_modules: "
TRL = "model_name_or_path: model\ndataset_name: {}.jsonl\n"
GRPO = "reward_funcs: [think_format_reward]\nmax_completion_length: 2\nnum_generations: 2\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for part in image_family("qwen3_vl"):
        part.save_pretrained(folder / "model")
    for path in (path for path in (folder / "model").iterdir() if path.suffix in (".json", ".jinja")):
        text = path.read_text().replace("<|image_pad|>", "<|unused|>")
        path.write_text(text.replace("<image_token>", "<|image_pad|>"))  # as Qwen's template spells it
    picture(64, 32).save(folder / "a.png")
    for name, record in (("chats", {"messages": TURNS}), ("prompts", {"prompt": TURNS[:1]})):
        (folder / f"{name}.jsonl").write_text((json.dumps(record | {"images": ["a.png"]}) + "\n") * 4)
    return folder


@pytest.mark.parametrize(
    ("text", "train_vision", "lost"),
    [
        (f"{AXOLOTL}chat_template: qwen2_vl", "all", []),
        (f"{AXOLOTL}chat_template: qwen2_vl\nfreeze_mm_modules: true", None, []),
        (
            f"{AXOLOTL}chat_template: qwen2_vl\n{LORA}'model.language_model.layers.[\\d]+.self_attn.(q|v)_proj'",
            None,
            [],
        ),
        (f"{AXOLOTL}chat_template: qwen2_vl\n{LORA}[q_proj, qkv]", "all", ["lora_target_modules"]),
        (AXOLOTL, "all", ["processor_type"]),
        (TRL.format("chats"), "all", ["dataset"]),
        (TRL.format("prompts") + GRPO + "use_peft: true\nlora_target_modules: [q_proj, v_proj]", None, []),
    ],
    ids=["all", "frozen", "regex", "tower", "own template", "trl sft", "trl grpo"],
)
def test_it_converts_and_trains_a_step(folder, tmp_path, monkeypatch, capsys, text, train_vision, lost):
    monkeypatch.chdir(folder)
    (tmp_path / "config.yaml").write_text(text)
    assert run(["convert", str(tmp_path / "config.yaml")]) == (2 if lost else 0)
    config, notes = capsys.readouterr()
    assert (yaml.safe_load(config).get("train_vision"), lost_keys(notes)) == (train_vision, lost)
    (tmp_path / "ours.yaml").write_text(config)
    quick = ["--max_steps", 1, "--output_dir", tmp_path / "run", "--run_store", "none", "--save_strategy", "no"]
    trainer = main(argv=[tmp_path / "ours.yaml", *quick])
    trains_tower = any("visual" in name and weight.requires_grad for name, weight in trainer.model.named_parameters())
    assert (trainer.state.global_step, trains_tower) == (1, bool(train_vision))
    assert trainer.train_dataset[0]["image_spans"]


@pytest.mark.parametrize("question", ["What?", "<image>What?"])
def test_without_a_placeholder_the_first_image_ends_the_question(folder, convert, capsys, question):
    config, lost = convert(f"{AXOLOTL}chat_template: qwen2_vl\nbase_model: {folder / 'model'}")
    processor, image = image_family("qwen3_vl")[1], str(folder / "a.png")
    answer = {"role": "assistant", "content": "Dots."}
    record = {"messages": [{"role": "user", "content": question}, answer | {"weight": 0}], "images": [image] * 2}
    encoder = DataOptions("given", axolotl_images=config["axolotl_images"]).encoder(processor, None, None)
    (found,) = prepare_mixture([record], encoder, None, 0).whole()
    assert ("only the first image is used" in capsys.readouterr().err, lost) == (True, [])
    parts = [{"type": "text", "text": question}, {"type": "image", "image": image}]
    assert [found] == list(prepare_dataset([{"messages": [{"role": "user", "content": parts}, answer]}], processor))


def test_images_that_the_conversion_did_not_know_of_are_refused(folder, tmp_path, capsys):
    words = ["--model_name_or_path", folder / "model", "--dataset", folder / "chats.jsonl", "--output_dir", tmp_path]
    assert run(["train", *map(str, words), "--trl_tokenization", "{trainer: sft}"]) == 2
    assert "it has images, which trl_tokenization does not read" in capsys.readouterr().err


def test_a_vendors_inline_image_is_an_image(folder):
    data = base64.b64encode((folder / "a.png").read_bytes()).decode()
    blocks = {
        "parts": {"inlineData": {"mimeType": "image/png", "data": data}},
        "content": {"image": {"format": "png", "source": {"bytes": data}}},
    }
    records = [{"messages": TURNS, "images": [str(folder / "a.png")]}]
    for key, block in blocks.items():
        turns = [{"role": "user", key: [block, {"text": "What?"}]}, {"role": "assistant", key: [{"text": "Dots."}]}]
        records.append({"contents" if key == "parts" else "messages": turns})
    plain, gemini, bedrock = prepare_dataset(records, image_family("qwen3_vl")[1])["input_ids"]
    assert plain == gemini == bedrock


@pytest.mark.parametrize(
    ("targets", "trains_tower"), [("qkv", True), ("['.*qkv']", True), ("[all-linear]", True), ("q_proj", False)]
)
def test_a_lone_lora_target_is_read_as_trl_reads_it(folder, convert, targets, trains_tower):
    more = f"dataset_name: {folder / 'prompts.jsonl'}\n{GRPO}use_peft: true\nlora_target_modules: {targets}"
    config, lost = convert(more, "grpo", folder / "model")
    assert (config.get("train_vision"), lost) == (("all", ["lora_target_modules"]) if trains_tower else (None, []))


@pytest.mark.parametrize(("more", "train_on"), [("", None), ("completion_only_loss: false", "all")])
def test_a_prompt_with_images_is_trained_if_trl_trains_it(folder, convert, more, train_on):
    config, lost = convert(f"dataset_name: {folder / 'prompts.jsonl'}\n{more}", "sft", folder / "model")
    assert (config.get("train_on"), lost) == (train_on, ["dataset"])
