"""A converted config trains the tokens that TRL's own trainer does, which is built here from the same config."""

import json
import re
from pathlib import Path

import pytest
import yaml
from datasets import Dataset, load_dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from trl import (
    DatasetMixtureConfig,
    DPOConfig,
    DPOTrainer,
    ModelConfig,
    ScriptArguments,
    SFTConfig,
    SFTTrainer,
    TrlParser,
    get_dataset,
    get_peft_config,
)
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from axo_core import main
from axo_core.cli.datasets import DataOptions
from axo_core.cli.entry import run
from axo_core.cli.job import Job
from axo_core.cli.settings import read_settings
from axo_core.loading.options import ModelOptions
from axo_core.trainer.arguments import AxolotlTrainingArguments
from tests.cli.conftest import eval_losses, save_model

CONFIGS = sorted(Path(__file__).with_name("foreign").glob("trl-*"))
TRAINERS = {
    "sft": (SFTConfig, SFTTrainer),
    "dpo": (DPOConfig, DPOTrainer),
    "orpo": (ORPOConfig, ORPOTrainer),
    "simpo": (CPOConfig, CPOTrainer),
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>\\n' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def turns(*texts, first="user"):
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def answer(n):
    """Some are long enough to be cut, and some end with the end token already."""
    return "yes" + " and so on" * (n % 4) * 3 + "<|im_end|>" * (n == 5)


RECORDS = {
    "conversations": lambda n: {"messages": turns(f"{n}?", "well", "so?", answer(n))},
    "sharegpt": lambda n: {"conversations": [{"from": "human", "value": f"{n}?"}, {"from": "gpt", "value": answer(n)}]},
    "corpus": lambda n: {"text": f"{n}: {answer(n)}"},
    "instructions": lambda n: {"instruction": f"{n}?", "output": "no", "text": f"Q {n}", "body": answer(n) + str(n)},
    "completions": lambda n: {"prompt": f"{n}? ", "completion": answer(n)},
    "chat-completions": lambda n: {"prompt": turns("Hi", "Ho", f"{n}?"), "completion": turns(answer(n), first="bot")},
    "preferences": lambda n: {"prompt": f"{n}? ", "chosen": answer(n), "rejected": "yes" if n == 4 else "no"},
    "chat-preferences": lambda n: {
        "prompt": turns(f"{n}?"),
        "chosen": turns(answer(n), first="bot"),
        "rejected": turns("no", first="bot"),
    },
    "late-differences": lambda n: {
        "prompt": f"{n}?",
        "chosen": "so " * 5 * n + "yes",
        "rejected": "so " * 5 * n + "no",
    },
    "transcripts": lambda n: {"chosen": f"Q: {n}? A: {answer(n)}", "rejected": f"Q: {n}? A: no"},
    "chat-transcripts": lambda n: {"chosen": turns(f"{n}?", answer(n)), "rejected": turns(f"{n}?", "no")},
    "tokens": lambda n: {"input_ids": [9, 8, 7, 10 + n], "completion_mask": [0, 0, 1, 1]},
}


def llama_like_tokenizer():
    """It adds a start token to text, and merges a prompt's last space into an answer that starts with y."""
    specials = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<s>"]
    vocab = {token: i for i, token in enumerate([*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġy"])}
    core = Tokenizer(models.BPE(vocab, [("Ġ", "y")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    core.add_special_tokens(specials)
    named = {"pad_token": "<|pad|>", "eos_token": "<|im_end|>", "bos_token": "<s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **named)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A folder with the model and the data that the configs name."""
    root = tmp_path_factory.mktemp("examples")
    save_model(root / "model", tokenizer=llama_like_tokenizer(), vocab_size=264)
    (root / "other.jinja").write_text(TEMPLATE.replace("m.role + ", "m.role | upper + "))
    for name, record in RECORDS.items():
        (root / name).mkdir()
        for split, numbers in (("train", range(8)), ("test", range(8, 11))):
            (root / name / f"{split}.jsonl").write_text("".join(json.dumps(record(n)) + "\n" for n in numbers))
    return root


def localised(text, examples, folder):
    text = re.sub(r"example/model[\w.-]*", "example/model", text).replace("example/", f"{examples}/")
    config = yaml.safe_load(text) | {"use_cpu": True, "bf16": False, "output_dir": str(folder / "run")}
    if "learning_rate" in config:
        config["learning_rate"] = float(config["learning_rate"])
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def trl_trainer(path, objective):
    """As TRL's scripts build it."""
    config_class, trainer_class = TRAINERS[objective]
    parser = TrlParser((ScriptArguments, config_class, ModelConfig, DatasetMixtureConfig))
    script, args, model, mixture = parser.parse_args_and_config(["--config", str(path)])
    data = get_dataset(mixture) if mixture.datasets else load_dataset(script.dataset_name)
    extra = {}
    if objective in ("orpo", "simpo"):
        extra["processing_class"] = PreTrainedTokenizerFast.from_pretrained(model.model_name_or_path)
    return trainer_class(
        model=model.model_name_or_path,
        args=args,
        train_dataset=data[script.dataset_train_split],
        eval_dataset=data[script.dataset_test_split] if args.eval_strategy != "no" else None,
        peft_config=get_peft_config(model),
        **extra,
    )


def sequence(ids, trained):
    """The tokens, and the positions whose tokens are predicted."""
    return list(map(int, ids)), [at for at, is_trained in enumerate(trained) if is_trained and at]


def trl_samples(trainer, dataset, objective):
    """What TRL's collator hands to the model, one row of the dataset at a time."""
    samples = []
    for batch in (trainer.data_collator([row]) for row in dataset):
        if objective == "sft":
            ids, trained = batch["input_ids"][0], batch["labels"][0] != -100
            starts = (batch["position_ids"][0] == 0).nonzero()[1:, 0] if "position_ids" in batch else []
            samples += [[sequence(*each)] for each in zip(ids.tensor_split(starts), trained.tensor_split(starts))]  # noqa: B905
        elif objective == "dpo":
            sides = zip(batch["input_ids"], batch["completion_mask"], batch["attention_mask"].bool(), strict=True)
            samples.append([sequence(ids[real], trained[real]) for ids, trained, real in sides])
        else:
            sides = ("chosen", "rejected")
            samples.append([sequence(batch[f"{s}_input_ids"][0], batch[f"{s}_labels"][0] != -100) for s in sides])
    return sorted(samples)


def our_samples(dataset):
    prefixes = ("", "rejected_") if "rejected_labels" in dataset.column_names else ("",)
    return sorted(
        [
            sequence(row[f"{prefix}input_ids"], [label != -100 for label in row[f"{prefix}labels"]])
            for prefix in prefixes
        ]
        for row in dataset
    )


def our_trainer(path, objective, capsys):
    capsys.readouterr()
    status = run(["convert", str(path), "--objective", objective])
    text, notes = capsys.readouterr()
    assert status == 0, notes
    path.with_name("ours.yaml").write_text(text)
    given = read_settings([str(path.with_name("ours.yaml"))], [DataOptions, ModelOptions, AxolotlTrainingArguments])
    return Job(given).trainer()


def compare(text, objective, examples, folder, capsys):
    path = localised(text, examples, folder)
    ours, theirs = our_trainer(path, objective, capsys), trl_trainer(path, objective)
    assert len(theirs.train_dataset) > 0
    assert our_samples(ours.train_dataset) == trl_samples(theirs, theirs.train_dataset, objective)
    assert (ours.eval_dataset is None) == (theirs.eval_dataset is None)
    if ours.eval_dataset is not None:
        assert our_samples(ours.eval_dataset) == trl_samples(theirs, theirs.eval_dataset, objective)
    trained = [[name for name, p in each.model.named_parameters() if p.requires_grad] for each in (ours, theirs)]
    assert trained[0] == trained[1]
    return ours, theirs


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_each_config_trains_trls_tokens(path, examples, tmp_path, capsys):
    objective = next((name for name in TRAINERS if name in path.stem), "sft")
    compare(path.read_text(), objective, examples, tmp_path, capsys)


@pytest.mark.parametrize(
    ("objective", "data", "more"),
    [
        ("sft", "conversations", "chat_template_path: example/other.jinja\nassistant_only_loss: true"),
        ("sft", "sharegpt", ""),
        ("sft", "corpus", "packing: true\npacking_strategy: bfd_split"),
        ("sft", "corpus", "packing: true"),
        ("sft", "instructions", ""),
        ("sft", "completions", "completion_only_loss: false"),
        ("sft", "chat-completions", ""),
        ("sft", "chat-completions", "completion_only_loss: false\nassistant_only_loss: true"),
        ("sft", "tokens", ""),
        ("sft", "tokens", "completion_only_loss: true"),
        ("dpo", "late-differences", ""),
        *(
            (objective, data, "per_device_train_batch_size: 1")
            for objective in ("dpo", "orpo")
            for data in ("chat-preferences", "transcripts", "chat-transcripts")
        ),
    ],
)
def test_each_shape_of_data_trains_trls_tokens(objective, data, more, examples, tmp_path, capsys):
    text = f"model_name_or_path: example/model\ndataset_name: example/{data}\nmax_length: 64\n{more}"
    compare(text, objective, examples, tmp_path, capsys)


@pytest.mark.parametrize(
    ("objective", "data", "more"),
    [
        ("sft", "completions", "per_device_train_batch_size: 4\ngradient_accumulation_steps: 2"),
        ("dpo", "preferences", "per_device_train_batch_size: 8"),
        ("orpo", "preferences", "per_device_train_batch_size: 1\ngradient_accumulation_steps: 8"),
    ],
)
def test_the_losses_of_two_steps_are_trls(objective, data, more, examples, tmp_path, capsys):
    """Each step holds all the data, so its order does not matter."""
    steps = "max_steps: 2\nlogging_steps: 1\nlearning_rate: 1.0e-3\nsave_strategy: 'no'\ngradient_checkpointing: false"
    text = f"model_name_or_path: example/model\ndataset_name: example/{data}\n{steps}\n{more}"
    losses = []
    for trainer in compare(text, objective, examples, tmp_path, capsys):
        trainer.train()
        losses.append([logs["loss"] for logs in trainer.state.log_history if "loss" in logs])
    assert len(losses[0]) == 2
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_data_on_the_hub_is_read_as_trl_reads_it(examples, tmp_path, capsys, monkeypatch):
    """Its shape is not known when the config is converted."""
    text = "model_name_or_path: example/model\ndataset_name: example/completions"
    path = localised(text, examples, tmp_path)
    theirs = trl_trainer(path, "sft")
    path.write_text(path.read_text().replace(str(examples / "completions"), "someone/completions"))
    hub = {"someone/completions": load_dataset(str(examples / "completions"))}
    monkeypatch.setattr("datasets.load_dataset", lambda path, name, split: hub[path][split])
    assert our_samples(our_trainer(path, "sft", capsys).train_dataset) == trl_samples(
        theirs, theirs.train_dataset, "sft"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["{trainer: sft}"], r"train.jsonl.*cannot read a record .*'completion' is missing"),
        (["{trainer: ppo}"], "It needs a trainer"),
        (["{trainer: sft, text_field: a}"], "takes no keys but"),
        (["{trainer: dpo, assistant_only_loss: true}"], "no further keys"),
        (["{trainer: sft, assistant_only_loss: maybe}"], "true or false"),
        (["{trainer: sft}", "--train_on", "all"], "Keep one"),
    ],
)
def test_what_trl_would_not_train_is_refused(flags, message, examples, capsys):
    words = ["--model_name_or_path", str(examples / "model"), "--dataset", f"{examples}/preferences@train"]
    assert run(["pack", *words, "--trl_tokenization", *flags]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_stream_and_a_later_evaluation_have_trls_tokens_too(examples, tmp_path, capsys):
    more = "dataset_streaming: true\nmax_steps: 1\nlogging_steps: 1\neval_strategy: steps"
    path = localised(
        f"model_name_or_path: example/model\ndataset_name: example/completions\n{more}", examples, tmp_path
    )
    ours, theirs = our_trainer(path, "sft", capsys), trl_trainer(path, "sft")
    streamed = Dataset.from_list(list(ours.train_dataset))
    assert our_samples(streamed) == trl_samples(theirs, theirs.train_dataset, "sft")

    (loss,) = eval_losses(main(argv=[tmp_path / "ours.yaml"]))
    capsys.readouterr()
    assert run(["eval", str(tmp_path / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(loss)
