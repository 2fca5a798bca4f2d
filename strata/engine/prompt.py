"""A prompt as the model reads it: its token ids, and what its images add to them."""

import operator
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from strata.cache.images import FIRST_IMAGE_KEY
from strata.engine.requests import Request
from strata.errors import RequestError
from strata.text.tokenizer import Tokenizer
from strata.vision.image import Image
from strata.vision.processor import ImageProcessor


@dataclass(frozen=True)
class Prompt:
    """`tokens` has each image's own in place of its placeholder, and `images` says at which index they start."""

    tokens: list[int]
    images: Sequence[tuple[int, Image]] = ()

    @classmethod
    def read(
        cls, request: Request, tokenizer: Tokenizer, vocabulary: int, processor: ImageProcessor | None
    ) -> "Prompt":
        if isinstance(request.prompt, str):
            ids = tokenizer.encode(request.prompt, add_bos=True)
        else:
            ids = checked_ids("The prompt", request.prompt, vocabulary)
        if not len(request.images):  # a placeholder is then a token like any other
            return cls(ids)
        processor = require_processor(processor)
        for index, image in enumerate(request.images):
            if not processor.fits(image):
                raise RequestError(
                    f"images[{index}] was made for another model, or for a higher --image-max-tokens. "
                    "Read it again with this engine's `read_image`."
                )
            checked_ids(f"images[{index}]", image.tokens, vocabulary)
        tokens, starts = processor.expand(ids, request.images)
        return cls(tokens, list(zip(starts, request.images, strict=True)))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def cache_keys(self) -> list[int]:
        """What the prefix cache knows each token by. Every token of an image stands for the whole of its digest."""
        keys = list(self.tokens)
        for start, image in self.images:
            count = len(image.tokens)
            keys[start : start + count] = [FIRST_IMAGE_KEY + int.from_bytes(image.digest)] * count
        return keys

    @cached_property
    def rope_deltas(self) -> NDArray[np.int32] | None:
        """As a `Span` takes them: for the tokens up to the first after the last image."""
        if not any(image.grid for _, image in self.images):
            return None
        pieces, delta, done = [], 0, 0
        for start, image in self.images:
            count = len(image.tokens)
            pieces += [np.full((start - done, 3), delta), delta + image.positions() - np.arange(count)[:, None]]
            delta, done = delta + image.extent - count, start + count
        return np.concatenate([*pieces, np.full((1, 3), delta)]).astype(np.int32)

    def images_within(self, start: int, stop: int) -> Iterator[tuple[Image, slice, list[int]]]:
        """Each image with rows among these tokens: which of its rows, and their tokens, counted from `start`."""
        for first, image in self.images:
            if first < stop and start < first + len(image.tokens):
                low, high = np.searchsorted(image.slots, [start - first, stop - first])
                if low < high:
                    yield image, slice(low, high), (image.slots[low:high] + first - start).tolist()


def require_processor(processor: ImageProcessor | None) -> ImageProcessor:
    if not processor:
        raise RequestError(
            "This model was loaded without a vision encoder, so it cannot take images. "
            "If it has one, start with --vision or --mmproj FILE."
        )
    return processor


def checked_ids(what: str, given: Iterable[int], vocabulary: int) -> list[int]:
    with suppress(TypeError):
        ids = [*map(operator.index, given)]
        if not ids or 0 <= min(ids) <= max(ids) < vocabulary:
            return ids
    index, token = next(
        (index, token)
        for index, token in enumerate(given)
        if not (isinstance(token, Integral) and 0 <= int(token) < vocabulary)
    )
    advice = (
        "Turn messages into ids with `engine.template.encode`" if isinstance(token, dict) else "Use this model's ids"
    )
    raise RequestError(
        f"{what} has the token id {' '.join(reprlib.repr(token).split())} (at index {index}), outside the vocabulary. "
        f"{advice}, 0 to {vocabulary - 1}."
    )
