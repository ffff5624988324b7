"""LoRA on a base model whose own template ends a turn with a token that it was never trained on."""

import ast
import json
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model

from axo_core import AxolotlTrainer, AxolotlTrainingArguments, main, prepare_dataset
from tests.checkpoint.jobs import fork
from tests.checkpoint.runs import QUIET
from tests.parallel.engines import engine, in_use
from tests.tiny import tiny_model, tiny_tokenizer

STOP = 2
RECORDS = [{"question": f"{n}?", "answer": "ok"} for n in range(8)]


def base_model(tied=False):
    """The stop token and 60 spare rows are alike, but for a trace."""
    model = tiny_model(vocab_size=320, tie_word_embeddings=tied, initializer_range=0.3, num_hidden_layers=1)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        rows = layer.weight.data
        rows[[STOP, *range(260, 320)]] = rows[-1] + 1e-3 * rows[:61]
    return model


def command(folder, model, *more, shard="5GB"):
    model.save_pretrained(folder / "base", max_shard_size=shard)
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|pad|>"  # as in a base model, which ends documents with another token than turns
    tokenizer.save_pretrained(folder / "base")
    (folder / "chat.json").write_text(json.dumps(RECORDS))
    words = ["--model_name_or_path", folder / "base", "--dataset", folder / "chat.json", "--output_dir", folder / "run"]
    return [*map(str, [*words, "--use_peft", "--lora_dropout", 0, "--learning_rate", 0.03, *more])]


@pytest.mark.parametrize(("tied", "more"), [(False, []), (True, ["--streaming"])])
def test_the_model_learns_to_stop(tmp_path, caplog, tied, more):
    trainer = main(argv=command(tmp_path, base_model(tied), "--max_steps", 40, *more, shard="45KB"))
    ids = torch.tensor([prepare_dataset(RECORDS, trainer.processing_class)[0]["input_ids"][:-2]])
    assert trainer.model.eval()(input_ids=ids).logits[0, -1].softmax(0)[STOP] > 0.9
    assert "never trained on" not in caplog.text


@pytest.mark.parametrize("more", [[], ["--lora_target_modules", "q_proj", "embed_tokens"]])
def test_such_a_run_resumes(tmp_path, more):
    words = command(tmp_path, base_model(tied=True), "--max_steps", 2, "--save_steps", 1, *more)
    unbroken = main(argv=words).model.state_dict()
    resumed = main(argv=[*words, "--resume_from_checkpoint", str(tmp_path / "run" / "checkpoint-1")])
    torch.testing.assert_close(resumed.model.state_dict(), unbroken, rtol=0, atol=0)


def trained_and_resumed_in_shards(words, checkpoint):
    found = []
    for more in ([], ["--resume_from_checkpoint", checkpoint]):
        with engine("fsdp2") as settings:
            sharding = [word for key, value in settings.items() for word in (f"--{key}", json.dumps(value))]
            trainer = main(argv=[*words, *sharding, *more])
            whole = trainer.model.active_peft_config.modules_to_save
            found.append((in_use(trainer), trainer.state.global_step, "lm_head" in str(whole)))
    return found


def test_all_ranks_train_the_embeddings_where_only_the_first_reads_the_weights(tmp_path):
    words = command(tmp_path, base_model(), "--max_steps", 2, "--save_steps", 1)
    found = fork(trained_and_resumed_in_shards, words, str(tmp_path / "run" / "checkpoint-1"), ranks=2)
    assert found == [[("fsdp2", 2, True)] * 2] * 2


@pytest.mark.parametrize("has_read_it", [True, False])
def test_a_model_that_can_write_its_stop_token_gets_a_plain_adapter(tmp_path, caplog, has_read_it):
    model = tiny_model() if has_read_it else base_model()
    torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.02)
    trainer = main(argv=command(tmp_path, model, "--max_steps", 1))
    assert not trainer.model.active_peft_config.trainable_token_indices
    assert "never trained on" not in caplog.text


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("given", ["a tokenizer", "no tokenizer", "a stream"])
def test_a_users_own_adapter_is_told_what_to_add(tmp_path, caplog, tied, given):
    tokenizer = tiny_tokenizer()
    data = prepare_dataset(RECORDS, tokenizer)

    def warnings(**lora):
        caplog.clear()
        AxolotlTrainer(
            get_peft_model(base_model(tied), LoraConfig(target_modules="all-linear", **lora)),
            AxolotlTrainingArguments(str(tmp_path), **QUIET, max_steps=1),
            train_dataset=data.to_iterable_dataset() if given == "a stream" else data,
            processing_class=None if given == "no tokenizer" else tokenizer,
        ).get_train_dataloader()
        return re.findall(r"it will never stop.*trainable_token_indices=(\{.*\})", caplog.text)

    (advice,) = map(ast.literal_eval, warnings())
    assert advice == {"embed_tokens": [STOP]} | ({} if tied else {"lm_head": [STOP]})
    assert not warnings(trainable_token_indices=advice)
