"""Each policy loss against every completion alone in float64, and against TRL's GRPOTrainer."""

import traceback

import pytest
import torch
from datasets import Dataset

from axo_core import AxolotlTrainer, token_objective
from tests import reference
from tests.rollouts.online import (
    GROUP,
    LONGEST,
    PROMPTS,
    RATE,
    STOPS,
    assert_exact,
    expected_gradients,
    online_trainer,
    policy,
    prompt_ids,
    recorded_run,
    varied,
)
from tests.sweep.families import family_model
from tests.tiny import tiny_tokenizer
from tests.training import QUIET, Gradients, with_lora

TWICE = {"grpo_iterations": 2, "max_steps": 4}
CASES = {
    "dapo": {"grpo_beta": 0.3, "grpo_epsilon_high": 0.28, "rollout_temperature": 0.8},
    "dapo without a reference": {"grpo_scale_rewards": "batch"},
    "grpo": {"grpo_loss_type": "grpo", "grpo_beta": 0.3, "mask_truncated_completions": True},
    "grpo without a reference": {"grpo_loss_type": "grpo", "rollout_temperature": 1.3},
    "dr_grpo": {"grpo_loss_type": "dr_grpo", "grpo_beta": 0.3, "grpo_scale_rewards": "none"},
    "cispo": {"grpo_loss_type": "cispo", "grpo_beta": 0.3, "grpo_epsilon_high": 1.2},
    "gspo": {"grpo_loss_type": "grpo", "grpo_importance_sampling_level": "sequence", "grpo_beta": 0.3},
}


def trl_logs(folder, recorder, options):
    """TRL trains on the completions that our run has sampled, in the same order."""
    from trl import GRPOConfig, GRPOTrainer

    completions = {
        tuple(prompt_ids(number)): [ids for ids, _ in group]
        for groups in recorder.sets.values()
        for number, group in groups.items()
    }

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompts, *args, **kwargs):
            replayed = [completions[tuple(prompt)][at % GROUP] for at, prompt in enumerate(prompts)]
            return replayed, None, None

    policy().save_pretrained(folder)
    renamed = {name.removeprefix("grpo_").removeprefix("rollout_"): value for name, value in options.items()}
    sizes = {"num_generations": GROUP, "max_completion_length": LONGEST, "per_device_train_batch_size": 4 * GROUP}
    steps = {"max_steps": 4, "num_iterations": 2, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0}
    plain = {"bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False, "lr_scheduler_type": "constant"}
    args = GRPOConfig(str(folder), **QUIET | sizes | steps | plain | renamed)
    trainer = Replaying(str(folder), varied, args, Dataset.from_list(PROMPTS), processing_class=tiny_tokenizer())
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.slow_cases("* without a reference")
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_loss_is_exact_and_equals_trls(tmp_path, options):
    logs, recorder = assert_exact(tmp_path, policy(), options | TWICE, train_sampling_strategy="sequential")
    assert max(log.get("clip_ratio/region_mean", log.get("cispo_clip_ratio")) for log in logs) > 0.05
    assert ("kl" in logs[-1]) == ("grpo_beta" in options)
    assert logs[-1].get("kl", 1) > 1e-3

    assert all(log["step_time"] > 0 for log in logs)
    unlike = {"step_time"}
    if "grpo_beta" not in options:  # ours is over the tokens that are computed
        unlike.add("entropy")
    if "mask_truncated_completions" in options:  # TRL passes over a masked completion, and we count it as unclipped
        unlike.add("clip_ratio/low_min")
    for ours, theirs in zip(logs, trl_logs(tmp_path / "trl", recorder, options), strict=True):
        expected = {name: value for name, value in theirs.items() if name not in unlike}
        assert {name: ours.get(name) for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.slow_except("llama-*")
@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {"activation_checkpointing": True}), ("llama", {"fused_loss": False, "max_tokens_per_pass": 40})],
)
def test_lora_against_its_starting_adapter(tmp_path, family, options):
    assert_exact(tmp_path, with_lora(policy(family)), CASES["dapo"] | TWICE, **options)


