"""Scalar heads, KTO, online RL, images and the command on a GPU, with no layout chosen, against float64."""

import json

import pytest
import torch

from axo_core.cli.entry import run
from tests import reference
from tests.cli.conftest import save_model
from tests.gpu import methods
from tests.gpu.device import REHEARSES
from tests.rollouts import agents, online
from tests.sweep.checks import ROWS, expected_gradients
from tests.sweep.families import family_model
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer, one_step, with_lora

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:.*as padded batches")]
ON_DEVICE = {"use_cpu": REHEARSES}
WITH_A_TOWER = {**ON_DEVICE, "tf32": None if REHEARSES else False}  # which convolutions would use
# A rehearsal has little to add to the tests on the CPU, so it takes one case of each path.
PRECISIONS = [pytest.param({}, 1e-4, id="float32"), pytest.param({"bf16": True}, 5e-2, id="bf16")][REHEARSES:]
each_precision = pytest.mark.parametrize(("precision", "tolerance"), PRECISIONS)


def each(name, values):
    return pytest.mark.parametrize(name, values[:1] if REHEARSES else values)


@each("family", ["qwen3", "qwen3_moe", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next", "phi3", "gpt2", "bloom"])
@each_precision
def test_families(tmp_path, family, precision, tolerance):
    layout = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    found, _ = one_step(make_trainer(tmp_path, family_model(family), ROWS, **layout, **ON_DEVICE, **precision))
    assert reference.relative_error(found, expected_gradients(family, family_model)[0]) < tolerance


@pytest.mark.parametrize("objective", ["reward", "classify", "kto"])
@each_precision
def test_heads(tmp_path, objective, precision, tolerance):
    methods.head_is_exact(tmp_path, objective, tolerance, **ON_DEVICE, **precision)


@each("adapt", [with_lora, lambda model: model])
@each_precision
def test_grpo(tmp_path, adapt, precision, tolerance):
    options = {"max_steps": 2, "grpo_beta": 0.3, "rollout_temperature": 0.8}
    online.assert_exact(tmp_path, adapt(online.policy()), options, tolerance, **ON_DEVICE, **precision)


@each_precision
def test_rollout_func(tmp_path, precision, tolerance):
    methods.rollout_func_is_exact(tmp_path, tolerance, **ON_DEVICE, **precision)


@each_precision
def test_a_reward_model_as_the_reward(tmp_path, precision, tolerance):
    methods.reward_model_is_exact(tmp_path, tolerance, **ON_DEVICE, **precision)


@each("template", [agents.DROPPING, agents.KEEPING])
@each_precision
def test_agents(tmp_path, template, precision, tolerance):
    methods.agent_is_exact(tmp_path, template, tolerance, **ON_DEVICE, **precision)


@each("template", [agents.KEEPING, agents.DROPPING])
@each_precision
def test_distilling_episodes(tmp_path, template, precision, tolerance):
    methods.distilled_episodes_are_exact(tmp_path, template, tolerance, **ON_DEVICE, **precision)


@pytest.mark.parametrize("tower", ["none", "all"])
@each("family", ["qwen3_vl", "gemma3", "smolvlm", "llava"])
@each_precision
def test_images(tmp_path, family, tower, precision, tolerance):
    methods.images_are_exact(tmp_path, family, tower, tolerance, **WITH_A_TOWER, **precision)


@each("family", ["qwen3_vl", "gemma3"])
@each_precision
def test_grpo_on_images(tmp_path, family, precision, tolerance):
    methods.grpo_on_images_is_exact(tmp_path, family, tolerance, **WITH_A_TOWER, **precision)


@pytest.mark.skipif(REHEARSES, reason="it caps a GPU's memory")
def test_out_of_memory(tmp_path, caplog):
    """With half the memory that a micro-batch needs, it runs in passes, to the same gradient."""

    def step(**options):
        model = tiny_model(hidden_size=256, intermediate_size=4096, num_hidden_layers=8, max_position_embeddings=1024)
        trainer = make_trainer(tmp_path, model, token_rows([1024] * 32), per_device_train_batch_size=32, **options)
        return {name: x.cpu() for name, x in one_step(trainer)[0].items()}

    torch.cuda.reset_peak_memory_stats()
    expected = step(**ON_DEVICE)
    share = torch.cuda.max_memory_allocated() / torch.cuda.get_device_properties().total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(share / 2)
    try:
        found = step(**ON_DEVICE, auto_find_batch_size=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "starts again with max_tokens_per_pass" in caplog.text
    assert reference.relative_error(found, expected) < 1e-4


@each("flags", [["--use_peft"], []])
def test_command(tmp_path, flags, capsys):
    """It learns an answer by heart, and gives it back."""
    base = save_model(tmp_path / "base", hidden_size=128, intermediate_size=256)
    data, output = tmp_path / "chat.jsonl", tmp_path / "run"
    data.write_text((json.dumps({"question": "Name a colour.", "answer": "Teal"}) + "\n") * 8)
    given = ["--model_name_or_path", base, "--dataset", data, "--output_dir", output, "--learning_rate", 1e-2]
    assert run(["train", *map(str, given), "--max_steps", "40", *flags]) == 0
    assert run(["eval", str(output), "--eval_dataset", str(data)]) == 0
    capsys.readouterr()
    assert run(["chat", str(output), "--prompt", "Name a colour."]) == 0
    assert capsys.readouterr().out.strip() == "Teal"
