"""The sweep's columns. Each takes a family and a scratch folder, and gives a Result."""

import copy
import functools
import traceback
from typing import NamedTuple

import torch
from transformers import TrainerCallback

from axo_core.checkpoint.weights import WeightsMismatchError
from axo_core.loading.adapters import add_adapter
from axo_core.loading.options import ModelOptions
from axo_core.model.patches.attention_function import PackingError
from tests import reference
from tests.rollouts.full_pass import PROMPTS, decoder_of, sample, token_ids_of, worst_error
from tests.sweep.families import family_model
from tests.tiny import token_rows
from tests.training import make_trainer, one_step, with_lora

EXACT, REFUSED, WRONG, CRASHED, UNUSABLE = STATUSES = ("exact", "refused", "wrong", "crashed", "unusable")
# The last id is kept for the placeholders of images and sounds.
ROWS = [
    {name: [min(token, 250) for token in tokens] for name, tokens in row.items()}
    for row in token_rows([14, 5, 9, 20, 3, 11])
]


class Result(NamedTuple):
    status: str
    reason: str = ""


def column(check):
    """A ValueError that the package raises itself is a refusal, and any other exception a crash."""

    @functools.wraps(check)
    def run(family, folder, **options):
        if problem := why_unusable(family):
            return Result(UNUSABLE, problem)
        try:
            return check(family, folder, **options)
        except Exception as error:
            ours = "/axo_core/" in traceback.extract_tb(error.__traceback__)[-1].filename
            if ours and isinstance(error, ValueError) and not isinstance(error, WeightsMismatchError):
                return Result(REFUSED, str(error.__cause__ or error))
            return Result(CRASHED, _described(error))

    return run


@functools.cache
def why_unusable(family):
    """What stops transformers alone from building the model and taking its gradient on text, or None."""
    ids = torch.tensor([ROWS[0]["input_ids"]] * 2)
    try:
        model = family_model(family)
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, use_cache=False).loss.backward()
    except Exception as error:
        return _described(error)
    return None


def _described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def with_default_lora(family):
    """As `use_peft` alone adapts it, but without dropout, and with no factor at zero."""
    torch.manual_seed(0)
    model = add_adapter(family_model(family), ModelOptions(family, lora_r=2, lora_dropout=0.0), [], sharded=False)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.03)
    return model


@functools.cache
def expected_gradients(family, build):
    """Each sample alone in float64, and the error allowed: 1e-5, unless float32 alone is that far off already."""
    model = build(family).train()
    exact = reference.reference_copy(model)
    with reference.only_float64():
        wanted = reference.gradients(exact, reference.token_loss(exact, ROWS))
    rounded = reference.gradients(model, reference.token_loss(model, ROWS))
    return wanted, max(1e-5, min(1e-3, 3 * reference.relative_error(rounded, wanted)))


def _step(family, folder, build=family_model, **layout):
    return _compared(make_trainer(folder, build(family), ROWS, **layout), family, build)


def _compared(trainer, family, build):
    found, _ = one_step(trainer)
    wanted, allowed = expected_gradients(family, build)
    error = reference.relative_error({name: torch.zeros_like(x) for name, x in wanted.items()} | found, wanted)
    return Result(EXACT) if error <= allowed else Result(WRONG, f"the gradient is off by {error:.1g}")


@column
def padded(family, folder):
    return _step(family, folder, per_device_train_batch_size=3, gradient_accumulation_steps=2, padding_free=False)


@column
def defaults(family, folder):
    """Exact with a reason, if the batches had to stay padded."""
    layout = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = make_trainer(folder, family_model(family), ROWS, **layout)
    result = _compared(trainer, family, family_model)
    reason = trainer._runner.why_padded(next(iter(trainer.get_train_dataloader())))
    return Result(EXACT, f"padded: {reason}") if result.status == EXACT and reason else result


@column
def packed(family, folder):
    return _step(
        family, folder, sample_packing=True, max_seq_length=36, gradient_accumulation_steps=2, fused_layers=False
    )


@column
def lora(family, folder):
    """Packed and with gradient checkpointing, or else padded."""
    options = {"build": with_default_lora, "gradient_accumulation_steps": 2}
    recompute = {"activation_checkpointing": family_model(family).supports_gradient_checkpointing}
    try:
        return _step(family, folder, sample_packing=True, max_seq_length=36, **recompute, **options)
    except PackingError:
        return _step(family, folder, per_device_train_batch_size=3, **options)


