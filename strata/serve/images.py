"""A conversation's attachments: images are decoded for a model that sees, and the rest are refused or left out.

An agent resends its history and cannot edit it, so only what is new is refused. Anywhere else, an attachment that
cannot be read becomes a note that says why.
"""

import binascii
import hashlib
import reprlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from strata.errors import RequestError
from strata.serve.config import IMAGE_CACHE_BYTES, MAX_HELD_IMAGE_BYTES
from strata.serve.errors import ApiError, ContextOverflow, invalid
from strata.serve.model import ServedModel
from strata.serve.request import Attachment, Conversation
from strata.serve.workers import Workers
from strata.vision.decode import ImageSource
from strata.vision.image import Image
from strata.vision.processor import MAX_IMAGES, ImageProcessor

_ONLY_INLINE = "Send the image itself, as a data: URL or in base64. The server fetches no address and opens no path."
_UNREADABLE = "it is damaged, too large, or not a PNG, JPEG, WebP or GIF file"
_NOT_INLINE = "it was not sent in base64, and the server fetches no address and opens no path"
_LONGEST_PATH = 256
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PIXELS_PER_BYTE = 8  # as `Workers` weighs them. Images of over 8 million pixels are decoded one at a time


class _NotInline(RequestError):
    """An image was named instead of sent."""


class _Pending(NamedTuple):
    """An image whose header is sound."""

    attachment: Attachment
    source: ImageSource
    key: bytes | None  # in the cache
    is_new: bool


class ImageReader:
    """Reads images on worker threads, one at a time, so that clients take turns. It is used on the event loop only."""

    def __init__(self, model: ServedModel, workers: Workers) -> None:
        self._processor = model.image_processor
        self._context = model.context
        self._workers = workers
        self._held_bytes = 0
        self._cache: OrderedDict[bytes, Image] = OrderedDict()  # the least recently used first
        self._cached_bytes = 0

    @asynccontextmanager
    async def reading(self, conversation: Conversation | None, field: str, salt: str | None) -> AsyncIterator[None]:
        """Give each attachment its image, or its reason for having none. The images count as held until the exit.

        Requests with different salts share no cached image, and one without a salt does not use the cache.
        """
        own_bytes = 0
        try:
            for pending in await self._open_all(conversation, field, salt):
                if image := await self._image(pending, field):
                    pending.attachment.image = image
                    own_bytes += image.tiles.nbytes
                    self._held_bytes += image.tiles.nbytes
                    if self._held_bytes > max(MAX_HELD_IMAGE_BYTES, own_bytes):
                        problem = f"The open requests' images fill their {MAX_HELD_IMAGE_BYTES >> 20} MiB."
                        raise ApiError(429, f"{problem} Try again shortly.", code="queue_full")
            yield
        finally:
            self._held_bytes -= own_bytes

    async def _open_all(self, conversation: Conversation | None, field: str, salt: str | None) -> list[_Pending]:
        if not (conversation and conversation.attachments):
            return []
        size = sum(len(attachment.source or "") for attachment in conversation.attachments)
        return await self._workers.run("attachments", size, partial(self._check, conversation, field, salt))

    def _check(self, conversation: Conversation, field: str, salt: str | None) -> list[_Pending]:
        """All that can be refused before a pixel is decoded."""
        question = conversation.new_question()
        for attachment in question.attachments if question else []:
            if attachment.source is None or not self._processor:
                found = f"has {attachment.kind[:64]!r} in the newest user turn"
                raise invalid(field, f"{found}, and {self._lacking(attachment)}")
        if not (processor := self._processor):
            return []
        if (count := sum(attachment.source is not None for attachment in conversation.attachments)) > MAX_IMAGES:
            raise invalid(field, f"has {count:,} images, and the limit is {MAX_IMAGES}. Send fewer.")
        names = _new_images(conversation)
        opened = []
        for attachment in conversation.attachments:
            if attachment.source is None:
                attachment.reason = "only text and images can be read"
                continue
            try:
                source = _open(attachment.source, names.get(attachment, "The image"))
            except RequestError as error:
                _leave_out(attachment, error, field, is_new=attachment in names)
            else:
                key = None if salt is None else hashlib.sha256(f"{salt} {attachment.source}".encode()).digest()
                opened.append(_Pending(attachment, source, key, attachment in names))
        tokens = sum(processor.rows(pending.source.width, pending.source.height) for pending in opened)
        if tokens > self._context:
            raise ContextOverflow(tokens, None, self._context, field, about=True)
        return opened

    def _lacking(self, attachment: Attachment) -> str:
        if self._processor:
            return "this model reads only text and images. Leave it out."
        remedy = "" if attachment.source is None else ", or serve a model that sees, with --vision or --mmproj FILE"
        return f"this model reads only text. Leave it out{remedy}."

    async def _image(self, pending: _Pending, field: str) -> Image | None:
        """A chat resends all its images in every turn, so the latest ones are kept."""
        assert self._processor
        if pending.key and pending.key in self._cache:
            self._cache.move_to_end(pending.key)
            return self._cache[pending.key]
        size = pending.source.width * pending.source.height // _PIXELS_PER_BYTE
        try:
            image = await self._workers.run("image", size, partial(_decode, self._processor, pending.source))
        except RequestError as error:
            _leave_out(pending.attachment, error, field, is_new=pending.is_new)
            return None
        if pending.key and pending.key not in self._cache:  # another request may have brought it meanwhile
            self._cache[pending.key] = image
            self._cached_bytes += image.tiles.nbytes
            while self._cached_bytes > IMAGE_CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].tiles.nbytes
        return image


def _new_images(conversation: Conversation) -> dict[Attachment, str]:
    """The images that are refused if they are bad, each with its name in the error."""
    question = conversation.new_question()
    places = {
        "the conversation": conversation.turns if conversation.is_first_request() else [],
        "the newest tool results": conversation.new_results(),
        "the newest user turn": [question] if question else [],
    }
    names: dict[Attachment, str] = {}
    for place, turns in places.items():
        images = [each for turn in turns for each in turn.attachments if each.source is not None]
        names |= {each: f"Image {number} of {place}" for number, each in enumerate(images, 1)}
    return names


def _decode(processor: ImageProcessor, source: ImageSource) -> Image:
    return processor.from_pixels(source.decode())


def _leave_out(attachment: Attachment, error: RequestError, field: str, *, is_new: bool) -> None:
    if is_new:
        raise ApiError(400, str(error), param=field, code="invalid_image")
    attachment.reason = _NOT_INLINE if isinstance(error, _NotInline) else _UNREADABLE


def _open(given: str, name: str) -> ImageSource:
    """From a data: URL or bare base64. The file's own bytes tell its format, whatever type the client names."""
    is_url = given[:5].lower() == "data:"
    data = _from_base64(given.partition(",")[2] if is_url else given)
    if not data:
        found = f"is {reprlib.repr(given)}, which is not base64" if data is None else "has no data"
        raise _NotInline(f"{name} {found}. {_ONLY_INLINE}")
    try:
        return ImageSource(data, name)
    except RequestError as error:
        if is_url or len(given) > _LONGEST_PATH:
            raise
        raise RequestError(f"{error} {_ONLY_INLINE}") from None  # a path such as /tmp/cat is valid base64 too


def _from_base64(text: str) -> bytes | None:
    """In either alphabet, with or without padding and line breaks."""
    digits = text.encode().translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        return None
