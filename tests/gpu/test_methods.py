"""Scalar heads, KTO, online RL, images and the command on a GPU, with no layout chosen, against float64."""

import json

import pytest
import torch

from axo_core import prepare_dataset
from axo_core.cli.entry import run
from tests import reference
from tests.cli.conftest import save_model
from tests.gpu.device import REHEARSES
from tests.heads import cases as heads
from tests.rollouts import agents, online
from tests.sweep.checks import ROWS, expected_gradients
from tests.sweep.families import family_model
from tests.sweep.image_families import image_family
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer, one_step, with_lora
from tests.vision import alone

pytestmark = pytest.mark.cuda
ON_DEVICE = {"use_cpu": REHEARSES}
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


@each("objective", ["reward", "classify", "kto"])
@each_precision
def test_heads(tmp_path, objective, precision, tolerance):
    rows, loss_of, options, parts = heads.task(objective)
    model = with_lora(heads.model_for(objective), task_type="CAUSAL_LM" if objective == "kto" else "SEQ_CLS")
    exact = reference.reference_copy(model)
    expected = reference.gradients(exact, loss_of(exact))
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, **ON_DEVICE, **precision}
    found, _ = one_step(make_trainer(tmp_path, model, rows, trainer_options=parts, **options))
    assert reference.relative_error(found, expected) < tolerance


@each("adapt", [with_lora, lambda model: model])
@each_precision
def test_grpo(tmp_path, adapt, precision, tolerance):
    options = {"max_steps": 2, "grpo_beta": 0.3, "rollout_temperature": 0.8}
    online.assert_exact(tmp_path, adapt(online.policy()), options, tolerance, **ON_DEVICE, **precision)


@each("template", [agents.KEEPING, agents.DROPPING])
@each_precision
def test_distilling_episodes(tmp_path, template, precision, tolerance):
    """Tools, the student's own turns and the fused divergence."""
    model, tokenizer = agents.talker(template=template)
    teacher = tiny_model("mistral", seed=1, vocab_size=len(tokenizer))
    exact = [reference.reference_copy(one) for one in (model, teacher)]
    parts = {"teacher_model": teacher, "reward_funcs": None}
    options = {"objective": "distill", "distill_on_policy": True, **ON_DEVICE, **precision}
    with agents.recorded_turns() as groups:
        found, log = one_step(agents.agent_trainer(tmp_path, (model, tokenizer), agents.ROWS[:2], parts, **options))
    divergences = []
    for context, turn in (turn for group in groups.values() for episode in group.values() for turn in episode):
        q, p = (online.distributions(one, context, turn.token_ids, 1.0) for one in exact)
        divergences.append((q.exp() * (q - p.detach())).sum(1))
    assert reference.relative_error(found, reference.gradients(exact[0], torch.cat(divergences).mean())) < tolerance
    assert log["tools/call_frequency"] > 1


@each("family", ["qwen3_vl", "gemma3", "smolvlm", "llava"])
@each_precision
def test_images(tmp_path, family, precision, tolerance):
    model, processor = image_family(family)
    expected = alone.expected_gradients(model, alone.mean_loss(processor, alone.CHATS))
    options = {"per_device_train_batch_size": 8, "tf32": None if REHEARSES else False, **ON_DEVICE, **precision}
    data, parts = prepare_dataset(alone.RECORDS, processor), {"processing_class": processor}
    found, _ = one_step(make_trainer(tmp_path, model, data, trainer_options=parts, **options))
    assert reference.relative_error(found, expected) < tolerance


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
