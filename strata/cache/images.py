"""The encoder's rows for images: those that are being computed, and recent ones, which may be sent again."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.vision.decode import Pixels
from strata.vision.image import Image

Rows = NDArray[np.float32]
Parts = Generator[None, None, Rows]  # yields between the parts of an image's encoding, and returns its rows

FIRST_IMAGE_KEY = 1 << 256  # the prefix cache knows an image's tokens by this plus its digest. No token id is so large


@dataclass(eq=False)
class Encoding:
    """An image that a sequence needs. If the sequence drops it, the work on it ends."""

    image: Image
    salt: str | None  # without one, the cache is neither read nor written
    parts: Parts | None = None  # while it is being computed
    rows: Rows | None = None  # [slots, width], once it is done


class EncodedImages:
    """Evicts the least recently used. As in the prefix cache, requests with different salts share nothing."""

    def __init__(self, encode: Callable[[Pixels], Parts], budget: int) -> None:
        self._encode = encode
        self._budget = budget
        self._rows: OrderedDict[tuple[str | None, bytes], Rows] = OrderedDict()
        self._bytes = 0
        self._latest: Callable[[], Encoding | None] = lambda: None  # a weak reference to the last that was worked on

    def advance(self, wanted: Encoding) -> bool:
        """Compute one more part, unless the rows are known. Returns whether `wanted` has its rows.

        The memory plan has room for one image's activations, so an encoding that has begun is finished first.
        """
        if wanted.rows is None and (key := (wanted.salt, wanted.image.digest)) in self._rows:
            self._rows.move_to_end(key)
            wanted.rows = self._rows[key]
        if wanted.rows is None:
            latest = self._latest()
            self._compute_part(latest if latest and latest.parts else wanted)
        return wanted.rows is not None

    def clear(self) -> None:
        self._rows.clear()
        self._bytes = 0

    def _compute_part(self, encoding: Encoding) -> None:
        self._latest = weakref.ref(encoding)
        parts = encoding.parts or self._encode(encoding.image.tiles)
        encoding.parts = None  # so that it starts again after an error
        try:
            next(parts)
            encoding.parts = parts
        except StopIteration as done:
            encoding.rows = done.value
            if encoding.salt is not None:
                self._keep((encoding.salt, encoding.image.digest), done.value)

    def _keep(self, key: tuple[str, bytes], rows: Rows) -> None:
        self._rows[key] = rows
        self._bytes += rows.nbytes
        while self._bytes > self._budget and len(self._rows) > 1:
            self._bytes -= self._rows.popitem(last=False)[1].nbytes