def test_passes_without_a_gradient_keep_to_the_limit_too(tmp_path):
    trainer, sizes = online_trainer(tmp_path, max_tokens_per_pass=45, grpo_beta=0.3, **TWICE), []
    embeddings = trainer.model.get_input_embeddings()

    def record(module, ids, output):
        if output.shape[0] == 1 and "read_in_passes" in (frame.name for frame in traceback.extract_stack()):
            sizes.append(ids[0].numel())

    embeddings.register_forward_hook(record)
    trainer.train()
    assert len(sizes) > 12
    assert max(sizes) <= 45


def test_a_hybrid(tmp_path):
    model = family_model("qwen3_5_text")
    model.generation_config.eos_token_id = STOPS
    assert_exact(tmp_path, model, {"grpo_iterations": 2, "max_steps": 2}, tolerance=1e-4)


def test_a_function_reads_the_reference_and_the_entropy(tmp_path):
    @token_objective(reference=True, entropy=True, mean_over="completions")
    def exploring(tokens):
        gap = tokens.logp - tokens.ref_logp
        return -tokens.advantage * tokens.logp + gap.square() - 0.1 * tokens.entropy, {"gap": gap}

    def per_token(logp, ref_logp, advantage, whole):
        return -advantage * logp + (logp - ref_logp).square() + 0.1 * (whole.exp() * whole).sum(1)

    model, gradients = policy(), Gradients()
    start, parts = reference.reference_copy(model), {"callbacks": [gradients], "objective": exploring}
    trainer, recorder = recorded_run(tmp_path, model, parts, objective=None, rollout_temperature=0.7)
    expected = expected_gradients(start, recorder, {"grpo_loss_type": "grpo", "rollout_temperature": 0.7}, per_token)
    for found, (gradient, _) in zip(gradients.steps, expected, strict=True):
        assert reference.relative_error(found, gradient) < 1e-5
    first, second = trainer.state.log_history[:2]
    assert first["gap"] == pytest.approx(0, abs=1e-5) != second["gap"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (token_objective(lambda tokens: tokens.logp.mean()), "one value for each token"),
        (token_objective(lambda tokens: tokens.ref_logp), "reference=True"),
        (token_objective(lambda tokens: tokens.entropy), "entropy=True"),
        (token_objective(lambda tokens: tokens.logp, skip_zero_advantages=True), "a loss where the advantage is 0"),
    ],
)
def test_a_mistake_in_a_function_shows_before_any_work(tmp_path, function, message):
    with pytest.raises(ValueError, match=message):
        online_trainer(tmp_path, trainer_options={"objective": function}, objective=None)


def test_only_completions_with_an_advantage_are_computed_and_each_prompt_once(tmp_path):
    computed = []

    class Counting(AxolotlTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            embeddings = model.get_input_embeddings()
            with embeddings.register_forward_hook(lambda _, ids, output: computed.append(ids[0].numel())):
                return super().compute_loss(model, inputs, *args, **kwargs)

    def only_the_first(number):
        return [float(n == 0 and at % GROUP == 0) for at, n in enumerate(number)]

    before = {name: weight.clone() for name, weight in policy().named_parameters()}
    options = {"cls": Counting, "train_sampling_strategy": "sequential"}
    trainer = online_trainer(tmp_path, rewards=only_the_first, **options)
    gradients = Gradients()
    trainer.add_callback(gradients)
    trainer.train()
    assert len(prompt_ids(0)) <= computed[0] < len(prompt_ids(0)) + GROUP * LONGEST
    assert computed[1:] == [2]  # the least that a model can be given
    assert not any(gradient.any() for gradient in gradients.steps[1].values())
    assert not torch.equal(trainer.model.lm_head.weight, before["lm_head.weight"])