@column
def fused(family, folder):
    """As `from_pretrained` gives it, since that brings Hub kernels into play. Exact, if any of its modules is fused."""
    model = family_model(family)
    model.set_use_kernels(True)
    layout = {"fused_loss": True, "gradient_accumulation_steps": 2}
    try:
        trainer = make_trainer(folder, model, ROWS, sample_packing=True, max_seq_length=36, **layout)
    except PackingError:
        trainer = make_trainer(folder, model, ROWS, per_device_train_batch_size=3, **layout)
    result, able = _compared(trainer, family, family_model), trainer._runner.scorer(model).capabilities
    reason = able.fused_layers.reason
    if result.status != EXACT or reason is None:
        return result
    return Result(EXACT, f"in part: {reason}") if able.fused_modules else Result(REFUSED, reason)


class _LastState(TrainerCallback):
    """The weights before `load_best_model_at_end` replaces them."""

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights = copy.deepcopy(model.state_dict())


def _save_and_resume(build, folder):
    """`build(0)` is trained for two steps, and `build(1)`, which has other weights, resumed after the first."""

    def train(seed, resume=None, **options):
        steps = {
            "max_steps": 2,
            "per_device_train_batch_size": 3,
            "learning_rate": 1e-3,
            "per_device_eval_batch_size": 6,
        }
        saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "load_best_model_at_end": True}
        parts = {"eval_dataset": ROWS, "callbacks": [last := _LastState()]}
        trainer = make_trainer(
            folder / str(seed), build(seed), ROWS, trainer_options=parts, **steps, **saving, **options
        )
        trainer.train(resume)
        return trainer, last.weights

    # The loss usually falls, so the greater one is the first step's. The last step must not be the best.
    for greater in (True, False):
        unbroken, expected = train(0, greater_is_better=greater)
        if unbroken.state.best_global_step == 1:
            break
    losses = [entry["eval_loss"] for entry in unbroken.state.log_history if "eval_loss" in entry]
    if losses[0] == losses[1]:
        return Result(WRONG, "a step leaves the evaluation loss as it was")
    resumed, found = train(1, folder / "0" / "checkpoint-1", greater_is_better=greater)
    if differ := [name for name in expected if not torch.equal(found[name], expected[name])]:
        return Result(WRONG, f"{len(differ)} tensors differ after a resume, such as {differ[0]}")
    if any(trainer.evaluate()["eval_loss"] != trainer.state.best_metric for trainer in (unbroken, resumed)):
        return Result(WRONG, "the best model does not evaluate to best_metric")
    return Result(EXACT)


@column
def resumed(family, folder):
    def build(seed):
        model = family_model(family, seed)
        frozen = {name: x for name, x in family_model(family).named_parameters() if not x.requires_grad}
        model.load_state_dict(frozen, strict=False)  # as loading the same base would give
        return model

    return _save_and_resume(build, folder)


@column
def resumed_with_lora(family, folder):
    def build(seed):
        model = family_model(family)
        linear = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
        # peft refuses to adapt a Mamba mixer's `out_proj`, whose weight the fused kernel reads directly.
        names = {name.rpartition(".")[2] for name in linear} - {"lm_head", "out_proj"}
        return with_lora(model, seed, target_modules=sorted(names) if "mamba" in str(model).lower() else "all-linear")

    return _save_and_resume(build, folder)


_SLOWER_DECODERS = {
    "LeftPaddedDecoder": "own cache",
    "OwnCacheDecoder": "own cache, one prompt length a batch",
    "FixedBatchDecoder": "own cache, with fixed rows",
    "UncachedDecoder": "no cache",
}


@column
def generated(family, folder):
    """Exact with a reason, if it cannot share prefixes."""
    model, options = with_default_lora(family), {"num_generations": 2, "max_new_tokens": 8}
    groups = sample(model, **options)
    error = worst_error(model, PROMPTS, groups)
    if not error <= 1e-4:
        return Result(WRONG, f"a log-probability is off by {error:.1g}")
    if token_ids_of(sample(model, PROMPTS[3:4], **options)) != token_ids_of(groups[3:4]):
        return Result(WRONG, "a completion depends on the other prompts")
    return Result(EXACT, _SLOWER_DECODERS.get(decoder_of(model), ""))


COLUMNS = {
    "padded": padded,
    "packed": packed,
    "resume": resumed,
    "LoRA": lora,
    "fused layers": fused,
    "defaults": defaults,
    "generate": generated,
}
