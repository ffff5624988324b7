"""Which keys `axo convert` carries over, and which give status 2."""

import re

import pytest
import yaml

from axo_core.cli.conversion.ledger import Ledger
from tests.cli.conftest import save_model
from tests.cli.converting import CHAT, converted, written

GRPO = "rl: grpo\nmicro_batch_size: 8\ntrl: {reward_funcs: [a.b]}"
KERNELS = """
tiled_mlp: true
use_kernels: true
use_scattermoe: true
attn_implementation: flash_attention_3
lora_embedding_kernel: true
device_map: auto
dp_shard_size: 2
plugins: [axolotl.integrations.kernels.KernelsPlugin]
"""


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ("rl: ebft", "rl: ebft"),
        ("relora_steps: 100", "relora_steps"),
        ("val_set_size: 200", "val_set_size"),
        ("rl: simpo", "cpo_alpha"),
        ("tokenizer_config: a/other", "tokenizer_config: .*save them with the model"),
        ("base_model_config: a/other", "base_model_config"),
        ("s2_attention: true", "s2_attention"),
        ("optimizer: came_pytorch", "optim"),
        ("plugins: [axolotl.integrations.spectrum.SpectrumPlugin]", "SpectrumPlugin"),
        ("test_datasets: [{path: a.jsonl, type: stepwise_supervised}]", r"test_datasets\[0\].type"),
    ],
)
def test_what_would_change_training_gives_status_2(tmp_path, capsys, more, named):
    text, notes = converted(capsys, written(tmp_path, f"base_model: a/b\ndatasets: [{{path: c/d}}]\n{more}\n"), 2)
    assert re.search(named, notes.partition("the run would differ")[2])
    assert yaml.safe_load(text)["dataset"] == "c/d"


@pytest.mark.parametrize(
    ("tool", "more", "lost"),
    [
        ("axolotl", f"chat_template: metharme\ndatasets: [{{{CHAT}}}]", "chat_template"),
        ("axolotl", f"datasets: [{{{CHAT}, chat_template: jamba}}]", "chat_template"),
        ("axolotl", f"datasets: [{{{CHAT}, chat_template: chatml}}, {{{CHAT}}}]", "datasets[1].chat_template"),
        ("axolotl", "datasets: [{path: c/d, type: jeopardy}]", "datasets[0].type"),
        ("axolotl", f"datasets: [{{path: c/d, type: alpaca}}, {{{CHAT}}}]", "datasets"),
        ("axolotl", f"datasets: [{{{CHAT}, train_on_eos: last}}, {{{CHAT}}}]", "datasets"),
        ("axolotl", f"datasets: [{{{CHAT}, train_on_eos: some}}]", "datasets[0].type"),
        (
            "axolotl",
            f"datasets: [{{{CHAT}, message_field_training_detail: a}}]",
            "datasets[0].message_field_training_detail",
        ),
        ("axolotl", "datasets: [{path: c/d, type: {format: '{instruction.__class__}'}}]", "datasets[0].type"),
        ("axolotl", "datasets: [{path: a.txt, type: completion}]", "datasets[0].path"),
        ("axolotl", "processor_type: AutoProcessor\nchat_template: gemma4", "processor_type"),
        ("axolotl", "rl: orpo", "datasets[0].type"),
        ("axolotl", "rl: kto\nmicro_batch_size: 2\ngradient_accumulation_steps: 2", "gradient_accumulation_steps"),
        ("axolotl", "rl: kto", "per_device_train_batch_size"),
        ("axolotl", "reward_model: true\nnum_labels: 2", "num_labels"),
        ("axolotl", "liger_use_token_scaling: true", "liger_use_token_scaling"),
        ("axolotl", f"{GRPO}\ndatasets: [{{path: c/d, type: mine.transform}}]", "datasets[0].type"),
        ("kto", "loss_type: apo_zero_unpaired", "loss_type"),
        ("reward", "use_peft: true", "lora_task_type"),
        ("grpo", "", "reward_funcs"),
        ("grpo", "reward_funcs: [a.b]\nloss_type: bnpo", "grpo_loss_type"),
        ("grpo", "reward_funcs: [a.b]\nper_device_train_batch_size: 4", "num_generations"),
        ("grpo", "reward_funcs: [a.b]\nsteps_per_generation: 4", "steps_per_generation"),
        ("grpo", "reward_funcs: [a.b]\ntop_entropy_quantile: 0.2", "top_entropy_quantile"),
        ("grpo", "reward_funcs: [a.b]\nsync_ref_model: true", "sync_ref_model"),
        ("axolotl", "special_tokens: {bos_token: <s>}", "special_tokens.bos_token"),
        ("axolotl", "model_type: AutoModelForSequenceClassification", "model_type"),
        ("axolotl", "peft_init_lora_weights: false", "peft_init_lora_weights"),
        ("axolotl", "save_first_step: true", "save_first_step"),
        ("axolotl", "max_length: 64\nsequence_len: 128", "sequence_len"),
        ("trl", "beta: 0.1", "objective"),
        ("sft", "packing: true\npacking_strategy: wrapped", "packing_strategy"),
        ("sft", "chat_template_path: other/model", "chat_template_path"),
        ("sft", "datasets: [{path: c/d, columns: [text]}]", "datasets[0].columns"),
        ("sft", "datasets: [{path: c/d, fraction: 0.5}]", "datasets[0].fraction"),
        ("sft", "model_init_kwargs: {attention_dropout: 0.0}", "model_init_kwargs.attention_dropout"),
        ("sft", "model_name_or_path: not/here", "router_aux_loss_coef"),
        ("dpo", "ld_alpha: 0.0", "ld_alpha"),
        ("dpo", "max_prompt_length: 128", "max_prompt_length"),
        ("orpo", "", "per_device_train_batch_size"),
        ("simpo", "cpo_alpha: 0", "loss_type"),
    ],
)
def test_other_tokens_or_another_loss_give_status_2(convert, tool, more, lost):
    assert convert(more, tool)[1] == [lost]


