from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, ModelCard
from peft import LoraConfig, get_peft_model

from axo_core import HubMixin, OptimizerOptions
from tests.optim.trainers import build
from tests.tiny import tiny_model


@pytest.fixture
def uploads(monkeypatch):
    """Stands in for the Hub, and lists each upload's arguments and the card that it would have sent."""
    sent = []

    def upload_folder(self, *, folder_path, **kwargs):
        sent.append(SimpleNamespace(card=ModelCard.load(Path(folder_path, "README.md")).data, **kwargs))

    monkeypatch.setattr(HfApi, "create_repo", lambda self, name, **kwargs: SimpleNamespace(repo_id=f"me/{name}"))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    return sent


@pytest.mark.parametrize("own", ["openai/gsm8k", ["openai/gsm8k"]])
@pytest.mark.parametrize(
    ("given", "tags", "datasets"),
    [
        ({}, ["axolotl"], ["openai/gsm8k"]),
        ({"tags": None, "dataset_tags": None}, ["axolotl"], ["openai/gsm8k"]),
        ({"tags": "math", "dataset_tags": "cais/mmlu"}, ["math", "axolotl"], ["cais/mmlu", "openai/gsm8k"]),
        ({"tags": ["axolotl", "a", "a"], "dataset_tags": ["openai/gsm8k"]}, ["axolotl", "a"], ["openai/gsm8k"]),
    ],
)
def test_a_push_carries_the_tags_once_and_changes_no_list(tmp_path, uploads, own, given, tags, datasets):
    trainer = build(tmp_path, HubMixin, trainer_kwargs={"dataset_tags": own})
    before = repr((own, given))
    for _ in range(2):
        trainer.push_to_hub("a message", **given)
        assert uploads[-1].commit_message == "a message"
        assert uploads[-1].card.tags == [*tags, "generated_from_trainer"]
        assert uploads[-1].card.datasets == datasets
    assert repr((own, given)) == before
    assert HubMixin.tag_names == ["axolotl"]


def test_a_subclass_sets_its_tags_and_the_card_takes_positional_arguments(tmp_path):
    class Tagged(HubMixin):
        tag_names = "mine"

    build(tmp_path, Tagged).create_model_card("en", "mit", "math")
    card = ModelCard.load(tmp_path / "README.md").data
    assert (card.license, card.tags) == ("mit", ["math", "mine", "generated_from_trainer"])
    assert not card.datasets


@pytest.mark.parametrize("host", ["adapter", "SFTTrainer"])
def test_cards_that_other_libraries_write(tmp_path, uploads, host):
    setup = {"host": host, "options": OptimizerOptions}
    if host == "adapter":
        setup = {"model": get_peft_model(tiny_model(), LoraConfig(r=2))}
    trainer = build(tmp_path, HubMixin, trainer_kwargs={"dataset_tags": "openai/gsm8k"}, **setup)
    trainer.save_model = lambda **kwargs: trainer.model.save_pretrained(tmp_path)  # a local class does not pickle
    trainer.push_to_hub(tags="math")
    assert {"math", "axolotl"} <= set(uploads[0].card.tags)
    assert uploads[0].card.datasets == ["openai/gsm8k"]
