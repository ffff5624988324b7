import pytest
import torch
from datasets import Dataset

from axo_core import AxolotlTrainer
from axo_core.objectives.orpo import orpo_losses
from axo_kernels import chunked
from axo_kernels.head_pass import HeadPass
from tests import reference
from tests.tiny import pair_rows, tiny_model, tiny_tokenizer
from tests.training import QUIET, make_trainer, one_step, with_lora

ALPHA = 0.7
PAIRS = pair_rows([(9, 7, 3), (1, 2, 9), (12, 1, 1), (3, 10, 11)])
LAYOUTS = {
    "one batch": {"per_device_train_batch_size": 4},
    "four micro-batches": {"gradient_accumulation_steps": 4},
    "packed": {"sample_packing": True, "max_seq_length": 16, "per_device_train_batch_size": 8},
    # A row holds 16 tokens, fewer than two of the pairs take.
    "packed and accumulated": {"sample_packing": True, "max_seq_length": 16, "gradient_accumulation_steps": 4},
}


class Padded(AxolotlTrainer):
    def orpo_compute_logps(self, *args):
        self.took_padded_path = True
        return super().orpo_compute_logps(*args)


def check_step(folder, model, rows=PAIRS, given=None, **options):
    alone = reference.reference_copy(model)
    expected = reference.orpo_terms(alone, rows, ALPHA, options.get("orpo_nll_on_prompt", True))
    trainer = make_trainer(folder, model, given or rows, orpo_alpha=ALPHA, **options)
    found, log = one_step(trainer)
    assert reference.relative_error(found, reference.gradients(alone, expected["loss"])) < 1e-5
    assert {key: log[key] for key in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, rel=1e-5, abs=1e-6
    )
    return trainer


@pytest.mark.parametrize("on_prompt", [True, False])
@pytest.mark.parametrize("cls", [AxolotlTrainer, Padded])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_equals_each_sequence_alone(tmp_path, layout, cls, on_prompt):
    trainer = check_step(tmp_path, tiny_model("mistral"), cls=cls, orpo_nll_on_prompt=on_prompt, **LAYOUTS[layout])
    assert hasattr(trainer, "took_padded_path") == (cls is Padded)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda: tiny_model("gpt2"), {}),
        (lambda: tiny_model("gemma2"), {"fused_loss": False}),
        (lambda: with_lora(tiny_model()), {"activation_checkpointing": True}),
        (tiny_model, {"multipack_real_batches": True}),
    ],
)
def test_other_models_and_options(tmp_path, model, options):
    check_step(tmp_path, model(), **LAYOUTS["packed"], **options)


def test_each_prompt_goes_through_the_model_once(tmp_path):
    model, sizes = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    trainer = make_trainer(tmp_path, model, pair_rows([(40, 5, 7)]), orpo_alpha=ALPHA)
    sizes.clear()  # of the probes
    trainer.train()
    assert sizes == [40 + 4 + 6]


@pytest.mark.parametrize("on_prompt", [True, False])
@pytest.mark.parametrize(("layout", "rows"), [("one batch", 24), ("packed", 24), ("packed and accumulated", 1)])
def test_the_head_projects_each_target_once(tmp_path, monkeypatch, layout, rows, on_prompt):
    """With chunks smaller than the batch, and the gradients still right."""
    monkeypatch.setattr(chunked, "_CPU_ROWS", rows)
    visit, visits = HeadPass._visit, []

    def counting(self, part, weights, projected=False):
        if weights is not None:
            visits.append(projected)
        visit(self, part, weights, projected)

    monkeypatch.setattr(HeadPass, "_visit", counting)
    monkeypatch.setattr(chunked, "_differentiate", None)  # the backward pass has nothing left to compute
    check_step(tmp_path, tiny_model(), orpo_nll_on_prompt=on_prompt, **LAYOUTS[layout])
    assert len(visits) > 1
    assert all(visits)


def test_pairs_with_one_system_prompt_or_responses_that_start_alike(tmp_path):
    system, rows = list(range(50, 62)), []
    for row in PAIRS:
        start = row["labels"].count(-100)
        sides = {
            p: system + row[p + "input_ids"][:start] + [7, 8] + row[p + "input_ids"][start:] for p in ("", "rejected_")
        }
        rows.append({f"{p}input_ids": ids for p, ids in sides.items()})
        rows[-1] |= {f"{p}labels": [-100] * (12 + start) + ids[12 + start :] for p, ids in sides.items()}
    check_step(tmp_path, tiny_model("mistral", sliding_window=15), rows, **LAYOUTS["one batch"])


@pytest.mark.parametrize("cls", [AxolotlTrainer, Padded])
def test_sides_whose_prompts_differ_and_labels_with_gaps(tmp_path, cls):
    rows = pair_rows([(6, 5, 4), (4, 3, 6)])
    rows[0]["rejected_input_ids"][3] = 1
    rows[1]["rejected_input_ids"][0] = 1
    rows[0]["labels"][-1] = rows[1]["rejected_labels"][6] = -100
    check_step(tmp_path, tiny_model(), rows, cls=cls, **LAYOUTS["one batch"])


def axolotl_columns(row, width):
    def padded(values, fill):
        return values + [fill] * (width - len(values))

    columns = {"prompt_attention_mask": padded([1] * row["labels"].count(-100), 0)}
    for prefix in ("", "rejected_"):
        ids = row[prefix + "input_ids"]
        columns |= {prefix + "input_ids": padded(ids, 0), prefix + "attention_mask": padded([1] * len(ids), 0)}
        columns[prefix + "labels"] = padded(row[prefix + "labels"], -100)
    return columns


