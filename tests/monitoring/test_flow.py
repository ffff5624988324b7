import itertools
from functools import partial

import pytest
import torch
from transformers import TrainerCallback

from axo_core import FlowCallback
from tests.monitoring.rig import Arguments, At, logged, make, rows, stock, training_logs


class Events(TrainerCallback):
    def __init__(self):
        self.evaluated, self.saved = [], []

    def on_evaluate(self, args, state, control, **kwargs):
        self.evaluated.append(state.global_step)

    def on_save(self, args, state, control, **kwargs):
        self.saved.append(state.global_step)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, passes=None):
        self.passes = itertools.repeat(1) if passes is None else iter(range(passes))

    def __iter__(self):
        return iter(rows([5] * 3) if next(self.passes, None) is not None else [])


def with_mixin(folder, events, **options):
    return make(folder, callbacks=[events], **options)


def on_stock(folder, events, max_epochs=None, **options):
    return stock(folder, events, FlowCallback(max_epochs), **options)


STRATEGIES = [*itertools.product(["no", "steps", "epoch"], repeat=2), ("steps", "best"), ("epoch", "best")]
ENDINGS = [
    ({"max_steps": 5}, 5),
    ({"max_steps": 6}, 6),
    ({"num_train_epochs": 2}, 8),
    ({"num_train_epochs": 5, "max_epochs": 1}, 4),
    ({"num_train_epochs": 5, "max_epochs": 3, "gradient_accumulation_steps": 3}, 6),
]


@pytest.mark.parametrize(
    ("build", "evaluate", "save"),
    [*((with_mixin, *pair) for pair in STRATEGIES), (on_stock, "steps", "epoch"), (on_stock, "epoch", "best")],
)
def test_the_last_step_is_evaluated_and_saved_once(build, evaluate, save, tmp_path):
    strategies = {"eval_strategy": evaluate, "save_strategy": save, "eval_steps": 3, "save_steps": 3}
    if save == "best":  # higher is better while the loss falls, so the last step is not the best
        strategies |= {"metric_for_best_model": "loss", "greater_is_better": True}
    for index, (ending, last) in enumerate(ENDINGS):
        events = Events()
        result = build(tmp_path / str(index), events, save_only_model=True, **strategies, **ending).train()
        assert result.global_step == last
        assert (events.evaluated.count(last), events.saved.count(last)) == (evaluate != "no", save != "no"), ending
        assert (tmp_path / str(index) / f"checkpoint-{last}").is_dir() == (save != "no")


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_delay_past_the_end_does_not_skip_the_last_evaluation(strategy, tmp_path):
    events = Events()
    with_mixin(tmp_path, events, eval_strategy=strategy, eval_delay=100).train()
    assert events.evaluated == [4]


def test_max_epochs_keeps_the_schedule_and_shortens_the_time_left(tmp_path, clock):
    whole = make(tmp_path / "a", num_train_epochs=3)
    short = make(tmp_path / "b", num_train_epochs=3, max_epochs=2, clock=clock)
    whole.train(), short.train()
    rates = [[logs["learning_rate"] for logs in training_logs(trainer)] for trainer in (whole, short)]
    assert rates[1] == rates[0][:8]
    first = logged(tmp_path / "b")[0]
    assert (first["global_step/max_steps"], first["remaining_time"]) == ("1/8", "7s")


def test_a_resume_stops_at_the_same_epoch_and_trains_nothing_past_it(tmp_path):
    options = {"num_train_epochs": 4, "max_epochs": 2, "save_strategy": "steps", "save_steps": 3}
    make(tmp_path, **options).train()
    assert make(tmp_path, **options).train(str(tmp_path / "checkpoint-3")).global_step == 8
    assert make(tmp_path, **options).train(True).global_step == 8
    with pytest.raises(ValueError, match="max_epochs=2 leaves nothing to train"):
        on_stock(tmp_path, Events(), **options).train(True)
    assert make(tmp_path, **options | {"max_epochs": 3}).train(True).global_step == 12


@pytest.mark.parametrize("build", [with_mixin, on_stock])
@pytest.mark.parametrize(("passes", "max_epochs"), [(None, 2), (2, None)])
def test_a_stream_that_ends_early_is_evaluated_and_saved(build, passes, max_epochs, tmp_path):
    events = Events()
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 50, "save_steps": 50}
    options |= {"parts": {"train_dataset": Stream(passes)}, "accelerator_config": {"dispatch_batches": False}}
    build(tmp_path, events, max_steps=20, max_epochs=max_epochs, **options).train()
    assert (events.evaluated, events.saved) == ([6], [6])


def test_a_stop_that_another_callback_asks_for_brings_nothing_with_it(tmp_path):
    events, stop = Events(), At(2, lambda control: setattr(control, "should_training_stop", True))
    make(tmp_path, callbacks=[events, stop], eval_strategy="steps", eval_steps=9, save_strategy="steps").train()
    assert (events.evaluated, events.saved) == ([], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"progress": "fancy"}, "progress='fancy' is not one of auto, panel"),
        *(({"max_epochs": value}, "not a whole number of at least 1") for value in (0, -1, 1.5, True, "2")),
        ({"max_epochs": 4, "num_train_epochs": 3}, "max_epochs=4 would have no effect.*num_train_epochs=3"),
        ({"run_store": True}, "run_store=True is not a path"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        partial(Arguments, str(tmp_path), use_cpu=True)(**options)
