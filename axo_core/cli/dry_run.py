"""A run's memory on one device, from the real trainer's steps on an emulated one that computes only shapes.

No weight is read. `axo pack` starts this module as a process of its own.
"""

import gc
import math
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from axo_core.attention import dispatch, first_use
from axo_core.attention.cuda import EFFICIENT, FLASH, Flash
from axo_core.batch.batch import Batch
from axo_core.cli.defaults import BITSANDBYTES_OPTIMIZER
from axo_core.cli.job import Job
from axo_core.cli.pack_memory import Estimate, Footprint, Question
from axo_core.emulator import device
from axo_core.emulator.hollow import Hollow
from axo_core.emulator.memory import Memory
from axo_core.heads import output_module
from axo_core.loading.adapters import adopt_adapter
from axo_core.loading.model import load_model, load_model_config, without_weights
from axo_core.loading.options import ModelOptions
from axo_core.loading.precision import COMPUTE_DTYPES
from axo_core.loading.tokenizer import load_tokenizer
from axo_core.model.probes.tools import random_tokens
from axo_core.objectives import ObjectiveOptions, objective_of
from axo_core.objectives.base import HeadKind, Metrics, Objective, Scores, Unit
from axo_core.objectives.sequence import SequenceObjective
from axo_core.options import OptionValues
from axo_core.trainer.arguments import LossOptions
from axo_core.trainer.mixins.optimizer import OptimizerOptions
from axo_core.trainer.trainer import AxolotlTrainer
from axo_kernels.tiles import LONGEST_WHOLE_ROW

