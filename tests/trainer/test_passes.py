"""A micro-batch in several passes has the gradient that it has in one."""

import copy
import os
from functools import partial
from itertools import chain
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from axo_core import AxolotlTrainer, PackedCollator
from axo_core.batch.passes import plan_passes
from axo_core.loss.runner import Runner
from tests import reference
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import assert_continues, train
from tests.heads import cases as heads
from tests.objectives import formulas
from tests.objectives.test_own_objective import CASES
from tests.parallel.engines import engine
from tests.parallel.steps import step_error
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.training import make_trainer

OTHER = tiny_model(seed=1)
PREFIX = list(range(20, 32))
ROWS = token_rows([9, 30, 5, 1, 11, 7, 2]) + [
    {"input_ids": PREFIX + row["input_ids"], "labels": [-100] * 12 + row["labels"]} for row in token_rows([4, 6], 1)
]
PAIRS = pair_rows([(5, 7, 3), (1, 2, 9), (12, 1, 1), (3, 10, 11), (2, 2, 2)])
PACKED = {"sample_packing": True, "max_seq_length": 128}
LAYOUTS = {
    "batch": {"per_device_train_batch_size": 5},
    "padded": {"per_device_train_batch_size": 5, "padding_free": False},
    "packed": PACKED,
    "rows": {**PACKED, "max_seq_length": 32, "per_device_train_batch_size": 3, "multipack_real_batches": True},
    "tree": {**PACKED, "tree_packing": True},
}


def other():
    return copy.deepcopy(OTHER)


def with_other(formula, rows):
    return lambda model: formula(model, reference.reference_copy(other()), rows)


OBJECTIVES = {
    "sft": (ROWS, partial(reference.token_loss, rows=ROWS), {}, dict),
    "orpo": (PAIRS, lambda model: reference.orpo_terms(model, PAIRS, 0.5)["loss"], {"orpo_alpha": 0.5}, dict),
    "dpo": (PAIRS, with_other(formulas.dpo, PAIRS), {"objective": "dpo"}, lambda: {"ref_model": other()}),
    "simpo": (PAIRS, with_other(formulas.simpo, PAIRS), {"objective": "simpo"}, dict),
    "distill": (ROWS, with_other(formulas.distill, ROWS), {"objective": "distill"}, lambda: {"teacher_model": other()}),
    **{name: (rows, loss, {}, partial(dict, objective=own)) for name, (rows, own, loss) in CASES.items()},
}


def error(folder, objective, name="ddp", **options):
    rows, loss_of, own, parts = OBJECTIVES[objective]
    return step_error(
        folder, tiny_model(), rows, loss_of, name, parts(), **{"max_tokens_per_pass": 16, **own, **options}
    )


@pytest.mark.slow_except("sft-*", "orpo-rows", "dpo-padded", "simpo-tree", "distill-packed", "a *-batch")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_gradient_is_that_of_one_pass(tmp_path, objective, layout):
    assert error(tmp_path, objective, **LAYOUTS[layout]) < 1e-5


def errors_on_ranks(folder, name):
    """The ranks' loads are unequal, so one makes passes that hold nothing."""
    cases = [("sft", LAYOUTS["padded"]), ("sft", PACKED), ("dpo", PACKED), ("dpo", LAYOUTS["padded"])]
    cases += [("sft", {**LAYOUTS["batch"], "max_tokens_per_pass": None})]
    cases += [(objective, LAYOUTS["batch"]) for objective in (OBJECTIVES if name == "ddp" else ("sft", "distill"))]
    if name == "ddp":
        cases += [
            (objective, {**LAYOUTS[layout], "sequence_parallel_degree": 2, "max_tokens_per_pass": 8})
            for objective, layout in (("sft", "tree"), ("dpo", "packed"), ("sft", "batch"))
        ]
    if name == "fsdp2":  # the ranks must not probe apart
        model = tiny_model()
        if os.environ["RANK"] == "0":
            model.register_forward_hook(lambda *_: None)
        assert step_error(folder, model, ROWS, OBJECTIVES["sft"][1], name, **LAYOUTS["batch"]) < 1e-5
    return [error(folder, objective, name, **options) for objective, options in cases]


@pytest.mark.slow_except("fsdp2")
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "zero3"])
def test_the_same_on_two_ranks(tmp_path, name):
    if name == "zero3":
        pytest.importorskip("deepspeed")
    assert max(fork(errors_on_ranks, tmp_path, name, ranks=2)[0]) < 1e-5


