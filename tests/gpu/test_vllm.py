"""GRPO with vLLM in the training process. It must follow weights that change a great deal in each step."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from transformers import AutoModelForCausalLM

from tests.gpu.device import REHEARSES
from tests.rollouts import vllm_stand_in
from tests.rollouts.online import online_trainer, policy
from tests.tiny import tiny_tokenizer
from tests.training import with_lora

pytestmark = pytest.mark.cuda
SIZES = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.03}


def assert_follows(folder):
    policy(**SIZES, dtype="bfloat16").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    model = with_lora(AutoModelForCausalLM.from_pretrained(folder), init_lora_weights=True)
    options = {"use_vllm": True, "use_cpu": REHEARSES, "bf16": True, "optim": "adamw_torch", "learning_rate": 0.01}
    trainer = online_trainer(folder / "run", model, max_steps=4, max_seq_length=128, **options)
    trainer.train()
    gaps = [entry["sampling/gap"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(gaps) == 4
    assert max(gaps) < 0.1, gaps


def assert_a_stand_in_follows(folder):
    vllm_stand_in.install()
    vllm_stand_in.LLM.model = vllm_stand_in.Model(policy(seed=1, **SIZES))
    assert_follows(folder)


def test_a_stand_in(tmp_path):
    """All but vLLM itself: TRL's adapter sends the device's weights to a sampler on the CPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork" if REHEARSES else "spawn")) as own_process:
        own_process.submit(assert_a_stand_in_follows, tmp_path).result()


@pytest.mark.skipif(REHEARSES, reason="vLLM needs a GPU")
def test_vllm_itself(tmp_path):
    pytest.importorskip("vllm")
    assert_follows(tmp_path)
