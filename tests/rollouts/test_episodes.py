"""Episodes with tools train exactly the sampled tokens, each in its context, on any ranks and after a resume."""

import runpy
from collections import defaultdict, deque

import pytest
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from axo_core import AxolotlTrainer
from axo_core.data.layouts import common_length
from tests import reference
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import assert_continues, train
from tests.parallel.engines import engine, in_use
from tests.paths import ROOT
from tests.rollouts import on_device
from tests.rollouts.agents import (
    DROPPING,
    GROUP,
    KEEPING,
    ROWS,
    SETTINGS,
    Seen,
    Tally,
    agent_trainer,
    by_tokens,
    call,
    logprobs,
    recorded_turns,
    talker,
)
from tests.tiny import tiny_model
from tests.training import QUIET, one_step

TEMPLATES = {"keeping": KEEPING, "dropping": DROPPING}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("gemma2", {"attn_implementation": "eager"}),
        ("gpt2", {}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8, "sliding_window": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_later_turn_has_the_probabilities_of_a_full_pass(family, config):
    on_device.goes_on_from_cached_keys(lambda model: model, family, **config)


def test_a_later_turn_computes_only_its_new_tokens():
    model, sizes = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, output: sizes.append(ids[0].shape))
    turns = on_device.three_turns(model)
    next(turns)
    for requests, _ in turns:
        known = [common_length(each.context, each.trace.token_ids) for each in requests]
        whole = sum(len(each.context) for each in requests)
        assert min(known) <= 3 < max(known)
        assert [width for _, width in sizes if width > 1][-1] <= whole - sum(known) < whole / 2


def replayed(tokenizer, row, turns, template):
    """An episode's contexts and its reward from the environment, from its sampled tokens alone."""
    tally = Tally()
    messages = [{"role": "user", "content": row["prompt"][0]["content"] + tally.reset(**row)}]

    def rendered():
        return tokenizer.apply_chat_template(messages, tools=[tally.add], add_generation_prompt=True)["input_ids"]

    contexts = [rendered()]
    for _, completion in turns[:-1]:
        message = tokenizer.parse_response(completion.token_ids, prefix="")
        try:
            reply = str(tally.add(**message["tool_calls"][0]["function"]["arguments"]))
        except ValueError:
            reply = "{'error': 'too much'}"
        messages += [{"content": "", **message}, {"role": "tool", "content": reply}]
        added = tokenizer.encode(f"\n<|im_start|>tool\n{reply}<|im_end|>\n<|im_start|>assistant\n")
        contexts.append(contexts[-1] + completion.token_ids + added if template == KEEPING else rendered())
    return contexts, tally.get_reward()


