"""Makes the folder that a page runs in: a fresh clone's examples, with tiny models and smaller sizes.

A tiny model lies in a folder that has its Hub name, such as `HuggingFaceTB/SmolLM2-135M-Instruct`. transformers looks
for a folder first, so no example has to be edited to find it.
"""

import re
import shutil
from functools import cache

from tests.paths import ROOT
from tests.sweep.image_families import image_family
from tests.tiny import CHATML, tiny_model, tiny_tokenizer

LARGEST = {"max_steps": 4, "max_new_tokens": 16, "max_completion_length": 16}
_SIZE = re.compile(rf"\b({'|'.join(LARGEST)})(\"?: | ?= ?| )(\d[\d_]*)\b")
_VOCAB = 1024


def shrunk(text):
    """`text` with no size above those in `LARGEST`, whether it is a keyword, a key or a flag."""
    return _SIZE.sub(lambda size: f"{size[1]}{size[2]}{min(int(size[3]), LARGEST[size[1]])}", text)


@cache
def _tokenizer():
    """It has merges, so that the examples' samples fit the lengths that suit a real tokenizer."""
    texts = [path.read_text(encoding="utf-8") for path in sorted((ROOT / "examples" / "data").glob("*.jsonl"))]
    texts.append("user\nassistant\n" * 100)
    tokenizer = tiny_tokenizer().train_new_from_iterator(texts, _VOCAB, show_progress=False)
    tokenizer.chat_template = CHATML
    return tokenizer


def _language_model(family, seed):
    return tiny_model(family, seed, vocab_size=_VOCAB, max_position_embeddings=8192), _tokenizer()


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda: _language_model("llama", 0),
    "HuggingFaceTB/SmolLM2-360M-Instruct": lambda: _language_model("llama", 1),
    "Qwen/Qwen3-0.6B": lambda: _language_model("qwen3", 2),
    "HuggingFaceTB/SmolVLM-256M-Instruct": lambda: image_family("idefics3"),
}


def make_clone(folder, text):
    """Fill `folder` for a page with this text. Only the models that it or its examples name are made."""
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    named = text
    for path in [*folder.glob("examples/**/*.py"), *folder.glob("examples/**/*.yaml")]:
        example = path.read_text(encoding="utf-8")
        path.write_text(shrunk(example), encoding="utf-8")
        if path.relative_to(folder).as_posix() in text:
            named += example
    for name, make in MODELS.items():
        if name in named:
            for part in make():
                part.save_pretrained(folder / name)
