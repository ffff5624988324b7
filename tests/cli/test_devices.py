"""The command's precision, and how it loads and waits on several ranks. GPUs are described here, not used."""

import json
import time
from datetime import timedelta

import pytest
import torch
from safetensors.torch import load_file

from axo_core import AxolotlTrainer, main
from axo_core.cli import datasets as data_sets
from axo_core.cli.entry import run
from axo_core.loading.model import weight_dtype
from axo_core.loading.options import ModelOptions
from axo_core.loading.precision import default_precision
from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.parallel.engines import EXAMPLES, engine

BF16, FP16 = {"bf16": True}, {"fp16": True}


@pytest.fixture
def gpu(monkeypatch):
    def describe(native):
        monkeypatch.setattr("torch.cuda.is_available", lambda: True)
        monkeypatch.setattr(
            "torch.cuda.is_bf16_supported", lambda including_emulation=True: native or including_emulation
        )

    return describe


@pytest.mark.parametrize(
    ("given", "launcher", "ampere", "t4"),
    [
        ({}, None, BF16, FP16),
        ({}, "no", BF16, FP16),
        ({}, "fp16", FP16, FP16),
        ({"bf16": False}, "no", {}, {}),
        ({"fp16": False}, None, BF16, {}),
        ({"dtype": "float32"}, None, {}, {}),
        ({"deepspeed": str(EXAMPLES / "zero2.json")}, None, BF16, FP16),
        ({"deepspeed": {"bf16": {"enabled": "auto"}}}, "no", BF16, FP16),
        ({"deepspeed": {"bf16": {"enabled": False}}}, None, {}, {}),
        ({"deepspeed": {"fp16": {"enabled": True}}}, None, FP16, FP16),
    ],
)
def test_the_default_precision(gpu, monkeypatch, given, launcher, ampere, t4):
    if launcher:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    for native, expected in ((True, ampere), (False, t4)):
        gpu(native)
        assert default_precision(given) == expected


@pytest.mark.parametrize(("mixed", "expected"), [(True, torch.float16), (False, torch.float32)])
def test_a_frozen_base_is_not_left_in_emulated_bfloat16(gpu, mixed, expected):
    gpu(native=False)
    assert weight_dtype(ModelOptions("m", use_peft=True), torch.bfloat16, "cuda", mixed=mixed) == expected


@pytest.mark.parametrize(
    ("more", "line"),
    [
        ([], "Precision: float32 trained weights, no mixed precision."),
        (
            ["--use_peft", "--dtype", "bfloat16", "--bf16"],
            "Precision: float32 trained weights, bfloat16 frozen weights, computing in bfloat16.",
        ),
    ],
)
def test_a_run_states_its_precision(flags, tmp_path, capsys, more, line):
    main(argv=flags(tmp_path, "--max_steps", 1, *more))
    assert line in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", [("--fsdp_config", '{"version": 2}'), ("--fsdp_version", 2), ("--offload_params", "true")]
)
def test_fsdp_settings_without_fsdp_are_an_error(flags, tmp_path, capsys, words):
    assert run(["train", *flags(tmp_path, *words)]) == 2
    assert "fsdp=True" in (errors := capsys.readouterr().err) or "fsdp: true" in errors


def train_sharded(words, folder):
    """For each way of loading, whether this rank's model had weights when the trainer got it."""
    had, check = {}, AxolotlTrainer._check_setup
    for way, config in (("default", {}), ("every rank", {"cpu_ram_efficient_loading": False})):

        def look(trainer, way=way):
            had[way] = not all(p.is_meta for p in trainer.model.parameters())
            check(trainer)

        AxolotlTrainer._check_setup = look
        with engine("fsdp2") as settings:
            config = json.dumps(settings["fsdp_config"] | config)
            main(argv=[*words, "--fsdp", "--fsdp_config", config, "--output_dir", folder / way])
    return had


@pytest.mark.slow_except("llama-True-more0-False")
@pytest.mark.parametrize(
    ("family", "tied", "more", "loads"),
    [
        ("llama", True, ["--added_tokens", *["uv", "wx", "yz", "ab", "cd", "ef", "gh"]], False),
        ("mixtral", False, ["--bf16", "--eval_fraction", 0.3, "--eval_on_start"], False),
        ("llama", True, ["--use_peft"], False),
        ("llama", False, ["--use_peft", "--added_tokens", "ok"], False),
        ("llama", True, ["--use_peft", "--added_tokens", "ok"], True),
    ],
)
def test_under_fsdp_one_rank_loads_the_weights_to_the_same_result(flags, tmp_path, family, tied, more, loads):
    base = save_model(tmp_path / "base", family, tie_word_embeddings=tied)
    words = flags("", "--max_steps", 2, "--save_strategy", "no", *more, model=base)
    first, second = fork(train_sharded, words, tmp_path, ranks=2)
    assert (first, second) == ({"default": True, "every rank": True}, {"default": loads, "every rank": True})
    results = [load_file(next((tmp_path / way).glob("*model.safetensors"))) for way in first]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def prepare_slowly(words):
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=4))
    prepare = data_sets.prepare_mixture

    def slow(*args, **kwargs):
        time.sleep(0 if torch.distributed.get_rank() else 6)
        return prepare(*args, **kwargs)

    data_sets.prepare_mixture = slow
    return main(argv=words).state.global_step


def test_ranks_wait_for_data_beyond_the_collectives_timeout(flags, tmp_path):
    assert fork(prepare_slowly, flags(tmp_path, "--max_steps", 1, "--run_store", "none"), ranks=2) == [1, 1]
