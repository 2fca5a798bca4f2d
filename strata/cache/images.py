"""The encoder's rows for recent images, so that one that is sent again, or preempted, is not encoded again."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from strata.vision.decode import Pixels
from strata.vision.image import Image

Rows = NDArray[np.float32]

FIRST_IMAGE_KEY = 1 << 256  # the prefix cache knows an image's tokens by this plus its digest. No token id is so large
BUDGET = 256 << 20  # about thirty screenshots, for a model of width 2,560


class EncodedImages:
    """Evicts the least recently used. As in the prefix cache, requests with different salts share nothing."""

    def __init__(self, encode: Callable[[Pixels], Rows], budget: int = BUDGET) -> None:
        self._encode = encode
        self._budget = budget
        self._rows: OrderedDict[tuple[str, bytes], Rows] = OrderedDict()
        self._bytes = 0

    def rows(self, image: Image, salt: str | None) -> Rows:
        """[slots, width]. Without a salt, the cache is neither read nor written."""
        if salt is None:
            return self._encode(image.tiles)
        if (key := (salt, image.digest)) not in self._rows:
            self._rows[key] = self._encode(image.tiles)
            self._bytes += self._rows[key].nbytes
        self._rows.move_to_end(key)
        while self._bytes > self._budget and len(self._rows) > 1:
            self._bytes -= self._rows.popitem(last=False)[1].nbytes
        return self._rows[key]

    def clear(self) -> None:
        self._rows.clear()
        self._bytes = 0
