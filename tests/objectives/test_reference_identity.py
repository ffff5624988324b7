"""Stored scores, and the copy of the starting weights, serve only for as long as they are the reference's."""

import errno
import json
import os
import shutil
import signal
from itertools import islice

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from axo_core import AxolotlTrainer
from axo_core.checkpoint import reference as stored_scores
from axo_core.checkpoint.reference import FILE_NAME, ReferenceScores
from axo_core.loss import reference as scoring
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import At, Stream
from tests.objectives.test_reference import PAIRS, SAVED, UNSEEN, dpo, losses
from tests.paths import ROOT
from tests.sweep.families import family_model
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.training import make_trainer, with_lora

LN_2 = pytest.approx(0.693147, abs=1e-4)
EVALUATED = {"eval_dataset": Dataset.from_list(UNSEEN)}


def lora(**options):
    return with_lora(tiny_model(), **options)


def first_layer(model):
    return model.get_base_model().model.layers[0]


def test_a_layer_that_is_frozen_in_mid_run(tmp_path):
    def run(**parts):
        model = lora()
        parts["callbacks"] = [At(2, lambda: first_layer(model).requires_grad_(False))]
        (trainer := dpo(tmp_path, model, Stream(PAIRS), parts)).train()
        return losses(trainer)

    assert run() == pytest.approx(run(ref_model=lora()), rel=1e-5)


def test_evaluation_after_everything_is_frozen(tmp_path):
    (trainer := dpo(tmp_path, lora())).train()
    (other := dpo(tmp_path / "other", lora())).train()
    trainer.model.requires_grad_(False)
    margin = trainer.evaluate(UNSEEN)["eval_rewards/margins"]
    assert margin == other.evaluate(UNSEEN)["eval_rewards/margins"]
    assert abs(margin) > 0.01


def test_a_frozen_weight_that_is_edited_after_training_is_an_error(tmp_path):
    (trainer := dpo(tmp_path, lora())).train()
    first_layer(trainer.model).input_layernorm.weight.data.mul_(2)
    with pytest.raises(ValueError, match=r"frozen weights have changed\. Pass the starting model as ref_model"):
        trainer.evaluate(UNSEEN)


def test_a_baseline_evaluation_does_not_fix_the_reference(tmp_path):
    trainer = dpo(tmp_path, model := tiny_model(), parts={"eval_dataset": Dataset.from_list(PAIRS)})
    trainer.evaluate()
    make_trainer(tmp_path / "sft", model, token_rows([9] * 4), learning_rate=0.1).train()
    assert trainer.evaluate()["eval_loss"] == LN_2
    trainer.train()
    assert losses(trainer)[0] == LN_2
    (later := dpo(tmp_path, tiny_model())).train()
    assert losses(later)[0] == LN_2


def two_adapters(active):
    model = lora()
    model.add_adapter("other", LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.set_adapter(active)
    return model


def large_vocabulary(edited):
    """The rows are one pair's, and none of the evenly spaced values that the `digest` covers is changed."""
    model = tiny_model(vocab_size=32_000)
    if edited:
        change = torch.zeros(32_000, 32)
        change[PAIRS[5]["input_ids"]] = 1
        change.view(-1)[:: change.numel() // 4096 | 1] = 0
        model.get_input_embeddings().weight.data += change
    return model


SECOND_RUNS = {
    "lora_alpha": lambda second: (lora(lora_alpha=8 + 8 * second), {}),
    "the active adapter": lambda second: (two_adapters("other" if second else "default"), {}),
    "rope_theta": lambda second: (tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 9.0 + second}), {}),
    "the precision": lambda second: (tiny_model(), {"bf16": not second}),
    "four embedding rows": lambda second: (large_vocabulary(second), {}),
}


@pytest.mark.parametrize("changed", SECOND_RUNS)
def test_a_second_run_in_the_same_folder(tmp_path, changed):
    for second in (False, True):
        model, options = SECOND_RUNS[changed](second)
        (trainer := dpo(tmp_path, model, gradient_accumulation_steps=4, max_steps=1, **options)).train()
    assert losses(trainer)[0] == LN_2
    assert abs(trainer.state.log_history[0]["rewards/chosen"]) < 1e-4


@pytest.mark.parametrize("through", ["the weight", "its data"])
def test_a_ref_model_that_is_updated(tmp_path, through):
    """As when a callback moves it towards the model. An edit of `.data` shows at the next evaluation."""
    model, other = tiny_model(), tiny_model()

    def catch_up():
        with torch.no_grad():
            for theirs, ours in zip(other.parameters(), model.parameters(), strict=True):
                (theirs if through == "the weight" else theirs.data).copy_(ours)

    trainer = dpo(tmp_path, model, parts={"ref_model": other, **EVALUATED})
    trainer.train()
    assert trainer.evaluate()["eval_loss"] != LN_2
    catch_up()
    assert trainer.evaluate()["eval_loss"] == LN_2


def test_a_resume_with_another_config_does_not_score_new_groups(tmp_path):
    dpo(tmp_path, lora(), Stream(PAIRS), max_steps=2, **SAVED).train()
    other = with_lora(tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 10.0}))
    with pytest.raises(ValueError, match="no longer gives what it gave"):
        dpo(tmp_path, other, Stream(PAIRS)).train(tmp_path / "checkpoint-2")


def test_dropout_is_back_when_a_step_ends(tmp_path):
    model = with_lora(tiny_model(attention_dropout=0.2), lora_dropout=0.5)
    (trainer := dpo(tmp_path, model)).train()
    assert losses(trainer)[0] == LN_2
    attention = first_layer(model).self_attn
    assert (attention.attention_dropout, attention.q_proj.lora_dropout["default"].p) == (0.2, 0.5)


@pytest.mark.parametrize(
    ("family", "rate"),
    [
        ("persimmon", "attention_dropout"),
        ("falcon", "hidden_dropout"),
        ("dbrx", "resid_pdrop"),
        ("gpt2", "resid_pdrop"),
    ],
)
def test_dropout_is_off_wherever_a_family_keeps_its_rate(tmp_path, family, rate):
    model = family_model(family, **{rate: 0.5})
    (trainer := dpo(tmp_path, model, max_steps=1)).train()
    assert losses(trainer)[0] == LN_2
    assert getattr(model.config, rate) == 0.5


def test_a_signal_during_scoring_stops_it_and_keeps_the_scores(tmp_path, monkeypatch):
    calls, original = [], scoring.Reference._score

    def signalling(self, batch, runner):
        calls.append(batch)
        os.kill(os.getpid(), signal.SIGTERM)
        return original(self, batch, runner)

    monkeypatch.setattr(scoring.Reference, "_score", signalling)
    trainer = dpo(tmp_path, enable_jit_checkpoint=True)
    trainer.train()
    assert (trainer.interrupted, trainer.state.global_step, len(calls)) == (True, 0, 1)
    assert 0 < len(ReferenceScores.load(tmp_path).scores) < len(PAIRS)


def test_a_full_disk_during_scoring_is_one_message_and_leaves_no_file(tmp_path, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stored_scores, "save_file", full)
    with pytest.raises(OSError, match=f"Could not write .*{FILE_NAME}: the disk is full.* No step has been taken"):
        dpo(tmp_path).train()
    assert [path.name for path in tmp_path.rglob("*") if "reference" in path.name] == []


def test_a_run_of_the_second_release_resumes_and_scores_new_groups(tmp_path):
    """Its file has neither a checksum nor a witness, and a stream's groups need the starting model."""
    released = ROOT / "tests" / "checkpoint" / "format_1" / "dpo_lora"
    expected = json.loads((released / "results.json").read_text())
    model = with_lora(tiny_model(num_hidden_layers=1), target_modules=["q_proj"])
    trainer = dpo(tmp_path, model, Stream(PAIRS), dict(EVALUATED))
    trainer.train(shutil.copytree(released / "checkpoint-2", tmp_path / "checkpoint-2"))
    assert losses(trainer) == pytest.approx(expected["losses"], rel=1e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)


def test_a_subclass_that_fetches_its_own_batches_keeps_the_reference(tmp_path):
    class Fetching(AxolotlTrainer):
        def get_batch_samples(self, epoch_iterator, num_batches, device):
            batches = list(islice(epoch_iterator, num_batches))
            return batches, self._get_num_items_in_batch(batches, device)

    def run(cls):
        options = {"objective": "dpo", "learning_rate": 1e-2, "max_steps": 4, "optim": "adamw_torch"}
        (trainer := make_trainer(tmp_path / cls.__name__, tiny_model(), PAIRS, cls, **options)).train()
        return losses(trainer)

    assert run(Fetching) == pytest.approx(run(AxolotlTrainer), rel=1e-5)


def losses_where_ranks_know_other_scores(folder):
    """An evaluation leaves each rank the scores of its own share, and only rank 0's disk has an earlier run's."""
    own_disk, more = folder / os.environ["RANK"], pair_rows([(3, 4, 5)] * 7, seed=2)
    runs = []
    for _ in range(2):
        (trainer := dpo(own_disk, lora(), per_device_train_batch_size=1)).train()
        runs.append(losses(trainer))
    trainer.evaluate(more[:1])
    trainer.train_dataset = Dataset.from_list(more)
    trainer.train()
    return *runs, len(losses(trainer))


def test_ranks_that_know_other_scores_stay_in_step(tmp_path):
    for first, second, later_steps in fork(losses_where_ranks_know_other_scores, tmp_path, ranks=2):
        assert second == pytest.approx(first, rel=1e-5)
        assert later_steps == 4