def sizes_of_passes(model):
    sizes = []
    model.get_input_embeddings().register_forward_hook(
        lambda module, ids, _: sizes.append(ids[0].numel()) if module.training else None
    )
    return sizes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_a_longer_sample_passes_the_limit(tmp_path, layout):
    sizes = sizes_of_passes(model := tiny_model())
    options = {"padding_free": True, **LAYOUTS[layout]}  # the hook would keep the default padded
    make_trainer(tmp_path, model, ROWS, max_tokens_per_pass=24, **options).train()
    assert len([size for size in sizes if size > 24]) == 1


def error_and_longest_read(folder, objective, name="ddp", **layout):
    """No group has more than 25 tokens, with or without KTO's mismatched completion."""
    if objective == "kto":
        rows, loss_of, options, parts = heads.task("kto")
    else:
        rows, loss_of, options, parts = *OBJECTIVES["dpo"][:3], {"ref_model": other()}
    model, sizes = tiny_model(), []
    options = {**options, **layout, "max_tokens_per_pass": 25}
    if objective == "dpo on a stream":
        rows, options = Dataset.from_list(rows).to_iterable_dataset(), options | {"max_steps": 1}
    read = Runner.read

    def measured(runner, model, batch, *more, fused_layers=True):
        if fused_layers:  # all but the made-up pair that identifies a reference
            sizes.append(batch.segments.real_tokens)
        return read(runner, model, batch, *more, fused_layers=fused_layers)

    with patch.object(Runner, "read", measured):
        return step_error(folder, model, rows, loss_of, name, parts, **options), max(sizes)


@pytest.mark.parametrize("objective", ["kto", "dpo", "dpo on a stream"])
def test_passes_without_a_gradient_keep_to_the_limit(tmp_path, objective):
    found, longest = error_and_longest_read(tmp_path, objective, per_device_train_batch_size=8)
    assert found < 1e-5
    assert longest <= 25


def reads_on_ranks(folder):
    """The ranks' loads are unequal. In the evaluation, only one has a pair that the reference has yet to score."""
    results = [error_and_longest_read(folder, each, "fsdp2", per_device_train_batch_size=5) for each in ("kto", "dpo")]
    with engine("fsdp2") as options:
        options |= {"objective": "dpo", "max_tokens_per_pass": 24, "max_steps": 1, "per_device_eval_batch_size": 2}
        for parts in ({}, {"ref_model": other()}):
            trainer = make_trainer(folder, tiny_model(), PAIRS, trainer_options=parts, learning_rate=0.0, **options)
            trainer.train()
        rows = PAIRS[:3] + pair_rows([(9, 6, 7)], seed=1)
        expected = with_other(formulas.dpo, rows)(tiny_model().double()).item()
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-4)
    return results


def test_sharded_weights_are_read_in_passes(tmp_path):
    for found, longest in chain(*fork(reads_on_ranks, tmp_path, ranks=2)):
        assert found < 1e-5
        assert longest <= 25


def test_a_shared_prefix_counts_once_and_a_set_stays_together():
    batch = PackedCollator()([{**row, "question": number % 2} for number, row in enumerate(ROWS[-2:] * 2)])
    assert [each.samples for each in plan_passes(batch, 20)] == [[0], [1], [2], [3]]
    assert [each.samples for each in plan_passes(batch, 20, "question")] == [[0, 2], [1, 3]]
    batch.segments.is_tree = True
    assert [(each.samples, each.tokens) for each in plan_passes(batch, 22)] == [([0, 1], 22), ([2, 3], 22)]


class SmallMemory(TrainerCallback):
    """From step 2 on, a backward pass over more than `tokens` fails once the last layer has its gradient."""

    def __init__(self, model, tokens):
        self.tokens, self.step, self.failures = tokens, 0, 0
        model.model.layers[0].register_forward_hook(self.watch)

    def on_step_begin(self, args, state, control, **kwargs):
        self.step = state.global_step + 1

    def watch(self, module, args, output):
        if output.requires_grad and self.step > 1 and output.shape[:2].numel() > self.tokens:
            output.register_hook(self.fail)

    def fail(self, gradient):
        self.failures += 1
        raise torch.OutOfMemoryError("CUDA out of memory.")


