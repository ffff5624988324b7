"""The reference is the model before the run's first step, whatever happens to the run, and is scored only once."""

import os
import signal

import pytest
import torch
from datasets import Dataset
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from axo_core import AxolotlTrainer, newest_checkpoint
from axo_core.checkpoint.reference import FILE_NAME, ReferenceScores
from axo_core.loss import prescoring
from axo_core.loss import reference as scoring
from tests import reference
from tests.checkpoint.jobs import attempt, fork
from tests.checkpoint.runs import At, Stream, assert_continues, train
from tests.objectives import formulas
from tests.parallel.engines import engine
from tests.paths import ROOT
from tests.tiny import pair_rows, tiny_model
from tests.training import make_trainer, with_lora

PAIRS = pair_rows([(5, 7, 3), (1, 2, 9), (12, 1, 1), (3, 10, 11), (8, 4, 6), (2, 2, 2), (4, 6, 1), (7, 3, 5)])
UNSEEN = pair_rows([(4, 4, 3), (2, 6, 1), (3, 3, 3)], seed=1)
SAVED = {"save_strategy": "steps", "save_steps": 1}


def dpo(folder, model=None, rows=PAIRS, parts=None, **options):
    options = {"objective": "dpo", "dpo_beta": 1.0, "learning_rate": 1e-2, "max_steps": 4, **options}
    model = model or tiny_model(attention_dropout=0.3)
    return make_trainer(folder, model, rows, AxolotlTrainer, parts, **{"per_device_train_batch_size": 2, **options})


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.fixture
def scored(monkeypatch):
    """The keys of the groups that the reference has run on."""
    keys, original = [], scoring.Reference._score

    def counted(self, batch, runner):
        keys.extend(scoring.group_keys(batch))
        return original(self, batch, runner)

    monkeypatch.setattr(scoring.Reference, "_score", counted)
    return keys


def same_as_with_an_explicit_reference(folder, name, kind):
    make = (lambda: with_lora(tiny_model())) if "lora" in kind else (lambda: tiny_model(attention_dropout=0.3))
    found = []
    for explicit in (False, True):
        with engine(name) as options:
            parts = {"eval_dataset": Dataset.from_list(UNSEEN), **({"ref_model": make()} if explicit else {})}
            trainer = dpo(folder, make(), Stream(PAIRS) if "stream" in kind else PAIRS, parts, **options)
            trainer.train()
            found.append([*losses(trainer), trainer.evaluate()["eval_loss"]])
    assert found[0] == pytest.approx(found[1], rel=1e-4)
    assert found[0][0] == pytest.approx(0.693147, abs=1e-4)
    assert abs(found[0][-1] - 0.693147) > 0.01


@pytest.mark.parametrize("kind", ["full", "lora", "stream", "lora on a stream"])
def test_the_starting_model_is_the_reference(tmp_path, kind):
    """The adapter does not start at zero, as when a run continues one."""
    same_as_with_an_explicit_reference(tmp_path, "ddp", kind)


@pytest.mark.slow_except("ddp-stream", "fsdp2-lora")
@pytest.mark.parametrize("kind", ["full", "lora", "stream"])
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "zero3"])
def test_the_same_on_two_ranks(tmp_path, name, kind):
    if name == "zero3":
        pytest.importorskip("deepspeed")
    fork(same_as_with_an_explicit_reference, tmp_path, name, kind, ranks=2)


def test_no_group_is_scored_twice_and_no_weight_is_copied(tmp_path, scored):
    parts = {"eval_dataset": Dataset.from_list(UNSEEN + PAIRS[:2])}
    trainer = dpo(tmp_path, rows=PAIRS + PAIRS[:3], parts=parts, max_steps=14, eval_strategy="steps", eval_steps=5)
    trainer.train()
    first = losses(trainer)
    trainer.train()
    assert len(scored) == len(set(scored)) == len(PAIRS + UNSEEN)
    assert trainer._axo_reference._start is None
    assert losses(trainer)[0] < first[0] - 0.1, "a second train() keeps the first one's reference"


def test_a_short_run_scores_only_what_it_meets(tmp_path, scored):
    dpo(tmp_path, max_steps=1).train()
    assert len(scored) == 2


def groups_scored_here(folder):
    keys, original = [], scoring.Reference._score
    scoring.Reference._score = lambda self, batch, runner: (
        keys.extend(scoring.group_keys(batch)) or original(self, batch, runner)
    )
    dpo(folder, per_device_train_batch_size=1).train()
    return keys


def test_ranks_share_the_scoring(tmp_path):
    first, second = fork(groups_scored_here, tmp_path, ranks=2)
    assert len({*first, *second}) == len(first + second) == len(PAIRS)
    assert min(len(first), len(second)) >= 2


