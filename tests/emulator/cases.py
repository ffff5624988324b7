"""What runs on the emulated device. Each case takes a folder, and raises unless it holds."""

import traceback
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

from axo_core import AxolotlTrainer
from axo_core.attention.cuda import EFFICIENT, FLASH
from axo_core.emulator import device
from axo_core.model import forward_plan
from tests import reference, tasks
from tests.attention import kernels
from tests.checkpoint.runs import assert_continues, axolotl_trainer, train
from tests.gpu import methods
from tests.objectives import formulas
from tests.rollouts import agents, on_device, online
from tests.tasks import PAIRS, ROWS
from tests.tiny import tiny_model
from tests.training import make_trainer, one_step, with_lora

OFFLOAD = {"activation_offloading": True}
PADDED = {"sample_packing": False, "padding_free": False, "per_device_train_batch_size": 2}
TASKS = tasks.TASKS | {
    "padded": (ROWS, PADDED, *tasks.TASKS["sft"][2:]),
    "default": (ROWS, {**PADDED, "padding_free": None}, *tasks.TASKS["sft"][2:]),
    "simpo": (PAIRS, {"objective": "simpo"}, None, formulas.simpo),
}
split = partial(tasks.split_between, first="emu:0", second="emu:1")


class FlexOnDevice(kernels.DenseFlex):
    def kernel(self, query, *rest):
        with query.device:
            return super().kernel(query, *rest)


@contextmanager
def emulated():
    """Installs the device, with stand-ins for a GPU's attention kernels. Gives the count of its memory."""
    memory = device.install()
    with kernels.only(FLASH, EFFICIENT, FlexOnDevice(), device=device.NAME):
        yield memory


class OnDevice(AxolotlTrainer):
    def __init__(self, model, args, **parts):
        device.place(args)
        super().__init__(model, args, **parts)


def gradient_is_exact(folder, task, family="llama", config=None, lora=None, splits=(), limit=1e-5, **options):
    """`splits` names the models that lie on both devices."""
    rows, objective, keyword, formula = TASKS[task]
    adapted = (lambda model: model) if lora is None else partial(with_lora, **lora)
    make = partial(tiny_model, family, **config or {})
    alone = reference.reference_copy(adapted(make()))
    expected = reference.gradients(alone, formula(alone, reference.reference_copy(make(seed=1)), rows))

    model = adapted(split(make()) if "model" in splits else make())
    other = split(make(seed=1)) if "other" in splits else make(seed=1)
    options = {"sample_packing": True, "max_seq_length": 32, "gradient_accumulation_steps": 4, **objective, **options}
    trainer = make_trainer(folder, model, rows, OnDevice, keyword and {keyword: other}, **options)
    hooks = torch.autograd.graph.save_on_cpu
    with mock.patch("transformers.modeling_utils.save_on_cpu", wraps=hooks) as offloading:
        found, _ = one_step(trainer)
    assert offloading.called == ("activation_offloading" in options)
    assert {str(x.device) for x in found.values()} == ({"emu:0", "emu:1"} if "model" in splits else {"emu:0"})
    assert reference.relative_error(found, expected) < limit
    if task != "padded" and options.get("fused_loss", True):
        capabilities = trainer._runner.scorer(model).capabilities
        assert capabilities.fused_head, capabilities.fused_head.reason
        assert capabilities.fused_layers, capabilities.fused_layers.reason


def grpo_is_exact(folder, lora=False, **options):
    model = with_lora(online.policy()) if lora else online.policy()
    twice = {"grpo_iterations": 2, "max_steps": 2, "grpo_beta": 0.3, "rollout_temperature": 0.8}
    online.assert_exact(folder, model, twice, cls=OnDevice, **options)


def evaluation_is_exact(folder, splits=False):
    expected = reference.token_loss(reference.reference_copy(tiny_model()), ROWS).item()
    model = split(tiny_model()) if splits else tiny_model()
    trainer = make_trainer(folder, model, ROWS, OnDevice, sample_packing=True, max_seq_length=32)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.predict(ROWS).metrics["test_loss"] == pytest.approx(expected, rel=1e-5)


def resume_continues(folder, splits=False, **options):
    def run(output, checkpoint=None):
        model = with_lora(split(tiny_model()), lora_dropout=0.3) if splits else tiny_model()
        trainer = axolotl_trainer(output, model=model, cls=OnDevice, max_steps=3, save_steps=2, **options)
        return train(trainer, checkpoint)

    unbroken = run(folder)
    assert_continues(run(folder / "again", str(folder / "checkpoint-2")), unbroken, after=2)


