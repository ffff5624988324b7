"""`axo convert`. The configs in foreign/ are written in the styles of Axolotl's and TRL's documentation."""

import json
import re
from pathlib import Path

import pytest
import yaml

from axo_core import main, prepare_dataset
from axo_core.cli.conversion.axolotl_templates import _SHIPPED, _text_of
from axo_core.cli.conversion.ledger import Ledger
from axo_core.cli.entry import run
from tests.checkpoint.jobs import fork
from tests.cli.conftest import save_model
from tests.parallel.engines import engine, in_use
from tests.paths import ROOT
from tests.tiny import CHATML, tiny_tokenizer

CONFIGS = sorted(Path(__file__).with_name("foreign").iterdir())
ENGINES = {"axolotl-deepspeed": "zero2", "axolotl-fsdp": "fsdp2"}
RECORDS = {
    "instructions": lambda n: {"instruction": f"Add {n}.", "input": "1", "output": str(n + 1), "body": f"{n}."},
    "completions": lambda n: {"prompt": f"{n}? ", "completion": "ok"},
    "conversations": lambda n: {"conversations": [{"from": "human", "value": f"{n}?"}, {"from": "gpt", "value": "ok"}]},
    "preferences": lambda n: {"prompt": f"{n}?", "chosen": "yes", "rejected": "no"},
    "corpus": lambda n: {"content": f"Document {n}."},
}
# The keys that have no equivalent, in the configs that have some.
LOSSES = {
    "axolotl-orpo": ["datasets[0].type", "per_device_train_batch_size"],
    "axolotl-several": ["datasets[0].type", "test_datasets[0].type"],
    "axolotl-pretraining": ["pretraining_dataset"],
}
# What the configs mean, where that is not said by a key of the same name.
MEANINGS = {
    "axolotl-full": {
        "eval_steps": 0.5,
        "save_strategy": "epoch",
        "warmup_steps": 0.1,
        "activation_checkpointing": True,
    },
    "axolotl-lora": {"alternate_lr_scheduler_type": "rex", "save_steps": 0.125, "use_peft": True, "eval_steps": None},
    "axolotl-qlora": {"use_bnb_nested_quant": True, "lora_dropout": 0, "train_sampling_strategy": "group_by_length"},
    "axolotl-dpo": {"objective": "dpo", "dpo_beta": 0.05, "lr_scheduler_type": "cosine", "num_train_epochs": 1},
    "axolotl-orpo": {"orpo_alpha": 0.2, "eval_fraction": 0.1, "per_device_eval_batch_size": 2},
    "axolotl-simpo": {"objective": "simpo", "simpo_beta": 2.5, "per_device_train_batch_size": 1},
    "axolotl-pretraining": {
        "streaming": True,
        "dataset": [{"path": "example/corpus:sample", "columns": {"text": "content"}}],
    },
    "axolotl-several": {"eval_dataset": "example/instructions@test", "added_tokens": ["<think>", "</think>"]},
    "axolotl-deepspeed": {"sequence_parallel_degree": 2, "max_seq_length": 32768},
    "axolotl-fsdp": {"fsdp": True},
    "trl-sft": {"eval_dataset": "example/conversations@test", "max_seq_length": 1024, "activation_checkpointing": True},
    "trl-lora": {"lora_target_modules": ["q_proj", "v_proj"], "excess_length_strategy": "truncate"},
    "trl-dpo": {"objective": "dpo", "dpo_beta": 0.2, "learning_rate": 1e-6, "dpo_label_smoothing": None},
    "trl-orpo": {"orpo_alpha": 0.1, "disable_dropout": True},
    "trl-simpo": {"objective": "simpo", "simpo_beta": 2.5, "simpo_gamma": 1.0},
    "trl-text": {"trl_tokenization": {"trainer": "sft", "dataset_text_field": "body"}},
    "trl-completions": {"trl_tokenization": {"trainer": "sft"}, "chat_template": None},
}


def converted(capsys, path, status=0):
    capsys.readouterr()
    assert run(["convert", str(path)]) == status, capsys.readouterr().err
    out, err = capsys.readouterr()
    return out, err


def written(folder, text, name="config.yml"):
    (folder / name).write_text(text)
    return folder / name


