"""What is held in memory does not grow with the images in the data."""

import gc
import json
import os
import weakref

import pytest

from axo_core import prepare_dataset
from axo_core.data.media.files import ImageFile
from axo_core.data.media.processor import ImageReader
from tests.sweep.image_families import image_family, picture
from tests.training import make_trainer


class Alive:
    """Counts the decoded images and the pixel tensors that still exist whenever another is made."""

    def __init__(self, monkeypatch):
        self.made, self.most = [], 0
        decode, process = ImageFile.pixels, ImageReader.inputs

        def inputs(reader, image):
            found = process(reader, image)
            self.note(found.pixels["pixel_values"])
            return found

        monkeypatch.setattr(ImageFile, "pixels", lambda file: self.note(decode(file)))
        monkeypatch.setattr(ImageReader, "inputs", inputs)

    def note(self, value):
        self.made.append(weakref.ref(value))
        self.most = max(self.most, sum(each() is not None for each in self.made))
        return value


def source_of(folder, count, side=32):
    folder.mkdir()
    for number in range(count):
        picture(side, side, seed=number).save(folder / f"{number}.png")
    rows = [{"question": "What?", "answer": "Noise.", "image": f"{number}.png"} for number in range(count)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


@pytest.mark.slow_except("default")
@pytest.mark.parametrize("layout", [{}, {"sample_packing": True, "max_seq_length": 64}], ids=["default", "packed"])
def test_as_many_images_are_held_for_more_data(tmp_path, monkeypatch, request, layout):
    request.addfinalizer(gc.enable)
    gc.disable()  # so that a cycle that holds pixels shows
    most = []
    for count in (12, 36):
        (model, processor), source = image_family("llava"), source_of(tmp_path / str(count), count)
        with monkeypatch.context() as patch:
            alive = Alive(patch)
            data, parts = prepare_dataset(source, processor), {"processing_class": processor}
            make_trainer(tmp_path, model, data, trainer_options=parts, per_device_train_batch_size=2, **layout).train()
        assert len(alive.made) >= 3 * count  # checked ahead, decoded again, and processed
        most.append(alive.most)
    assert most[1] == most[0] < 12


def test_a_prepared_row_is_as_large_for_a_larger_image(tmp_path):
    processor = image_family("llava")[1]
    small, large = (prepare_dataset(source_of(tmp_path / str(side), 3, side), processor) for side in (100, 800))
    assert large.data.nbytes == small.data.nbytes < 3000


def test_only_the_loaders_workers_decode_images(tmp_path, monkeypatch):
    model, processor = image_family("llava")
    data, parts = prepare_dataset(source_of(tmp_path / "data", 4), processor), {"processing_class": processor}
    decode, log = ImageFile.pixels, tmp_path / "processes"

    def logged(file):
        with log.open("a") as lines:
            print(os.getpid(), file=lines)
        return decode(file)

    monkeypatch.setattr(ImageFile, "pixels", logged)
    make_trainer(tmp_path, model, data, trainer_options=parts, dataloader_num_workers=1).train()
    assert len(log.read_text().split()) == 4
    assert str(os.getpid()) not in log.read_text().split()
