"""The count of a device's memory, and the estimate of `axo pack` against the count of real training runs."""

import gc
import json
import re
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig

from axo_core.cli import dry_run, pack_memory
from axo_core.cli.entry import run
from axo_core.cli.job import Job
from axo_core.cli.pack_memory import GIB, Estimate, Footprint, Question
from axo_core.emulator import device
from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.emulator.cases import emulated
from tests.tiny import tiny_tokenizer, token_rows

SIZES = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 1024, "dtype": "bfloat16"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
RUNS = {
    "dense with LoRA": ("dense", {"use_peft": True}),
    "dense": ("dense", {"gradient_accumulation_steps": 2}),
    "MoE with LoRA": ("moe", {"use_peft": True}),
    "MoE": ("moe", {}),
    "offloaded": ("dense", {"use_peft": True, "activation_offloading": True}),
}
PASS, LONGEST = 512, 128


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Of each run. Its passes have up to 512 tokens, in samples of uneven lengths with untrained prompts."""
    folder = tmp_path_factory.mktemp("memory")
    save_model(folder / "dense", **SIZES)
    save_model(folder / "moe", "qwen3_moe", **SIZES, **EXPERTS)
    rows = token_rows([LONGEST, 97, 60, 115, 33, 79] * 4)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    layout = {"sample_packing": True, "max_seq_length": LONGEST, "per_device_train_batch_size": PASS // LONGEST}
    common = {"dataset": [str(folder / "rows.jsonl")], "bf16": True, "max_steps": 2, "progress": "none", **layout}
    return {
        name: {**common, "model_name_or_path": str(folder / model), "output_dir": str(folder / name), **more}
        for name, (model, more) in RUNS.items()
    }


def check_the_count(memory):
    values = torch.zeros(256, device="emu")
    views = [values[:10], values.view(16, 16).T, values.add_(1)]
    assert (memory.live, len(views)) == (1024, 3)
    assert (values * 2).sum().item() == 512
    assert (memory.live, memory.peak) == (1024, 2048 + 4)


def count_real_runs(settings):
    with emulated() as memory:
        check_the_count(memory)
        return {name: count_real_run(given, memory) for name, given in settings.items()}


def count_real_run(given, memory):
    """Its peak, and the bytes of its weights."""
    gc.collect()
    before, job = memory.live, Job(given | {"save_strategy": "no", "run_store": None})
    device.place(job.args)
    memory.reset_peak()
    # The library of Hub kernels knows only real devices.
    with mock.patch("transformers.modeling_utils.kernelize"):
        trainer = job.trainer()
        trainer.train()
    return memory.peak - before, sum(weight.nbytes for weight in trainer.model.parameters())


def estimate_runs(settings, folder):
    parts, found = dry_run.install_device(), {}
    for name, given in settings.items():
        accumulates = given.get("gradient_accumulation_steps", 1) > 1
        found[name] = dry_run.DryRun(given, *parts, folder).footprint(PASS, LONGEST, accumulates)

    other = settings["dense"]["model_name_or_path"]
    for name, more in (("dpo", {"optim": "paged_adamw_8bit"}), ("distill", {"teacher_model_name_or_path": other})):
        given = settings["dense"] | {"objective": name} | more
        found[name] = dry_run.DryRun(given, *parts, folder).footprint(PASS, LONGEST, True)
    for name, more in (("kto", {"kto_beta": 0.2, "ref_model_name_or_path": other}), ("classify", {})):
        given = settings["dense"] | {"objective": name} | more
        found[name] = dry_run.DryRun(given, *parts, folder).footprint(PASS, LONGEST, True)

    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    LlamaConfig(**shape, num_hidden_layers=2, dtype="bfloat16").save_pretrained(folder / "wide")
    tiny_tokenizer().save_pretrained(folder / "wide")
    wide = dry_run.DryRun(settings["offloaded"] | {"model_name_or_path": str(folder / "wide")}, *parts, folder)
    shorter, longer = (wide.footprint(tokens, tokens, False).activations for tokens in (20480, 32768))
    return found, (longer - shorter) / (32768 - 20480)


@pytest.fixture(scope="module")
def counted(settings):
    return fork(count_real_runs, settings)[0]


@pytest.fixture(scope="module")
def estimated(settings, tmp_path_factory):
    return fork(estimate_runs, settings, tmp_path_factory.mktemp("dry"))[0]


@pytest.mark.slow_except("dense with LoRA", "offloaded")
@pytest.mark.parametrize("name", RUNS)
def test_the_estimate_is_within_15_percent_of_a_real_run(counted, estimated, name):
    (peak, weights), footprint = counted[name], estimated[0][name]
    assert sum(footprint) == pytest.approx(peak, rel=0.15)
    assert footprint.activations == pytest.approx(peak - weights - footprint.optimizer, rel=0.15)
    assert footprint.weights == weights


def test_a_teacher_counts_in_bfloat16_and_a_reference_without_a_model_does_not(estimated):
    dense, dpo, distill = (estimated[0][name] for name in ("dense", "dpo", "distill"))
    assert (dpo.weights, distill.weights) == (dense.weights, dense.weights * 3 // 2)
    assert dpo.activations == pytest.approx(dense.activations, rel=0.15)


def test_a_reference_model_counts_and_a_scalar_head_has_no_output_layer(estimated):
    dense, kto, classify = (estimated[0][name] for name in ("dense", "kto", "classify"))
    assert kto.weights == dense.weights * 3 // 2
    assert classify.weights == dense.weights - 4 * (SIZES["vocab_size"] - 2) * SIZES["hidden_size"]
    assert 0 < classify.activations < dense.activations


def test_at_the_width_of_llama_8b_an_offloaded_token_takes_at_most_110_kb(estimated):
    assert 50_000 < estimated[1] <= 110_000


def test_the_limit_fits_every_shorter_pass_too():
    def peak(tokens):
        return 1000 + tokens * (10 if tokens <= 16384 else 3)  # a longer row is tiled

    limits = [dry_run.most_tokens(peak, room) for room in (1500, 31_000, 150_000, 1_501_000)]
    assert limits == [0, 2976, 14880, 500_000]


def test_the_report_says_what_to_do():
    asked = Question({"fsdp": True}, 8000, 2000, accumulates=False, ranks=1, room=9 * GIB)

    def said(activations, most):
        return pack_memory.report(asked, Estimate(Footprint(4 * GIB, GIB, activations * GIB), most), 10)

    assert "8,000 tokens: 8.0 GiB\n  weights 4.0, gradients and optimizer 1.0, activations 3.0" in said(3, 9000)
    assert "That fits 10 GiB" in said(3, 9000)
    assert re.search(r"does not fit 10 GiB.*max_tokens_per_pass: 4000\n.*With fsdp, each", said(8, 4000))
    assert "the longest sample has 2,000" in said(20, 1600)
    assert "Nor does any pass" in said(20, 0)


def test_axo_pack_names_a_limit_without_the_weights(settings, counted, tmp_path, capsys):
    """The device is one that the real run's peak just fits, so the limit is about that run's pass."""
    model = save_model(tmp_path / "model", **SIZES)
    (model / "model.safetensors").unlink()
    (tmp_path / "run.yaml").write_text(json.dumps(settings["dense"] | {"model_name_or_path": str(model)}))
    assert run(["pack", str(tmp_path / "run.yaml"), "--device_memory", f"{counted['dense'][0] / GIB / 0.9:f}"]) == 0
    output = capsys.readouterr().out
    assert f"the largest pass of {PASS} tokens" in output
    assert int(re.search(r"max_tokens_per_pass: (\d+)", output)[1]) == pytest.approx(PASS, rel=0.25)
