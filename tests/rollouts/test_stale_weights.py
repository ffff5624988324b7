"""Old weights stop a run even where they are no further from the model than bfloat16's rounding, which never does."""

import copy

import numpy as np
import pytest
from accelerate.utils import gather_object

from axo_core.rollouts.outside.mismatch import Baseline, Gap
from axo_core.rollouts.outside.sampler_check import paired_evidence
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import _whole, train
from tests.parallel.engines import engine
from tests.rollouts import vllm_stand_in
from tests.rollouts.agents import by_tokens
from tests.rollouts.online import online_trainer, policy
from tests.rollouts.test_rollout_func import sampling_from, with_function
from tests.rollouts.vllm_stand_in import LLM, Model
from tests.training import with_lora

ADAM = {"optim": "adamw_torch", "max_steps": 3, "num_generations": 48}
START = policy().bfloat16()  # made here, since ZeRO 3 would shard one that is made during a run


def checkpoint(has_lora=False):
    """As most are: in float32, with weights that bfloat16 can hold."""
    model = policy().bfloat16().float()
    return with_lora(model, init_lora_weights=True) if has_lora else model


def in_bfloat16(trainer):
    if hasattr(trainer.model, "merge_and_unload"):
        return copy.deepcopy(trainer.model).merge_and_unload().bfloat16()
    sampler = copy.deepcopy(START)
    sampler.load_state_dict({name: _whole(weight) for name, weight in trainer.model.named_parameters()})
    return sampler


def stops_within_rounding(folder, has_lora, **options):
    old = sampling_from(lambda _: START)
    trainer = with_function(folder, old, model=checkpoint(has_lora), **ADAM | options)
    with pytest.raises(ValueError, match="its log-probabilities are those of an earlier step"):
        trainer.train()
    assert trainer.state.global_step == 1


@pytest.mark.parametrize(("has_lora", "rate"), [(False, 3e-4), (True, 1e-3)], ids=["all weights", "lora"])
def test_old_weights_in_bfloat16_stop_the_run_although_the_gap_is_allowed(tmp_path, has_lora, rate):
    stops_within_rounding(tmp_path, has_lora, learning_rate=rate, bf16=True)


@pytest.mark.slow_except("True-0.0003")
@pytest.mark.parametrize(("has_lora", "rate"), [(False, 1e-4), (False, 1e-3), (True, 3e-4)])
def test_updates_that_bfloat16_rounds_away_stop_nothing_and_the_check_leaves_no_trace(tmp_path, has_lora, rate):
    def run(**options):
        options |= {"model": checkpoint(has_lora), "learning_rate": rate}
        return train(with_function(tmp_path, sampling_from(in_bfloat16), **ADAM | options))

    assert run() == run(max_sampler_gap=9)


@pytest.mark.slow_except("2e-05")
@pytest.mark.parametrize("rate", [3e-6, 2e-5])
def test_updates_that_float16_rounds_away_stop_nothing(tmp_path, rate):
    """An eighth of float16's numbers lie halfway between two of bfloat16's, where the least update moves them far."""
    fresh = sampling_from(lambda trainer: copy.deepcopy(trainer.model).half())
    trainer = with_function(tmp_path, fresh, model=policy().half().float(), **ADAM, learning_rate=rate)
    assert trainer.train().global_step == 3


def on_two_ranks(folder, name):
    sizes = {"per_device_train_batch_size": 2, "learning_rate": 1e-3}

    def run(**more):
        with engine(name) as options:
            fresh = sampling_from(in_bfloat16)
            return train(with_function(folder, fresh, model=checkpoint(), **ADAM | sizes | options | more))

    assert run() == run(max_sampler_gap=9)
    with engine(name) as options:
        stops_within_rounding(folder, False, **options | sizes | {"learning_rate": 3e-4, "bf16": True})
        gather_object([None])


@pytest.mark.slow_except("fsdp2")
@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_a_sharded_model_is_checked_and_keeps_its_weights(tmp_path, name):
    if name == "zero3":
        pytest.importorskip("deepspeed")
    fork(on_two_ranks, tmp_path, name, ranks=2)


def with_vllm(folder):
    vllm_stand_in.install()

    def trainer(has_lora, is_deaf, rate):
        LLM.model = Model(policy().bfloat16(), is_deaf)
        options = {"use_vllm": True, "optim": "adamw_torch", "learning_rate": rate, "max_steps": 3}
        return online_trainer(folder, checkpoint(has_lora), rewards=by_tokens, **options)

    for has_lora, rate in ((False, 2e-5), (True, 1e-4)):
        deaf = trainer(has_lora, True, rate)
        with pytest.raises(ValueError, match="vLLM answers exactly as it did before the weights changed"):
            deaf.train()
        assert deaf.state.global_step == 1
        trainer(has_lora, False, rate).train()
    trainer(False, False, 1e-8).train()  # too little to change any answer


def test_a_vllm_that_ignores_the_weights_shows_at_a_small_learning_rate(tmp_path):
    fork(with_vllm, tmp_path)


def test_completions_of_one_token_show_old_weights_too(tmp_path):
    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "per_device_train_batch_size": 1, "num_generations": 6}
    old = sampling_from(lambda _: policy(), longest=1)
    trainer = with_function(tmp_path, old, **options)
    with pytest.raises(ValueError, match="the gap between their log-probabilities"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_few_tokens_add_up_to_a_baseline():
    baseline, limits = Baseline(), []
    for _ in range(8):
        baseline.add(Gap(0.04, 4.0))
        limits.append(baseline.limit(is_half=False))
    assert limits == sorted(limits, reverse=True)
    assert (limits[0], baseline.first_gap) == (0.5, pytest.approx(0.01, rel=0.15))


def test_neither_repeated_tokens_nor_a_slight_bias_are_evidence():
    random = np.random.default_rng(0)
    tokens, now = np.arange(4000), -random.exponential(2, 4000)
    noise, update = 0.05 * random.normal(size=(2, 4000)) * -np.expm1(now)
    assert paired_evidence(now + update / 2 + noise, now, now + update / 2, tokens) > 5
    assert paired_evidence(now + noise, now, now + update / 2, tokens) < -5
    assert paired_evidence(now + noise + update, now, now + update / 1000, tokens) == 0
    repeated = (np.tile(x[:10], 400) for x in (now + noise, now, now + noise, tokens))
    assert paired_evidence(*repeated) < 5