def run_in(folder, tokens, resume=None, **options):
    model, rows = tiny_model(), token_rows([9, 14, 5, 11, 7, 12] * 8)
    options = {"max_steps": 3, "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.5, **options}
    trainer = make_trainer(folder, model, rows, auto_find_batch_size=tokens is not None, **options)
    fits_anything = tokens is None or trainer.args.process_index > 0
    trainer.add_callback(memory := SmallMemory(model, 10**9 if fits_anything else tokens))
    record = train(trainer, resume)
    return record, [log["perplexity"] for log in trainer.state.log_history if "perplexity" in log], memory.failures


def compare_with_enough_memory(folder, **options):
    (found, metrics, failures), (expected, expected_metrics, _) = (
        run_in(folder, size, **options) for size in (20, None)
    )
    assert found.batches == expected.batches
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)
    weights = ({name: torch.tensor(values) for name, values in run.weights.items()} for run in (found, expected))
    assert reference.relative_error(*weights) < 1e-6
    return failures


@pytest.mark.parametrize(
    "layout",
    [
        {"per_device_train_batch_size": 4, "padding_free": True},
        {"per_device_train_batch_size": 4, "padding_free": False},
        {**PACKED, "max_seq_length": 48},
    ],
)
def test_running_out_of_memory_does_not_change_the_run(tmp_path, layout):
    assert compare_with_enough_memory(tmp_path, **layout) >= 1


def test_with_enough_memory_no_pass_is_planned(tmp_path, monkeypatch):
    """Planning copies the batch to the host."""
    monkeypatch.setattr("axo_core.loss.passes.plan_passes", None)
    assert run_in(tmp_path, 10**9, per_device_train_batch_size=4)[2] == 0


def test_one_of_two_ranks_runs_out_of_memory(tmp_path):
    first, second = fork(compare_with_enough_memory, tmp_path, ranks=2, **{**PACKED, "max_seq_length": 48})
    assert first >= 1
    assert second == 0


def test_a_resume_keeps_the_limit_that_was_found(tmp_path):
    options = {**PACKED, "max_seq_length": 48, "save_strategy": "steps", "save_steps": 1}
    unbroken, _, _ = run_in(tmp_path, 20, **options)
    resumed, _, failures = run_in(tmp_path / "again", 20, tmp_path / "checkpoint-2", **options)
    assert_continues(resumed, unbroken, 2)
    assert failures == 0


def test_a_sample_that_does_not_fit_is_named(tmp_path):
    with pytest.raises(MemoryError, match=r"A single sample or group of \d+ tokens does not fit"):
        run_in(tmp_path, 4, **PACKED)


def test_a_reference_that_does_not_fit_never_lowers_the_batch_size(tmp_path):
    """Its first large pass fails, so a second attempt would succeed with other steps."""
    ref_model, failures = other(), []

    def fail_once(module, args):
        if args[0].numel() > 200 and not failures:
            failures.append(torch.OutOfMemoryError("CUDA out of memory."))
            raise failures[0]

    ref_model.get_input_embeddings().register_forward_pre_hook(fail_once)
    rows, parts = pair_rows([(20, 20, 20)] * 10), {"ref_model": ref_model}
    options = {"objective": "dpo", "auto_find_batch_size": True, "per_device_train_batch_size": 10}
    with pytest.raises(MemoryError, match="set max_tokens_per_pass"):
        make_trainer(tmp_path, tiny_model(), rows, trainer_options=parts, **options).train()


def out_of_memory_with_sharded_weights(folder):
    with engine("fsdp2") as options:
        model = tiny_model()
        trainer = make_trainer(folder, model, ROWS * 8, auto_find_batch_size=True, **PACKED, **options)
        trainer.add_callback(SmallMemory(model, 20))
        with pytest.raises(MemoryError, match=r"Set max_tokens_per_pass=\d+"):
            trainer.train()


def test_sharded_weights_stop_with_the_value_to_set(tmp_path):
    fork(out_of_memory_with_sharded_weights, tmp_path, ranks=2)


def test_a_mean_cannot_be_split(tmp_path):
    cls = type("Mean", (AxolotlTrainer,), {"loss_is_scaled_for_ga": False})
    with pytest.raises(ValueError, match="max_tokens_per_pass needs"):
        make_trainer(tmp_path, tiny_model(), ROWS, cls, max_tokens_per_pass=16)
