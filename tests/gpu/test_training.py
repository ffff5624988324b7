"""Training on a GPU, against each sequence alone in float64. Each function is one path of gpu/check.py."""

import gc
import socket
import warnings
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from axo_core import AxolotlTrainer
from axo_core.attention import first_use
from axo_core.attention.cuda import FLASH
from axo_core.model.patches.attention_hooks import AttentionHooks
from axo_core.parallel import collectives
from axo_kernels import backends
from tests import reference
from tests.checkpoint.runs import At, assert_continues, axolotl_trainer, train
from tests.gpu.device import DEVICE, REHEARSES, host_syncs
from tests.parallel.engines import in_use
from tests.tasks import ROWS, TASKS, split_between
from tests.tiny import tiny_model, token_rows
from tests.trainer.test_precision_and_compile import Emulating
from tests.training import make_trainer, one_step, with_lora

pytestmark = pytest.mark.cuda
ON_DEVICE = {"use_cpu": REHEARSES, "sample_packing": True, "max_seq_length": 32}
wide = partial(tiny_model, hidden_size=128, intermediate_size=256, initializer_range=0.05)
MODELS = {
    "llama": wide,
    "lora": lambda: with_lora(wide()),
    "window": partial(wide, "mistral"),
    "hybrid": partial(wide, "lfm2", layer_types=["conv", "full_attention"]),
}
CASES = [*((task, "llama") for task in TASKS), ("dpo", "lora"), ("trees", "window"), ("orpo", "hybrid")]
each_case = pytest.mark.parametrize(("task", "kind"), CASES)


def error(folder, task, model, place=lambda model: model, **options):
    rows, objective, keyword, formula = TASKS[task]
    alone, other = reference.reference_copy(model), keyword and wide(seed=1)
    expected = reference.gradients(alone, formula(alone, other and reference.reference_copy(other), rows))
    options = {**ON_DEVICE, **objective, "gradient_accumulation_steps": 4, **options}
    trainer = make_trainer(folder, place(model), rows, trainer_options=keyword and {keyword: other}, **options)
    if (scaler := trainer.accelerator.scaler) is not None:
        scaler._init_scale = 256.0  # the usual start overflows by design, and the step would be skipped
    return reference.relative_error(one_step(trainer)[0], expected)


def assert_fast_paths(folder, task, kind, tolerance, **options):
    """A fallback warns, which is an error here. This also shows that no kernel was passed over in silence."""
    checks = [backends._checked_soft if task == "distill" else backends._checked_triton, backends._checked_elementwise]
    for each in checks:
        each.cache_clear()
    first_use.faults.clear()
    assert error(folder, task, MODELS[kind](), **options) < tolerance
    used = [each.cache_info().currsize > 0 for each in checks] + [FLASH.name in {case[0] for case in first_use.faults}]
    assert used == [not REHEARSES] * 3


@each_case
def test_bf16(tmp_path, task, kind):
    assert_fast_paths(tmp_path, task, kind, 4e-2, bf16=True, activation_checkpointing=kind != "llama")


@each_case
def test_fp16(tmp_path, task, kind):
    assert_fast_paths(tmp_path, task, kind, 1e-2, fp16=True)


@each_case
def test_float32(tmp_path, task, kind):
    assert error(tmp_path, task, MODELS[kind](), tf32=None if REHEARSES else False) < 1e-4


@pytest.mark.parametrize("limit", [None, 20], ids=["one pass", "passes"])
@each_case
def test_default_layout(tmp_path, task, kind, limit):
    """The model gets the micro-batch as one row, or as one for each pass."""
    rows_in_calls, begin = [], AttentionHooks._begin

    def recording(hooks, model, segments, shape, kwargs):
        if torch.is_grad_enabled():
            rows_in_calls.append(shape[0])
        return begin(hooks, model, segments, shape, kwargs)

    layout = {"sample_packing": False, "tree_packing": False, "per_device_train_batch_size": 4}
    with mock.patch.object(AttentionHooks, "_begin", recording):
        assert_fast_paths(tmp_path, task, kind, 4e-2, bf16=True, max_tokens_per_pass=limit, **layout)
    assert set(rows_in_calls) == {1}
    assert (len(rows_in_calls) > 1) == bool(limit)


@pytest.mark.parametrize("task", ["sft", "orpo"])
def test_torch_compile(tmp_path, task):
    assert error(tmp_path, task, wide(), bf16=True, torch_compile=True) < 4e-2


@pytest.mark.parametrize("task", ["sft", "orpo"])
def test_float8(tmp_path, task):
    is_real = not REHEARSES and torch.cuda.get_device_capability() >= (8, 9)
    assert 3e-2 < error(tmp_path, task, wide(), fp8=True, cls=AxolotlTrainer if is_real else Emulating) < 0.3