def a_tensor_left_on_the_host_is_an_error(folder):
    fault = mock.patch.object(forward_plan, "to_device", lambda values, device: torch.as_tensor(values))
    with fault, pytest.raises(RuntimeError, match=r"same device.*cpu and emu:0"):
        gradient_is_exact(folder, "sft")


def devices_do_not_mix(folder):
    first, second = torch.ones(3, device="emu:0"), torch.ones(3, device="emu:1")
    for other in (second, second.sum(), torch.ones(3)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    assert (first[torch.tensor([0, 1])] * torch.tensor(2.0) + second[:2].to("emu:0")).tolist() == [3, 3]


def numbers_are_operands(folder):
    x = torch.arange(4, device="emu:0")
    found = [each.tolist() for each in (x % 3, x.fmod(2), x & 2, x | 1, 7 % (x + 1))]
    assert found == [[0, 1, 2, 0], [0, 1, 0, 1], [0, 0, 2, 2], [1, 1, 3, 3], [0, 1, 1, 3]]


def whole(model):
    return model.to("emu:0")


def generation_reads_the_device_once_in_16_tokens(folder):
    assert on_device.host_reads_for_16_more_tokens(whole) == 1


HYBRID = {"family": "lfm2", "config": {"layer_types": ["conv", "full_attention"]}}
TIED = {"config": {"tie_word_embeddings": True}}
exact = partial(partial, gradient_is_exact)
method = partial(partial, tolerance=1e-5, cls=OnDevice)
CASES = {
    "devices do not mix": devices_do_not_mix,
    "numbers are operands": numbers_are_operands,
    "a planted fault": a_tensor_left_on_the_host_is_an_error,
    **{task: exact(task=task) for task in TASKS},
    "dpo with lora": exact(task="dpo", lora={}),
    "bf16": exact(task="sft", lora={}, bf16=True, limit=4e-2),
    "trees with a window and a soft-cap": exact(task="trees", family="gemma2"),
    "a hybrid": exact(task="orpo", **HYBRID, **OFFLOAD),
    "passes": exact(task="sft", max_tokens_per_pass=20, max_seq_length=64),
    "offload": exact(task="trees", lora={}, **OFFLOAD),
    "grpo with lora in passes": partial(grpo_is_exact, lora=True, max_tokens_per_pass=40),
    "split grpo": partial(grpo_is_exact, place=split),
    **{name: method(methods.head_is_exact, objective=name) for name in ("reward", "classify", "kto")},
    "rollout_func": method(methods.rollout_func_is_exact),
    "a reward model as the reward": method(methods.reward_model_is_exact),
    "an agent": method(methods.agent_is_exact, template=agents.DROPPING),
    "distilled episodes": method(methods.distilled_episodes_are_exact, template=agents.KEEPING),
    "images with a frozen tower": method(methods.images_are_exact, family="gemma3", tower="none"),
    "images with a trained tower": method(methods.images_are_exact, family="qwen3_vl", tower="all"),
    "images in grpo": method(methods.grpo_on_images_is_exact, family="qwen3_vl"),
    "evaluation": evaluation_is_exact,
    "resume": resume_continues,
    "generation with a window": lambda _: on_device.generates_as_on_the_cpu(whole, "mistral"),
    "generation by a hybrid": lambda _: on_device.generates_as_on_the_cpu(whole, "lfm2", **HYBRID["config"]),
    "turns from cached keys": lambda _: on_device.goes_on_from_cached_keys(split, "mistral"),
    "generation in bf16": lambda _: on_device.generates_in_bfloat16(whole),
    "generation's host syncs": generation_reads_the_device_once_in_16_tokens,
    "split generation": lambda _: on_device.generates_as_on_the_cpu(split, "mistral"),
    **{f"split {task}": exact(task=task, splits=("model", "other")) for task in ("sft", "padded", "dpo", "distill")},
    **{f"split and tied {task}": exact(task=task, splits=("model",), **TIED) for task in ("sft", "dpo", "distill")},
    "split default": exact(task="default", splits=("model",)),
    "split hybrid": exact(task="sft", splits=("model",), **HYBRID),
    "split distill on logits": exact(task="distill", splits=("model",), fused_loss=False),
    "split teacher": exact(task="distill", splits=("other",)),
    "split orpo with lora and offload": exact(
        task="orpo", lora={"modules_to_save": ["lm_head"]}, splits=("model",), **OFFLOAD
    ),
    "split evaluation": partial(evaluation_is_exact, splits=True),
    "split resume": partial(resume_continues, splits=True, max_grad_norm=1.0),
}


@emulated()
def run_all(folder, names):
    """Each case's traceback, or None."""
    warnings.filterwarnings("error", ".*(falls back|full logits|failed its check|as padded batches)")
    failures = dict.fromkeys(names)
    for number, name in enumerate(names):
        try:
            CASES[name](folder / str(number))
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures
