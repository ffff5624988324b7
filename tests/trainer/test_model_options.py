"""Options of the model or the Trainer that depend on a batch's layout: the balancing loss, NEFTune, activated LoRA."""

import math

import pytest
import torch
from datasets import Dataset
from torch.nn import functional
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from axo_core import AxolotlTrainer
from tests import reference
from tests.checkpoint.jobs import fork
from tests.sweep.families import family_model
from tests.tiny import pair_rows, tiny_model, token_rows
from tests.training import make_trainer, one_step, with_lora

ROWS = token_rows([14, 5, 9, 16])
REENTRANT = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}
LAYOUTS = {
    "padded": {"padding_free": False},
    "packed": {"sample_packing": True, "max_seq_length": 16, "sample_packing_bin_size": 1},
}


@pytest.mark.slow_except("qwen3_moe-*", "mixtral-accumulated-packed", "gpt_oss-accumulated-padded")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing_factor": 0.2}, REENTRANT], ids=["accumulated", "smoothed", "reentrant"]
)
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_each_micro_batchs_balancing_loss_is_weighted_by_its_targets(tmp_path, family, options, layout):
    model = family_model(family, output_router_logits=True, router_aux_loss_coef=0.5)
    alone, total, count = reference.reference_copy(model), 0, 0
    for row in ROWS:
        outputs, targets = alone(input_ids=torch.tensor([row["input_ids"]])), torch.tensor(row["labels"][1:])
        smoothing, trained = options.get("label_smoothing_factor", 0), (targets != -100).sum()
        total += functional.cross_entropy(outputs.logits[0, :-1], targets, reduction="sum", label_smoothing=smoothing)
        total, count = total + 0.5 * outputs.aux_loss * trained, count + trained
    trainer = make_trainer(tmp_path, model, ROWS, gradient_accumulation_steps=4, **options, **LAYOUTS[layout])
    found, log = one_step(trainer)
    assert reference.relative_error(found, reference.gradients(alone, total / count)) < 1e-5
    assert log["loss"] == pytest.approx((total / count).item(), rel=1e-5)


def test_activated_lora_is_refused_packed_and_exact_padded(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 100, 101, 7, 8], [9, 100, 101, 10, 11, 12, 13, 14])]
    model = with_lora(tiny_model(), alora_invocation_tokens=[100, 101])
    with pytest.raises(ValueError, match="activated LoRA"):
        make_trainer(tmp_path, model, rows, sample_packing=True)
    alone = reference.reference_copy(model)
    found, _ = one_step(make_trainer(tmp_path, model, rows, per_device_train_batch_size=2))
    assert reference.relative_error(found, reference.gradients(alone, reference.token_loss(alone, rows))) < 1e-5


def largest_noise(folder, rows, **options):
    """For each token id, the largest change of its embedding in a step."""
    model, largest = tiny_model(), {}

    def note_ids(layer, args):
        layer.ids = args[0].flatten()

    def measure(layer, args, kwargs):
        if layer.training:
            ids = model.model.embed_tokens.ids
            noise = (args[0].flatten(0, 1) - model.model.embed_tokens.weight[ids]).abs().amax(1)
            for token, size in zip(ids.tolist(), noise.tolist(), strict=True):
                largest[token] = max(size, largest.get(token, 0))

    model.model.embed_tokens.register_forward_pre_hook(note_ids)
    model.model.layers[0].register_forward_pre_hook(measure, with_kwargs=True)
    make_trainer(folder, model, rows, neftune_noise_alpha=5.0, per_device_train_batch_size=3, **options).train()
    assert not model.model.embed_tokens._forward_hooks
    return largest


# Each sample has its own token after a prefix that all share.
NOISY = [dict.fromkeys(("input_ids", "labels"), [3] * 9 + [length] * (length - 9)) for length in (24, 60, 200)]
BOUNDS = {length: 5 / math.sqrt(32 * length) for length in (24, 60, 200)}


@pytest.mark.parametrize("options", [{}, {"sample_packing": True, "max_seq_length": 200}], ids=["padded", "packed"])
def test_neftunes_noise_follows_each_samples_own_length(tmp_path, options):
    found = largest_noise(tmp_path, NOISY, **options)
    assert {token: found[token] for token in BOUNDS} == pytest.approx(BOUNDS, rel=0.02)
    assert found[24] == pytest.approx(0.180, abs=0.003)


