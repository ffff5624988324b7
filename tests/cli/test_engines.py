"""Under ZeRO-3 and FSDP a model is loaded, resized and saved in parts, and must come out as from one process."""

import json

import pytest
import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM

from axo_core import AxolotlTrainer, main
from axo_core.cli.entry import run
from tests import reference
from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.parallel.engines import engine, in_use
from tests.tiny import tiny_model, token_rows
from tests.training import make_trainer

IDS = torch.arange(3, 40)[None]
TASKS = {"full": [], "lora": ["--use_peft", "--lora_dropout", "0", "--added_tokens", "ok"]}


def train_all(folder, commands):
    used = []
    for name in ("zero3", "fsdp2"):
        for task, words in commands.items():
            with engine(name) as settings:
                # Left to itself, neither engine would write a model with these settings.
                if name == "zero3":
                    del settings["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"]
                else:
                    settings["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"
                more = [word for key, value in settings.items() for word in (f"--{key}", json.dumps(value))]
                used.append(in_use(main(argv=[*words, *more, "--output_dir", folder / f"{name}-{task}"])))
    return used


def logits(folder):
    if (folder / "adapter_config.json").exists():
        assert run(["merge", str(folder), str(folder / "merged")]) == 0
        folder /= "merged"
    return AutoModelForCausalLM.from_pretrained(folder)(IDS).logits.detach()


def test_a_sharded_run_writes_the_model_of_a_plain_run(flags, tmp_path):
    pytest.importorskip("deepspeed")
    base = save_model(tmp_path / "base", tie_word_embeddings=True)
    step = ["--max_steps", 1, "--gradient_accumulation_steps", 16, "--optim", "adamw_torch", "--adam_epsilon", 0.01]
    commands = {task: flags("", *step, "--save_strategy", "no", *more, model=base) for task, more in TASKS.items()}
    assert fork(train_all, tmp_path, commands, ranks=2)[0] == ["zero3", "zero3", "fsdp2", "fsdp2"]
    for task, words in commands.items():
        whole = ["--lora_modules_to_save", "embed_tokens"] if task == "lora" else []  # as sharded runs train tokens
        main(argv=[*words, *whole, "--output_dir", tmp_path / task])
        expected = logits(tmp_path / task)
        assert (expected - logits(base)).abs().max() > 0.01
        for name in ("zero3", "fsdp2"):
            torch.testing.assert_close(logits(tmp_path / f"{name}-{task}"), expected, atol=1e-4, rtol=0)


def train_in_4_bits(words):
    """How far a layer's weight moved between loading and its last use, and the types of what was trained."""
    from bitsandbytes.functional import dequantize_4bit

    weights = []

    class Watching(AxolotlTrainer):
        def __init__(self, model, *args, **kwargs):
            layer = model.get_base_model().model.layers[0].mlp.up_proj.base_layer
            state = layer.weight.quant_state

            def read(*_):
                weights.append(dequantize_4bit(layer.weight.data.contiguous().view(torch.uint8), state).float())

            read()
            layer.register_forward_pre_hook(read)
            super().__init__(model, *args, **kwargs)

    with engine("fsdp2") as settings:
        words = [*words, *(word for key, value in settings.items() for word in (f"--{key}", json.dumps(value)))]
        trainer = main(Watching, argv=words)
        refused = run(["train", *words, "--bnb_4bit_quant_storage", "float16", "--output_dir", words[3] + "-2"])
    trained = {p.dtype for p in trainer.model.parameters() if p.requires_grad}
    return in_use(trainer), len(weights) > 1, float((weights[-1] - weights[0]).abs().max()), trained, refused


def test_fsdp_keeps_4_bit_weights_intact_and_trains_in_float32(flags, tmp_path):
    base = save_model(tmp_path / "base", hidden_size=64, intermediate_size=64)
    more = ["--use_peft", "--load_in_4bit", "--dtype", "float16", "--bf16", "--lora_modules_to_save", "lm_head"]
    words = flags(tmp_path / "run", *more, "--max_steps", 1, "--save_strategy", "no", model=base)
    assert fork(train_in_4_bits, words, ranks=2)[0] == ("fsdp2", True, 0.0, {torch.float32}, 2)


def train_under_fsdp_1(folder, rows):
    with engine("fsdp2") as settings, pytest.warns(UserWarning, match="without the fused loss: FSDP 1"):  # noqa: PT031
        settings["fsdp_config"] = {"version": 1, "sync_module_states": False}
        layout = {"sample_packing": True, "max_seq_length": 32, "max_grad_norm": 1e6}
        trainer = make_trainer(folder, tiny_model(), rows, **layout, **settings)
        PartialState().device = trainer.accelerator.state.device = torch.device("cpu")  # FSDP 1 refuses "cpu:0"
        trainer.train()
    return trainer.state.log_history[0]["grad_norm"]


def test_fsdp_1_trains_on_full_logits(tmp_path):
    rows, alone = token_rows([14, 3, 9, 20]), reference.reference_copy(tiny_model())
    gradients = reference.gradients(alone, reference.token_loss(alone, rows))
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    assert fork(train_under_fsdp_1, tmp_path, rows, ranks=2) == pytest.approx([norm] * 2, rel=1e-5)
