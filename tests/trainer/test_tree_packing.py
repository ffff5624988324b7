"""With `tree_packing`, a step is that of each sample alone, and each shared token is computed once."""

import os
import random
import signal
from functools import partial

import pytest
from datasets import Dataset

from axo_core import AxolotlTrainer, newest_checkpoint
from tests import reference
from tests.checkpoint.jobs import attempt, fork
from tests.checkpoint.runs import At, Stream, assert_continues, axolotl_trainer, train
from tests.objectives import formulas
from tests.packing.forests import distinct_prefixes, random_forest
from tests.parallel.cases import ModelsLoss, Weighted
from tests.parallel.steps import step_error
from tests.sweep.families import family_model
from tests.tiny import pair_rows, tiny_model
from tests.training import make_trainer, with_lora

TREES = {"sample_packing": True, "tree_packing": True, "max_seq_length": 32}


def rows_of(seed):
    """Labels are random, so samples differ in their targets inside a shared prefix."""
    rng = random.Random(seed)
    return [
        {"input_ids": ids, "labels": [rng.choice([token, -100]) for token in ids], "weight": rng.random()}
        for ids in random_forest(seed, 24)
    ]


def error(folder, seed, model=None, engine="ddp", **options):
    rows = rows_of(seed)
    weigh = {"weigh": lambda row, logprobs: row["weight"] * logprobs} if options.get("cls") is Weighted else {}
    loss = partial(reference.token_loss, rows=rows, **weigh)
    return step_error(folder, model or tiny_model("mistral"), rows, loss, engine, **TREES, **options)


@pytest.mark.slow_except("0", "1")
@pytest.mark.parametrize("seed", range(6))
def test_random_forests_under_a_window(tmp_path, seed):
    assert error(tmp_path, seed) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"fused_loss": False},
        {"activation_checkpointing": True, "multipack_real_batches": True, "per_device_train_batch_size": 2},
        {"cls": Weighted},
        {"cls": ModelsLoss},
    ],
    ids=["on logits", "two rows", "a subclass's loss", "a subclass's call"],
)
def test_other_paths_with_lora(tmp_path, options):
    assert error(tmp_path, 7, with_lora(tiny_model()), **options) < 1e-5


@pytest.mark.slow_except("llama4_text", "bamba")
@pytest.mark.parametrize("family", ["gpt2", "llama4_text", "gpt_oss", "qwen3_next", "bamba", "gemma3"])
def test_other_families(tmp_path, family):
    assert error(tmp_path, 8, family_model(family)) < 1e-5


def objective_errors(folder, **layout):
    pairs = [{name: [9, 8, 7, *ids] for name, ids in row.items()} for row in pair_rows([(2, 3, 4)] * 6)]
    pairs = [row | {name: [-100] * 3 + row[name][3:] for name in row if "labels" in name} for row in pairs]
    other, rows, found = tiny_model(seed=1), rows_of(9), []
    for name, data, keyword in (("dpo", pairs, "ref_model"), ("distill", rows, "teacher_model")):
        loss = partial(getattr(formulas, name), other=reference.reference_copy(other), rows=data)
        found += [
            step_error(folder, tiny_model(), data, loss, "ddp", {keyword: other}, objective=name, **TREES, **layout)
        ]
    return found


def test_other_objectives(tmp_path):
    assert max(objective_errors(tmp_path)) < 1e-5


def errors_on_ranks(folder):
    found = [error(folder, 1), error(folder, 2, engine="fsdp2")]
    for scheme in ("ulysses", "allgather"):
        split = {"sequence_parallel_degree": 2, "sequence_parallel_scheme": scheme}
        found += [error(folder, 3, **split), error(folder, 4, cls=Weighted, fused_loss=False, **split)]
    return found + objective_errors(folder, sequence_parallel_degree=2)


def test_two_ranks_and_sequence_parallelism(tmp_path):
    assert max(fork(errors_on_ranks, tmp_path, ranks=2)[0]) < 1e-5


def computed_and_logged(folder, **options):
    sequences, counts = random_forest(5), []
    rows = [{"input_ids": ids, "labels": ids} for ids in sequences]
    model = tiny_model()
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    trainer = make_trainer(folder, model, rows, **TREES | {"max_seq_length": 400}, **options)
    counts.clear()  # of the probes
    trainer.train()
    log, nodes = trainer.state.log_history[0], distinct_prefixes(sequences)
    assert log["prefix_sharing"] == pytest.approx(sum(map(len, sequences)) / nodes)
    assert log["packing_efficiency"] == pytest.approx(nodes / 400)
    return counts


@pytest.mark.parametrize("fused", [True, False])
def test_each_token_that_a_target_needs_reaches_the_embedding_once(tmp_path, fused):
    assert computed_and_logged(tmp_path, fused_loss=fused) == [distinct_prefixes(ids[:-1] for ids in random_forest(5))]


def test_two_ranks_share_those_tokens(tmp_path):
    half = -(-distinct_prefixes(random_forest(5)) // 2)
    assert fork(computed_and_logged, tmp_path, sequence_parallel_degree=2, ranks=2) == [[half]] * 2


def job(folder, dies=False):
    trainer = axolotl_trainer(folder, Dataset.from_list(rows_of(0)).shuffle(0), per_device_train_batch_size=1, **TREES)
    if dies:
        trainer.add_callback(At(3, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    return train(trainer, newest_checkpoint(folder) is not None)


def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    assert attempt(job, tmp_path / "run", True)[0][0] == -signal.SIGKILL
    assert_continues(fork(job, tmp_path / "run")[0], fork(job, tmp_path / "unbroken")[0], 2)


@pytest.mark.parametrize("trees", [False, True])
def test_a_subclass_sees_whole_sets(tmp_path, trees):
    rows, seen = [row | {"question": f"q{index % 5}"} for index, row in enumerate(rows_of(1))], []

    class Look(AxolotlTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen.extend(set(inputs["question"]))
            return super().compute_loss(model, inputs, *args, **kwargs)

    options = TREES | {"tree_packing": trees, "keep_together": "question", "sample_packing_bin_size": 2}
    make_trainer(tmp_path, tiny_model(), rows, Look, **options).train()
    assert sorted(seen) == [f"q{index}" for index in range(5)]


def test_a_run_that_would_gain_says_so_once(tmp_path, caplog):
    shared = [{"input_ids": [*range(3, 27), 30 + index]} for index in range(20)]
    apart = [{"input_ids": [30 + index, *range(3, 27)]} for index in range(20)]
    for rows, options, times in (
        (apart, {"tree_packing": False}, 0),
        (shared, {}, 0),
        (shared, {"tree_packing": False}, 1),
    ):
        trainer = make_trainer(tmp_path, tiny_model(), rows, max_steps=1, **TREES | options)
        trainer.train(), trainer.train()
        assert caplog.text.count("with tree_packing") == times


BAD = {
    "tree_packing needs sample_packing": {"sample_packing": False},
    "cannot go with neftune": {"neftune_noise_alpha": 5},
    "cannot go with label_smoothing": {"label_smoothing_factor": 0.1},
    "names the column 'nope'": {"keep_together": "nope"},
    "which a stream does not give": {"rows": Stream(rows_of(0)), "max_steps": 1},
    "cannot share prefixes.*load-balancing": {"model": "qwen3_moe"},
}


@pytest.mark.parametrize("message", BAD)
def test_refusals(tmp_path, message):
    options = {"rows": rows_of(0), **TREES, **BAD[message]}
    model = family_model(options.pop("model", "llama"))
    model.config.output_router_logits = "balancing" in message
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, model, **options).train()
