"""Sampling through TRL's vLLM adapter, against a stand-in."""

import copy
import math
from importlib.util import find_spec

import pytest
import torch
from accelerate.utils import gather_object

from tests import reference
from tests.checkpoint.jobs import fork
from tests.parallel.engines import engine
from tests.rollouts import vllm_stand_in
from tests.rollouts.agents import ROWS, agent_trainer, by_tokens, talker
from tests.rollouts.online import GROUP, PROMPTS, distributions, online_trainer, policy
from tests.rollouts.vllm_stand_in import LLM, Model, serving
from tests.training import one_step, with_lora


def server(address):
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": address}


def gaps(trainer):
    trainer.train()
    return [entry["sampling/gap"] for entry in trainer.state.log_history if "loss" in entry]


def follows_the_weights(folder):
    with serving(Model(policy(seed=1))) as address:  # it starts with others
        for model in (policy(), with_lora(policy())):
            found = gaps(online_trainer(folder, model, rollout_temperature=0.7, **server(address)))
            assert found == pytest.approx([0, 0], abs=1e-5)
    with serving(Model(policy(), is_deaf=True)) as address:
        trainer = online_trainer(folder, **server(address))
        with pytest.raises(ValueError, match="The sampler has other weights"):
            trainer.train()
        assert trainer.state.global_step == 1
    with serving(Model(policy()), "raw_logprobs") as address, pytest.raises(ValueError, match="processed_logprobs"):
        online_trainer(folder, rollout_temperature=0.7, **server(address)).train()


def weighs_as_trl_does(folder):
    sampler, exact = Model(policy(), noise=0.6), reference.reference_copy(policy())
    with serving(sampler) as address:
        options = {"num_generations": 8, "max_sampler_gap": 2, **server(address)}
        found, log = one_step(online_trainer(folder, rows=PROMPTS[:4], rewards=by_tokens, **options))
    rewards = torch.tensor(by_tokens([ids for _, ids, _ in sampler.samples]), dtype=torch.float64).view(4, 8)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    terms, ratios = [], []
    for advantage, (prompt, ids, theirs) in zip(advantages.flatten(), sampler.samples, strict=True):
        ours = distributions(exact, prompt, ids, 1)[range(len(ids)), ids]
        ratios.append(math.exp(ours.sum().item() - sum(theirs)))
        terms.append(-advantage * ours * ratios[-1] * (ratios[-1] <= 3))
    assert max(ratios) > 3
    assert reference.relative_error(found, reference.gradients(exact, torch.cat(terms).mean())) < 1e-5
    assert log["sampling/importance_sampling_ratio/min"] == 0


def colocated(folder):
    LLM.model = Model(policy(seed=1))
    assert gaps(online_trainer(folder, use_vllm=True)) == pytest.approx([0, 0], abs=1e-5)
    assert len(LLM.model.samples) == len(PROMPTS) * GROUP


def alone(folder):
    vllm_stand_in.install()
    for case in (follows_the_weights, weighs_as_trl_does, colocated):
        case(folder)


def test_it_is_sent_each_steps_weights_and_its_samples_are_weighted(tmp_path):
    fork(alone, tmp_path)


def fails_before_calling_the_server(folder):
    def rollout(prompts, trainer):
        if trainer.args.process_index == 1:
            raise ConnectionError("the game is down")
        trainer.vllm_generation.generate([[5, 6]], None, 1)

    with serving(Model(policy())) as address, pytest.raises(ValueError, match="the game is down"):
        online_trainer(folder, trainer_options={"rollout_func": rollout}, **server(address)).train()


def with_tools_on_two_ranks(folder):
    vllm_stand_in.install()
    fails_before_calling_the_server(folder)
    found = []
    for name in ("ddp", "fsdp2"):
        model, tokenizer = talker()
        model.config.max_position_embeddings = 150  # so that episodes differ in the room that they leave
        with engine(name) as options, serving(Model(copy.deepcopy(model))) as address:
            options |= {"per_device_train_batch_size": 1, "max_completion_length": 100, "learning_rate": 0.1}
            trainer = agent_trainer(folder, (model, tokenizer), ROWS[:3], **server(address) | options)
            found.append((gaps(trainer), trainer.state.log_history[0]["tools/call_frequency"]))
            gather_object([None])
    return found


@pytest.mark.slow
def test_episodes_on_two_ranks_share_a_server(tmp_path):
    for found, calls in fork(with_tools_on_two_ranks, tmp_path, ranks=2)[0]:
        assert found == pytest.approx([0, 0], abs=1e-4)
        assert calls > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vllm_mode": "server"}, "vllm_mode would have no effect without use_vllm"),
        ({"use_vllm": True, "vllm_mode": "server"}, "needs vllm_server_base_url"),
        ({"use_vllm": True, "rollout_top_k": 5}, "cannot go with rollout_top_p or rollout_top_k"),
        ({"max_sampler_gap": 1}, "no effect without use_vllm or rollout_func"),
        *[({"use_vllm": True}, r'use_vllm needs vllm.*"trl\[vllm\]"')] * (find_spec("vllm") is None),
    ],
)
def test_bad_input_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        online_trainer(tmp_path, **options)
