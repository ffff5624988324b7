"""The runner of the manual's pages fails a page that a reader could not follow."""

import sys

import pytest

from tests.pages.clone import shrunk
from tests.pages.runner import run_page
from tests.pages.server import serving

GPU = "# Needs a GPU; the tests do not run it.\n"


@pytest.fixture
def run(tmp_path):
    def run(*blocks):
        (page := tmp_path / "page.md").write_text("".join(f"```{head}\n{code}\n```\n\n" for head, code in blocks))
        return run_page(page, tmp_path / "clone")

    return run


@pytest.mark.parametrize(
    ("head", "code", "message"),
    [
        ("python", "print(model)", "'model' is not defined"),
        ("python", GPU + "def f(:", "invalid syntax"),
        ('python title="unused.py"', "1 / 0", "No later block uses unused.py"),
        ("py", "1 / 0", "language must be one of"),
        ("", "axo trian", "language must be one of"),
        ("sh", "axo train missing.yaml", "ended with status 2"),
        ("sh", "cat missing.txt | wc", "ended with status 1"),
        ("sh", "make test", "do not run make"),
        ("sh", 'pip install ".[pefft]"', "an extra that pyproject.toml lacks"),
        ("sh", GPU + "torchrun -m axo_core train examples/demo.yaml --lora_rank 8", "unknown key lora_rank"),
        ("yaml", "sample_paking: true", "unknown key sample_paking"),
        ("jsonl", '{"a": 1}\n{"a": }', "Expecting value"),
    ],
)
def test_a_wrong_block_fails_with_its_place(run, head, code, message):
    with pytest.raises(Exception, match=message) as caught:
        run((head, code))
    assert caught.value.__notes__ == ["in the block at page.md:1"]


def test_blocks_share_their_names_and_files(run):
    names = run(
        ('python title="greet.py"', "import sys\nprint('hello', sys.argv[1])"),
        (
            "sh",
            "python greet.py \\\n  you > greeting.txt  # a comment\naxo --help > help.txt\ncp greeting.txt copy.txt",
        ),
        ("python", "from pathlib import Path"),
        ("python", GPU + "1 / 0"),
        ("python", "texts = [Path(name).read_text()[:10] for name in ('copy.txt', 'help.txt')]"),
    )
    assert names["texts"] == ["hello you\n", "usage: axo"]
    assert {name for name in names if not name.startswith("__")} == {"Path", "texts"}


def test_a_page_does_not_go_on_without_its_server():
    server = serving([sys.executable, "-c", "raise SystemExit(3)"], None)
    with pytest.raises(AssertionError, match="status 3 before it listened"), server:
        pass


def test_only_sizes_shrink():
    text = 'max_steps: 30\n--max_new_tokens 64 max_steps=2, "max_completion_length": 1_000, save_steps=500'
    assert shrunk(text) == 'max_steps: 4\n--max_new_tokens 16 max_steps=2, "max_completion_length": 16, save_steps=500'


@pytest.mark.parametrize(
    "command",
    [
        "axo train examples/distill_lora.yaml --max_steps 1",
        "python examples/charts.py draw\naxo train examples/charts.yaml --max_steps 1",
    ],
    ids=["teacher", "images"],
)
def test_the_models_that_an_example_names_are_there(run, tmp_path, command):
    run(("sh", command))
    assert list((tmp_path / "clone" / "outputs").glob("*/adapter_model.safetensors"))