@pytest.mark.parametrize("task", ["sft", "trees", "dpo"])
def test_flash_attention(tmp_path, task):
    first_use.faults.clear()
    model = wide(attn_implementation="sdpa" if REHEARSES else "flash_attention_2")
    assert error(tmp_path, task, model, bf16=True) < 4e-2
    checked = {case[0] for case in first_use.faults}
    assert REHEARSES or (FLASH.name if task != "sft" else "flash_attention_2") in checked


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_offload(tmp_path, task):
    assert error(tmp_path, task, MODELS["lora"](), bf16=True, activation_offloading=True) < 4e-2
    if task == "sft" and not REHEARSES:
        kept, offloaded = (peak_memory(tmp_path, offloads) for offloads in (False, True))
        assert kept - offloaded > 0.7 * 16 * 8192 * 128 * 4  # each layer's input


def peak_memory(folder, offloads):
    options = {**ON_DEVICE, "max_seq_length": 8192, "activation_checkpointing": True, "activation_offloading": offloads}
    trainer = make_trainer(folder, with_lora(wide(num_hidden_layers=16)), token_rows([8192]), **options)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("task", ["sft", "dpo", "distill"])
def test_split_model(tmp_path, task):
    """With one GPU in sight, both halves lie on it, and only accelerate's hooks are tried."""
    first, second = ("cpu", "cpu") if REHEARSES else (0, torch.cuda.device_count() - 1)
    place = partial(split_between, first=first, second=second)
    assert error(tmp_path, task, wide(), place, bf16=True, fused_layers=True) < 4e-2


def test_qlora(tmp_path):
    wide().save_pretrained(tmp_path / "base")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)

    def gradient(fused):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config, device_map=DEVICE)
        options = {**ON_DEVICE, "gradient_accumulation_steps": 4, "bf16": True, "fused_layers": fused}
        return {
            name: x.cpu() for name, x in one_step(make_trainer(tmp_path, with_lora(base), ROWS, **options))[0].items()
        }

    assert reference.relative_error(gradient(True), gradient(False)) < 4e-2


@pytest.mark.parametrize("task", ["sft", "trees", "dpo", "distill"])
def test_host(tmp_path, task):
    """At most two syncs of ours in a step that does not log, and a bad label is an error and not a device assert."""
    rows, objective, keyword, _ = TASKS[task]
    options = {**ON_DEVICE, **objective, "bf16": True, "max_steps": 4, "logging_steps": 50}
    with warnings.catch_warnings(record=True) as caught, ExitStack() as step:
        warnings.filterwarnings("always", ".*synchronizing")
        parts = {"callbacks": [At(3, lambda: step.enter_context(host_syncs("warn"))), At(4, step.close)]}
        parts |= {keyword: wide(seed=1)} if task == "distill" else {}
        trainer = make_trainer(tmp_path, MODELS["lora"](), rows * 9, trainer_options=parts, **options)
        trainer.train()
    ours = [(each.filename, each.lineno) for each in caught if "synchronizing" in str(each.message)]
    assert len([place for place in ours if "/axo_" in place[0]]) <= 2, ours
    with pytest.raises(ValueError, match="is 1000000, but the head has"):
        make_trainer(tmp_path, wide(), [{"input_ids": [3, 4, 5], "labels": [-100, 4, 10**6]}], **ON_DEVICE).train()


@pytest.fixture
def _deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_deterministic")
def test_generators(tmp_path):
    """Dropout draws from the device's generator, and a subclass from one of its own."""

    def run(folder, checkpoint=None):
        trainer, generator = axolotl_trainer(folder, use_cpu=REHEARSES, max_steps=4), torch.Generator(DEVICE)
        trainer.register_generator("noise", generator.manual_seed(0))
        trainer.add_callback(At(1, lambda: torch.rand(3, generator=generator, device=DEVICE)))
        return train(trainer, checkpoint), generator.get_state()

    (unbroken, state), (resumed, restored) = run(tmp_path), run(tmp_path / "again", str(tmp_path / "checkpoint-2"))
    assert_continues(resumed, unbroken, after=2)
    assert restored.equal(state)


@pytest.fixture
def _one_rank(monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "RANK": 0, "LOCAL_RANK": 0}
    for name, value in {**place, "WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, str(value))
    AcceleratorState._reset_state(reset_partial_state=True)
    dist.init_process_group("gloo" if REHEARSES else "nccl")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("engine", ["ddp"] if REHEARSES else ["ddp", "fsdp2"])
def test_nccl(tmp_path, engine):
    for collective in (collectives.all_to_all, collectives.all_gather, collectives.all_sum, collectives.shared_sum):
        x = torch.arange(6.0, device=DEVICE).view(1, 6).requires_grad_()
        (found := collective(x, dist.group.WORLD)).backward(2 * x.detach())
        assert found.equal(x)
        assert x.grad.equal(2 * x)
    options = {"fsdp": True, "fsdp_config": {"version": 2}} if engine == "fsdp2" else {}
    run = partial(axolotl_trainer, use_cpu=REHEARSES, max_steps=3, **options)
    unbroken = train(trainer := run(tmp_path))
    assert in_use(trainer) == engine
    resumed = train(run(tmp_path / "again"), str(tmp_path / "checkpoint-2"))
    assert resumed.logs[3]["loss"] == pytest.approx(unbroken.logs[3]["loss"], rel=1e-4)