@pytest.mark.slow_except("llama-*-keeping", "mistral-*-dropping", "qwen3-*-dropping")
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("mistral", {"grpo_loss_type": "grpo", "max_tokens_per_pass": 300, "grpo_beta": 0.1}),
        ("qwen3", {"padding_free": False, "grpo_importance_sampling_level": "sequence"}),
    ],
)
def test_the_gradient_is_that_of_each_turn_alone_in_float64(tmp_path, template, family, options):
    model, tokenizer = talker(template=template, family=family)
    exact = reference.reference_copy(model)
    with recorded_turns() as groups:
        found, log = one_step(agent_trainer(tmp_path, (model, tokenizer), ROWS[:2], reward_weights=[2], **options))

    terms, forks = [], 0
    for group in groups.values():
        (row,) = (each for each in ROWS if f"from {each['start']}" in tokenizer.decode(group[0][0][0]))
        rewards, episodes = [], []
        for turns in group.values():
            contexts, own_reward = replayed(tokenizer, row, turns, template)
            assert [context for context, _ in turns] == contexts
            episodes.append(torch.cat([logprobs(exact, context, each.token_ids) for context, each in turns]))
            assert episodes[-1].tolist() == pytest.approx([x for _, each in turns for x in each.logprobs], abs=1e-4)
            rewards.append(own_reward + 2 * by_tokens([[x for _, each in turns for x in each.token_ids]])[0])
            forks += (len(turns) - 1) * (template == DROPPING)
        rewards = torch.tensor(rewards, dtype=torch.float64)
        terms += [-a * x for a, x in zip((rewards - rewards.mean()) / (rewards.std() + 1e-4), episodes, strict=True)]
    loss = sum(x.mean() for x in terms) / len(terms) if "grpo_loss_type" in options else torch.cat(terms).mean()
    assert reference.relative_error(found, reference.gradients(exact, loss)) < 1e-5
    assert log["tools/call_frequency"] > 1
    assert log["tools/fork_frequency"] == pytest.approx(forks / len(terms))
    assert log["completions/mean_length"] == pytest.approx(sum(map(len, terms)) / len(terms))


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_each_shared_token_is_computed_once(tmp_path, template):
    computed = []

    class Counting(AxolotlTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            with model.get_input_embeddings().register_forward_hook(lambda _, ids, x: computed.append(ids[0].numel())):
                return super().compute_loss(model, inputs, *args, **kwargs)

    with recorded_turns() as groups:
        one_step(agent_trainer(tmp_path, talker(template=template), ROWS[:2], cls=Counting))
    seen = [
        context + each.token_ids[:-1]
        for group in groups.values()
        for turns in group.values()
        for context, each in turns
    ]
    assert computed == [len({tuple(ids[: end + 1]) for ids in seen for end in range(len(ids))})]


def test_trl_makes_the_same_contexts_and_step_of_the_same_turns(tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    def by_turns(completions, **_):
        return [len(turns[0].get("reasoning_content", "")) + len(turns[-1]["content"]) for turns in completions]

    pair, parts = talker(template=qwen3_chat_template), {"reward_funcs": by_turns}
    with recorded_turns() as groups:
        _, ours = one_step(agent_trainer(tmp_path, pair, ROWS[:2], parts, max_completion_length=900, max_grad_norm=1e9))
    sampled = defaultdict(deque)
    for context, completion in (turn for group in groups.values() for turns in group.values() for turn in turns):
        sampled[tuple(context)].append(completion.token_ids)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompts, *args, **kwargs):
            return [sampled[tuple(prompt)].popleft() for prompt in prompts], None, None

    same = ("num_generations", "max_tool_calling_iterations", "optim", "learning_rate")
    plain = {"bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False, "max_steps": 1}
    plain["max_completion_length"] = 900
    args = GRPOConfig(
        str(tmp_path), per_device_train_batch_size=2 * GROUP, **QUIET | plain | {x: SETTINGS[x] for x in same}
    )
    model, tokenizer = talker(template=qwen3_chat_template)
    theirs = Replaying(
        model, by_turns, args, Dataset.from_list(ROWS[:2]), processing_class=tokenizer, environment_factory=Tally
    )
    theirs.train()
    assert not any(sampled.values())
    keys = ("grad_norm", "reward", "rewards/Tally/mean", "completions/mean_length", "num_tokens")
    keys += ("tools/call_frequency", "tools/failure_frequency")
    assert [ours[key] for key in keys] == pytest.approx([theirs.state.log_history[0][key] for key in keys], rel=1e-3)
    assert ours["tools/failure_frequency"] > 0


def outcome(folder, template, size, **options):
    seen, start = Seen(), dict(talker(template=template)[0].named_parameters())
    parts = {"reward_funcs": seen, "eval_dataset": ROWS[:1]}  # so that a second rank has none
    options |= {"per_device_train_batch_size": size, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}
    options["max_tool_calling_iterations"] = 2
    trainer = agent_trainer(folder, talker(template=template), ROWS[:3], parts, **options)
    weights = train(trainer).weights
    if trainer.is_deepspeed_enabled:
        trainer.model_wrapped.empty_partition_cache()  # ZeRO 3 keeps what the last evaluation has gathered
    episodes = sorted(gather_object([ids for keywords in seen.calls for ids in keywords["completion_ids"]]))
    return episodes, {name: torch.tensor(x).double() - start[name] for name, x in weights.items()}, in_use(trainer)


def on_two_ranks(folder, name, template, degree):
    with engine(name) as options:
        options |= {"gradient_accumulation_steps": 2, "sequence_parallel_degree": degree}
        found = outcome(folder, template, degree, learning_rate=0.1, **options)

    def run(output, resume=None):
        with engine(name) as options:
            saving = {"save_strategy": "steps", "save_steps": 1, "grpo_iterations": 2, "max_steps": 3}
            options |= {"optim": "adamw_torch", "learning_rate": 1e-3, "max_tool_calling_iterations": 1}
            options["sequence_parallel_degree"] = degree
            return train(
                agent_trainer(output, talker(template=template), per_device_train_batch_size=1, **saving | options),
                resume,
            )

    unbroken = run(folder / "saved")
    assert_continues(run(folder / "again", folder / "saved" / "checkpoint-1"), unbroken, 1)
    return found


@pytest.mark.slow_except("ddp")
@pytest.mark.parametrize(
    ("name", "template", "degree"),
    [("ddp", DROPPING, 1), ("fsdp2", KEEPING, 1), ("zero3", DROPPING, 1), ("ddp", DROPPING, 2)],
    ids=["ddp", "fsdp2", "zero3", "sequence-parallel"],
)
def test_two_ranks_and_a_resume_give_the_same_run(tmp_path, name, template, degree):
    if name == "zero3":
        pytest.importorskip("deepspeed")
    episodes, changes, _ = outcome(tmp_path / "alone", template, 4, learning_rate=0.1)
    found = fork(on_two_ranks, tmp_path, name, template, degree, ranks=2)[0]
    assert (found[0], found[2]) == (episodes, name)
    assert reference.relative_error(found[1], changes) < 1e-4  # of changes, to weights of up to 3.5 in float32


def test_the_example_runs(tmp_path, monkeypatch):
    calls = [call("calculate", '{"a":3,"operator":"*","b":4}')]
    for part in talker(calls, qwen3_chat_template):
        part.save_pretrained(tmp_path / "model")
    words = ["--model", tmp_path / "model", "--output_dir", tmp_path / "out", "--steps", 1]
    monkeypatch.setattr("sys.argv", ["calculator.py", *map(str, words)])
    log = runpy.run_path(str(ROOT / "examples" / "calculator.py"))["main"]().state.log_history[0]
    assert (log["tools/call_frequency"] > 0.5, log["tools/failure_frequency"]) == (True, 0)
    assert '"content": "12"' in (tmp_path / "out" / "completions.jsonl").read_text()
    assert (tmp_path / "out" / "adapter_config.json").exists()
