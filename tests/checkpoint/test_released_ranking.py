"""A LoRA run of 0.2's `axo train`, in `format_1/ranked`. It never changes.

It has an end of turn of its own, and took its greatest perplexity for the best.
"""

import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from axo_core import main
from axo_core.cli.entry import run


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1") / "ranked", tmp_path / "ranked"))


def test_it_resumes_and_is_ranked_again():
    state = main(argv=["config.yaml", "--resume_from_checkpoint", "auto", "--max_steps", "3"]).state
    perplexities = [entry["eval_perplexity"] for entry in state.log_history if "eval_perplexity" in entry]
    assert len(perplexities) == 3
    assert (state.best_metric, state.best_model_checkpoint) == (min(perplexities), str(Path("run/checkpoint-3")))


def test_its_merge_stops_at_its_end_of_turn():
    assert run(["merge", "run/checkpoint-2", "merged"]) == 0
    tokenizer = AutoTokenizer.from_pretrained("merged")
    assert (tokenizer.eos_token, AutoConfig.from_pretrained("merged").eos_token_id) == ("<eot>", tokenizer.eos_token_id)
