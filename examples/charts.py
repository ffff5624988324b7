"""Draws bar charts with questions about them, and scores a model's answers with nothing but transformers.

python examples/charts.py draw
python examples/charts.py score HuggingFaceTB/SmolVLM-256M-Instruct
axo train examples/charts.yaml
axo merge outputs/charts-lora outputs/charts-merged
python examples/charts.py score outputs/charts-merged
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

COLOURS = ("red", "green", "blue", "orange", "purple", "gray")
SIDE, MARGIN, HIGHEST = 512, 56, 9


def draw_chart(heights: dict[str, int]) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(26)
    unit, slot = (SIDE - 2 * MARGIN) / HIGHEST, (SIDE - 2 * MARGIN) / len(heights)
    for value in range(HIGHEST + 1):
        y = SIDE - MARGIN - value * unit
        pen.line((MARGIN, y, SIDE - MARGIN, y), "lightgray")
        pen.text((MARGIN - 12, y), str(value), "black", font, anchor="rm")
    for number, (colour, height) in enumerate(heights.items()):
        left = MARGIN + (number + 0.15) * slot
        pen.rectangle((left, SIDE - MARGIN - height * unit, left + 0.7 * slot, SIDE - MARGIN), colour)
    return image


def questions(heights: dict[str, int], rng: random.Random) -> dict[str, object]:
    colour = rng.choice(list(heights))
    return {
        "Which colour is the tallest bar?": max(heights, key=heights.get),
        "Which colour is the shortest bar?": min(heights, key=heights.get),
        "How many bars are there?": len(heights),
        f"How high is the {colour} bar?": heights[colour],
    }


def draw(folder: Path, split: str, count: int) -> None:
    """Four rows for each chart, in SPLIT.jsonl."""
    rng, rows = random.Random(split), []
    (folder / split).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        bars = rng.randint(3, len(COLOURS))
        heights = dict(zip(rng.sample(COLOURS, bars), rng.sample(range(1, HIGHEST + 1), bars), strict=True))
        name = f"{split}/{number}.png"
        draw_chart(heights).save(folder / name)
        rows += [{"image": name, "question": q, "answer": str(a)} for q, a in questions(heights, rng).items()]
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def score(folder: Path, name: str) -> None:
    """Case and a final full stop do not count."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    rows = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
    right = 0
    for row in rows:
        content = [{"type": "image"}, {"type": "text", "text": row["question"]}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=text, images=Image.open(folder / row["image"]), return_tensors="pt")
        reply = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        right += processor.decode(reply, skip_special_tokens=True).strip().rstrip(".").lower() == row["answer"]
    print(f"{right} of {len(rows)} answers are exactly right ({right / len(rows):.0%}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["draw", "score"])
    parser.add_argument("model", nargs="?", help="the model to score")
    parser.add_argument("--folder", type=Path, default=Path("outputs/charts"))
    parser.add_argument("--train", type=int, default=120, help="charts to train on")
    parser.add_argument("--test", type=int, default=20, help="charts to hold out")
    flags = parser.parse_args()
    if flags.action == "draw":
        draw(flags.folder, "train", flags.train)
        draw(flags.folder, "test", flags.test)
    elif flags.model is None:
        parser.error("name the model to score")
    else:
        score(flags.folder, flags.model)


if __name__ == "__main__":
    main()