def lost_keys(notes):
    return re.findall(r"^  (.*?): ", notes.partition("the run would differ:")[2], re.MULTILINE)


def with_model(path, model, folder):
    """A copy of a config that names a model which can be read."""
    return written(folder, re.sub(r"example/model[\w.-]*", str(model), path.read_text()), path.name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 32768}
    marked = CHATML.replace("{{ m['content'] }}", "{% generation %}{{ m['content'] }}{% endgeneration %}")
    return save_model(tmp_path_factory.mktemp("model"), tokenizer=tiny_tokenizer(marked), **sizes)


@pytest.fixture
def convert(model, tmp_path, capsys):
    """Converts a short config with more lines. Gives the result and the lost keys, and checks the status."""

    def convert(more, tool="axolotl", model=model):
        start = {"base_model": str(model), "datasets": [{"path": "c/d"}]}
        if tool != "axolotl":
            start = {"model_name_or_path": str(model), "dataset_name": "c/d"}
        capsys.readouterr()
        path = written(tmp_path, yaml.safe_dump(start | (yaml.safe_load(more) or {})))
        status = run(["convert", str(path), *(["--objective", tool] if tool not in ("axolotl", "trl") else [])])
        text, notes = capsys.readouterr()
        assert text, notes
        assert status == (2 if lost_keys(notes) else 0)
        return yaml.safe_load(text), lost_keys(notes)

    return convert


def train_a_step(words, name=None):
    if name is None:
        return main(argv=words).state.global_step
    with engine(name) as settings:
        trainer = main(argv=[*words, *(["--deepspeed", json.dumps(settings["deepspeed"])] if name == "zero2" else [])])
        return trainer.state.global_step if in_use(trainer) == name else None


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_it_converts_and_trains_a_step(path, model, tmp_path, capsys):
    text, notes = converted(capsys, with_model(path, model, tmp_path), 2 if path.stem in LOSSES else 0)
    assert lost_keys(notes) == LOSSES.get(path.stem, [])
    result = yaml.safe_load(text)
    assert {key: result.get(key) for key in MEANINGS[path.stem]} == MEANINGS[path.stem]
    for name, record in RECORDS.items():
        data = written(tmp_path, "".join(json.dumps(record(n)) + "\n" for n in range(20)), f"{name}.jsonl")
        text = re.sub(rf"example/{name}[\w:@]*", str(data), text)
    words = [written(tmp_path, text), "--output_dir", tmp_path / "run", "--max_steps", 1]
    if path.stem in ENGINES:
        assert fork(train_a_step, words, ENGINES[path.stem], ranks=2) == [1, 1]
    else:
        assert train_a_step(words) == 1


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_no_key_is_dropped_without_being_listed(path, model, tmp_path, capsys):
    """A key that is neither in the result nor listed must shape it or the status, unless it says a default."""
    path = with_model(path, model, tmp_path)
    given = yaml.safe_load(path.read_text())
    status = 2 if path.stem in LOSSES else 0
    text, notes = converted(capsys, path, status)
    silent = []
    for key in (key for key in given if not re.search(rf"\b{key}\b", text + notes)):
        without = written(tmp_path, yaml.safe_dump({k: v for k, v in given.items() if k != key}), path.name)
        outcome = run(["convert", str(without)]), yaml.safe_load(capsys.readouterr().out)
        if outcome == (status, yaml.safe_load(text)):
            silent.append((key, given[key]))
    defaults = [
        ("num_epochs", 1),
        ("micro_batch_size", 1),
        ("lr_scheduler", "cosine"),
        ("saves_per_epoch", 1),
        ("beta", 0.1),
    ]
    assert [each for each in silent if each[1] and each not in [*defaults, ("loss_type", ["sigmoid"])]] == []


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


CHAT = "path: c/d, type: chat_template"
OFFLINE = f"base_model: not/here\ndatasets: [{{{CHAT}}}]"
GRPO = "rl: grpo\nmicro_batch_size: 8\ntrl: {reward_funcs: [a.b]}"
KERNELS = """
tiled_mlp: true
use_kernels: true
use_scattermoe: true
attn_implementation: flash_attention_3
lora_embedding_kernel: true
plugins: [axolotl.integrations.kernels.KernelsPlugin]
"""


