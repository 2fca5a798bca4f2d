"""PNG files as viewers read them, where Pillow alone would refuse one or show something else."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from PIL import Image, PngImagePlugin

_SIGNATURE_BYTES = 8
_BIT_DEPTH = 24  # its offset in the file
_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_EXIF_AS_TEXT = b"Raw profile type exif\0"  # the keyword of a text chunk
_MAX_PROFILE_BYTES = 4 << 20


def open_png(file: io.BytesIO) -> Image.Image:
    """Pillow gets only the chunks that make the picture.

    It would refuse a file whose text or colour profile unpacks to over 1 MiB, as an editor's history or a calibrated
    screen's profile can, and it would take a text named "transparency" for the real thing.
    """
    data, picture, profile = file.getvalue(), io.BytesIO(), b""
    picture.write(data[:_SIGNATURE_BYTES])
    for kind, chunk in _chunks(data):
        if kind == b"iCCP":
            profile = chunk
        elif kind in _PICTURE_CHUNKS or chunk.startswith(_EXIF_AS_TEXT, 8):
            picture.write(chunk)
    picture.seek(0)
    image = PngImagePlugin.PngImageFile(picture)
    with suppress(zlib.error):  # viewers ignore a broken profile
        packed = profile[8:].partition(b"\0")[2][1:]  # after its name and the method of compression
        image.info["icc_profile"] = zlib.decompressobj().decompress(packed, _MAX_PROFILE_BYTES)
    if image.mode == "L" and "transparency" in image.info:  # Pillow scales 2 or 4 bits to 8, except in this value
        image.info["transparency"] *= 255 // (2 ** data[_BIT_DEPTH] - 1)
    return image


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's type and all its bytes, up to the end or to what is no chunk."""
    start = _SIGNATURE_BYTES
    while (kind := data[start + 4 : start + 8]).isalpha():
        stop = start + struct.unpack_from(">I", data, start)[0] + 12  # with its length, type and checksum
        yield kind, data[start:stop]
        if kind == b"IEND":
            return
        start = stop
