"""GRPO with a real vLLM in the training process. It must follow weights that change a great deal in each step."""

import pytest
from transformers import AutoModelForCausalLM

from tests.gpu.device import REHEARSES
from tests.rollouts.online import online_trainer, policy
from tests.tiny import tiny_tokenizer
from tests.training import with_lora

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(REHEARSES, reason="vLLM needs a GPU")]


def train(folder):
    policy(hidden_size=256, intermediate_size=512, initializer_range=0.03, dtype="bfloat16").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    model = with_lora(AutoModelForCausalLM.from_pretrained(folder), init_lora_weights=True)
    options = {"use_vllm": True, "use_cpu": False, "bf16": True, "optim": "adamw_torch", "learning_rate": 0.01}
    trainer = online_trainer(folder / "run", model, max_steps=4, max_seq_length=128, **options)
    trainer.train()
    return [entry["sampling/gap"] for entry in trainer.state.log_history if "loss" in entry]


def test_it_samples_from_the_weights_of_each_step(tmp_path):
    pytest.importorskip("vllm")
    gaps = train(tmp_path)
    assert len(gaps) == 4
    assert max(gaps) < 0.1
