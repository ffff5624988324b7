"""The command `axo convert`: what it reads and prints."""

import re

import pytest
import yaml

from axo_core.cli.conversion.axolotl_templates import _SHIPPED, _text_of
from axo_core.cli.entry import run
from tests.cli.converting import CHAT, CONFIGS, converted, written
from tests.paths import ROOT
from tests.tiny import CHATML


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

    assert table() in (ROOT / "docs" / "reference" / "conversion.md").read_text()


def test_trl_ships_every_template_that_is_taken_from_it():
    assert all("messages" in _text_of(name, None, "sft", False) for name in _SHIPPED)
    assert _text_of("qwen3", None, "dpo", False) is _text_of("gemma3n", None, "sft", True) is None


def test_any_other_template_is_read_from_axolotls_folder_or_a_file(chat_model, tmp_path, capsys):
    template = written(tmp_path, "mine" + CHATML, "metharme.jinja")
    start = f"base_model: {chat_model}\ndatasets: [{{{CHAT}}}]\n"
    named = written(tmp_path, f"{start}chat_template: metharme")
    assert run(["convert", str(named), "--templates", str(chat_model / "none")]) == 2
    assert run(["convert", str(named), "--templates", str(tmp_path)]) == 0
    by_name = capsys.readouterr().out
    assert yaml.safe_load(by_name)["chat_template"] == "mine" + CHATML
    assert converted(capsys, written(tmp_path, f"{start}chat_template_jinja: {template}"))[0] == by_name
