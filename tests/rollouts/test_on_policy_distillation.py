"""The student is trained on the divergence at its own tokens: against float64, against TRL, and on two ranks."""

import pytest
import torch
from datasets import Dataset

from axo_core import main
from tests import reference
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import assert_continues, train
from tests.parallel.engines import engine
from tests.paths import ROOT
from tests.rollouts import agents
from tests.rollouts.online import LONGEST, PROMPTS, RATE, Recorder, distributions, online_trainer, policy, prompt_ids
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import QUIET, one_step

ON_POLICY = {"objective": "distill", "distill_on_policy": True}


def teacher(family="qwen3"):
    return tiny_model(family, seed=1, hidden_size=48)


def distiller(folder, rewards=None, rows=PROMPTS[:4], parts=None, **options):
    return online_trainer(
        folder, None, rows, rewards, {"teacher_model": teacher(), **(parts or {})}, **ON_POLICY | options
    )


def reverse_kl(student, other, context, ids, temperature=1.0):
    q, p = (distributions(each, context, ids, temperature) for each in (student, other))
    return (q.exp() * (q - p.detach())).sum(1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_tokens_per_pass": 40},
        {"distill_alpha": 0.5, "distill_temperature": 2.0, "fused_loss": False},
        {"padding_free": False},
    ],
)
def test_the_gradient_is_that_of_each_completion_alone_in_float64(tmp_path, options):
    recorder, student, other = Recorder(), reference.reference_copy(policy()), reference.reference_copy(teacher())
    found, log = one_step(distiller(tmp_path, recorder, **options))
    alpha, temperature = options.get("distill_alpha", 1), options.get("distill_temperature", 1)
    pairs = [(prompt_ids(number), ids) for number, group in recorder.sets[0].items() for ids, _ in group]
    divergence = torch.cat([reverse_kl(student, other, *pair, temperature) for pair in pairs]).mean()
    nll = -torch.cat([agents.logprobs(student, *pair) for pair in pairs]).mean()
    loss = alpha * temperature**2 * divergence + (1 - alpha) * nll
    assert reference.relative_error(found, reference.gradients(student, loss)) < 1e-5
    assert (log["loss"], log["distill_divergence"]) == pytest.approx((loss.item(), divergence.item()), rel=1e-4)


def test_with_tools_only_the_students_own_tokens_count(tmp_path):
    pair = agents.talker(template=agents.DROPPING)
    other = tiny_model("mistral", seed=1, vocab_size=len(pair[1]))
    student, exact_other = reference.reference_copy(pair[0]), reference.reference_copy(other)
    parts = {"teacher_model": other, "reward_funcs": None}
    with agents.recorded_turns() as groups:
        found, _ = one_step(agents.agent_trainer(tmp_path, pair, agents.ROWS[:2], parts, **ON_POLICY))
    turns = [turn for group in groups.values() for episode in group.values() for turn in episode]
    loss = torch.cat([reverse_kl(student, exact_other, context, each.token_ids) for context, each in turns]).mean()
    assert reference.relative_error(found, reference.gradients(student, loss)) < 1e-5


@pytest.mark.parametrize(("divergence", "beta"), [(None, 1.0), ("jsd", 0.5), ("forward_kl", 0.0)])
def test_it_equals_trls_on_the_same_completions(tmp_path, divergence, beta):
    from trl import DistillationConfig, DistillationTrainer

    recorder = Recorder()
    ours = distiller(
        tmp_path, recorder, PROMPTS, num_generations=1, curriculum_sampling=True, distill_divergence=divergence
    )
    ours.train()
    sampled = {tuple(prompt_ids(n)): ids for groups in recorder.sets.values() for n, ((ids, _),) in groups.items()}

    class Replaying(DistillationTrainer):
        def _generate_single_turn(self, prompts, *args, **kwargs):
            return [sampled[tuple(prompt)] for prompt in prompts]

    steps = {"max_steps": 2, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    plain = {"bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False}
    sizes = {"max_completion_length": LONGEST, "per_device_train_batch_size": 4}
    args = DistillationConfig(str(tmp_path / "trl"), beta=beta, **QUIET | steps | plain | sizes)
    theirs = Replaying(policy(), teacher(), args, Dataset.from_list(PROMPTS), processing_class=tiny_tokenizer())
    theirs.train()
    losses = ([entry["loss"] for entry in each.state.log_history[:2]] for each in (ours, theirs))
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)
    assert reference.relative_error(changes(ours.model.state_dict()), changes(theirs.model.state_dict())) < 1e-4


def changes(weights):
    return {name: torch.as_tensor(weights[name]).double() - start for name, start in policy().state_dict().items()}


def on_two_ranks(folder):
    found = []
    for name, layout in (("fsdp2", {"per_device_train_batch_size": 2}), ("ddp", {"sequence_parallel_degree": 2})):
        with engine(name) as options:
            found.append(train(distiller(folder, rows=PROMPTS, **layout | options)).weights)
    return found


@pytest.mark.slow
def test_two_ranks_and_a_resume_give_the_same_run(tmp_path):
    saving = {"rows": PROMPTS, "save_strategy": "steps", "save_steps": 1}
    unbroken = train(distiller(tmp_path, **saving))
    assert_continues(train(distiller(tmp_path / "again", **saving), tmp_path / "checkpoint-1"), unbroken, 1)
    for weights in fork(on_two_ranks, tmp_path / "ranks", ranks=2)[0]:
        assert reference.relative_error(changes(weights), changes(unbroken.weights)) < 2e-5


def test_the_command_lowers_the_held_out_divergence(tmp_path, monkeypatch):

    for name, model in (("student", tiny_model()), ("teacher", teacher())):
        model.save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
    monkeypatch.chdir(ROOT)
    words = ["examples/distill_on_policy.yaml", "--output_dir", tmp_path / "out", "--max_completion_length", 8]
    words += ["--model_name_or_path", tmp_path / "student", "--teacher_model_name_or_path", tmp_path / "teacher"]
    trainer = main(argv=[*words, "--max_steps", 8, "--eval_steps", 8, "--learning_rate", 0.01])
    before, after = (entry["eval_distill_divergence"] for entry in trainer.state.log_history if "eval_loss" in entry)
    assert after < 0.9 * before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": {"teacher_model": None}}, "distill_on_policy needs teacher_model"),
        ({"grpo_iterations": 2}, "grpo_iterations would have no effect"),
        ({"sample_packing": True}, "cannot go with sample_packing"),
        ({"objective": "grpo"}, "distill_on_policy would have no effect"),
    ],
)
def test_bad_input_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        distiller(tmp_path, **options)
