"""Configs for GRPO, KTO, reward models and images convert, and train a step on their own tool's tokens."""

import json
import sys

import numpy as np
import pytest
import yaml
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer

from axo_core import main
from axo_core.cli.entry import run
from axo_core.data.unpaired import single_responses
from tests.cli.conftest import save_model
from tests.cli.converting import lost_keys
from tests.cli.test_convert_trl import RECORDS, llama_like_tokenizer, turns

DATA = RECORDS | {
    "prompts": lambda n: {"prompt": f"{n}? ", "context": "not a part of it", "solution": str(n)},
    "chat-prompts": lambda n: {"prompt": turns(f"{n}?"), "solution": str(n)},
    "labelled": lambda n: RECORDS["completions"](n) | {"label": n % 2 == 0},
    "chat-labelled": lambda n: RECORDS["chat-completions"](n) | {"label": n % 3 == 0},
    "margins": lambda n: RECORDS["chat-transcripts"](n) | {"margin": n / 4},
    "unlike": lambda n: {"chosen": f"{n} yes", "rejected": f"{n // 2 * 2} yes"},
    "orca": lambda n: {
        "system": "S" * (n % 2),
        "input": f"{n}?",
        "question": f"{n}?",
        "chosen": "yes",
        "rejected": "no",
    },
    "alpaca": lambda n: {"instruction": f"Add {n}. ", "input": "1" * (n % 2), "output": "yes"},
}
REWARDS = "def length(completions, solution, **_):\n    return [len(str(each)) for each in completions]\n"
QUICK = ["--max_steps", 1, "--output_dir", "run", "--run_store", "none", "--save_strategy", "no", "--logging_steps", 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    save_model(folder / "model", tokenizer=llama_like_tokenizer(), vocab_size=264)
    for name, record in DATA.items():
        (folder / name).mkdir()
        (folder / name / "train.jsonl").write_text("".join(json.dumps(record(n)) + "\n" for n in range(8)))
    return folder


@pytest.fixture
def trained(folder, tmp_path, monkeypatch, capsys):
    """Converts a config, and trains a step. Gives the trainer, the converted config and the lost keys."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my_rewards.py").write_text(REWARDS)

    def trained(text, *flags):
        (tmp_path / "config.yaml").write_text(text.replace("example/", f"{folder}/"))
        capsys.readouterr()
        status = run(["convert", "config.yaml", *flags])
        config, notes = capsys.readouterr()
        assert status == (2 if lost_keys(notes) else 0), notes
        (tmp_path / "ours.yaml").write_text(config)
        trainer = main(argv=["ours.yaml", *QUICK])
        assert trainer.state.global_step == 1
        return trainer, yaml.safe_load(config), lost_keys(notes)

    return trained


def trls(trainer_class, config_class, folder, data, options=None, **parts):
    args = config_class(use_cpu=True, bf16=False, **{"output_dir": "theirs"} | (options or {}))
    dataset = load_dataset(str(folder / data))["train"]
    return trainer_class(str(folder / "model"), args=args, train_dataset=dataset, **parts)


def texts(trainer):
    """Each sample's text, and its trained part."""
    decode = trainer.processing_class.decode
    rows = trainer.train_dataset
    return [(decode(row["input_ids"]), decode([label for label in row["labels"] if label != -100])) for row in rows]


TRL = "model_name_or_path: example/model\ndataset_name: example/{}\n"
AXOLOTL = "base_model: example/model\ndatasets: [{{path: example/{}, type: {}}}]\nlearning_rate: 1e-5\n"
GRPO_KEYS = "{num_generations: 4, max_completion_length: 4, temperature: 0.7, scale_rewards: false, loss_type: cispo}"


@pytest.mark.parametrize("data", ["prompts", "chat-prompts"])
@pytest.mark.parametrize("tool", ["trl", "axolotl"])
def test_grpo(trained, folder, tool, data):
    keys = yaml.safe_load(GRPO_KEYS) | {"reward_funcs": ["my_rewards.length"], "beta": 0.01, "use_vllm": False}
    if tool == "trl":
        text = TRL.format(data) + yaml.safe_dump(keys | {"per_device_train_batch_size": 2})
    else:
        text = AXOLOTL.format(data, "null") + yaml.safe_dump({"rl": "grpo", "trl": keys, "micro_batch_size": 2})
    ours, config, lost = trained(text + "gradient_accumulation_steps: 4\n")
    expected = {
        "per_device_train_batch_size": 1,  # 8 completions a step are 2 prompts
        "gradient_accumulation_steps": 2,
        "rollout_temperature": 0.7,
        "grpo_scale_rewards": "none",
        "grpo_epsilon_high": 5,
        "grpo_beta": 0.01,
        "disable_dropout": False,
    }
    assert ({key: config[key] for key in expected}, lost) == (expected, [])
    assert ours.state.log_history[0]["rewards/length/mean"] > 0
    theirs = trls(GRPOTrainer, GRPOConfig, folder, data, reward_funcs=len)
    prompts = list(theirs.train_dataset["prompt"])
    assert list(ours.train_dataset["prompt"]) == prompts
    assert list(ours.train_dataset["prompt_ids"]) == theirs._tokenize_prompts(prompts)[0]


def test_trls_own_rewards_are_called(trained):
    ours, _, lost = trained(
        TRL.format("chat-prompts") + "reward_funcs: [think_format_reward]\nmax_completion_length: 2"
    )
    assert (ours.state.log_history[0]["rewards/think_format_reward/mean"], lost) == (0, [])


@pytest.mark.parametrize("data", ["labelled", "chat-labelled", "chat-transcripts"])
def test_trls_kto(trained, folder, data):
    ours, config, lost = trained(TRL.format(data) + "beta: 0.2\ndesirable_weight: 1.5\nmax_length: 96")
    assert (config["kto_beta"], config["kto_desirable_weight"], lost) == (0.2, 1.5, [])
    theirs = trls(KTOTrainer, KTOConfig, folder, data).train_dataset
    wanted = [(row["prompt_ids"], row["completion_ids"][: 96 - len(row["prompt_ids"])], row["label"]) for row in theirs]
    assert sorted(map(single_response, unpaired_rows(ours))) == sorted(wanted)


@pytest.mark.parametrize(("data", "has_baseline"), [("labelled", False), ("preferences", True)])
def test_the_losses_and_baselines_of_kto_are_trls(folder, convert, tmp_path, data, has_baseline):
    options = {"per_device_train_batch_size": 3, "learning_rate": 0.01, "num_train_epochs": 2, "logging_steps": 1}
    options |= {"save_strategy": "no", "gradient_checkpointing": False, "beta": 0.5}
    config, lost = convert(yaml.safe_dump(options | {"dataset_name": str(folder / data)}), "kto", folder / "model")
    (tmp_path / "ours.yaml").write_text(yaml.safe_dump(config | {"output_dir": str(tmp_path / "run"), "bf16": False}))
    ours = main(argv=[tmp_path / "ours.yaml", "--run_store", "none"])
    theirs = trls(KTOTrainer, KTOConfig, folder, data, options | {"output_dir": str(tmp_path / "theirs")})
    theirs.train()
    found, wanted = ([(x["loss"], x["kl"]) for x in each.state.log_history if "loss" in x] for each in (ours, theirs))
    assert (max(kl for _, kl in wanted) > 0.1, lost) == (has_baseline, [])
    np.testing.assert_allclose(found, wanted, rtol=0.01, atol=1e-3)


def unpaired_rows(trainer):
    return [each for row in trainer.train_dataset for each in single_responses(row)]


def single_response(row):
    return row["prompt_ids"], row["response_ids"][0], bool(row["scores"][0])


@pytest.mark.parametrize(
    ("kind", "prompt", "completion"),
    [
        ("chatml.prompt_pairs", "<s><|im_start|>user\n0? <|im_end|>\n<|im_start|>assistant\n", "yes<|im_end|>"),
        ("{prompt_format: '[{prompt}]', completion_format: '{completion}!'}", "<s>[0? ]", "yes!<|im_end|>"),
    ],
)
def test_axolotls_kto(trained, kind, prompt, completion):
    keys = "rl: kto\nrl_beta: 0.5\nkto_undesirable_weight: 2\nmicro_batch_size: 2"
    ours, config, lost = trained(AXOLOTL.format("labelled", kind) + keys)
    assert (config["kto_beta"], config["kto_undesirable_weight"], lost) == (0.5, 2, [])
    rows = map(single_response, unpaired_rows(ours))
    assert (prompt, completion, True) in [(*map(ours.processing_class.decode, ids), label) for *ids, label in rows]


@pytest.mark.parametrize("data", ["preferences", "chat-preferences", "margins"])
def test_trls_reward_model(trained, folder, data):
    ours, config, lost = trained(TRL.format(data) + "max_length: 80\nuse_peft: true\nlora_task_type: SEQ_CLS")
    assert (config["objective"], config["learning_rate"], lost) == ("reward", 1e-4, [])
    theirs = trls(RewardTrainer, RewardConfig, folder, data, {"max_length": 80}).train_dataset
    wanted = [(row["chosen_ids"], row["rejected_ids"], row.get("margin")) for row in theirs]
    assert 0 < len(wanted) < 8
    assert [(row["input_ids"], row["rejected_input_ids"], row.get("margin")) for row in ours.train_dataset] == wanted


def test_a_reward_model_keeps_pairs_that_are_equal_or_have_no_start_in_common(trained, folder, tmp_path):
    plain = save_model(tmp_path / "plain")  # its tokenizer writes no start token
    ours, _, lost = trained(f"model_name_or_path: {plain}\ndataset_name: example/unlike", "--objective", "reward")
    decode = ours.processing_class.decode
    found = [(decode(row["input_ids"]), decode(row["rejected_input_ids"])) for row in ours.train_dataset]
    assert (found, lost) == ([(f"{n} yes<|im_end|>", f"{n // 2 * 2} yes<|im_end|>") for n in range(8)], [])


def test_axolotls_reward_model_cuts_long_pairs(trained):
    ours, _, lost = trained(
        AXOLOTL.format("orca", "bradley_terry.chat_template") + "reward_model: true\nsequence_len: 8"
    )
    assert ([len(row["rejected_input_ids"]) for row in ours.train_dataset], lost) == ([8] * 8, [])


def test_axolotls_reward_model(trained):
    keys = "reward_model: true\nnum_labels: 1\nmodel_type: AutoModelForSequenceClassification\nchat_template: chatml"
    ours, _, lost = trained(AXOLOTL.format("orca", "bradley_terry.chat_template") + keys)
    turn = "<|im_start|>{}\n{}<|im_end|>\n".format
    assert (texts(ours)[1][0], lost) == (turn("system", "S") + turn("user", "1?") + turn("assistant", "yes"), [])
    assert ours.model.config.num_labels == 1


def test_axolotls_worded_pairs(trained):
    ours, _, lost = trained(AXOLOTL.format("orca", "llama3.intel") + "rl: dpo")
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    prompt = f"<s>{header('system')}S<|eot_id|>{header('user')}1?<|eot_id|>{header('assistant')}"
    assert (texts(ours)[1], lost) == ((prompt + "yes<|eot_id|><|im_end|>", "yes<|eot_id|><|im_end|>"), [])


@pytest.mark.parametrize("on_inputs", [False, True])
def test_alpaca(trained, on_inputs):
    ours, _, lost = trained(AXOLOTL.format("alpaca", "alpaca") + f"train_on_inputs: {on_inputs}")
    task = "<s>Below is an instruction that describes a task"
    paired = ", paired with an input that provides further context"
    request = ". Write a response that appropriately completes the request.\n\n### Instruction:\n"
    prompts = [
        f"{task}{request}Add 0. \n\n### Response:\n",
        f"{task}{paired}{request}Add 1. \n\n### Input:\n1\n\n### Response:\n",
    ]
    expected = [(f"{prompt}yes<|im_end|>", f"{prompt * on_inputs}yes<|im_end|>") for prompt in prompts]
    assert (texts(ours)[:2], lost) == (expected, [])


def test_a_type_of_the_users_own_tokenises_the_prompt_and_the_answer_apart(trained):
    ours, _, lost = trained(AXOLOTL.format("alpaca", "{system_prompt: 'S: ', no_input_format: '{instruction}'}"))
    assert (texts(ours)[0], lost) == (("<s>S: Add 0. yes<|im_end|>", "yes<|im_end|>"), [])
    assert ours.processing_class.convert_tokens_to_ids("Ġy") not in ours.train_dataset[0]["input_ids"]