def test_also_where_ranks_share_a_row(tmp_path):
    options = {"sample_packing": True, "max_seq_length": 200, "sequence_parallel_degree": 2}
    ranks = fork(largest_noise, tmp_path, NOISY, ranks=2, **options)
    assert {token: max(found.get(token, 0) for found in ranks) for token in BOUNDS} == pytest.approx(BOUNDS, rel=0.02)


def test_a_pairs_responses_follow_their_own_sides(tmp_path):
    pair = {
        "input_ids": [3] * 9 + [24] * 15,
        "rejected_input_ids": [3] * 9 + [60] * 51,
        "prompt_attention_mask": [1] * 9,
    }
    found = largest_noise(tmp_path, [pair], orpo_alpha=0.1)
    assert [found[24], found[60]] == pytest.approx([BOUNDS[24], BOUNDS[60]], rel=0.02)


def with_token(rows, column, token):
    return [*rows[:-1], {**rows[-1], column: [*rows[-1][column][:-1], token]}]


@pytest.mark.parametrize("as_given", [list, Dataset.from_list])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (with_token(ROWS * 4, "input_ids", 264), {}),
        (with_token(ROWS * 4, "input_ids", -3), {}),
        (with_token(ROWS * 3 + ROWS[::-1], "labels", 900), {"sample_packing": True, "max_seq_length": 14}),
        (with_token(pair_rows([(3, 4, 5)] * 16), "rejected_input_ids", 300), {"orpo_alpha": 0.1}),
    ],
)
def test_a_token_outside_the_vocabulary_is_named_before_the_first_step(tmp_path, as_given, rows, options):
    trainer = make_trainer(tmp_path, tiny_model(), trainer_options={"train_dataset": as_given(rows)}, **options)
    with pytest.raises(ValueError, match=r"Sample 15 of train_dataset: .* is (264|-3|900|300), .* 0 to 263"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_also_in_an_evaluation_set_and_in_a_stream(tmp_path):
    bad = Dataset.from_list(with_token(ROWS, "input_ids", 264))
    trainer = make_trainer(
        tmp_path, tiny_model(), ROWS, trainer_options={"eval_dataset": {"b": bad}}, eval_strategy="epoch"
    )
    with pytest.raises(ValueError, match="Sample 3 of eval_dataset b"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(ValueError, match=r"A sample of step 1: .* is 264"):
        make_trainer(tmp_path, tiny_model(), bad.to_iterable_dataset(), sample_packing=True, max_steps=1).train()


def test_a_loss_of_the_users_may_mark_labels_as_it_likes(tmp_path):
    class Marks(AxolotlTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, {**inputs, "labels": inputs["labels"].abs().clamp(max=99)}, **kwargs)

    assert make_trainer(tmp_path, tiny_model(), with_token(ROWS, "labels", -1), Marks).train().global_step == 4


@pytest.mark.parametrize("compute_metrics", [None, lambda _: {"f1": 0.25}])
def test_the_default_objective_of_a_search_is_the_stock_trainers(tmp_path, compute_metrics):
    parts = {"model_init": lambda: tiny_model(), "eval_dataset": ROWS, "compute_metrics": compute_metrics}
    trainer = make_trainer(tmp_path, None, ROWS, trainer_options=parts, sample_packing=True, save_strategy="epoch")
    best = trainer.hyperparameter_search(lambda trial: {"seed": trial.suggest_int("seed", 1, 1)}, n_trials=1)
    assert best.objective == (0.25 if compute_metrics else trainer.state.log_history[-1]["eval_loss"])


def test_a_quantised_model_from_model_init_trains_after_an_evaluation(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "model")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def make():
        return with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "model", quantization_config=config))

    def gradients(evaluates):
        parts = {"model_init": make, "eval_dataset": ROWS}
        options = {"padding_free": False, "per_device_train_batch_size": 4, "eval_on_start": evaluates}
        return one_step(make_trainer(tmp_path, None, ROWS, trainer_options=parts, **options))[0]

    torch.testing.assert_close(gradients(evaluates=True), gradients(evaluates=False))
