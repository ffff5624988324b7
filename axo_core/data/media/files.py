"""An image as people have it, as a local file with a digest, and that file's pixels."""

import base64
import binascii
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

import numpy as np
import xxhash

from axo_core.data.summary import excerpt

if TYPE_CHECKING:  # Pillow is an extra, so each function imports it
    from PIL.Image import Image

MOST_PIXELS = 2**26
MOST_BYTES = 2**28
# Pillow knows others, and opens EPS by running Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_LOCAL_URL = re.compile(r"file://(?=/[^/])", re.IGNORECASE)
_REMOTE = re.compile(r"\s*([a-z][\w+.-]+://|[/\\]{2})", re.IGNORECASE)


class ImageFile(NamedTuple):
    """`digest` is of the file's bytes."""

    path: str
    digest: str

    def pixels(self) -> "Image":
        """Upright, and in 8-bit RGB."""
        data = _read(Path(self.path))
        if _digest(data) != self.digest:
            raise ValueError(f"the image {self.path} has changed since the data was prepared. Prepare it again.")
        return _decoded(data, self.path)


def image_file(value: object, folder: Path, store: Path) -> ImageFile:
    """A path is relative to `folder`. An image that lies in the data itself is written to `store`, once."""
    from PIL import Image

    if isinstance(value, Mapping):  # as `datasets` stores one, and as OpenAI's and Anthropic's parts hold one
        if value.get("type") == "base64":
            return _stored(_from_base64(str(value.get("data"))), store)
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), value)
    if isinstance(value, Image.Image):
        return _stored(_as_png(value), store)
    if isinstance(value, bytes | bytearray):
        return _stored(bytes(value), store)
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"an image must be a path, a data URL, bytes or a PIL image, but one is {excerpt(value)}.")
    text = os.fspath(value)
    header = _DATA_URL.match(text)
    if header:
        return _stored(_from_base64(text[header.end() :]), store)
    if _LOCAL_URL.match(text):
        text = unquote(text[len("file://") :])
    if _REMOTE.match(text):
        raise ValueError(
            f"the image {excerpt(text, 200)} is a web address, and training fetches nothing. Download the images, and "
            "give their paths."
        )
    path = (folder / os.path.expanduser(text)).absolute()
    return ImageFile(str(path), _digest(_read(path)))


def _digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _read(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"the image {excerpt(str(path), 300)} is not a file. A path is relative to the data file that names it."
        )
    _check_bytes(path.stat().st_size, f"the image {path}")
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"the image {path} cannot be read ({error.strerror}).") from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except binascii.Error as error:
        raise ValueError(f"an image's base64 is damaged ({error}).") from None


def _stored(data: bytes, store: Path) -> ImageFile:
    _check_bytes(len(data), "an image")
    digest = _digest(data)
    path = store / digest[:2] / digest
    if not path.is_file() or path.stat().st_size != len(data):
        path.parent.mkdir(parents=True, exist_ok=True)
        staging = path.with_suffix(f".{os.getpid()}")  # other ranks may be writing it too
        staging.write_bytes(data)
        staging.replace(path)
    return ImageFile(str(path), digest)


def _as_png(image: "Image") -> bytes:
    _check_pixels(image, "an image")
    data = io.BytesIO()
    try:
        _as_rgb(image).save(data, "PNG", compress_level=1)
    except (OSError, SyntaxError) as error:  # Pillow decodes an image only when it is used
        raise ValueError(f"an image is damaged ({error}).") from None
    return data.getvalue()


def _decoded(data: bytes, path: str) -> "Image":
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_pixels(image, f"the image {path}")
        return _as_rgb(image)
    except UnidentifiedImageError:
        raise ValueError(f"the image {path} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise ValueError(f"the image {path} has more than {MOST_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"the image {path} is damaged ({error}).") from None


def _as_rgb(image: "Image") -> "Image":
    """What a viewer shows on a white page."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _as_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info = {}  # or a processor might apply the rotation or the transparency again
    return rgb


def _as_8_bits(image: "Image") -> "Image":
    """Pillow's own conversion would make every value above 255 white."""
    from PIL import Image

    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"an image of the mode {image.mode} has values outside 0 to {white:,}. Convert it to 8 bits.")
    values = np.where(values == image.info.get("transparency", -1), white, values)
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _check_bytes(size: int, what: str) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{what} has {size:,} bytes, and the limit is {MOST_BYTES:,}. Scale it down.")


def _check_pixels(image: "Image", what: str) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(
            f"{what} has {image.width:,} × {image.height:,} pixels, and the limit is {MOST_PIXELS:,}. Scale it down."
        )