@pytest.mark.parametrize(
    ("tool", "more", "lost"),
    [
        ("axolotl", f"chat_template: metharme\ndatasets: [{{{CHAT}}}]", "chat_template"),
        ("axolotl", f"datasets: [{{{CHAT}, chat_template: jamba}}]", "chat_template"),
        ("axolotl", f"datasets: [{{{CHAT}, chat_template: chatml}}, {{{CHAT}}}]", "datasets[1].chat_template"),
        ("axolotl", f"datasets: [{{{CHAT}, roles: {{user: [gpt], assistant: [human]}}}}]", "datasets[0].roles"),
        ("axolotl", f"datasets: [{{{CHAT}, roles: {{assistant: [narrator]}}}}]", "datasets[0].roles"),
        ("axolotl", f"datasets: [{{{CHAT}, roles_to_train: []}}]", "datasets[0].roles_to_train"),
        ("axolotl", f"datasets: [{{{CHAT}}}]\ntrain_on_inputs: true", "train_on_inputs"),
        ("axolotl", f"datasets: [{{{CHAT}}}]\nspecial_tokens: {{eos_token: <|pad|>}}", "eot_tokens"),
        ("axolotl", f"datasets: [{{{CHAT}}}]\nbase_model: not/here", "eot_tokens"),
        ("axolotl", "datasets: [{path: c/d, type: jeopardy}]", "datasets[0].type"),
        ("axolotl", f"datasets: [{{path: c/d, type: alpaca}}, {{{CHAT}}}]", "datasets[0].type"),
        ("axolotl", "datasets: [{path: c/d, type: {format: '{instruction.__class__}'}}]", "datasets[0].type"),
        (
            "axolotl",
            "datasets: [{path: c/d, type: completion}]\nexcess_length_strategy: raise",
            "excess_length_strategy",
        ),
        ("axolotl", "rl: orpo", "datasets[0].type"),
        ("axolotl", "rl: kto\ngradient_accumulation_steps: 2", "gradient_accumulation_steps"),
        ("axolotl", "reward_model: true\nnum_labels: 2", "num_labels"),
        ("axolotl", "liger_use_token_scaling: true", "liger_use_token_scaling"),
        ("axolotl", f"{GRPO}\ndatasets: [{{path: c/d, type: mine.transform}}]", "datasets[0].type"),
        ("axolotl", f"{OFFLINE}\nchat_template: chatml", "eot_tokens"),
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
        ("axolotl", KERNELS, {"attn_implementation": None}),
        ("axolotl", "gradient_checkpointing: offload", {"activation_offloading": True}),
        ("axolotl", "skip_prepare_dataset: true\nsequence_len: 64", {"max_seq_length": None}),
        ("axolotl", "chat_template: metharme\neot_tokens: [a]", {"chat_template": None}),
        ("axolotl", f"{OFFLINE}\nchat_template: chatml\neot_tokens: [<|im_end|>]", {}),
        ("axolotl", "rl: dpo", {"trl_tokenization": {"trainer": "dpo", "axolotl_type": "passthrough"}}),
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


def trained_text(result, record, tokenizer):
    options = {"columns": result["dataset"][0]["columns"], "chat_template": result.get("chat_template")}
    (row,) = prepare_dataset([record], tokenizer, **options)
    return tokenizer.decode(row["input_ids"]), tokenizer.decode([label for label in row["labels"] if label != -100])


def test_completion_trains_the_text_whatever_other_columns_there_are(convert):
    result, lost = convert("datasets: [{path: c/d, type: completion}]")
    record = {"instruction": "Add.", "output": "2", "text": "All of it."}
    assert (trained_text(result, record, tiny_tokenizer()), lost) == (("All of it.<|im_end|>",) * 2, [])


def test_axolotls_chatml_has_no_start_token(convert):
    result, lost = convert(f"chat_template: chatml\ndatasets: [{{{CHAT}}}]")
    tokenizer = tiny_tokenizer(None)
    tokenizer.bos_token, tokenizer.add_bos_token = "<|pad|>", True
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    record = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}
    whole = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>\n"
    assert (trained_text(result, record, tokenizer), lost) == ((whole, "Yes<|im_end|>"), [])


def test_the_models_own_tokenizer_and_config_change_nothing(tmp_path, capsys):
    text = "base_model: a/b\ndatasets: [c/d]\ntokenizer_config: a/b\nbase_model_config: a/b\ns2_attention: false\n"
    assert "tokenizer_config: left out" in converted(capsys, written(tmp_path, text))[1]


def test_a_quoted_number_is_a_number_where_the_key_takes_one(tmp_path, capsys):
    text = 'base_model: a/b\ndatasets: [c/d]\nval_set_size: "0.05"\nnum_epochs: "2"\nrevision_of_model: "0123"\n'
    result = yaml.safe_load(converted(capsys, written(tmp_path, text))[0])
    assert [result[key] for key in ("eval_fraction", "num_train_epochs", "model_revision")] == [0.05, 2, "0123"]


def test_a_secret_is_not_printed(tmp_path, capsys):
    assert "hf_abc" not in "".join(converted(capsys, written(tmp_path, "base_model: a/b\nhub_token: hf_abc123\n")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist|no .*config"),
        ("lr: 1", "neither Axolotl's"),
        ("base_model: a\nspecial_tokens: 3", "another kind"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, capsys, text, message):
    assert run(["convert", str(tmp_path / "gone.yml" if text is None else written(tmp_path, text))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.parametrize("name", ["axolotl-full.yml", "trl-sft.yaml"])
def test_axo_train_points_to_it(name, capsys):
    assert run(["train", str(CONFIGS[0].with_name(name))]) == 2
    assert "`axo convert CONFIG`" in capsys.readouterr().err


def test_the_migration_page_has_the_table_of_keys():
    from axo_core.cli.foreign_keys import table

    assert table() in (ROOT / "docs" / "migrating.md").read_text()


@pytest.mark.parametrize("key", ["padding_free", "dpo_padding_free"])
@pytest.mark.parametrize("value", [True, False])
def test_padding_free_is_left_to_the_default(key, value):
    ledger = Ledger({key: value})
    ledger.finish({"padding_free"}, {})
    assert (ledger.result, ledger.losses) == ({}, [])
    assert ledger.notes[0].startswith(f"{key}: left out")


@pytest.mark.parametrize(
    ("name", "end", "text"),
    [
        ("llama3", "<|eot_id|>", "<|start_header_id|>assistant<|end_header_id|>\n\nYes<|eot_id|>"),
        ("gemma3", "<end_of_turn>", "<start_of_turn>model\nYes<end_of_turn>\n"),
        ("phi_3", "<|end|>", "<|user|>\nHi<|end|>\n<|assistant|>\nYes<|end|>\n"),
        ("phi_35", "<|end|>", "<|user|>\nHi<|end|>\n<|assistant|>\nYes<|end|>\n"),
    ],
)
def test_a_named_template_is_trained_through_the_end_that_eot_tokens_names(convert, name, end, text):
    config = f"chat_template: {name}\ndatasets: [{{{CHAT}}}]\ntokens: ['{end}']\nbase_model: not/here\n"
    assert convert(config)[1] == ["eot_tokens"]
    result, lost = convert(f"{config}eot_tokens: ['{end}']")
    tokenizer = tiny_tokenizer(None)
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": [end]})
    record = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}
    whole, trained = trained_text(result, record, tokenizer)
    assert (whole.endswith(text), trained, lost) == (True, f"Yes{end}", [])


def test_trl_ships_every_template_that_is_taken_from_it():
    assert all("messages" in _text_of(name, None, "sft", False) for name in _SHIPPED)
    assert _text_of("qwen3", None, "dpo", False) is _text_of("gemma3n", None, "sft", True) is None


def test_any_other_template_is_read_from_axolotls_folder_or_a_file(model, tmp_path, capsys):
    template = written(tmp_path, "mine" + CHATML, "metharme.jinja")
    start = f"base_model: {model}\ndatasets: [{{{CHAT}}}]\n"
    named = written(tmp_path, f"{start}chat_template: metharme")
    assert run(["convert", str(named), "--templates", str(model / "none")]) == 2
    assert run(["convert", str(named), "--templates", str(tmp_path)]) == 0
    by_name = capsys.readouterr().out
    assert yaml.safe_load(by_name)["chat_template"] == "mine" + CHATML
    assert converted(capsys, written(tmp_path, f"{start}chat_template_jinja: {template}"))[0] == by_name
