"""The checkpoint that is kept as the best is the best, by any metric that is logged."""

import pytest
from safetensors.torch import load_file
from transformers import TrainingArguments

from axo_core import AxolotlTrainer, AxolotlTrainingArguments
from tests.checkpoint.runs import USUAL, assert_continues, axolotl_trainer, names, numbered, small_model, train
from tests.tiny import pair_rows

ROWS = numbered([5, 9, 3, 12])
RANKED = {"eval_strategy": "steps", "load_best_model_at_end": True, "max_steps": 3, "per_device_train_batch_size": 4}
LOWER = {"loss", "nll_loss", "perplexity", "rewards/rejected", "logps/rejected", "rejected_geometric_mean"}
GREATER = {
    *("mean_token_accuracy", "rewards/chosen", "rewards/accuracies", "rewards/margins", "logps/chosen"),
    *("chosen_geometric_mean", "log_odds", "log_odds_ratio", "samples_per_second", "steps_per_second"),
}
TIMES = {"runtime", "model_preparation_time"}


def learner(folder, rows=ROWS, **options):
    """It is evaluated on what it trains on, so every step improves it."""
    trainer = axolotl_trainer(folder, rows, small_model(attention_dropout=0.0), **RANKED | options)
    trainer.eval_dataset = rows
    return trainer


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


@pytest.mark.slow_except("perplexity-True", "eval_mean_token_accuracy-False")
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("metric", ["perplexity", "eval_mean_token_accuracy"])
def test_the_best_is_kept_and_loaded(tmp_path, packed, metric):
    trainer = learner(tmp_path, sample_packing=packed, metric_for_best_model=metric, save_total_limit=1)
    trainer.train()
    values = logged(trainer, "eval_" + metric.removeprefix("eval_"))
    step = (min if metric == "perplexity" else max)(values, key=values.get)
    assert step > 1
    assert names(tmp_path) == [f"checkpoint-{step}"]
    assert load_file(tmp_path / f"checkpoint-{step}/model.safetensors")["lm_head.weight"].equal(
        trainer.model.lm_head.weight
    )


@pytest.mark.parametrize("objective", [{}, {"objective": "dpo"}, {"objective": "simpo"}, {"orpo_alpha": 0.1}])
def test_every_logged_metric_has_its_direction(tmp_path, objective):
    rows = pair_rows([(3, 2, 4)]) if objective else ROWS
    trainer = axolotl_trainer(tmp_path, rows, **objective)
    metrics = {name.removeprefix("eval_") for name in trainer.evaluate(rows) if name.startswith("eval_")}
    assert metrics <= LOWER | GREATER | TIMES
    for name in metrics | {"distill_divergence"}:
        for spelling in (name, f"eval_second_set_{name}"):
            args = AxolotlTrainingArguments(str(tmp_path), use_cpu=True, metric_for_best_model=spelling)
            assert args.greater_is_better == (name in GREATER), spelling


def test_the_metrics_of_rollouts_have_their_direction(tmp_path):
    lower = ["kl", "completions/clipped_ratio", "tools/failure_frequency", "eval_tools/malformed_frequency"]
    for name in [*lower, "reward", "rewards/math/mean", "tools/call_frequency"]:
        args = AxolotlTrainingArguments(str(tmp_path), use_cpu=True, metric_for_best_model=name)
        assert args.greater_is_better == (name not in lower), name


def test_stock_arguments_get_the_direction_too(tmp_path):
    args = TrainingArguments(str(tmp_path), **USUAL, metric_for_best_model="perplexity")
    assert AxolotlTrainer(small_model(), args).args.greater_is_better is False


def test_a_run_that_ranked_the_wrong_way_round_is_ranked_again_on_a_resume(tmp_path):
    options = {"metric_for_best_model": "perplexity", "lr_scheduler_type": "constant"}
    learner(tmp_path, greater_is_better=True, **options).train()
    resumed = learner(tmp_path, **options)
    resumed.train(True)
    assert resumed.state.best_model_checkpoint == str(tmp_path / "checkpoint-3")
    assert resumed.state.best_metric == min(logged(resumed, "eval_perplexity").values())


@pytest.mark.parametrize(
    "more", [{}, {"eval_strategy": "epoch", "save_strategy": "epoch"}, {"lr_scheduler_type": "reduce_lr_on_plateau"}]
)
def test_an_unknown_metric_loses_no_training(tmp_path, more):
    options = {"per_device_train_batch_size": 2, "sample_packing": False, "max_steps": 4, "eval_steps": 2} | more
    options["save_steps"] = 4
    with pytest.raises(ValueError, match=r"'los', but the evaluation gave only loss, .*step 2 has been saved"):
        learner(tmp_path / "run", metric_for_best_model="los", **options).train()
    unbroken = train(learner(tmp_path / "unbroken", metric_for_best_model="loss", **options))
    assert_continues(train(learner(tmp_path / "run", metric_for_best_model="loss", **options), True), unbroken, after=2)
