"""Whole runs on images: the commands, several ranks, and a run that is killed."""

import json
import multiprocessing
import os
import runpy
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from axo_core import main
from axo_core.cli.entry import run
from tests.checkpoint import jobs
from tests.paths import ROOT
from tests.sweep.image_families import image_family
from tests.vision import two_ranks
from tests.vision.alone import OTHER, TALL, WIDE, inputs_of, mean_loss, said, user

IMAGES = {"wide.png": WIDE, "tall.png": TALL, "other.png": OTHER}
ROWS = [{"question": "Hello?", "answer": "Hi."}]
ROWS += [{"question": question, "answer": name[:4], "image": name} for name in IMAGES for question in ("A?", "B?")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    for family in ("smolvlm", "qwen3_vl", "mistral3", "minicpmv4_6"):
        for part in image_family(family):
            part.save_pretrained(folder / family)
    for name, image in IMAGES.items():
        image.save(folder / name)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return folder


def flags(folder, out, *more, family="smolvlm"):
    words = ["--model_name_or_path", folder / family, "--dataset", folder / "rows.jsonl", "--output_dir", out]
    return [*map(str, [*words, "--max_steps", 4, "--per_device_train_batch_size", 2, "--learning_rate", 1e-2, *more])]


def test_train_eval_merge_and_chat(folder, tmp_path, capsys):
    out, merged = tmp_path / "run", tmp_path / "merged"
    more = ["--use_peft", "--train_vision", "projector", "--processor_kwargs", "{do_image_splitting: false}"]
    main(argv=flags(folder, out, *more, "--eval_dataset", folder / "rows.jsonl"))
    assert "Layout: each micro-batch in one row" in capsys.readouterr().err
    assert run(["merge", str(out), str(merged)]) == 0
    model, processor = AutoModelForImageTextToText.from_pretrained(merged), AutoProcessor.from_pretrained(merged)
    assert processor.image_processor.do_image_splitting is False
    before = image_family("smolvlm")[0].state_dict()
    changed = {name.split(".")[1] for name, x in model.state_dict().items() if not torch.equal(x, before[name])}
    assert changed == {"connector", "text_model"}

    questions = ([*([IMAGES[row["image"]]] if "image" in row else []), row["question"]] for row in ROWS)
    chats = [[user(*question), said(row["answer"])] for question, row in zip(questions, ROWS, strict=True)]
    capsys.readouterr()
    assert run(["eval", str(out), "--json"]) == 0
    expected = mean_loss(processor, chats)(model).item()
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(expected, rel=1e-4)

    inputs = inputs_of(processor, [user(TALL, WIDE, "A?")], asks=True)
    reply = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    images = ["--image", str(folder / "tall.png"), "--image", str(folder / "wide.png")]
    assert run(["chat", str(out), *images, "--prompt", "A?", "--temperature", "0", "--max_new_tokens", "6"]) == 0
    assert capsys.readouterr().out.strip() == processor.decode(reply, skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["mistral3", "minicpmv4_6"])
def test_a_processor_that_transformers_loads_only_with_torchvision(folder, tmp_path, family):
    processor = main(argv=flags(folder, tmp_path, "--max_steps", 1, family=family)).processing_class
    saved = json.loads((tmp_path / "processor_config.json").read_text())
    assert saved["processor_class"] == PROCESSOR_MAPPING_NAMES[family]
    chat = [user(TALL, "A?")]
    torch.testing.assert_close(inputs_of(processor, chat), inputs_of(image_family(family)[1], chat))


def test_keeping_the_column_of_images_does_not_leave_them_out(folder, tmp_path):
    (folder / "kept.jsonl").write_text("\n".join(map(json.dumps, ROWS[1:])))
    words = flags(folder, tmp_path, "--sample_packing", "--keep_together", "image", "--max_seq_length", 256)
    trainer = main(argv=[word.replace("rows.jsonl", "kept.jsonl") for word in words])
    assert all(trainer.train_dataset["image_spans"])


def test_pack_counts_and_shows_the_images(folder, capsys):
    assert (
        run(["pack", str(folder / "rows.jsonl"), "--model_name_or_path", str(folder / "qwen3_vl"), "--show", "2"]) == 0
    )
    shown = capsys.readouterr().out
    assert "Images: 6 (3 distinct), of 6 to 8 tokens each. They take 44 tokens" in shown
    assert f"([image 1: 8 tokens, {folder / 'wide.png'}])A?" in shown


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--processor_kwargs", "{max_pixel: 4}"], "processor_kwargs sets max_pixel, which"),
        (["--ignore_keys", "image", "--train_vision", "all"], "train_vision would have no effect"),
        (["--streaming"], "images cannot be streamed"),
    ],
)
def test_mistakes_in_the_settings(folder, tmp_path, capsys, more, message):
    assert run(["train", *flags(folder, tmp_path, *more)]) == 2
    assert message in capsys.readouterr().err


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_run_resumes_bit_for_bit(folder, tmp_path):
    more = ["--use_peft", "--train_vision", "all", "--save_steps", 2, "--resume_from_checkpoint", "auto"]
    more += ["--sample_packing", "--tree_packing", "--max_seq_length", 48, "--progress", "none"]
    unbroken, killed = (flags(folder, tmp_path / name, *more, family="qwen3_vl") for name in ("unbroken", "killed"))
    main(argv=unbroken)
    job = multiprocessing.get_context("fork").Process(target=main, kwargs={"argv": killed, "callbacks": [Kill()]})
    job.start()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    assert (tmp_path / "killed" / "checkpoint-2").is_dir()
    main(argv=killed)
    expected, found = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("unbroken", "killed"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert any(weight.any() for name, weight in found.items() if "visual.blocks" in name and "lora_B" in name)
    assert any("deepstack_merger_list" in name and "lora" not in name for name in found)


@pytest.mark.slow_cases("zero")
@pytest.mark.parametrize("engines", ["ddp", "fsdp2", "zero"])
def test_two_ranks_equal_each_sample_alone(tmp_path, engines):
    jobs.fork(jobs.script, two_ranks.__file__, tmp_path, engines, ranks=2)
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert {name: error for name, error in errors.items() if not error < 1e-5} == {}
    assert errors.keys() == two_ranks.cases_of(engines).keys() != set()


def test_the_chart_example(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def script(*words):
        monkeypatch.setattr("sys.argv", ["charts.py", *map(str, words)])
        runpy.run_path(str(ROOT / "examples" / "charts.py"), run_name="__main__")

    script("draw", "--train", 4, "--test", 1)
    tiny = ["--model_name_or_path", folder / "smolvlm", "--processor_kwargs", "{do_image_splitting: false}"]
    trainer = main(argv=[ROOT / "examples" / "charts.yaml", *tiny, "--learning_rate", 1e-2, "--max_steps", 4])
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert losses[-1] < losses[0]
    assert run(["merge", "outputs/charts-lora", "merged"]) == 0
    script("score", "merged")
    assert "of 4 answers are exactly right" in capsys.readouterr().out
