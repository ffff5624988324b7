"""Rates, schedules and the multiple-choice scores on two ranks, under DeepSpeed and FSDP2."""

from importlib.util import find_spec

import pytest
import torch
from torch.distributed.tensor import DTensor

from tests.checkpoint.jobs import fork
from tests.checkpoint.test_sharded import fsdp2, zero
from tests.optim.trainers import logged
from tests.tiny import tiny_model
from tests.trainer.test_bench import bench_scores, bench_trainer, expected_scores

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
OPTIONS = {
    "max_steps": 4,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "embedding_lr_scale": 0.25,
    "lr_groups": [{"name": "top", "modules": ["layers.1.mlp"], "lr": 0.03}],
    "alternate_lr_scheduler_type": "rex",
    "warmup_steps": 1,
    "curriculum_sampling": True,
    "optim": "adamw_torch",
    "adam_epsilon": 1e-4,  # or rounding in a gradient near zero would move a weight by a whole step
    "sample_packing": True,
    "max_seq_length": 8,
}
RATES = ["learning_rate", "learning_rate/embeddings", "learning_rate/top"]


def outcome(trainer):
    rates = {name: logged(trainer, name) for name in RATES}
    scores = bench_scores(trainer.evaluate())
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_fp32_param as whole
    else:

        def whole(p):
            return p.full_tensor() if isinstance(p, DTensor) else p

    assert not trainer.is_fsdp_enabled or any(isinstance(p, DTensor) for p in trainer.model.parameters())
    return rates, scores, {name: whole(p).detach().numpy() for name, p in trainer.model.named_parameters()}


def on_ranks(folder, backend, kind, checkpoint=None):
    trainer = bench_trainer(folder, tiny_model(), **OPTIONS | backend(kind), save_strategy="steps", save_steps=2)
    trainer.train(resume_from_checkpoint=checkpoint)
    return outcome(trainer)


@pytest.mark.slow_except("zero-2")
@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        pytest.param(zero, 2, marks=needs_deepspeed),
        pytest.param(zero, 3, marks=needs_deepspeed),
        (fsdp2, "SHARDED_STATE_DICT"),
    ],
)
def test_two_ranks_match_one_process_also_after_a_resume(tmp_path, backend, kind):
    alone = bench_trainer(tmp_path / "alone", tiny_model(), **OPTIONS, gradient_accumulation_steps=2)
    alone.train()
    rates, _, weights = outcome(alone)
    assert [values[1] for values in rates.values()] == [0.01, 0.0025, 0.03]
    whole = fork(on_ranks, tmp_path / "run", backend, kind, ranks=2)
    resumed = fork(on_ranks, tmp_path / "run", backend, kind, str(tmp_path / "run" / "checkpoint-2"), ranks=2)
    for found_rates, scores, found_weights in whole + resumed:
        assert found_rates == rates
        torch.testing.assert_close(found_weights, weights, atol=2e-5, rtol=0)
        assert scores == expected_scores(alone.model)


def refusals(folder):
    scheduler, optimizer = {"scheduler": {"type": "WarmupLR", "params": {}}}, {"optimizer": {"type": "AdamW"}}
    for section, options in [
        (optimizer, {"embedding_lr": 0.1}),
        (scheduler, {"embedding_lr": 0.1}),
        (scheduler, {"alternate_lr_scheduler_type": "rex"}),
    ]:
        with pytest.raises(
            ValueError, match=f'{next(iter(options))} would have no effect: the "{next(iter(section))}"'
        ):
            bench_trainer(folder, tiny_model(), None, deepspeed=zero(1)["deepspeed"] | section, **options)


@needs_deepspeed
def test_a_deepspeed_config_that_takes_over_the_rates_is_refused(tmp_path):
    fork(refusals, tmp_path, ranks=2)
