"""Runs a page of the manual, with a tiny model, tokenizer and dataset."""

import re

from datasets import Dataset

from tests.sweep.image_families import image_family, picture
from tests.tiny import tiny_model, tiny_tokenizer, token_rows


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page):
    data = Dataset.from_list([{**row, "length": len(row["input_ids"])} for row in token_rows([40, 13, 90, 25] * 6)])
    names = {"__name__": "page", "model": tiny_model(), "tokenizer": tiny_tokenizer(), "dataset": data}
    if page.stem == "vision":
        names["vision_model"], names["processor"] = image_family("llava")
        picture(48, 32).save("cat.png")
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    return names