@pytest.mark.parametrize("width", [16, 32])
@pytest.mark.parametrize("cls", [AxolotlTrainer, Padded])
def test_axolotls_columns_padded_to_any_width(tmp_path, cls, width):
    rows = [axolotl_columns(row, width) for row in PAIRS]
    trainer = check_step(tmp_path, tiny_model(), given=rows, cls=cls, **LAYOUTS["one batch"])
    batch = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    expected = reference.orpo_terms(reference.reference_copy(trainer.model), PAIRS, ALPHA)["loss"]
    assert trainer.compute_loss(trainer.model, batch).item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_model_that_fails_the_probe_trains_padded_but_not_packed(tmp_path):
    def model():
        return tiny_model("bloom")

    with pytest.warns(UserWarning, match="padded"):
        check_step(tmp_path, model(), **LAYOUTS["one batch"])
    with pytest.raises(ValueError, match="BloomForCausalLM cannot take packed batches"):
        make_trainer(tmp_path, model(), PAIRS, orpo_alpha=ALPHA, **LAYOUTS["packed"])


def test_at_batch_size_1_loss_and_metrics_equal_trls(tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    text = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    config = ORPOConfig(str(tmp_path), beta=ALPHA, bf16=False, remove_unused_columns=False, **QUIET)
    theirs = ORPOTrainer(model=tiny_model(), args=config, train_dataset=text, processing_class=tiny_tokenizer())
    names = {
        "logps/chosen": "chosen_geometric_mean",
        "logps/rejected": "rejected_geometric_mean",
        "log_odds_chosen": "log_odds",
    }
    names |= {name: name for name in ("log_odds_ratio", "nll_loss", "rewards/accuracies", "rewards/margins")}
    for row in PAIRS:
        sides = {"chosen": "", "rejected": "rejected_"}
        batch = {
            f"{side}_{n}": torch.tensor([row[key + n]]) for side, key in sides.items() for n in ("input_ids", "labels")
        }
        batch |= {f"{side}_attention_mask": torch.ones_like(batch[f"{side}_input_ids"]) for side in sides}
        loss, metrics = theirs.get_batch_loss_metrics(theirs.model, batch)
        found, log = one_step(make_trainer(tmp_path, tiny_model(), [row], orpo_alpha=ALPHA))
        assert log["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert {name: log[ours] for name, ours in names.items()} == pytest.approx(
            {name: float(metrics[name]) for name in names}, abs=1e-5
        )
        assert reference.relative_error(found, reference.gradients(theirs.model, loss)) < 1e-5


@pytest.mark.parametrize("options", [{}, {"sample_packing": True, "max_seq_length": 16}])
@pytest.mark.parametrize("size", [1, 3])
def test_evaluation_has_its_own_metrics_weighted_by_pairs(tmp_path, options, size):
    expected = reference.orpo_terms(reference.reference_copy(tiny_model()), PAIRS, ALPHA)
    trainer = make_trainer(tmp_path, tiny_model(), orpo_alpha=ALPHA, per_device_eval_batch_size=size, **options)
    predicted = trainer.predict(Dataset.from_list(PAIRS))
    assert len(predicted.predictions) == len(predicted.label_ids) == 4
    for prefix, found in (("eval", trainer.evaluate(Dataset.from_list(PAIRS))), ("test", predicted.metrics)):
        assert {k: found[f"{prefix}_{k}"] for k in expected} == pytest.approx(
            {k: v.item() for k, v in expected.items()}, abs=1e-5
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_probabilities_give_finite_losses_and_gradients(dtype):
    grid = torch.cartesian_prod(*[torch.tensor([0, -1e-9, -1e-4, -100])] * 2).to(dtype).requires_grad_()
    losses, metrics = orpo_losses(grid[:, 0], grid[:, 1], -grid[:, 0], ALPHA)
    losses.sum().backward()
    assert losses.dtype == torch.float32
    assert all(x.isfinite().all() for x in (losses, grid.grad, *metrics.values()))
    resolved = (grid < 0).all(1)
    a, b = grid.detach().double()[resolved].T
    assert torch.allclose(
        metrics["log_odds"][resolved].double(), a - b - (1 - a.exp()).log() + (1 - b.exp()).log(), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("strategy", ["drop", "truncate"])
def test_a_prompt_over_the_limit_is_dropped_and_never_nan(tmp_path, strategy):
    given = [*PAIRS, *pair_rows([(30, 2, 2)])]
    check_step(
        tmp_path,
        tiny_model(),
        given=given,
        max_seq_length=16,
        excess_length_strategy=strategy,
        per_device_train_batch_size=5,
    )


def test_concatenation_accepts_a_packed_batch_or_padded_sides(tmp_path):
    rows = pair_rows([(2, 3, 1), (1, 1, 2)])
    packed = make_trainer(tmp_path, tiny_model(), orpo_alpha=ALPHA).data_collator(rows)
    sides = [axolotl_columns(row, 5) for row in rows]
    padded = {name: torch.tensor([row[name] for row in sides]) for name in sides[0]}
    expected = {
        name: torch.cat([padded[name], padded["rejected_" + name]]).tolist()
        for name in ("input_ids", "labels", "attention_mask")
    }
    expected["prompt_attention_mask"] = [[1, 1, 0, 0, 0], [1, 0, 0, 0, 0]]
    narrow = {
        name: values[:, :3] if name.startswith(("rejected", "prompt")) else values for name, values in padded.items()
    }
    for batch in (packed, padded, narrow):
        assert {k: v.tolist() for k, v in AxolotlTrainer.orpo_concatenate_inputs(batch).items()} == expected