@pytest.mark.parametrize(
    ("tool", "more", "meaning"),
    [
        ("axolotl", "hub_model_id: me/mine", {"push_to_hub": True, "hub_private_repo": True}),
        ("axolotl", "hub_model_id: me/mine\nhub_private_repo: false", {"hub_private_repo": True}),
        ("axolotl", "push_to_hub: true\nreport_to: wandb", {"push_to_hub": None, "report_to": None}),
        ("axolotl", "use_wandb: true\nwandb_name: a", {"report_to": ["wandb"], "run_name": "a"}),
        ("axolotl", "wandb_project: a\nwandb_mode: disabled", {"report_to": None}),
        ("axolotl", "wandb_entity: a", {"report_to": None}),
        ("axolotl", "", {"save_total_limit": 4, "activation_checkpointing": None}),
        ("axolotl", "save_total_limit: 2", {"save_total_limit": 2}),
        ("axolotl", "activation_offloading: true", {"activation_checkpointing": True, "activation_offloading": True}),
        (
            "axolotl",
            "excess_length_strategy: drop\ntrain_on_inputs: true",
            {"excess_length_strategy": None, "train_on": None},
        ),
        ("axolotl", f"datasets: [{{{CHAT}, roles: {{user: [human], assistant: [gpt, model]}}}}]", {}),
        ("axolotl", f"datasets: [{{{CHAT}}}]\nspecial_tokens: {{eos_token: <|pad|>}}\neot_tokens: [<|im_end|>]", {}),
        (
            "axolotl",
            f"datasets: [{{{CHAT}}}]\nchat_template: tokenizer_default_fallback_llama3",
            {"chat_template": None},
        ),
        ("axolotl", "rl: dpo\ndpo_label_smoothing: 0.1", {"dpo_label_smoothing": None}),
        ("axolotl", KERNELS, {"attn_implementation": None}),
        ("axolotl", "gradient_checkpointing: offload", {"activation_offloading": True}),
        ("axolotl", "skip_prepare_dataset: true\nsequence_len: 64", {"max_seq_length": None}),
        ("axolotl", "chat_template: metharme\neot_tokens: [a]", {"chat_template": None}),
        (
            "axolotl",
            "rl: dpo\nskip_prepare_dataset: true\nsequence_len: 64",
            {
                "trl_tokenization": {"trainer": "dpo", "axolotl_type": "passthrough"},
                "max_seq_length": 64,
                "excess_length_strategy": "truncate",
            },
        ),
        ("axolotl", GRPO, {"reward_funcs": ["a:b"], "grpo_beta": 0, "per_device_train_batch_size": 1}),
        ("trl", "reward_model_name_or_path: a/b", {"objective": "grpo", "reward_funcs": ["a/b"]}),
        ("reward", "activation_offloading: true", {"activation_offloading": True, "excess_length_strategy": "drop"}),
        ("sft", "use_peft: true", {"learning_rate": 2e-5}),
        ("sft", "dtype: float32\nmodel_init_kwargs: {dtype: bfloat16}", {"dtype": "bfloat16"}),
        (
            "sft",
            "datasets: [{path: e/f}]\ntest_split_size: 0.2",
            {"dataset": "e/f", "eval_fraction": 0.2, "eval_strategy": "no"},
        ),
    ],
)
def test_what_has_an_equivalent_is_applied(convert, tool, more, meaning):
    result, lost = convert(more, tool)
    assert ({key: result.get(key) for key in meaning}, lost) == (meaning, [])


@pytest.mark.parametrize(
    ("tool", "more", "lost"),
    [
        ("axolotl", "use_wandb: true\nwandb_mode: offline", "wandb_mode"),
        ("axolotl", "wandb_project: a\nwandb_entity: b", "wandb_entity, wandb_project"),
        ("axolotl", "use_mlflow: true\nmlflow_tracking_uri: ./runs", "mlflow_tracking_uri"),
        ("sft", "report_to: wandb\nenv: {WANDB_MODE: offline}", "env"),
    ],
)
def test_a_tracker_stays_off_if_it_could_send_the_run_elsewhere(convert, tool, more, lost):
    result, lost_here = convert(more, tool)
    assert (result.get("report_to"), lost_here) == (None, [lost])


def test_defaults_that_depend_on_the_model_follow_it(convert, tmp_path):
    moe = save_model(tmp_path / "moe", "qwen3_moe", router_aux_loss_coef=0.01)
    assert convert("", "sft", moe)[1] == ["router_aux_loss_coef"]
    assert convert("router_aux_loss_coef: 0.0", "sft", moe)[1] == []
    assert convert("use_peft: true", "sft", save_model(tmp_path / "gpt2", "gpt2"))[0]["lora_target_modules"] == [
        "c_attn"
    ]


def test_the_models_own_tokenizer_and_config_change_nothing(tmp_path, capsys):
    text = "base_model: a/b\ndatasets: [c/d]\ntokenizer_config: a/b\nbase_model_config: a/b\ns2_attention: false\n"
    assert "tokenizer_config: left out" in converted(capsys, written(tmp_path, text))[1]


@pytest.mark.parametrize("key", ["padding_free", "dpo_padding_free"])
@pytest.mark.parametrize("value", [True, False])
def test_padding_free_is_left_to_the_default(key, value):
    ledger = Ledger({key: value})
    ledger.finish({"padding_free"}, {})
    assert (ledger.result, ledger.losses) == ({}, [])
    assert ledger.notes[0].startswith(f"{key}: left out")
