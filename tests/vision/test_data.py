"""Images as people have them give the right pixels and tokens, and a bad one is an error that names its row."""

import base64
import copy
import csv
import io
import json
import socket
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
from PIL import Image

from axo_core import prepare_dataset
from axo_core.checkpoint.fingerprint import difference, fingerprint
from axo_core.data.media import files
from axo_core.data.media.spans import spans_of
from axo_core.trainer.online import as_prompts
from tests.sweep.image_families import image_family
from tests.vision.alone import CHATS, OTHER, RECORDS, TALL, WIDE, inputs_of, is_answer, said, user


@pytest.fixture(scope="module")
def processor():
    return image_family("gemma3")[1]


def encoded(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return data.getvalue()


def asking(image, question="What?"):
    return {"prompt": question, "completion": "That.", "image": image}


def pixels_of(row):
    return [np.asarray(span.file.pixels()).tolist() for span in spans_of(row)]


def assert_is(row, processor, chat):
    ids = inputs_of(processor, chat)["input_ids"][0].tolist()
    assert row["input_ids"] == ids
    assert [label != -100 for label in row["labels"]] == is_answer(processor, ids).tolist()
    parts = [part for turn in chat if turn["role"] == "user" for part in turn["content"]]
    assert pixels_of(row) == [np.asarray(part["image"]).tolist() for part in parts if "image" in part]


def test_tokens_and_labels_are_the_processors(processor):
    chats = [*CHATS, [user("Line ends merge:\n", WIDE, "\nSee?"), said("Yes.")], [user(WIDE), said("Only that.")]]
    for row, chat in zip(prepare_dataset([{"messages": chat} for chat in chats], processor), chats, strict=True):
        assert_is(row, processor, chat)


def test_every_way_to_give_an_image(tmp_path, processor):
    (tmp_path / "data").mkdir()
    WIDE.save(tmp_path / "data" / "a b.png")
    path, data = tmp_path / "data" / "a b.png", encoded(WIDE)
    text = base64.b64encode(data).decode()
    url, question = f"data:image/png;base64,{text}", {"type": "text", "text": "What?"}

    def turns(part, **columns):
        return {"messages": [{"role": "user", "content": [part, question]}, said("That.")], **columns}

    in_a_file = [
        asking("a b.png"),
        asking(path.as_uri(), "<image>What?"),
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "That."}],
            "images": [url],
        },
        turns({"type": "image_url", "image_url": {"url": url, "detail": "high"}}),
        turns({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}),
        turns({"type": "image", "text": None}, images=["a b.png"]),
        turns({"type": "image", "index": 0}, images=["a b.png"]),
        turns({"type": "image", "path": "a b.png"}, images=["a b.png"]),
    ]
    (tmp_path / "data" / "rows.jsonl").write_text("\n".join(map(json.dumps, in_a_file)))
    table = datasets.Dataset.from_list([asking({"bytes": data, "path": "gone.png"})])
    table = table.cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "rows.parquet")
    sources = [
        tmp_path / "data" / "rows.jsonl",
        table,
        tmp_path / "rows.parquet",
        [asking(x) for x in (WIDE, data, path)],
    ]
    rows = prepare_dataset(sources, processor)
    assert len(rows) == len(in_a_file) + 5
    for row in rows:
        assert_is(row, processor, [user(WIDE, "What?"), said("That.")])
    renamed = prepare_dataset([{"q": "What?", "a": "That.", "photo": WIDE}], processor, columns=COLUMNS)
    assert renamed[0]["input_ids"] == rows[0]["input_ids"]


COLUMNS = {"prompt": "q", "completion": "a", "images": "photo"}


def test_text_rows_may_come_first_or_alone(processor):
    text = [{"prompt": f"Say {number}.", "completion": "No."} for number in range(300)]
    assert [len(spans_of(row)) for row in prepare_dataset([*text, asking(WIDE)], processor)] == [0] * 300 + [1]
    assert "image_spans" not in prepare_dataset(text[:2], processor).column_names


def test_a_template_that_takes_only_parts_and_moves_the_images(processor):
    template = (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content if part.type == 'image' %}IMAGE{% endfor %}"
        "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    ).replace("IMAGE", processor.image_token)
    rows = prepare_dataset(RECORDS[:2], processor, chat_template=template)
    trained = [processor.tokenizer.decode([label for label in row["labels"] if label >= 0]) for row in rows]
    assert trained == ["The first.<|im_end|>No.<|im_end|>", "Right.<|im_end|>"]
    assert [len(spans_of(row)) for row in rows] == [3, 0]


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