# Only the settings that change a step's memory are taken, so that a dry run logs, saves and uploads nothing.
_KEPT = {
    *(each.name for cls in (ModelOptions, ObjectiveOptions, LossOptions, OptimizerOptions) for each in fields(cls)),
    *("dataset", "sample_packing", "padding_free", "optim", "optim_args", "label_smoothing_factor"),
    *("activation_checkpointing", "activation_checkpointing_kwargs", "activation_offloading"),
    *("gradient_checkpointing", "gradient_checkpointing_kwargs"),
} - {"max_tokens_per_pass"}
_QUIET = {"use_cpu": True, "report_to": "none", "run_store": None, "progress": "none", "save_strategy": "no"}
_ONE_STEP = {"max_steps": 1, "enable_jit_checkpoint": False, "max_non_finite_steps": None}
_SHORT = 32  # tokens in the step that sets the trainer up
# The passes that are tried. Tiled ones go on growing as the last two do, and longer ones take long even without values.
_LENGTHS = (128, 1024, 2048, 4096, 8192, LONGEST_WHOLE_ROW, 3 * LONGEST_WHOLE_ROW // 2, 3 * LONGEST_WHOLE_ROW)


class _LikeFlex(Flash):
    """FlexAttention must be compiled for a real device. It keeps the same tensors as the flash kernel."""

    def obstacle(self, *call: object, **named: object) -> None:
        return None


class _SumOfScalars(Objective):
    unit, head = Unit.GROUP, HeadKind.SCALAR

    def loss(self, batch: Batch, scores: Scores) -> tuple[Tensor, Metrics]:
        return scores.values.sum(), {}


class DryRun:
    """A trainer that has taken a step, so that its model is probed and its optimizer has its state."""

    def __init__(self, given: OptionValues, hollow: Hollow, memory: Memory, folder: Path) -> None:
        settings, stand_in = _with_stand_in(_settings(given))
        job = Job(settings | {"output_dir": str(folder)}, function=stand_in)
        device.place(job.args)
        self.memory, self.has_groups = memory, job.objective.counts_groups
        gc.collect()
        self.before = memory.live
        self.model, self.saved_by_quantising = _hollow_model(job)
        dtype = COMPUTE_DTYPES.get(job.args.mixed_precision, torch.float32)
        others = {key: _hollow_frozen_model(name, job.options, dtype) for key, name in job.frozen_models.items()}
        self.weights = memory.live - self.before
        with hollow.probing():
            rows = self._rows(1, _SHORT)
            self.trainer = AxolotlTrainer(self.model, job.args, train_dataset=rows, objective=stand_in, **others)
            self.trainer.train()

    def footprint(self, tokens: int, longest: int, accumulates: bool, ranks: int = 1) -> Footprint:
        """Of a step whose pass has `tokens`, in equal samples of at most `longest`, all of them trained.

        If it `accumulates`, the gradients of an earlier pass are held throughout.
        """
        trainer, memory = self.trainer, self.memory
        trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        trainer.model.zero_grad()
        gc.collect()
        gradients = sum(weight.nbytes for weight in trained)
        state = memory.live - self.before - self.weights
        at_rest = memory.live + gradients
        for weight in trained if accumulates else ():
            weight.grad = torch.zeros_like(weight)
        memory.reset_peak()

        tokens = max(tokens, _SHORT)
        count = math.ceil(tokens / max(longest, _SHORT))
        batch = trainer.data_collator(self._rows(count, math.ceil(tokens / count)))
        batches, items = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
        trainer.training_step(trainer.model, batches[0], items)
        cast(Optimizer, trainer.optimizer).step()
        copies = 2 if ranks > 1 else 1  # DDP reduces the gradients in buckets of its own
        return Footprint(self.weights - self.saved_by_quantising, state + copies * gradients, memory.peak - at_rest)

    def _rows(self, count: int, length: int) -> list[dict[str, object]]:
        """Of random tokens, since a common prefix would be computed once."""
        tokens = random_tokens(self.model, count * length)
        samples = [tokens[start : start + length] for start in range(0, len(tokens), length)]
        if not self.has_groups:
            return [{"input_ids": ids, "labels": ids} for ids in samples]
        return [{"prompt_ids": ids[:1], "response_ids": [ids[1::2], ids[2::2]], "scores": [1, 0]} for ids in samples]


def estimate(run: DryRun, asked: Question) -> Estimate:
    @cache
    def counted(tokens: int, accumulates: bool) -> Footprint:
        return run.footprint(tokens, asked.longest, accumulates, asked.ranks)

    footprint = counted(min(asked.tokens, _LENGTHS[-1]), asked.accumulates)
    activations = footprint.activations
    if asked.tokens > _LENGTHS[-1]:
        growth = (activations - counted(_LENGTHS[-2], asked.accumulates).activations) / (_LENGTHS[-1] - _LENGTHS[-2])
        activations += int(growth * (asked.tokens - _LENGTHS[-1]))
    if asked.tokens > LONGEST_WHOLE_ROW:  # a shorter pass, which is not tiled, may need more
        activations = max(activations, counted(LONGEST_WHOLE_ROW, asked.accumulates).activations)
    most = most_tokens(lambda tokens: sum(counted(tokens, True)), asked.room)
    return Estimate(footprint._replace(activations=activations), most)


def most_tokens(peak: Callable[[int], int], room: int) -> int:
    """The longest pass that fits, as all shorter ones do. The peak is taken as linear between the lengths tried."""
    if peak(_LENGTHS[0]) > room:
        return 0
    pairs = list(pairwise(_LENGTHS))
    shorter, longer = next((pair for pair in pairs if peak(pair[1]) > room), pairs[-1])
    growth = max(1, peak(longer) - peak(shorter)) / (longer - shorter)
    tokens = shorter + int((room - peak(shorter)) / growth)
    return tokens - tokens % _SHORT


def install_device() -> tuple[Hollow, Memory]:
    """Attention takes a GPU's kernels, for their shapes."""
    dispatch.KERNELS[device.NAME] = [FLASH, EFFICIENT, _LikeFlex()]
    first_use.without_values.add(device.NAME)
    hollow = Hollow()
    return hollow, device.install(hollow)


def main(letter: Path) -> None:
    """Replace the question in the file by the estimate, or by what went wrong."""
    asked: Question = pickle.loads(letter.read_bytes())
    answer: Estimate | str
    try:
        answer = estimate(DryRun(asked.given, *install_device(), letter.parent), asked)
    except Exception as error:  # a model's own code may raise anything, and the user is told in one line
        if os.environ.get("AXO_TRACEBACK", "0") not in ("", "0"):
            raise
        answer = f"{type(error).__name__}: {error}"
    letter.write_bytes(pickle.dumps(answer))


def _settings(given: OptionValues) -> OptionValues:
    """With the precision that a recent GPU would get. float16 takes as much memory as bfloat16."""
    settings = {key: value for key, value in given.items() if key in _KEPT}
    is_declined = given.get("bf16") is False or given.get("dtype") in ("float32", "float16")
    settings["bf16"] = bool(given.get("bf16") or given.get("fp16") or not is_declined)
    if BITSANDBYTES_OPTIMIZER.match(str(settings.get("optim"))):  # it has no kernels for the emulated device
        settings = {key: value for key, value in settings.items() if key not in ("optim", "optim_args")}
    if "flash" in str(settings.get("attn_implementation")):  # it keeps what torch's own kernel keeps
        del settings["attn_implementation"]
    if settings.get("load_in_8bit"):
        settings["fused_layers"] = False
    return settings | _QUIET | _ONE_STEP


def _with_stand_in(settings: OptionValues) -> tuple[OptionValues, Objective | None]:
    """Made-up rows have no labels or stored scores. An objective that reads those gives way to one of its memory."""
    objective = objective_of(SimpleNamespace(**settings))
    chosen = {each.name for each in fields(ObjectiveOptions)} - {"disable_dropout"}
    plain = {key: value for key, value in settings.items() if key not in chosen}
    if objective.has_scalar_head:
        return plain, _SumOfScalars()
    if objective.reference and not objective.is_online:
        has_model = bool(settings.get("ref_model_name_or_path"))
        return plain, SequenceObjective(lambda responses: responses.logp.sum(1), reference=has_model)
    lacks_teacher = objective.teacher and not settings.get("teacher_model_name_or_path")
    return plain if lacks_teacher else settings, None


def _hollow_model(job: Job) -> tuple[PreTrainedModel, int]:
    """The model to train, not quantised, and the bytes that quantising it would save."""
    options = job.options
    if options.adapter_path:
        adopt_adapter(options, job.given)
    config = load_model_config(options)
    job.objective.prepare_run(config, None, job.choose_head(config))
    tokenizer, tokens = load_tokenizer(options)
    model = load_model(options, config, job.args, tokenizer, tokens, reads_weights=False)
    _allocate(model)
    if not options.quantised:
        return model, 0
    scale_bits = 8 if options.use_bnb_nested_quant else 32  # for each block of 64 weights
    bits = 8 if options.load_in_8bit else 4 + scale_bits / 64
    head = set(output_module(model).modules())
    linears = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in head]
    frozen = [linear.weight for linear in linears if not linear.weight.requires_grad]
    return model, int(sum(weight.nbytes - weight.numel() * bits / 8 for weight in frozen))


def _hollow_frozen_model(name: str, trained: ModelOptions, dtype: torch.dtype) -> PreTrainedModel:
    options = ModelOptions(name, trust_remote_code=trained.trust_remote_code)
    model = without_weights(options, load_model_config(options), None, dtype)
    _allocate(model)
    return model


def _allocate(model: nn.Module) -> None:
    """`to_empty` would untie weights, and empty the buffers."""
    for weight in model.parameters():
        allocated = nn.Parameter(torch.empty_like(weight, device=device.NAME), weight.requires_grad)
        torch.utils.swap_tensors(weight, allocated)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
