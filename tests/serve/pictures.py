"""Images for requests, and the forms that each API gives them."""

import base64
import io
import struct
import zlib

from PIL import Image

from tests.serve.support import CHAT, MESSAGES


def file_of(image, kind="PNG"):
    image.save(data := io.BytesIO(), kind)
    return data.getvalue()


def plain(colour, width=64, height=32, kind="PNG"):
    return file_of(Image.new("RGB", (width, height), colour), kind)


def claiming(width, height):
    """A PNG file whose header has this size, though its data is that of a tiny image."""
    data, header = plain("red"), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def encoded(data):
    return base64.b64encode(data).decode()


def image_part(route, given):
    """`given` is a file's bytes, or any text to put in place of its data: URL."""
    url = given if isinstance(given, str) else f"data:image/png;base64,{encoded(given)}"
    if route == CHAT:
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    if route != MESSAGES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if isinstance(given, str):
        return {"type": "image", "source": {"type": "url", "url": url}}
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(given)}}