def job(folder, name="ddp", dies=None):
    with engine(name) as options:
        trainer = dpo(folder, per_device_train_batch_size=1, max_steps=5, **SAVED, **options)
        calls, original = [], scoring.Reference._score

        def counted(self, batch, runner):
            if dies == "scoring" and len(calls) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            calls.append(len(scoring.group_keys(batch)))
            return original(self, batch, runner)

        scoring.Reference._score, prescoring._SAVE_SECONDS = counted, 0
        if dies == "training":
            trainer.add_callback(At(3, lambda: os.kill(os.getpid(), signal.SIGKILL)))
        return train(trainer, newest_checkpoint(folder) is not None), calls


@pytest.mark.slow_except("ddp-1")
@pytest.mark.parametrize(("name", "ranks"), [("ddp", 1), ("fsdp2", 2), ("zero3", 2)])
def test_a_run_that_is_killed_twice_ends_bit_for_bit(tmp_path, name, ranks):
    if name == "zero3":
        pytest.importorskip("deepspeed")
    unbroken = fork(job, tmp_path / "unbroken", name, ranks=ranks)[0][0]
    for dies in ("scoring", "training"):
        assert attempt(job, tmp_path / "run", name, dies, ranks=ranks)[0][0] == -signal.SIGKILL
        assert ReferenceScores.load(tmp_path / "run").scores
    (tmp_path / "run" / FILE_NAME).unlink()  # the checkpoint has its own
    resumed, calls = fork(job, tmp_path / "run", name, ranks=ranks)[0]
    assert_continues(resumed, unbroken, 2)
    assert not calls


def test_scoring_goes_on_where_it_was_killed(tmp_path):
    whole = fork(job, tmp_path / "unbroken")[0][1]
    attempt(job, tmp_path / "run", dies="scoring")
    assert fork(job, tmp_path / "run")[0][1][1:] == whole[2:], "but for one bin, which confirms the stored scores"


def test_another_models_scores_are_not_taken_from_the_folder(tmp_path):
    dpo(tmp_path).train()
    (trainer := dpo(tmp_path, tiny_model(seed=1))).train()
    assert losses(trainer)[0] == pytest.approx(0.693147, abs=1e-4)


@pytest.mark.parametrize("given", ["the starting model", "trained weights", "trained weights and ref_model"])
def test_a_resume_that_lacks_scores(tmp_path, given):
    dpo(tmp_path, max_steps=2, **SAVED).train()
    checkpoint, parts = tmp_path / "checkpoint-2", {"ref_model": tiny_model()} if "ref_model" in given else {}
    model = AutoModelForCausalLM.from_pretrained(checkpoint) if "trained" in given else None
    trainer = dpo(tmp_path / "more", model, parts={"eval_dataset": Dataset.from_list(UNSEEN), **parts})
    if given == "trained weights":
        with pytest.raises(ValueError, match="Pass the starting model as ref_model"):
            trainer.train(checkpoint)
        return
    trainer.train(checkpoint)
    weights, start = tiny_model(), tiny_model()
    weights.load_state_dict(trainer.model.state_dict())
    with reference.only_float64():
        expected = formulas.dpo(weights.double(), start.double(), UNSEEN, dpo_beta=1.0)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_resume_into_a_model_from_model_init_never_scores_with_trained_weights(tmp_path):
    unbroken = train(dpo(tmp_path, **SAVED))
    args = dpo(tmp_path / "resumed", **SAVED).args
    data = Dataset.from_list(PAIRS)
    trainer = AxolotlTrainer(None, args, train_dataset=data, model_init=lambda: tiny_model(attention_dropout=0.3))
    assert_continues(train(trainer, tmp_path / "checkpoint-2"), unbroken, 2)
    with pytest.raises(ValueError, match="ref_model"):
        trainer.evaluate(UNSEEN)


def test_dropout_stays_on_if_asked_but_never_in_the_reference(tmp_path):
    (trainer := dpo(tmp_path / "on", disable_dropout=False, max_steps=1)).train()
    dpo(tmp_path / "off", max_steps=1).train()
    assert abs(losses(trainer)[0] - 0.693147) > 0.01
    on, off = (torch.tensor(load_file(tmp_path / name / FILE_NAME)["logp"]) for name in ("on", "off"))
    assert on.equal(off)


def test_format_1_opens_and_its_keys_still_match(tmp_path):
    stored = ReferenceScores.load(ROOT / "tests" / "checkpoint" / "format_1" / "dpo")
    dpo(tmp_path).train()
    assert stored.scores.keys() == ReferenceScores.load(tmp_path).scores.keys()
    assert all(len(each) == 2 and (each < 0).all() for each in stored.scores.values())


def test_a_later_format_is_refused(tmp_path):
    ReferenceScores("model", "digest").save(tmp_path)
    with safe_open(path := tmp_path / FILE_NAME, "numpy") as file:
        about = file.metadata()
    save_file(load_file(path), path, about | {"format": "99"})
    with pytest.raises(ValueError, match="format 99, and this axo-core reads up to 1"):
        ReferenceScores.load(tmp_path)
