"""An image file as the pixels that a person sees."""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, GifImagePlugin, Image, ImageChops, ImageCms, JpegImagePlugin, WebPImagePlugin

from strata.errors import RequestError, one_line, read_errors
from strata.vision.png import open_png

Pixels = NDArray[np.uint8]  # [..., height, width, 3], in RGB

MAX_FILE_BYTES = 64 << 20
MAX_PIXELS = 1 << 26
MAX_ASPECT = 200  # the longer side over the shorter

# `Image.open` would choose among these too, but it has a limit on pixels of its own, and warns before it refuses.
_READERS: dict[tuple[bytes, ...], Callable[[io.BytesIO], Image.Image]] = {
    (b"\x89PNG",): open_png,
    (b"\xff\xd8\xff",): JpegImagePlugin.JpegImageFile,
    (b"GIF87a", b"GIF89a"): GifImagePlugin.GifImageFile,
    (b"RIFF",): WebPImagePlugin.WebPImageFile,
}
DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "I;16": "L", "CMYK": "CMYK"}  # any other mode has an RGB profile
# By EXIF orientation. `ImageOps.exif_transpose` also writes the EXIF data back, and fails on a tag of the wrong type.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageSource:
    """A PNG, JPEG, WebP or GIF file whose header is within the limits. Errors call it by its `name`."""

    def __init__(self, data: bytes, name: str = "The image") -> None:
        if len(data) > MAX_FILE_BYTES:
            raise RequestError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Shrink it.")
        readers = [reader for signatures, reader in _READERS.items() if data.startswith(signatures)]
        if not readers or (data.startswith(b"RIFF") and data[8:12] != b"WEBP"):
            raise RequestError(f"{name} is not a PNG, JPEG, WebP or GIF file. Convert it to one of those.")
        self.name, self._data, self._reader = name, data, readers[0]
        with self._damage_errors():
            if data.startswith(b"GIF"):  # Pillow fills a buffer of a GIF's size as soon as it opens one
                check_size(*_gif_size(data), name)
            self.width, self.height = self._reader(io.BytesIO(data)).size  # as stored, before any EXIF rotation
        check_size(self.width, self.height, name)

    def decode(self) -> Pixels:
        """The first frame."""
        with self._damage_errors():
            return _as_seen(self._reader(io.BytesIO(self._data)))

    @contextmanager
    def _damage_errors(self) -> Iterator[None]:
        try:
            yield
        except Image.DecompressionBombError:
            raise RequestError(f"{self.name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink it.") from None
        except DAMAGE as error:
            raise RequestError(
                f"{self.name} is cut short or damaged ({one_line(str(error)).rstrip('.')}). Send the whole file."
            ) from error


def read_image_file(path: str | os.PathLike[str]) -> bytes:
    """The file's bytes, if its header is an image's."""
    with read_errors(path, RequestError), Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    ImageSource(data, str(path))
    return data


def check_size(width: int, height: int, name: str) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise RequestError(f"{name} has {width} x {height} pixels, and the limit is {MAX_PIXELS:,} in all. Shrink it.")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"{name} has {width} x {height} pixels, but one side may be at most {MAX_ASPECT} times the other. "
            "Crop or pad it."
        )


def _gif_size(data: bytes) -> tuple[int, int]:
    """That of its screen, which grows to hold the first frame."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    file = io.BytesIO(data)
    file.seek(13 + (6 << (flags & 7) if flags & 128 else 0))  # past the header and any palette
    while (introducer := file.read(1)) not in (b",", b""):
        if introducer == b"!":  # an extension: its label, and blocks up to an empty one
            file.read(1)
            while file.read(int.from_bytes(file.read(1))):
                pass
    left, top, frame_width, frame_height = struct.unpack("<4H", file.read(8))
    return max(width, left + frame_width), max(height, top + frame_height)


def _as_seen(image: Image.Image) -> Pixels:
    """Turned as its EXIF orientation says, in sRGB, and with any transparency laid over white."""
    image.load()
    with suppress(*DAMAGE, TypeError):  # viewers show an image whose EXIF data is broken, too
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            image = image.transpose(_UPRIGHT[orientation])
    profile, profile_mode = image.info.get("icc_profile"), _PROFILE_MODES.get(image.mode, "RGB")
    if image.mode == "I;16":
        image = _grey_in_8_bits(image)
    opacity = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        opacity = image.getchannel("A")
    image = _in_srgb(image.convert(profile_mode), profile) if profile else image.convert("RGB")
    if opacity:
        image.putalpha(opacity)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return np.asarray(image)


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """The many profiles for sRGB itself differ by their rounding, and must give the same pixels as no profile."""
    plain = image.convert("RGB")
    try:
        managed = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:  # viewers ignore a profile that is broken, or is for other channels
        return plain
    assert managed
    return managed if np.max(ImageChops.difference(managed, plain).getextrema()) > 1 else plain


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey at 255, which would make nearly all of it white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