def with_transparent_index():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, 9, 9, 9])
    return encoded(image, transparency=1)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(flat("RGBA", (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(flat("RGBA", (255, 0, 0, 102))), (255, 153, 153)),
        (encoded(flat("LA", (0, 51))), (204, 204, 204)),
        (with_transparent_index(), (255, 255, 255)),
        (encoded(flat("L", 77)), (77, 77, 77)),
        (encoded(flat("1", 1)), (255, 255, 255)),
        (encoded(flat("CMYK", (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
        (encoded(flat("I;16", 100 * 257)), (100, 100, 100)),
        (encoded(flat("I;16B", 200 * 257), "TIFF"), (200, 200, 200)),
        (encoded(flat("F", 0.2), "TIFF"), (51, 51, 51)),
    ],
    ids=["clear", "translucent", "grey alpha", "palette", "grey", "bits", "CMYK", "16 bits", "big-endian", "float"],
)
def test_colours(processor, data, colour):
    for row in prepare_dataset([asking(data), asking(Image.open(io.BytesIO(data)))], processor):
        assert np.abs(np.array(pixels_of(row)) - colour).max() <= 1


def test_exif_rotation(processor):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    data = encoded(WIDE, exif=exif)
    for row in prepare_dataset([asking(data), asking(Image.open(io.BytesIO(data)))], processor):
        assert pixels_of(row) == [np.rot90(np.asarray(WIDE), -1).tolist()]


def part(**keys):
    return {"messages": [{"role": "user", "content": [keys]}, said("That.")]}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asking("nowhere.png"), "nowhere.png' is not a file"),
        (asking(b"not an image"), "is damaged, or is none of PNG"),
        (asking(encoded(WIDE, "JPEG")[:-200]), "is damaged"),
        (asking(encoded(flat("L", 0), "EPS")), "is none of PNG"),
        (asking("data:image/png;base64,abcde"), "base64 is damaged"),
        (asking(7), "must be a path, a data URL"),
        (asking(encoded(Image.new("1", (8193, 8192)))), "8,193 × 8,192 pixels, and the limit is 67,108,864"),
        (asking([WIDE], "<image> or <image>?"), r"2 image placeholders, but the row has 1 image\."),
        (asking([WIDE, TALL], "<image>?"), "1 image placeholder, but the row has 2 images"),
        (asking([], "<image>?"), "the row has 0 images"),
        (asking(WIDE, "A <boi_token> too?"), "has 1 image.* 2 time"),
        (part(type="image"), "the row has 0 images"),
        (part(type="image", image=WIDE, max_pixels=100), "not all would be applied"),
        (part(type="video", video="a.mp4"), "not text"),
        (asking(WIDE) | {"audio": "a.wav"}, "'audio' would be left out"),
        ({"prompt": "What?", "completion": "That.", "image_path": "a.png"}, "'image_path' would be left out"),
        ({"messages": [user("Draw."), {**user(WIDE), "role": "assistant"}]}, "an assistant's turn has an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_its_row(processor, record, message):
    with pytest.raises((ValueError, FileNotFoundError), match=f"row 1: .*{message}"):
        prepare_dataset([asking(WIDE), record], processor)


def test_a_file_past_the_limit_is_not_read(tmp_path, processor):
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    with pytest.raises(ValueError, match=r"row 0: .*268,435,457 bytes"):
        prepare_dataset([asking(str(tmp_path / "large.png"))], processor)


def test_a_web_address_is_not_fetched(processor):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        table = datasets.Dataset.from_list([asking({"bytes": None, "path": url})]).cast_column(
            "image", datasets.Image()
        )
        for source in ([asking(url)], [part(type="image_url", image_url={"url": url})], table):
            with pytest.raises(ValueError, match=r"row 0: .*is a web address"):
                prepare_dataset(source, processor)
        with pytest.raises(ValueError, match=r"row 0: .*is a web address"):
            as_prompts(table, "train_dataset", None, processor, image_family("gemma3")[0].config)
        with pytest.raises(ValueError, match=r"cannot be streamed|is a web address"):
            next(iter(prepare_dataset(table.to_iterable_dataset(), processor)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_turns_with_an_image_in_a_cell_are_not_trained_as_their_json(tmp_path, processor):
    turns = [{"role": "user", "content": [{"type": "image", "image": "a.png"}, {"type": "text", "text": "What?"}]}]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), (json.dumps(turns), "That.")])
    with pytest.raises(ValueError, match="image"):
        prepare_dataset(tmp_path / "rows.csv", processor)


def test_what_takes_no_images_says_so(processor):
    with pytest.raises(ValueError, match="a classifier reads no images"):
        prepare_dataset([asking(WIDE) | {"label": "cat"}], processor, classify=True)
    for record in (asking(WIDE), RECORDS[0]):
        with pytest.raises(ValueError, match=r"row 0: .*pass the model's processor"):
            prepare_dataset([record], processor.tokenizer)
    with pytest.raises(ValueError, match="cannot be streamed"):
        next(iter(prepare_dataset(datasets.Dataset.from_list([asking("a.png")]).to_iterable_dataset(), processor)))
    with pytest.raises(ValueError, match="prepared with its images already"):
        prepare_dataset(prepare_dataset([asking(WIDE)], processor), processor)


def test_the_cache_notices_a_changed_image_or_resolution(tmp_path, capsys):
    processor, source = image_family("qwen3_vl")[1], tmp_path / "rows.jsonl"
    source.write_text(json.dumps(asking("a.png")))
    WIDE.save(tmp_path / "a.png")
    first, again = prepare_dataset(source, processor), prepare_dataset(source, processor)
    assert capsys.readouterr().err.count("(cached)") == 1
    assert difference(fingerprint(first), fingerprint(again)) is None
    OTHER.save(tmp_path / "a.png")
    changed = prepare_dataset(source, processor)
    assert pixels_of(changed[0]) == [np.asarray(OTHER).tolist()]
    assert difference(fingerprint(first), fingerprint(changed)) == "the samples differ in their images"
    with pytest.raises(ValueError, match="has changed since the data was prepared"):
        pixels_of(first[0])
    processor.image_processor.size = {"shortest_edge": 256, "longest_edge": 512}
    assert prepare_dataset(source, processor)[0]["length"] < changed[0]["length"]


@pytest.mark.parametrize("strategy", ["truncate", "split"])
def test_an_image_is_never_cut_or_trained(processor, strategy):
    (whole,) = prepare_dataset(RECORDS[:1], processor, train_on="all")
    spans = spans_of(whole)
    assert all(set(whole["labels"][span.start : span.stop]) == {-100} for span in spans)
    limit = {"max_seq_length": spans[2].stop - 1, "excess_length_strategy": strategy}
    (cut,) = prepare_dataset(RECORDS[:1], processor, train_on="all", **limit)
    assert (cut["input_ids"], spans_of(cut)) == (whole["input_ids"][: spans[2].start], spans[:2])


def test_each_turn_and_prompts_have_the_images_before_them(processor):
    assert [len(spans_of(row)) for row in prepare_dataset(RECORDS[:1], processor, train_on="each_turn")] == [2, 3]
    (prompt,) = prepare_dataset([asking(WIDE)], processor, prompts_only=True)
    assert prompt["prompt_ids"] == inputs_of(processor, [user(WIDE, "What?")], asks=True)["input_ids"][0].tolist()
    assert (prompt["prompt"][0]["content"], prompt["completion"]) == ("<image>What?", "That.")
    assert pixels_of(prompt) == [np.asarray(WIDE).tolist()]


@pytest.mark.parametrize(
    ("prompt", "is_read"),
    [("What?", False), ([{"role": "user", "content": "What?"}], False), ([user("What?")], True)],
    ids=["text", "turns", "parts"],
)
def test_prompts_whose_types_rule_out_images_are_not_searched(monkeypatch, processor, prompt, is_read):
    searched = []
    monkeypatch.setattr("axo_core.trainer.online.has_images", searched.append)
    args = SimpleNamespace(max_seq_length=None, max_completion_length=4)
    processor = copy.deepcopy(processor)
    processor.tokenizer.chat_template = processor.chat_template
    data = datasets.Dataset.from_list([{"prompt": prompt}])
    assert len(as_prompts(data, "train_dataset", args, processor, image_family("gemma3")[0].config)) == 1
    assert bool(searched) == is_read
